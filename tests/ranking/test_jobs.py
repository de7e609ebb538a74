import importlib
import shutil

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import secateur
from secateur.simulator import Simulator, World
from secateur.upkeep.fresh_rows import load_fresh_splits
from secateur_compress.jobs import compress, train_parent
from secateur_compress.parents.kinds import open_parent
from secateur_compress.pipeline.workers import open_workers
from secateur_compress.teaching import lessons
from secateur_core.errors import InputError, SecateurError, StoreError
from secateur_core.features.conform import conform
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.logs.splitting import load_splits
from secateur_core.quality.metrics import auc
from tests.ranking.small import quick_settings, shop_log

ON_LOOPBACK = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def registry(compressed, tmp_path):
    return Registry(Store(shutil.copytree(compressed.home, tmp_path / "home")))


def train(registry, log, folder, **sections):
    settings = quick_settings(**sections | {"data": {"label": "click", **sections.get("data", {})}})
    folder.mkdir(exist_ok=True)
    log.write_parquet(folder / "log.parquet")
    return train_parent(registry, load_splits(folder / "log.parquet", settings.data, folder), settings)


def columns_read(registry, manifest):
    return {field.column for field in registry.schema(manifest).fields}


def test_a_pruned_field_comes_back_once_it_matters(registry, tmp_path):
    settings = quick_settings()
    before = compress(registry, registry.manifest("v1"), settings)
    assert before.gate.passed
    assert "banner" not in columns_read(registry, before)
    assert any("no longer matter" in note and "banner" in note for note in before.notes)
    parent = train(registry, shop_log(banner_from=0), tmp_path / "next")
    after = compress(registry, parent, settings)
    assert after.gate.passed
    assert "banner" in columns_read(registry, after)
    assert "browser" not in columns_read(registry, after)


def test_weights_undo_the_sampling_of_negatives(registry, tmp_path):
    log = shop_log()
    sampled = log.filter((pl.col("click") == 1) | (pl.int_range(pl.len()) % 4 == 0))
    sampled = sampled.with_columns(w=4 - 3 * pl.col("click"))
    parent = train(registry, sampled, tmp_path, data={"weight": "w"}, train={"arch": "dlrm"})
    child = compress(registry, parent, quick_settings(compress={"trials": 1}))
    rows = registry.splits(registry.manifest("v1")).test.collect()
    for manifest in (parent, child):
        scores = Scorer.from_registry(registry, manifest.version).score_frame(rows)
        assert scores.mean() == pytest.approx(log["click"].mean(), abs=0.04)


@pytest.mark.parametrize(("rows", "rate", "sort"), [(150_000, 0.002, False), (20_000, 0.3, True)])
def test_rare_clicks_and_a_log_sorted_by_label_train_normally(tmp_path, rows, rate, sort):
    simulator = Simulator(World(users=50, items=20, click_rate=rate), lambda: 1_770_000_000.0)
    log = simulator.log(rows).drop("timestamp")
    registry = Registry(Store(tmp_path / "home"))
    parent = train(registry, log.sort("click").with_row_index() if sort else log, tmp_path)
    fresh = simulator.react(simulator.requests(50_000))
    scorer, truth = Scorer.from_registry(registry, parent.version), fresh["probability"].to_numpy()
    scores = scorer.score_frame(conform(fresh, scorer.schema.columns))
    labels, weights = np.repeat([1, 0], len(truth)), np.concatenate([truth, 1 - truth])
    reached, best = (auc(labels, np.tile(each, 2), weights) for each in (scores, truth))
    assert reached - 0.5 > 0.8 * (best - 0.5)
    assert scores.mean() == pytest.approx(truth.mean(), rel=0.3)


def test_a_seed_gives_the_same_parent_again(registry, tmp_path):
    log = shop_log(2000)
    weights = [
        train(registry, log, tmp_path / str(run), train={"seed": seed, "arch": "dcnv2"}).files[
            "weights.safetensors"
        ]
        for run, seed in enumerate((1, 1, 2))
    ]
    assert weights[0] == weights[1] != weights[2]


def test_a_fixed_rate_removes_that_share_and_keeps_the_columns_asked_for(registry):
    settings = quick_settings(compress={"rate": 0.6, "keep": ["browser"]})
    child = compress(registry, registry.manifest("v1"), settings)
    assert 0.59 <= child.frontier[0].parameter_rate < 0.7
    assert "browser" in columns_read(registry, child)
    with pytest.raises(InputError, match="'brwoser'"):
        compress(registry, registry.manifest("v1"), quick_settings(compress={"keep": ["brwoser"]}))


def test_a_new_log_holds_out_no_row_that_the_parent_trained_on(compressed, tmp_path):
    registry, parent = compressed.registry, compressed.registry.manifest("v1")
    settings = quick_settings(data={"split": "random"})
    fresh = load_fresh_splits(registry, parent, settings, str(compressed.log), tmp_path, None, None)
    held_out = pl.concat([fresh.valid, fresh.test]).collect()
    assert 500 < len(held_out) < 1200
    assert held_out["timestamp"].min() >= parent.trained_on.until


def test_a_damaged_file_is_named_and_the_other_versions_still_open(registry):
    child = registry.manifest("v2")
    registry.file(child, "model.onnx").write_bytes(b"damaged")
    with pytest.raises(StoreError, match=r"model\.onnx of default v2 is damaged"):
        Scorer.from_registry(registry, "v2")
    registry.store.put(registry.key("v2", "manifest.json"), b'{"format": 1')
    manifests, problems = registry.survey()
    assert [manifest.version for manifest in manifests] == ["v1"]
    assert "v2 is damaged" in problems[0]


class DieOnce(WorkerPlugin):
    """The first worker to be given a trial exits on the spot."""

    def __init__(self, mark):
        self.mark = mark

    def transition(self, key, start, finish, **details):
        import contextlib
        import os

        if finish == "executing" and "remote_trial" in str(key):
            with contextlib.suppress(FileExistsError):
                self.mark.mkdir()
                os._exit(1)


def test_a_search_on_two_dask_workers_survives_the_death_of_one(registry, tmp_path):
    with LocalCluster(n_workers=2, **ON_LOOPBACK) as cluster, Client(cluster) as client:
        client.register_plugin(DieOnce(tmp_path / "died"))
        settings = quick_settings(compress={"cluster": cluster.scheduler_address, "trials": 2})
        child = compress(registry, registry.manifest("v1"), settings)
    local = registry.manifest("v2")
    assert (tmp_path / "died").exists()
    assert child.gate.passed
    assert child.rate > 0
    assert (child.gate.parent, child.gate.budget) == (local.gate.parent, local.gate.budget)


def test_a_model_whose_code_the_workers_lack_is_refused_with_the_module():
    class Elsewhere:
        def __reduce__(self):
            return importlib.import_module, ("only_on_the_client",)

    with (
        LocalCluster(n_workers=1, **ON_LOOPBACK) as cluster,
        pytest.raises(SecateurError, match="only_on_the_client"),
        open_workers(Elsewhere(), cluster.scheduler_address),
    ):
        pass


@pytest.mark.parametrize("seed", [1, 2])
def test_the_default_search_prunes_an_easy_log(tmp_path, seed):
    """Only the parent is smaller than usual. The search and the budget are the defaults."""
    log = Simulator(World(users=100, items=40, click_rate=0.3, seed=seed), lambda: 1_770_000_000.0).log(
        30_000
    )
    result = secateur.compress(log, label="click", hidden=[128, 128], max_epochs=4, seed=seed, out=tmp_path)
    assert (result.gate.passed, result.gate.budget) == (True, 0.001)
    assert result.outcome.point.parameter_rate > 0.7
    assert result.size_ratio > 8


def test_a_prune_setting_alone_does_not_swap_the_recipe(registry):
    settings = quick_settings(prune={"checkpoint_seconds": 5}, compress={"trials": 1, "teachers": 0})
    child = compress(registry, registry.manifest("v1"), settings)
    assert (child.recipe, "taught by its parent alone" in " ".join(child.notes)) == ("compact", True)


def test_teaching_stops_growing_with_the_log_and_with_a_slow_parent(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(lessons, "MOST_REAL_ROWS", 4000)
    monkeypatch.setattr("secateur_compress.teaching.mixing._CHUNK_ROWS", 1000)
    settings = quick_settings(compress={"teachers": 0, "effort": 1})
    teaching = lessons.Teaching(open_parent(registry, registry.manifest("v1"), settings, tmp_path), settings)
    assert len(teaching.real) == pytest.approx(4000, rel=0.05)
    assert len(teaching.lessons(teaching.schema).logits) == 13 * len(teaching.real)
    monkeypatch.setattr(lessons, "ASKING_SECONDS", 0)
    assert len(teaching.lessons(teaching.schema).logits) == 1000
