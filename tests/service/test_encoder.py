import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secateur_core.errors import InputError
from secateur_core.features.batch import Batch, batch_of_rows, join_batches
from secateur_core.features.conform import conform
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import Column, Field, Schema
from secateur_service.rows import RowReader
from tests.support import journal

WORDS = ("", "a", "1", "0", "42", "-7", "007", "1e5", "0.5", "1e-07", "NA", "true", "é", str(2**70), "4.50")
SCHEMA = Schema(
    columns=(
        Column("user", "id"),
        Column("pruned", "id"),
        Column("price", "quantity"),
        Column("tags", "list"),
        Column("item", "id"),
        Column("count", "quantity"),
        Column("when", "time"),
    ),
    fields=(
        Field("price", "bucket", edges=(-1.0, 0.0, 2.5, 42.0)),
        Field("user", "id", WORDS),
        Field("price", "number"),
        Field("tags", "list", ("a", "42", "0.5"), width=3),
        Field("when", "hour"),
        Field("item", "id", ("42", "false", "b")),
        Field("count", "bucket", edges=(0.0, 1.0, 7.0)),
        Field("when", "weekday"),
    ),
)
ENCODER, READER = Encoder(SCHEMA), RowReader(SCHEMA.columns, 100)

TEXTS = st.sampled_from([*WORDS, "42.0", "007.0", "-0", "-0.0", "0.0", "7", "b", "False"]) | st.text(
    max_size=2
)
INTEGERS = st.sampled_from([0, 1, 7, 42, -7, 100000])
FLOATS = st.sampled_from([0.0, -0.0, 1.0, 42.0, 0.5, 1e-7, 4.5, 2.5, 1e5, float(2**70), 1e300, -1e300])
KINDS = {
    "id": [TEXTS, INTEGERS, FLOATS, st.booleans()],
    "quantity": [INTEGERS, FLOATS, st.floats(-50, 50), st.sampled_from(["", "NA", "2.5", "1e3"])],
    "list": [st.lists(TEXTS, max_size=5).map("|".join), st.lists(TEXTS, max_size=5), INTEGERS],
    "time": [
        st.integers(0, 2 * 10**12),
        st.sampled_from(["", "2024-02-29T23:59:59", "2024-03-01 01:00:00+02:00", "1700000000"]),
    ],
}


@st.composite
def tables(draw, mixed):
    """Raw values by column. Unless `mixed`, each column has one type, as in a file."""
    size, table = draw(st.integers(1, 4)), {}
    for column in SCHEMA.columns:
        kinds = KINDS[column.kind]
        values = st.one_of(kinds) if mixed else draw(st.sampled_from(kinds))
        table[column.name] = draw(st.lists(values | st.none(), min_size=size, max_size=size))
    return table


def rows_of(table):
    return [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]


def assert_same(found, expected):
    assert found.keys() == expected.keys() == {"ids", "numbers"}
    for name, array in found.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert array.flags.c_contiguous


def through_predict(body):
    _, rows, _ = READER.read_predict(body)
    return ENCODER.encode_batch(Batch(len(rows), list(zip(*rows, strict=True)))).inputs


@settings(max_examples=150)
@given(tables(mixed=False))
def test_row_wise_and_column_wise_encoding_are_equal(table):
    expected = ENCODER.encode_frame(conform(pl.DataFrame(table), SCHEMA.columns))
    assert_same(ENCODER.encode_rows(rows_of(table)), expected)
    assert_same(through_predict(json.dumps({"rows": rows_of(table)}).encode()), expected)


@settings(max_examples=100)
@given(tables(mixed=True), st.sets(st.sampled_from([column.name for column in SCHEMA.columns]), max_size=6))
def test_a_ranking_request_encodes_like_its_rows_and_like_its_journal_record(table, shared):
    context = {name: table[name][0] for name in shared}
    items = {name: values for name, values in table.items() if name not in shared}
    rows = [context | row for row in rows_of(items)]
    body = json.dumps({"context": context, "items": items}).encode()
    expected = ENCODER.encode_rows(rows)
    batch = READER.read_rank(body)[1]
    assert_same(ENCODER.encode_batch(batch).inputs, expected)
    assert_same(ENCODER.encode_batch(join_batches([batch, batch])).inputs, ENCODER.encode_rows(rows * 2))

    names = [column.name for column in SCHEMA.columns]
    record = journal.batch("r", dict(zip(names, READER.read_rank(body)[2], strict=True)), [0] * len(rows))
    assert_same(ENCODER.encode_frame(journal.rows_in([record], SCHEMA.columns)[1]), expected)


ROW = {"user": "a", "pruned": 1, "price": 2.5, "tags": "42|x", "item": 7, "count": None, "when": 90_000}


def test_a_row_gets_the_table_rows_that_the_schema_describes():
    inputs = ENCODER.encode_rows([ROW])
    starts = np.array(SCHEMA.offsets)[[0, 1, 3, 3, 3, 4, 5, 6, 7]]
    assert (inputs["ids"][0] - starts).tolist() == [4, 2, 3, 0, 1, 2, 0, 0, 5]
    assert inputs["numbers"].tolist() == [[2.5]]


def test_unseen_and_missing_values_are_counted_by_field():
    rows = [ROW, ROW | {"user": None, "tags": "", "price": None, "when": None}, ROW | {"user": "new"}]
    assert ENCODER.count_misses(ENCODER.encode_batch(batch_of_rows(SCHEMA.columns, rows)).codes) == {
        "price": (0, 1, 0),
        "user": (1, 1, 0),
        "tags": (2, 1, 0),
        "when (hour)": (0, 1, 0),
        "when (weekday)": (0, 1, 0),
        "item": (3, 0, 0),
        "count": (0, 3, 0),
    }


def test_a_pruned_column_is_still_required():
    with pytest.raises(InputError, match="Row 1 lacks the column 'pruned'"):
        ENCODER.encode_rows([ROW, {name: value for name, value in ROW.items() if name != "pruned"}])
