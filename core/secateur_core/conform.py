"""Whole raw columns in the types that the encoder reads, by the rules of `values`."""

from collections.abc import Sequence

import polars as pl

from secateur_core.errors import InputError
from secateur_core.schema import Column
from secateur_core.values import WHOLE_NUMBER, read_id, read_list, read_quantity, read_time


def conform(frame: pl.DataFrame, columns: Sequence[Column]) -> pl.DataFrame:
    """Ids become String ("" where missing), lists String joined by their separator, and quantities and
    times (Unix seconds) Float64. Other columns are left as they are. Conforming twice changes nothing."""
    missing = [column.name for column in columns if column.name not in frame.columns]
    if missing:
        raise InputError(f"The rows lack the column {', '.join(map(repr, missing))}.")
    return frame.with_columns(_conform(frame[column.name], column) for column in columns)


def _conform(series: pl.Series, column: Column) -> pl.Series:
    if column.kind == "id" and (series.dtype == pl.String or series.dtype.is_integer()):
        return series.cast(pl.String).str.replace(WHOLE_NUMBER, "${1}").fill_null("")
    if column.kind in ("quantity", "time") and series.dtype == pl.Float64:
        return series.fill_nan(None)
    read = {
        "id": read_id,
        "list": lambda column, value: column.separator.join(read_list(column, value)),
        "quantity": read_quantity,
        "time": read_time,
    }[column.kind]
    dtype = pl.String if column.kind in ("id", "list") else pl.Float64
    return pl.Series(series.name, [read(column, value) for value in series.to_list()], dtype)
