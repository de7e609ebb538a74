"""A parent that misbehaves gets one clear message, and leaves the home as it was."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import secateur
from secateur import InputError
from tests.parents import theirs
from tests.ranking.small import start


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: rows["nothing"], "failed on 6,400 rows with ColumnNotFoundError"),
        (lambda rows: exit(3), "SystemExit"),
        (lambda rows: theirs.scores(rows)[1:], "6,399 scores for 6,400 rows"),
        (lambda rows: np.full((len(rows), 2), 0.5), "give the second column"),
        (lambda rows: rows["price"], r"NaN or no value for \d+ of 6,400 rows"),
        (lambda rows: 4 * theirs.scores(rows) - 1, "If these are logits"),
        (lambda rows: np.full(len(rows), np.inf), "from inf to inf"),
        (lambda rows: None, "returned a NoneType"),
        (lambda rows: rows["colour"], "returned a Series"),
        (lambda rows: [0.5] * len(rows), "the same score"),
        ("price", "The column 'price' holds NaN or no value"),
        ("user", "values from 0 to 39"),
        ("colour", "needs a number"),
        ("click", "is the label"),
        ("nothing", "no column 'nothing'"),
        ("absent.onnx", "does not exist"),
        (3, "`parent` is a int"),
    ],
)
def test_a_bad_parent_is_refused_with_its_cause(log, function, message):
    with pytest.raises(InputError, match=message):
        secateur.compress(log, label="click", parent=function)
    assert not Path(".secateur").exists()


def test_a_graph_that_does_not_fit_the_log_is_refused(log):
    Path("text.onnx").write_text("no graph")
    rows = theirs.log()
    cases = [
        (log, Path("text.onnx"), "not an ONNX model"),
        (log, theirs.graph_by_columns("logits.onnx", last="Identity"), "If these are logits"),
        (
            log,
            theirs.classifier_of_a_matrix("wide.onnx", [1.0] * 7),
            "takes 7 values a row.*1 quantity columns: 'price'",
        ),
        (rows.drop("colour"), theirs.graph_by_columns("a.onnx"), "input 'Colour'.*no column"),
        (rows.with_columns(pl.col("user") + 5), "a.onnx", "fails on the log's rows"),
        (
            rows.with_columns(pl.col("colour").replace("red", "TRUE")),
            "a.onnx",
            "give the graph true where the log has TRUE",
        ),
        (
            rows.with_columns(user=pl.col("colour")),
            "a.onnx",
            "of type int64, and the column 'user' holds String",
        ),
    ]
    for data, parent, message in cases:
        with pytest.raises(InputError, match=message):
            secateur.compress(data, label="click", parent=parent)
    assert not Path(".secateur").exists()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("tests.parents.theirs:fails_on_mixed_rows", "KeyError: 'no such pair'. Those rows mix"),
        ("nowhere:f", "cannot be imported"),
    ],
)
def test_the_command_ends_with_one_message_even_if_the_function_fails_late(log, tmp_path, function, message):
    process = start(
        "compress",
        log,
        "--label",
        "click",
        "--parent-function",
        function,
        "--home",
        tmp_path / "home",
        cwd=Path(__file__).parents[2],
    )
    output, errors = process.communicate()
    assert (process.returncode, output, "Traceback" in errors) == (2, "", False)
    assert message in errors.splitlines()[-1]
    assert not list((tmp_path / "home").rglob("*"))
