"""A ranker's schema, fitted to the training rows alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.schema import UNKNOWN_ID, Column, Field, Schema
from secateur_core.settings.loop import DAY

LEAST_RETURNS = 0.5
"""Ids seen once get rows if each would be expected back this often in another log of the same length."""
MAX_LIST_WIDTH = 64

_QUANTILE_ROWS = 200_000


def fit_schema(
    train: pl.LazyFrame, columns: Sequence[Column], parent: Schema | None = None, *, fine: bool = False
) -> Schema:
    """A child keeps its `parent`'s buckets, and a row for each rare id that the parent knows.

    `fine` buckets suit a model that learns from scores, which have none of the noise of clicks.
    """
    known = {field.name: field for field in parent.fields} if parent else {}
    rows = train.select(pl.len()).collect().item()
    fields = tuple(
        field
        for column in columns
        for field in _fit(
            train.select(value=pl.nth(_index(train, column))), column, rows, known.get(column.name), fine
        )
    )
    if not fields:
        raise InputError("No column is left to learn from: the log needs an id, a quantity or a list.")
    return Schema(tuple(columns), fields)


def _index(frame: pl.LazyFrame, column: Column) -> int:
    # By position, since polars reads a name such as "^a$" or "*" as a pattern.
    return frame.collect_schema().names().index(column.name)


def _fit(values: pl.LazyFrame, column: Column, rows: int, known: Field | None, fine: bool) -> Iterator[Field]:
    value = pl.col("value")
    if column.kind == "id":
        yield Field(column.name, "id", _vocabulary(values, known))
    elif column.kind == "list":
        lists = values.select(value.str.split(column.separator))
        lengths = lists.gather_every(1 + rows // _QUANTILE_ROWS).select(value.list.len().quantile(0.999))
        width = int(np.clip(lengths.collect().item() or 1, 1, MAX_LIST_WIDTH))
        parts = lists.select(value.list.head(width)).explode("value").filter(value != "")
        yield Field(column.name, "list", _vocabulary(parts, known), width=width)
    elif known and known.kind == "bucket":
        yield known
    elif column.kind == "quantity":
        sample = values.gather_every(1 + rows // _QUANTILE_ROWS).filter(value.is_finite()).collect()
        yield Field(column.name, "bucket", edges=_edges(sample["value"].to_numpy(), rows, fine))
    else:
        # A cycle that the log has not been round twice would only name the period in which a row fell.
        span = values.select(value.max() - value.min()).collect().item() or 0
        if span >= 2 * DAY:
            yield Field(column.name, "hour")
        if span >= 14 * DAY:
            yield Field(column.name, "weekday")


def _vocabulary(values: pl.LazyFrame, known: Field | None) -> tuple[str, ...]:
    counts = values.filter(pl.col("value") != UNKNOWN_ID).group_by("value").len().collect(engine="streaming")
    once, twice = (int((counts["len"] == count).sum()) for count in (1, 2))
    is_known = pl.col("value").is_in(pl.Series(known.vocabulary if known else [], dtype=pl.String).implode())
    # Good and Turing's estimate of those returns is 2 × twice / once.
    kept = counts if 2 * twice >= LEAST_RETURNS * once else counts.filter((pl.col("len") > 1) | is_known)
    return tuple(kept.sort("len", "value", descending=[True, False])["value"].to_list())


def _edges(sample: np.ndarray, rows: int, fine: bool) -> tuple[float, ...]:
    """Buckets of equal count, more of them for a longer log. A value at an edge falls in the upper one."""
    if not len(sample):
        return ()
    buckets = int(np.clip(rows ** (1 / 3) / 2, 8, 128)) * (4 if fine else 1)
    distinct = np.unique(sample)
    firsts = np.arange(1, len(distinct))
    if len(distinct) > buckets:
        tops = np.unique(np.quantile(sample, np.linspace(0, 1, buckets + 1)[1:-1], method="lower"))
        firsts = np.searchsorted(distinct, tops[tops < distinct[-1]]) + 1
    # A module's numbers have been through float32, and an edge between two values allows for that rounding.
    return tuple(((distinct[firsts - 1] + distinct[firsts]) / 2 if fine else distinct[firsts]).tolist())
