"""Each file of a home in turn is damaged, and everything that reads a home is run."""

import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from secateur.controller.tick import Controller
from secateur.simulator import FEATURES, Simulator
from secateur.upkeep.training_rows import gather
from secateur_core.errors import SecateurError
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from secateur_service.engine import Engine
from tests.formats.contents import SETTINGS
from tests.loop.shop import secateur

ROWS = Simulator(clock=lambda: 1.8e9).log(5).select(FEATURES).to_dicts()


def cut_short(data):
    return data[: len(data) // 2]


def zeroed_inside(data):
    middle = len(data) // 2
    return data[:middle] + bytes(len(data[middle : middle + 16])) + data[middle + 16 :]


def readers(registry, scores):
    home, settings = Path(registry.store.home), load_settings(**SETTINGS)

    def score():
        for version, expected in scores.items():
            np.testing.assert_array_equal(Scorer.from_registry(registry, version).score_rows(ROWS), expected)

    def serve():
        with closing(Engine(registry.store, settings.serve, clock=registry.clock)) as engine:
            engine.refresh()
            answer = engine.predict(msgspec.json.encode({"rows": ROWS}))
        np.testing.assert_array_equal(answer.scores, scores[answer.version])

    return {
        "status": lambda: secateur("status", home=home),
        "versions": lambda: secateur("versions", home=home),
        "journal": lambda: secateur("journal", "--out", home / "out.parquet", home=home),
        "clean": lambda: secateur("clean", home=home),
        "score": score,
        "serve": serve,
        "control": lambda: Controller(registry, settings).tick(),
        "rows": lambda: gather(registry, registry.manifest("v1"), settings.loop, home).frame.collect(),
    }


@pytest.mark.parametrize("damage", [cut_short, zeroed_inside])
def test_damage_gives_the_right_answer_or_an_error_that_says_so(stored, tmp_path, damage):
    whole, _ = stored
    source, home = Path(whole.store.home), tmp_path / "damaged"
    scores = {
        each.version: Scorer.from_registry(whole, each.version).score_rows(ROWS) for each in whole.manifests()
    }
    files = [path for path in sorted(source.rglob("*")) if path.is_file() and path.stat().st_size]
    refusals = {}
    for path in (path for path in files if not {"points", "v3"} & set(path.parts)):
        shutil.rmtree(home, ignore_errors=True)
        name = path.relative_to(source)
        (shutil.copytree(source, home) / name).write_bytes(damage(path.read_bytes()))
        for reader, read in readers(Registry(Store(home), clock=whole.clock), scores).items():
            try:
                read()
            except SecateurError as error:
                refusals[str(name), reader] = str(error)
    assert "model.onnx of default v2 is damaged" in refusals["models/default/versions/v2/model.onnx", "score"]
    assert "versions" not in {reader for _, reader in refusals}
    unexplained = {key: text for key, text in refusals.items() if "damaged" not in text and key[1] != "serve"}
    assert not unexplained
