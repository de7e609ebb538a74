import csv
import os
import random
import resource
import shutil
import signal
import time

import httpx
import numpy as np
import polars as pl
import psutil
import pytest
from scipy.special import expit

from secateur_compress.saving import load
from secateur_core.features.encoder import Encoder
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from tests.ranking.small import finish, start
from tests.support.servers import service, wait_for


@pytest.fixture
def home(compressed, tmp_path):
    return shutil.copytree(compressed.home, tmp_path / "home")


def whole_versions(home):
    registry = Registry(Store(home))
    manifests, problems = registry.survey()
    assert not problems
    for manifest in manifests:
        for name in manifest.files:
            registry.file(manifest, name)
    return [manifest.version for manifest in manifests]


def test_compress_certifies_a_smaller_model_and_gives_it_the_traffic(compressed):
    result, registry = compressed.result, compressed.registry
    sizes = [
        registry.file(registry.manifest(version), "model.onnx").stat().st_size for version in ("v1", "v2")
    ]
    assert (result["version"], result["parent"]) == ("v2", "v1")
    assert result["gate"]["passed"]
    assert result["gate"]["loss"] < result["gate"]["upper_bound"] <= result["gate"]["budget"] == 0.02
    assert result["gate"]["parent"]["auc"] > 0.75
    assert result["onnx_bytes"] == sizes[1]
    assert result["size_ratio"] == sizes[0] / sizes[1] > 4
    assert RolloutLog(registry).latest().shares == {"v2": 1.0}


def test_the_parents_file_holds_no_local_path(compressed):
    registry = compressed.registry
    assert b".py" not in registry.file(registry.manifest("v1"), "model.onnx").read_bytes()


def test_http_score_and_torch_agree(compressed, home, tmp_path):
    registry = compressed.registry
    with compressed.log.open() as file:
        rows = list(csv.DictReader(file))[:300]
    finish(start("rollout", "split", "v1=50", "v2=50", "--home", home, "--json"))
    with service(home) as running, httpx.Client(base_url=running.url) as client:
        answers = [
            client.post("/v1/predict", json={"unit": f"u{unit}", "rows": rows}).json() for unit in range(20)
        ]
    served = {answer["version"]: answer["scores"] for answer in answers}
    for version in ("v1", "v2"):
        manifest, out = registry.manifest(version), tmp_path / f"{version}.csv"
        finish(start("score", compressed.log, "--version", version, "--out", out, "--home", home, "--json"))
        ids = Encoder(registry.schema(manifest)).encode_rows(rows)["ids"]
        expected = expit(load(None, registry.file(manifest, "weights.safetensors")).predict(ids))
        np.testing.assert_allclose(served[version], expected, atol=1e-5)
        np.testing.assert_allclose(pl.read_csv(out)["score"][:300], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", "lots"], "compress.budget"),
        (["--budget", "5"], "compress.budget"),
        (["--goal", "fast"], "compress.goal"),
        (["--parent", "v9"], "no version 'v9'"),
        (["--parent", "v2"], "compressed already"),
        (["--name", "../up"], "name"),
        (["--name", "other"], "no dense version"),
        (["--arch", "dlrm"], "need DATA"),
        (["--parent-column", "score"], "needs DATA"),
        (["log.csv", "--parent-column", "score", "--parent-onnx", "a.onnx"], "no other --parent"),
        (["log.csv", "--parent-column", "score", "--method", "rigl"], "use the compact recipe"),
        (["--recipe", "compact", "--criterion", "l2"], "asks for the recipe prune"),
        (["--recipe", "small"], "compress.recipe"),
        (["--group", "item"], "not trained with --group"),
    ],
)
def test_bad_usage_gets_one_message_and_changes_nothing(compressed, arguments, cause):
    before = sorted(compressed.home.rglob("*"))
    process = start("compress", *arguments, "--home", compressed.home)
    output, errors = process.communicate()
    assert (process.returncode, output, len(errors.splitlines())) == (2, "", 1)
    assert cause in errors
    assert sorted(compressed.home.rglob("*")) == before


def test_a_killed_search_resumes_and_two_commands_can_share_a_home(compressed, home):
    for stop in (signal.SIGINT, signal.SIGKILL):
        with start("compress", "--home", home, start_new_session=True) as process:
            next(line for line in process.stderr if line.startswith("Trial"))
            time.sleep(random.Random(stop).uniform(0, 0.3))
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, stop)
            assert "Traceback" not in process.stderr.read()
        assert not any(child.is_running() for child in children)
        assert whole_versions(home) == ["v1", "v2"]
    search = start("compress", "--parent", "v1", "--home", home, "--json")
    training = start("train", compressed.log, "--label", "click", "--home", home, "--json")
    (child, log), (parent, _) = finish(search), finish(training)
    assert "(resumed)" in log
    assert {child["version"], parent["version"]} == {"v3", "v4"}
    assert whole_versions(home) == ["v1", "v2", "v3", "v4"]


def test_training_killed_while_it_registers_leaves_a_readable_home(compressed, home):
    with start("train", compressed.log, "--label", "click", "--home", home) as process:
        wait_for((home / "models/default/versions/v3").exists)
        process.kill()
    registry = Registry(Store(home))
    assert whole_versions(home)[:2] == ["v1", "v2"]
    assert registry.register_point(registry.manifest("v2"), 0).version == "v4"


def test_a_disk_that_takes_no_more_gets_a_message_and_no_version(compressed, home):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = start("train", compressed.log, "--label", "click", "--home", home, preexec_fn=small_files_only)
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert "too large" in errors.splitlines()[-1]
    assert whole_versions(home) == ["v1", "v2"]
