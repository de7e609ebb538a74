"""Quantities far outside all that a model was trained on, such as prices that begin to come in cents."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from secateur_core.logs.splits import Splits

_SAMPLE_ROWS = 200_000
_TAIL, _TOO_LARGE, _TOO_SMALL = 0.002, 5, 10
_RARELY_MISSING = 0.01


class UsualValues(NamedTuple):
    """Bounds on the size of a value that is not 0."""

    least: float
    most: float
    may_be_missing: bool


def usual_values(splits: Splits) -> dict[str, UsualValues]:
    if not (names := [column.name for column in splits.columns if column.kind == "quantity"]):
        return {}
    count = splits.train.select(pl.len()).collect().item()
    sample = (
        splits.train.select(pl.selectors.by_name(names)).gather_every(1 + count // _SAMPLE_ROWS).collect()
    )
    found = {}
    for values in sample:
        sizes = values.filter(values != 0).abs()
        least, most = (
            sizes.quantile(_TAIL, "lower") or 0.0,
            sizes.quantile(1 - _TAIL, "higher") or float("inf"),
        )
        missing = values.null_count() > _RARELY_MISSING * len(values)
        found[values.name] = UsualValues(least / _TOO_SMALL, most * _TOO_LARGE, missing)
    return found


def oddest_column(rows: pl.DataFrame, usual: Mapping[str, UsualValues]) -> pl.Series:
    """Whether each row is odd in the column that has the most odd values. It has that column's name."""
    odd = [
        (~rows[name].abs().is_between(least, most) & (rows[name] != 0)).fill_null(not may_be_missing)
        for name, (least, most, may_be_missing) in usual.items()
    ]
    return max(odd, key=pl.Series.sum, default=pl.repeat(False, rows.height, eager=True))
