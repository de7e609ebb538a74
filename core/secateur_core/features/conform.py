"""Whole raw columns in the types that the encoder reads, by the rules of `values`.

Each kind has a vectorised path for its plain spellings. Whatever that path does not take goes through the
row-wise rule, once for each distinct value, so the two cannot disagree on an odd one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features import values
from secateur_core.features.schema import Column

_PLAIN_ISO = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,6})?"
_OFFSET = r"[+-][01][0-9](:?[0-5][0-9])?$"


def is_frame(rows: object) -> bool:
    return isinstance(rows, pl.DataFrame | pl.LazyFrame) or (
        hasattr(rows, "iloc") and hasattr(rows, "columns")
    )


def as_polars(frame: Any) -> pl.DataFrame:
    """A polars frame, lazy or not, or a pandas one."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    # Through lists, since polars needs pyarrow for every pandas column that numpy does not hold as numbers.
    return pl.DataFrame(
        [
            pl.Series(str(name), cells.to_numpy(), nan_to_null=True)
            if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
            else pl.Series(str(name), _objects(cells), strict=False)
            for name, cells in frame.items()
        ]
    )


def _objects(cells: Any) -> list[Any]:
    objects = cells.astype(object).where(cells.notna(), None).tolist()
    return [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in objects]


def conform(frame: pl.DataFrame, columns: Sequence[Column]) -> pl.DataFrame:
    """Ids become String ("" where missing), lists String joined by their separator, quantities and times
    (Unix seconds) Float64, and vectors arrays of Float32 (NaN where missing). Other columns are left as they
    are. Conforming twice changes nothing."""
    missing = [column.name for column in columns if column.name not in frame.columns]
    if missing:
        raise InputError(f"The rows lack the column {', '.join(map(repr, missing))}.")
    return frame.with_columns(conform_series(frame[column.name], column) for column in columns)


def conform_series(series: pl.Series, column: Column) -> pl.Series:
    if series.dtype.is_nested() and not (column.kind in ("list", "vector") and series.dtype != pl.Struct):
        raise InputError(f"Column {column.name!r} needs one {column.kind} a row, and holds {series.dtype}.")
    if series.dtype == pl.Binary:
        series = series.bin.encode("hex")
    elif series.dtype in (pl.Categorical, pl.Enum, pl.Decimal, pl.Null, pl.Time):
        series = series.cast(pl.String)
    elif series.dtype == pl.Duration:
        series = series.dt.total_microseconds() / 1e6
    read = {"id": _ids, "list": _lists, "quantity": _quantities, "time": _times, "vector": _vectors}
    return read[column.kind](series, column).alias(series.name)


def _patch(done: pl.Series, raw: pl.Series, odd: pl.Series, read: Callable[[object], object]) -> pl.Series:
    """`done`, with the odd rows read one distinct value at a time."""
    odd = odd.fill_null(False) & raw.is_not_null()
    if not odd.any():
        return done
    leftovers = raw.filter(odd)
    distinct = leftovers.unique(maintain_order=True)
    answers = pl.Series([read(value) for value in distinct.to_list()], dtype=done.dtype)
    return done.clone().scatter(odd.arg_true(), leftovers.replace_strict(distinct, answers))


def _ids(series: pl.Series, column: Column) -> pl.Series:
    if series.dtype.is_float():
        whole = series.cast(pl.Int64, strict=False)
        odd = whole.is_null() | (series != series.floor())
        text = _patch(whole.cast(pl.String), series, odd, partial(values.read_id, column))
    elif series.dtype == pl.String:
        text = series
        if text.str.ends_with(".0").any():
            text = text.str.replace(values.WHOLE_NUMBER, "${1}")
        if text.is_in(list(values.BOOLEANS)).any():
            text = text.replace(values.BOOLEANS)
    else:
        text = series.cast(pl.String)
    return text.fill_null("")


def _lists(series: pl.Series, column: Column) -> pl.Series:
    separator = column.separator
    if series.dtype.is_nested():
        lists = series.arr.to_list() if series.dtype == pl.Array else series
        lengths = lists.list.len().fill_null(0).to_numpy()
        parts = conform_series(lists.filter(lengths > 0).explode(), Column(column.name, "id"))
        rows = pl.DataFrame({"row": np.repeat(np.arange(len(lists)), lengths), "part": parts})
        joined = rows.group_by("row").agg(pl.col("part").str.join(separator)).sort("row")
        series = pl.repeat("", len(lists), eager=True).scatter(joined["row"], joined["part"])
    text = _ids(series, column)
    if column.loose or column.padding:
        piece = pl.element().str.strip_chars(values.WRAPPING if column.loose else "")
        kept = piece.filter(~piece.is_in(["", column.padding]))
        text = text.str.split(separator).list.eval(kept).list.join(separator)
    odd = (
        text.str.contains_any([".0", separator * 2, *values.BOOLEANS])
        | text.str.starts_with(separator)
        | text.str.ends_with(separator)
    )
    return _patch(text, text, odd, lambda value: separator.join(values.read_list(column, value)))


def _vectors(series: pl.Series, column: Column) -> pl.Series:
    if series.dtype == pl.Array(pl.Float32, column.width) and not series.has_nulls():
        return pl.Series(series.to_numpy().clip(-values.LARGEST, values.LARGEST))
    lists = as_lists(series)
    whole = (lists.list.len() == column.width).fill_null(False)
    for cell in lists.filter(~whole).drop_nulls().unique(maintain_order=True).to_list():
        values.read_vector(column, cell)
    matrix = np.full((len(series), column.width), np.nan, np.float32)
    parts = conform_series(lists.filter(whole).explode(empty_as_null=False), Column(column.name, "quantity"))
    matrix[whole.to_numpy()] = parts.to_numpy().reshape(-1, column.width)
    return pl.Series(matrix, dtype=pl.Array(pl.Float32, column.width))


def as_lists(vectors: pl.Series) -> pl.Series:
    if vectors.dtype.is_nested():
        return vectors.arr.to_list() if vectors.dtype == pl.Array else vectors
    return vectors.cast(pl.String).str.extract_all(values.NUMBER_IN_A_VECTOR)


def _quantities(series: pl.Series, column: Column) -> pl.Series:
    if series.dtype.is_temporal():
        return _times(series, column)
    numbers = series.cast(pl.Float64, strict=False)
    numbers = _patch(numbers, series, numbers.is_null(), partial(values.read_quantity, column))
    return numbers.fill_nan(None).clip(-values.LARGEST, values.LARGEST)


def _times(series: pl.Series, column: Column) -> pl.Series:
    if series.dtype.is_temporal():
        return _seconds(series)
    read = partial(values.read_time, column)
    if column.time_format or series.dtype == pl.Boolean:
        nothing = pl.repeat(None, len(series), dtype=pl.Float64, eager=True)
        return _patch(nothing, series, series.is_not_null(), read)
    numbers = series.cast(pl.Float64, strict=False).to_numpy()
    if column.dated:
        serial = (values.SERIAL_DAYS[0] <= numbers) & (numbers <= values.SERIAL_DAYS[1])
        numbers = np.where(serial, np.round((numbers.clip(0, 1e6) - values.SERIAL_1970) * 86_400), numbers)
    sizes = np.abs(numbers)
    units = np.select(
        [sizes >= size for size, _ in values.TIME_UNITS], [u for _, u in values.TIME_UNITS], 1.0
    )
    seconds = pl.Series(np.where(sizes < values.TIME_LIMIT, numbers / units, np.nan), nan_to_null=True)
    if series.dtype == pl.String and seconds.null_count() > series.null_count():
        seconds = seconds.fill_null(_plain_iso(series))
    return _patch(seconds, series, seconds.is_null(), read)


def _plain_iso(series: pl.Series) -> pl.Series:
    text = pl.first()
    spaced = text.str.replace("T", " ", literal=True).str.strip_suffix("Z")
    parse = partial(spaced.str.to_datetime, time_unit="us", time_zone="UTC", strict=False, cache=False)
    moments = (
        pl.when(text.str.contains(_PLAIN_ISO + "Z?$"))
        .then(parse("%Y-%m-%d %H:%M:%S%.f"))
        .when(text.str.contains(_PLAIN_ISO + _OFFSET))
        .then(parse("%Y-%m-%d %H:%M:%S%.f%#z"))
    )
    return _seconds(series.to_frame().select(moments).to_series())


def _seconds(moments: pl.Series) -> pl.Series:
    # Polars divides by multiplying with the reciprocal, which can differ from Python in the last bit.
    return pl.Series(moments.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6, nan_to_null=True)
