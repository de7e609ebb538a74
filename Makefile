PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(CURDIR)/.tools/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test lint bench dashboards tools

demo: $(VENV)/installed
	$(VENV)/bin/secateur demo --exit

test:
	$(MAKE) --jobs 2 lint tools
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/installed
	$(if $(DATA),,$(error Give the folder of the benchmark data: make bench DATA=path))
	$(VENV)/bin/python -m bench.ranking $(DATA)

dashboards: $(VENV)/installed-dev
	$(VENV)/bin/python -m deploy.grafana.build

tools:
	.ci/install-tools

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/installed
