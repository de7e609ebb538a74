"""Whether a log tells its weekdays apart, or only the particular days that fell on them."""

import numpy as np
import polars as pl
from msgspec.structs import replace
from scipy.special import fdtrc

from secateur_core.features.schema import Schema
from secateur_core.logs.splits import LABEL, WEIGHT
from secateur_core.settings.loop import DAY

_WEEK, _ALPHA = 7, 0.001
_MOST_DISPERSION = 4
"""Days may vary this many times as much as their rows explain, before that can pass for weekdays."""


def without_chance_weekdays(schema: Schema, rows: pl.LazyFrame) -> Schema:
    """Three storms on Tuesdays are thousands of rows, and still no evidence about the next Tuesday."""
    fields = (
        field for field in schema.fields if field.kind != "weekday" or _weekday_tells(rows, field.column)
    )
    return replace(schema, fields=tuple(fields))


def _weekday_tells(rows: pl.LazyFrame, column: str) -> bool:
    rate = (pl.col(LABEL) * pl.col(WEIGHT)).sum() / pl.sum(WEIGHT)
    day = (pl.selectors.by_name(column).as_expr() // DAY).alias("__day__")
    days = (
        rows.select(day, LABEL, WEIGHT)
        .group_by("__day__")
        .agg(rate=rate, rows=pl.len())
        .drop_nulls()
        .drop_nans()
        .collect()
    )
    weekdays, rates, counts = (days[name].to_numpy() for name in ("__day__", "rate", "rows"))
    weekdays = np.unique(weekdays % _WEEK, return_inverse=True)[1]
    groups, mean = int(weekdays.max(initial=0)) + 1, np.average(rates, weights=counts)
    if not 1 < groups < len(rates):
        return True
    usual = (np.bincount(weekdays, counts * rates) / np.bincount(weekdays, counts))[weekdays]
    between, within = (
        counts @ (usual - mean) ** 2 / (groups - 1),
        counts @ (rates - usual) ** 2 / (len(rates) - groups),
    )
    if within <= _MOST_DISPERSION * mean * (1 - mean):
        return True
    return bool(fdtrc(groups - 1, len(rates) - groups, between / within) < _ALPHA)
