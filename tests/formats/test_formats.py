"""Homes written by earlier releases. The fixtures never change: a release that fails here must migrate."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from secateur.controller.tick import Controller
from secateur.labelling.labelled import list_labelled, read_rows
from secateur.simulation.backtest import Rehearsal
from secateur_compress import jobs
from secateur_compress.learning.weights import Weights
from secateur_compress.saving import load
from secateur_core.errors import StoreError
from secateur_core.features.scorer import Scorer
from secateur_core.logs.splits import LABEL
from secateur_core.settings import load_settings
from tests.formats.contents import SETTINGS, START, contents
from tests.loop.shop import LOOP, secateur
from tests.support.refreshing import assert_follows_a_fall_in_clicks
from tests.support.traces import traces


def test_everything_reads_as_it_was_written(stored):
    registry, expected = stored
    assert contents(registry.store.home) == expected


def test_every_version_gives_its_known_answers_from_onnx_and_from_its_weights(stored):
    registry, _ = stored
    for manifest in registry.manifests():
        scorer, known = Scorer.from_registry(registry, manifest.version), manifest.known_answers
        np.testing.assert_allclose(scorer.score_rows(known.rows), known.outputs, atol=1e-5)
        weights = registry.file(manifest, "weights.safetensors")
        if Weights.read(weights).header.shape is None:
            network = load(
                load(None, registry.file(registry.manifest(manifest.parent), "weights.safetensors")), weights
            )
            zeros = sum(int((each == 0).sum()) for each in network.parameters())
            assert zeros >= 0.49 * sum(each.numel() for each in network.parameters())
        else:
            logits = load(None, weights).predict(scorer.encoder.encode_rows(known.rows)["ids"])
            np.testing.assert_allclose(expit(logits), known.outputs, atol=1e-5)


def test_the_controller_goes_on_and_counts_nothing_twice(stored):
    registry, expected = stored
    assert Controller(registry, load_settings(**SETTINGS)).tick().revision == len(expected["rollouts"])
    assert contents(registry.store.home)["labelled"] == expected["labelled"]


def test_a_format_from_a_later_release_is_refused_by_name(stored):
    registry, _ = stored
    key = registry.key("v1", "manifest.json")
    registry.store.put(key, json.dumps(json.loads(registry.store.get(key)) | {"format": 999}).encode())
    with pytest.raises(StoreError, match=r"format 999.*Upgrade"):
        registry.manifest("v1")


def test_an_old_parent_is_compressed_and_each_old_version_refreshed(stored):
    registry, _ = stored
    old, rows = registry.manifests(), registry.splits(registry.manifest("v1")).train.collect()
    child = jobs.compress(registry, old[0], load_settings(**SETTINGS))
    assert (child.origin, child.recipe, child.gate.passed) == ("built-in", "compact", True)
    for manifest in old:
        assert_follows_a_fall_in_clicks(registry, manifest.version, rows)


def test_a_module_of_format_1_is_known_as_one(stored):
    registry, _ = stored
    key = registry.key("v3", "manifest.json")
    registry.store.put(
        key, json.dumps(json.loads(registry.store.get(key)) | {"architecture": "module"}).encode()
    )
    assert (registry.manifest("v3").origin, registry.manifest("v3").recipe) == ("module", "prune")


@pytest.fixture
def interrupted(tmp_path):
    """See `make_unread`."""
    with tarfile.open(Path(__file__).with_name("unread-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    rehearsal = Rehearsal(tmp_path / "home", load_settings(compress={"budget": 0.01}, loop=LOOP), START + 450)
    with closing(rehearsal.engine):
        yield rehearsal


def test_unread_segments_are_labelled_once_and_the_ramp_goes_on(interrupted):
    registry, ramp = interrupted.registry, interrupted.log.latest().ramp
    interrupted.engine.refresh()
    for number in (100, *range(400, 420)):
        row = {"user": f"u{number % 50}", "item": number % 100, "price": number}
        sent = {"unit": f"p{number}", "request_id": f"r{number}", "rows": [row]}
        interrupted.engine.predict(msgspec.json.encode(sent))
        feedback = {"request_id": f"r{number}", "shown": [0], "clicked": [0] * (number % 3 == 0)}
        interrupted.engine.feedback(msgspec.json.encode(feedback)) if number >= 400 else None
    snapshot = interrupted.tick(START + 700)
    rows = pl.concat((read_rows(registry, file.key) for file in list_labelled(registry)), how="diagonal")
    assert sorted(rows["price", LABEL].rows()) == [(number, number % 3 == 0) for number in range(420)]
    assert snapshot.books.acknowledged == snapshot.books.labelled == 420
    assert snapshot.ignored_feedback == {"late": 0, "unknown": 0, "repeated": 0}
    assert (interrupted.log.latest().ramp, snapshot.comparisons[0].impressions) == (ramp, 420)
    assert (
        sum(np.sum(counts[0]) for counts in interrupted.controller.labeller.state.health.arms.values()) == 421
    )


def test_a_unit_is_forgotten_from_segments_of_format_1(interrupted):
    home = interrupted.registry.store.home
    secateur("forget", "p12", "p390", home=home)
    assert [traces(home, text) for text in ("p12", "r12", "p390", "r390")] == [[]] * 4
    assert traces(home, "p13@example.com")
    assert (
        interrupted.tick(START + 700).quality("v2").impressions
        + interrupted.tick(START + 701).quality("v3").impressions
        == 398
    )
