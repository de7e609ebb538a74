"""`score`, `export`, `versions` and `pick`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from secateur.cli.main import app
from secateur_core.errors import InputError
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, SCHEMA, Figures, Point, Verdict
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.runtime import open_session
from tests.support.models import SHOP, linear_ranker, register_ranker, register_tensor_model


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = Registry(Store(".secateur"))
    register_ranker(registry)
    return registry


def secateur(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_score_keeps_the_order_and_agrees_with_requests(registry, monkeypatch):
    monkeypatch.setattr("secateur.scoring.table._SLICE_ROWS", 7)
    monkeypatch.setattr("secateur_core.logs.files.text.BLOCK_BYTES", 500)
    rows = [{"user": f"u{n % 70}", "item": n % 120, "price": n / 9 if n % 5 else None} for n in range(300)]
    pl.DataFrame(rows).rename({"user": "User "}).with_columns(note=1).write_csv("rows.csv")
    assert secateur("score", "rows.csv", "--out", "out.csv", "--json")["rows"] == 300
    expected = Scorer.from_registry(registry, "v1").score_rows(rows)
    np.testing.assert_allclose(pl.read_csv("out.csv")["score"], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("text", "out", "message"),
    [
        ("user,item\nu1,2\n", "out.csv", "no column 'price'"),
        ("user,item,price\nu1,2,free\n", "out.csv", "rows.csv: Column 'price' needs a number"),
        ("user,item,price\n", "out.csv", "has no rows"),
        ("user,item,price\nu1,2,3\n", "rows.csv", "would overwrite"),
    ],
)
def test_a_refused_score_changes_no_file(registry, tmp_path, text, out, message):
    files = {"rows.csv": text, "out.csv": "earlier"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        secateur("score", "rows.csv", "--version", "v1", "--out", out)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == files


def test_an_export_runs_by_itself(registry, tmp_path):
    manifest = register_tensor_model(registry, np.eye(3))
    secateur("export", "v2", "out")
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["version"] == "v2"
    outputs = open_session(tmp_path / "out" / MODEL).run(None, dict(np.load("out/sample.npz")))[0]
    assert outputs[:8].ravel().tolist() == list(manifest.known_answers.outputs)
    assert SCHEMA in secateur("export", "v1", "other", "--json")["files"]


def test_the_frontier_is_shown_and_a_point_is_picked(registry):
    passed = Verdict(
        passed=True,
        loss=0,
        upper_bound=5e-4,
        budget=1e-3,
        rows=9,
        metric="auc",
        parent={},
        candidate={"auc": 0.8},
        reason="",
    )
    models = [linear_ranker(SHOP, np.full(SHOP.offsets[-1], logit)) for logit in (0, 1)]
    frontier = [
        Point(
            rate=rate,
            parameter_rate=rate,
            valid_loss=0,
            gate=gate,
            figures=Figures(onnx_bytes=9, latency_ms=1 - rate, cpu="x"),
        )
        for rate, gate in ((0.5, passed), (0.9, None))
    ]
    for folder, model in (("made", models[0]), ("made/points/0", models[0]), ("made/points/1", models[1])):
        Path(folder).mkdir(parents=True)
        Path(folder, MODEL).write_bytes(model)
        Path(folder, SCHEMA).write_bytes(SHOP.to_json())
    child = {"parent": "v1", "frontier": tuple(frontier), "gate": passed, "figures": frontier[0].figures}
    registry.register(registry.manifest("v1").model_copy(update=child), Path("made"))

    first, second = secateur("versions", "v2").splitlines()[-3:-1]
    assert first.startswith("0 (this)") and " certified" in first and "uncertified" in second
    picked = secateur("pick", "v2", "1", "--json")
    assert (picked["version"], picked["parent"], picked["certified"]) == ("v3", "v1", False)
    assert registry.file(registry.manifest("v3"), MODEL).read_bytes() == models[1]
    assert [version["version"] for version in secateur("versions", "--json")["versions"]] == [
        "v1",
        "v2",
        "v3",
    ]


def test_a_damaged_version_is_reported_beside_the_others(registry):
    register_ranker(registry)
    registry.store.put(registry.key("v1", "manifest.json"), b"{")
    listing = secateur("versions")
    assert "v1 is damaged" in listing and "\nv2 " in listing
