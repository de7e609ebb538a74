"""A parent's schema, fitted to the training rows alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.settings.loop import DAY

LEAST_RETURNS = 0.5
"""Ids seen once get rows if each would be expected back this often in another log of the same length."""
MAX_LIST_WIDTH = 64

_QUANTILE_ROWS = 200_000


def fit_schema(train: pl.LazyFrame, columns: Sequence[Column]) -> Schema:
    rows = train.select(pl.len()).collect().item()
    fields = tuple(
        field
        for column in columns
        for field in _fit(train.select(value=pl.nth(_index(train, column))), column, rows)
    )
    if not fields:
        raise InputError("No column is left to learn from: the log needs an id, a quantity or a list.")
    return Schema(tuple(columns), fields)


def _index(frame: pl.LazyFrame, column: Column) -> int:
    # By position, since polars reads a name such as "^a$" or "*" as a pattern.
    return frame.collect_schema().names().index(column.name)


def _fit(values: pl.LazyFrame, column: Column, rows: int) -> Iterator[Field]:
    value = pl.col("value")
    if column.kind == "id":
        yield Field(column.name, "id", _vocabulary(values))
    elif column.kind == "list":
        lists = values.select(value.str.split(column.separator))
        lengths = lists.gather_every(1 + rows // _QUANTILE_ROWS).select(value.list.len().quantile(0.999))
        width = int(np.clip(lengths.collect().item() or 1, 1, MAX_LIST_WIDTH))
        parts = lists.select(value.list.head(width)).explode("value").filter(value != "")
        yield Field(column.name, "list", _vocabulary(parts), width=width)
    elif column.kind == "quantity":
        sample = values.gather_every(1 + rows // _QUANTILE_ROWS).filter(value.is_finite()).collect()
        yield Field(column.name, "bucket", edges=_edges(sample["value"].to_numpy(), rows))
    else:
        # A cycle that the log has not been round twice would only name the period in which a row fell.
        span = values.select(value.max() - value.min()).collect().item() or 0
        if span >= 2 * DAY:
            yield Field(column.name, "hour")
        if span >= 14 * DAY:
            yield Field(column.name, "weekday")


def _vocabulary(values: pl.LazyFrame) -> tuple[str, ...]:
    counts = values.group_by("value").len().collect(engine="streaming")
    once, twice = (int((counts["len"] == count).sum()) for count in (1, 2))
    # Good and Turing's estimate of those returns is 2 × twice / once.
    kept = counts if 2 * twice >= LEAST_RETURNS * once else counts.filter(pl.col("len") > 1)
    return tuple(kept.sort("len", "value", descending=[True, False])["value"].to_list())


def _edges(sample: np.ndarray, rows: int) -> tuple[float, ...]:
    """Buckets of equal count, more of them for a longer log. A value at an edge falls in the upper one."""
    if not len(sample):
        return ()
    buckets = int(np.clip(rows ** (1 / 3) / 2, 8, 128))
    distinct = np.unique(sample)
    if len(distinct) <= buckets:
        return tuple(distinct[1:].tolist())
    tops = np.unique(np.quantile(sample, np.linspace(0, 1, buckets + 1)[1:-1], method="lower"))
    return tuple(distinct[np.searchsorted(distinct, tops[tops < distinct[-1]]) + 1].tolist())
