"""Columns as the user's own code would read them, carried beside the conformed ones."""

from collections.abc import Iterable, Mapping

import polars as pl

from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.files.table import Table
from secateur_core.logs.numbers import NumberReader, filled

RawTypes = Mapping[str, pl.DataType]
"""By the name of a column."""

_PREFIX = "__raw__"
_TRIED = (pl.Int64(), pl.Float64(), pl.Boolean())


def raw_name(name: str) -> str:
    return _PREFIX + name


def raw_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """The carried columns alone, under the names that they have in the log."""
    return frame.select(pl.selectors.starts_with(_PREFIX)).rename(lambda name: name.removeprefix(_PREFIX))


def without_raw(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.drop(pl.selectors.starts_with(_PREFIX))


def raw_types(table: Table, names: Iterable[str], decimal: str | None) -> dict[str, pl.DataType]:
    """A stored type is kept. A column of a text file gets the narrowest type that holds all its cells."""
    names, numbers = list(names), NumberReader(decimal)
    stored: dict[str, pl.DataType] = {}
    possible = {name: list(_TRIED) for name in names}
    for _, batch, is_typed in table.batches(names):
        if is_typed:
            stored = dict(batch.schema) | stored
            continue
        stored = {name: dtype for name, dtype in batch.schema.items() if dtype.is_nested()} | stored
        possible |= {name: [] for name in stored}
        for series in numbers.plain(batch, [name for name in names if possible[name]]).iter_columns():
            cells = filled(series) if possible[series.name] else series
            possible[series.name] = [
                dtype for dtype in possible[series.name] if not as_raw(cells, dtype).has_nulls()
            ]
    return {name: stored.get(name) or next(iter(possible[name]), pl.String()) for name in names}


def as_raw(series: pl.Series, dtype: pl.DataType) -> pl.Series:
    if series.dtype == pl.String and dtype == pl.Boolean:
        words = conform_series(series, Column(series.name, "id"))
        return words.replace_strict({"true": True, "false": False}, default=None, return_dtype=dtype)
    if series.dtype == pl.String and dtype.is_numeric():
        series = series.str.strip_chars()
    return series.cast(dtype, strict=False)
