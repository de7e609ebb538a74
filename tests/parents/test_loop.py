"""A function, an ONNX file and a column of scores, from the command line through the whole loop."""

import shutil

import httpx
import numpy as np
import polars as pl
import pytest

import secateur as library
from secateur import InputError
from secateur_compress import jobs
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings
from tests.loop.shop import secateur
from tests.parents import theirs
from tests.support.refreshing import assert_follows_a_fall_in_clicks
from tests.support.servers import service


def compressed(origin, log, home):
    if origin == "column":
        rows = pl.read_csv(log)
        rows.with_columns(pCTR=theirs.scores(rows)).write_csv(log)
    parent = {
        "function": "tests.parents.theirs:served_today",
        "onnx": theirs.graph_by_columns("a.onnx"),
        "column": "pctr",
    }
    return secateur("compress", log, "--label", "click", f"--parent-{origin}", parent[origin], home=home)


@pytest.mark.parametrize("origin", ["function", "onnx", "column"])
def test_the_child_is_judged_against_the_parent_itself_and_is_pruned_again(origin, log, tmp_path):
    child, registry = compressed(origin, log, home := tmp_path / "home"), Registry(Store(tmp_path / "home"))
    manifest = registry.manifest("v2")
    assert (child["gate"]["passed"], child["recipe"], manifest.origin) == (True, "compact", origin)
    test = registry.splits(manifest).test.collect()
    truth = theirs.scores(test.with_columns(pl.col("user").cast(int), shop=2))
    assert child["gate"]["parent"]["auc"] == pytest.approx(auc(test["__label__"].to_numpy(), truth), abs=1e-5)
    assert "pCTR" not in [column.name for column in registry.schema(manifest).columns]
    assert not any(name.startswith("__raw") for name in test.columns)

    # Any certified child follows the parent closely on rows that it has never seen.
    point = max(index for index, each in enumerate(manifest.frontier) if each.certified and each.rate)
    secateur("export", secateur("pick", "v2", point, home=home)["version"], "out", home=home)
    fresh = theirs.log(12_000, seed=2)
    assert np.corrcoef(library.Scorer("out").score(fresh), theirs.scores(fresh))[0, 1] > 0.97

    # The world turns round, so the parent is stale and a built-in ranker takes its place.
    fresh.with_columns(click=1 - pl.col("click")).write_csv("fresh.csv")
    secateur("ingest", "fresh.csv", home=home)
    run = secateur("reprune", home=home)
    assert registry.manifest(run["version"]).origin == "built-in"
    assert RolloutLog(registry).latest().ramp.candidate == run["version"]


def test_a_stand_in_never_answers_for_the_parent_and_new_rows_are_judged_against_it(log, tmp_path):
    child = compressed("column", log, home := tmp_path / "home")
    assert "compares with the column 'pCTR' itself" in " ".join(child["notes"])
    for words in (
        "rollout split v1=50 v2=50",
        "rollout promote v1 --force",
        "rollout shadow v1",
        "export v1 out",
    ):
        with pytest.raises(InputError, match="cannot run by itself"):
            secateur(*words.split(), home=home)
    theirs.log(seed=3).write_csv("newer.csv")
    again = secateur("compress", "newer.csv", "--parent", "v1", home=home)
    assert again["gate"]["passed"] and "compares with its stand-in" in " ".join(again["notes"])


def test_an_onnx_file_and_its_child_share_the_traffic(log, tmp_path):
    compressed("onnx", log, home := tmp_path / "home")
    secateur("rollout", "split", "v1=50", "v2=50", home=home)
    rows = theirs.log(50, seed=4).drop("click").with_columns(user=pl.lit(7, pl.Int64))
    items = rows.drop("user", "shop").to_dict(as_series=False)
    with service(home) as running, httpx.Client(base_url=running.url, trust_env=False) as client:
        bodies = {
            "predict": {"rows": rows.to_dicts()},
            "rank": {"context": {"user": "7", "shop": 2}, "items": items},
        }
        answers = [
            client.post(f"/v1/{route}", json=body | {"unit": f"u{unit}"}).raise_for_status().json()
            for route, body in bodies.items()
            for unit in range(20)
        ]
    assert {answer["version"] for answer in answers} == {"v1", "v2"}
    secateur("export", "v2", "child", home=home)
    expected = {"v1": theirs.scores(rows), "v2": library.Scorer("child").score(rows)}
    for answer in answers:
        np.testing.assert_allclose(answer["scores"], expected[answer["version"]], atol=1e-5)

    registry = Registry(Store(shutil.copytree(home, tmp_path / "copy")))
    assert_follows_a_fall_in_clicks(registry, "v1", registry.splits(registry.manifest("v1")).train.collect())
    with pytest.raises(InputError, match="this parent is none"):
        jobs.compress(registry, registry.manifest("v1"), load_settings(compress={"recipe": "prune"}))
