import os

import pytest

from secateur.upkeep import retention
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from tests.support.models import register_ranker

DAY = 86_400


@pytest.fixture
def registry(tmp_path):
    """Four pairs of a parent and its child, all made a year ago: v2 served, and then v4."""
    registry = Registry(Store(tmp_path), clock=lambda: 1000 * DAY)
    for _ in range(4):
        register_ranker(registry, parent=register_ranker(registry).version)
    serve(registry, "v2")
    serve(registry, "v4")
    registry.clock = lambda: 1365 * DAY
    return registry


def serve(registry, version):
    RolloutLog(registry).change(lambda current: split(current, {version: 100}, "A test."))


def clean(registry, **options):
    return retention.clean(registry, load_settings(data={"keep_versions": 1}), **options)


def versions(registry):
    return [manifest.version for manifest in registry.manifests()]


def test_what_serves_what_a_rollback_needs_the_newest_and_their_parents_stay(registry):
    planned = clean(registry, dry_run=True)
    assert len(versions(registry)) == 8
    assert clean(registry) == planned
    assert planned.versions == ("v5", "v6")
    assert versions(registry) == ["v1", "v2", "v3", "v4", "v7", "v8"]
    assert list(registry.store.sizes("models/default/versions/v6")) == [registry.key("v6", "claim")]


def test_young_versions_stay(registry):
    registry.clock = lambda: 1089 * DAY
    assert clean(registry).versions == ()


def test_nothing_goes_while_a_manifest_is_damaged(registry):
    registry.store.put(registry.key("v8", "manifest.json"), b"{")
    assert clean(registry).versions == ()


def test_a_version_that_comes_into_use_meanwhile_is_put_back(registry, monkeypatch):
    delete = registry.store.delete
    monkeypatch.setattr(registry.store, "delete", lambda key: (serve(registry, "v6"), delete(key)))
    assert clean(registry).versions == ()
    assert registry.file(registry.manifest("v6"), "model.onnx").exists()
    assert "v5" in versions(registry)


def test_a_killed_registration_is_cleared_after_a_day_and_its_number_is_not_reused(registry):
    for key in (registry.key("v9", "claim"), registry.key("v9", "model.onnx")):
        registry.store.put(key, b"half")
    clean(registry)
    assert registry.store.get(registry.key("v9", "model.onnx"))
    for key in registry.store.sizes("models/default/versions/v9"):
        os.utime(registry.store.path(key), (0, 0))
    clean(registry)
    assert registry.store.get(registry.key("v9", "model.onnx")) is None
    assert register_ranker(registry).version == "v10"


def test_labelled_rows_are_kept_for_the_history_before_the_newest(registry):
    keys = [
        f"models/default/labelled/{(day - 1) * DAY * 10**6:017d}-{day * DAY * 10**6:017d}-5.parquet"
        for day in (100, 500, 800)
    ]
    for key in (*keys, "models/default/ingested/old.parquet"):
        registry.store.put(key, b"rows")
    assert clean(registry).labelled_files == 1
    assert list(registry.store.sizes("models/default/labelled")) == keys[1:]
    assert registry.store.get("models/default/ingested/old.parquet")
