"""`secateur.compress` on a log, and `secateur.Scorer`."""

import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from polars.testing import assert_frame_equal
from scipy.special import expit

import secateur
from secateur import InputError, SecateurError
from secateur_compress.parents.onnx_file.parent import onnx_parent
from secateur_compress.parents.reading import LogFiles
from secateur_compress.pipeline.latency import read_sample
from secateur_core.features.conform import as_polars
from secateur_core.logs.files.table import Table
from secateur_core.logs.raw import raw_types
from secateur_core.settings import load_settings
from tests.parents import theirs


def test_a_data_frame_becomes_a_child_that_is_saved_registered_and_scored_without_torch():
    result = secateur.compress(theirs.log(), label="click", test=theirs.log(3000, seed=5).lazy(), drop="day")
    assert (result.gate.passed, result.gate.rows, result.recipe) == (True, 3000, "compact")
    assert result.size_ratio > 3
    assert (result.register("home").version, result.register("home").parent) == ("v2", "v1")

    scorer, rows = secateur.Scorer(result.folder), theirs.log(300, seed=6)
    assert scorer.columns == ("user", "colour", "price")
    np.testing.assert_array_equal(scorer.score(rows), scorer.score(rows.iter_rows(named=True)))
    assert scorer.score([]).shape == scorer.score(rows.clear()).shape == (0,)
    for bad, message in (
        (rows.drop("user"), "lack the column 'user'"),
        ([{"user": 1}], "lacks"),
        ({"user": 1}, "a dict for each"),
    ):
        with pytest.raises(InputError, match=message):
            scorer.score(bad)
    code = (
        "import secateur, sys; "
        f"print(secateur.Scorer({str(result.folder)!r}).score({rows[:1].to_dicts()})[0]);"
        "assert 'torch' not in sys.modules"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(
        scorer.score(rows[:1])[0]
    )

    result.save("child.safetensors")
    ids = torch.from_numpy(read_sample(result.folder)["ids"])
    assert torch.equal(secateur.load(None, "child.safetensors")(ids), result.model(ids))
    result.onnx_path.write_bytes(b"damaged")
    for folder, message in ((result.folder, "cannot be loaded"), ("nowhere", "secateur export")):
        with pytest.raises(SecateurError, match=message):
            secateur.Scorer(folder)


@pytest.mark.parametrize(("columns", "weights"), [("ab", [2.0, -3.0]), ("afbc", [2.0, 1.0, -3.0, 0.5])])
def test_a_matrix_takes_the_quantities_or_as_many_numeric_columns_as_it_is_wide(columns, weights):
    random = np.random.default_rng(0)
    values = {
        "a": random.random(4000),
        "f": random.integers(2, size=4000),
        "b": random.random(4000),
        "c": np.ones(4000, int),
    }
    rows = pl.DataFrame({"user_id": random.integers(50, size=4000)} | values)
    truth = expit(rows.select(*columns).to_numpy() @ weights)
    rows = rows.with_columns(click=random.random(4000) < truth)
    result = secateur.compress(
        rows, label="click", parent=theirs.classifier_of_a_matrix("a.onnx", weights), rate=0
    )
    np.testing.assert_allclose(secateur.Scorer(result.folder).score(rows), truth, atol=1e-5)
    with pytest.raises(InputError, match="own graph"):
        result.save("nothing.safetensors")


def test_a_function_gets_a_text_files_columns_in_the_types_that_they_spell():
    Path("log.csv").write_text(
        "whole;late;comma;flag;word;gaps\n" + "1;1;1,5;True;a;NA\n" * 300_000 + "2;0,5;2;false;7;3\n"
    )
    table = Table("log.csv", ["whole"])
    assert list(raw_types(table, table.names, None).values()) == [
        pl.Int64,
        pl.Float64,
        pl.Float64,
        pl.Boolean,
        pl.String,
        pl.Int64,
    ]


def test_a_logs_ranker_can_be_pruned_in_place_and_loaded_from_its_file_alone():
    result = secateur.compress(theirs.log(), label="click", recipe="prune", rate=0.5, teachers=0, effort=0.1)
    result.save("child.safetensors")
    ids, loaded = (
        torch.from_numpy(read_sample(result.folder)["ids"]),
        secateur.load(None, "child.safetensors"),
    )
    assert (result.recipe, loaded.mlp.linears[0].out_features < 32) == ("prune", True)
    assert torch.equal(loaded(ids), result.model(ids))


def test_a_pandas_frame_is_read_as_the_polars_frame_of_the_same_values():
    moment = datetime(2026, 1, 1, 9)
    values = {
        "whole": [1, 2],
        "text": ["x", None],
        "number": [1.5, None],
        "flag": [True, False],
        "ids": [[1, 2], [3]],
        "when": [moment, None],
        "zoned": [moment.replace(tzinfo=UTC), None],
        "category": ["u", None],
        "gaps": [7, None],
    }
    frame = pd.DataFrame(values).astype({"when": "datetime64[s]", "category": "category", "gaps": "Int64"})
    assert_frame_equal(as_polars(frame), pl.DataFrame(values), check_dtypes=False)
    assert as_polars(frame)["gaps"].dtype == pl.Int64


def test_a_graph_takes_a_vector_by_its_name(tmp_path):
    random = np.random.default_rng(0)
    looks, weight = random.normal(size=(4_000, 7)), random.normal(size=(7, 1)).astype(np.float32)
    truth = expit(looks @ weight)[:, 0]
    nodes = [
        helper.make_node("MatMul", ["look", "weight"], ["logit"]),
        helper.make_node("Sigmoid", ["logit"], ["p"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, size])]
        for name, size in (("look", 7), ("p", 1))
    ]
    graph = helper.make_graph(nodes, "theirs", *ends, [numpy_helper.from_array(weight, "weight")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9),
        tmp_path / "p.onnx",
    )
    log = pl.DataFrame({"look": looks.tolist(), "click": random.random(4_000) < truth})
    files = LogFiles(log, None, None, load_settings(data={"label": "click"}), tmp_path / "work")
    parent = onnx_parent(files, tmp_path / "p.onnx", tmp_path)
    assert parent.scorer.score_rows(log.head(9).to_dicts()) == pytest.approx(truth[:9], abs=1e-5)
