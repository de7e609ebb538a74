"""python -m bench.models DATA CACHE [ROW ...]: see docs/benchmarks/models.md."""

import argparse
from pathlib import Path

from bench.models import sparse, structured
from bench.models.rows import Bench, shown

ROWS = structured.ROWS | sparse.ROWS

parser = argparse.ArgumentParser(description="Secateur on models from elsewhere, beside other recipes.")
parser.add_argument("data", type=Path, help="The folder that holds cifar10/.")
parser.add_argument(
    "cache", type=Path, help="Keeps parents and finished rows. Delete a row's file to rerun it."
)
parser.add_argument("rows", nargs="*", help=f"By default all: {', '.join(ROWS)}.")
arguments = parser.parse_args()
if unknown := set(arguments.rows) - ROWS.keys():
    parser.error(f"There is no row {unknown.pop()}.")
arguments.cache.mkdir(parents=True, exist_ok=True)
bench = Bench(arguments.data, arguments.cache.resolve())
rows = {name: bench.row(name, ROWS[name]) for name in arguments.rows or ROWS}
for name, row in rows.items():
    print(f"{name}: " + "; ".join(f"{key} {shown(value)}" for key, value in row.items()))
