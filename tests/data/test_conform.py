"""A whole column means what its values mean one by one."""

from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id, read_list, read_quantity, read_time

READERS = {
    "id": read_id,
    "list": lambda column, value: "|".join(read_list(column, value)),
    "quantity": read_quantity,
    "time": read_time,
}
COLUMNS = [*(Column("x", kind) for kind in READERS), Column("x", "time", time_format="%y%m%d%H")]
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-9.5))])
MOMENTS = st.datetimes(datetime(1975, 1, 1), datetime(2060, 1, 1), timezones=ZONES)
ODD = [
    "",
    " ",
    "NA",
    "True",
    "a|FALSE",
    "tRue",
    "inf",
    "-Infinity",
    "nan",
    "1e400",
    "1e5",
    "007",
    "42.0",
    "-0.0",
    " 7 ",
    "1_0",
    "a||1.0|",
    "1.0\n",
]
ODD_TIMES = ["2026-02-30T00:00:00", "2026-01-01T23:59:60", "2026-01-01 24:00:00", "2026-01-01T00:00:00+02Z"]
CELLS = {
    "booleans": (pl.Boolean, st.booleans()),
    "integers": (pl.Int64, st.integers(-(2**63), 2**63 - 1)),
    "huge integers": (pl.Int128, st.integers(-(2**127), 2**127 - 1)),
    "floats": (pl.Float64, st.floats()),
    "short floats": (pl.Float32, st.floats(width=32)),
    "numbers as text": (pl.String, (st.floats() | st.integers()).map(str) | st.sampled_from(ODD)),
    "text": (pl.String, st.text("01.-|e a", max_size=6) | st.sampled_from(ODD_TIMES)),
    "ISO": (pl.String, MOMENTS.map(datetime.isoformat) | MOMENTS.map(str)),
    "YYMMDDHH": (pl.String, MOMENTS.map(lambda moment: moment.strftime("%y%m%d%H"))),
}


def one_by_one(column, cells):
    try:
        return [READERS[column.kind](column, cell) for cell in cells]
    except InputError:
        return None


@pytest.mark.parametrize("kind", CELLS)
@given(data=st.data())
def test_columns_and_values_agree(kind, data):
    dtype, strategy = CELLS[kind]
    cells = data.draw(st.lists(st.none() | strategy, max_size=5))
    series = pl.Series("x", cells, dtype)
    for column in COLUMNS:
        expected = one_by_one(column, cells)
        if expected is None:
            with pytest.raises(InputError, match="'x'"):
                conform_series(series, column)
        else:
            assert conform_series(series, column).to_list() == expected


@pytest.mark.parametrize("column", COLUMNS, ids=str)
@given(moments=st.lists(MOMENTS, max_size=5))
def test_conforming_twice_changes_nothing(column, moments):
    cells = [moment.strftime(column.time_format or "%s.0") for moment in moments]
    once = conform_series(pl.Series("x", [*cells, None], pl.String), column)
    assert conform_series(once, column).equals(once)


@given(st.lists(st.none() | st.lists(st.none() | st.text("1.0|", max_size=4), max_size=3), max_size=4))
def test_arrays_agree_with_their_values(cells):
    column = Column("x", "list")
    assert conform_series(pl.Series("x", cells, pl.List(pl.String)), column).to_list() == one_by_one(
        column, cells
    )


def test_values_have_their_documented_meanings():
    column = Column("x", "id")
    assert [read_id(column, value) for value in (42, "42", 42.0, "42.0", "007", None)] == [
        *["42"] * 4,
        "007",
        "",
    ]
    assert [read_quantity(column, value) for value in (10**400, "-inf", "NA", True)] == [3e38, -3e38, None, 1]
    assert {read_id(column, value) for value in (True, "true", "True", "TRUE")} == {"true"}
    times = (1767225600, "1767225600000", "2026-01-01", "2026-01-01T01:00+01:00")
    assert {read_time(column, value) for value in times} == {1767225600}
