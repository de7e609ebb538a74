"""Whether whole numbers are counts or codes. Names and shapes hint, and the clicks decide."""

from typing import Literal

import numpy as np
import polars as pl

from secateur_core.logs.names import ID_WORDS, QUANTITY_WORDS, words

Nature = Literal["count", "code", "either"]

_CODE_WORDS = {"type", "category", "cat", "class", "kind", "status", "version", "country", "region", "city"}
_FEW_VALUES, _BANDS = 30, 12
_CLEAR = 3.0
"""In standard errors."""


def nature_of(numbers: pl.Series, labels: np.ndarray) -> Nature:
    """`numbers` are in the order of the log."""
    name = words(numbers.name)
    rows = pl.DataFrame({"value": numbers, "label": labels}).drop_nulls()
    by_value = rows.group_by("value").agg(pl.len(), pl.col("label").mean()).sort("value")
    values, counts, rates = (by_value[column].to_numpy().astype(float) for column in by_value.columns)
    named = bool(name & QUANTITY_WORDS)
    numbers_the_rows = len(values) == rows.height and rows["value"].is_sorted()
    if len(values) < 3 or (not named and (name & (ID_WORDS | _CODE_WORDS) or numbers_the_rows)):
        return "code"
    variance = labels.mean() * (1 - labels.mean())
    trend = _has_trend(counts, rates, variance)
    if len(values) <= _FEW_VALUES:
        # So few values get a bucket each, which makes a count of them cost nothing but a wrong name.
        smooth = trend and (values[-1] > len(values) or _is_shaped_as_a_count(values, counts, numbers))
        return "count" if named or (smooth and not _zigzags(counts, rates, variance)) else "code"
    if _jumps(counts, rates, variance):
        return "either" if named or trend else "code"
    if named or _is_shaped_as_a_count(values, counts, numbers):
        return "count"
    if not trend:
        return "code"
    # Values that keep coming back may also say something through their pairs with other columns.
    return "either" if np.average(counts, weights=counts) >= 20 and _is_dense(values) else "count"


def _is_dense(values: np.ndarray) -> bool:
    return len(values) >= 0.9 * (np.ptp(values) + 1)


def _is_shaped_as_a_count(values: np.ndarray, counts: np.ndarray, numbers: pl.Series) -> bool:
    """Counts start near zero and thin out. Codes given out by popularity do too, but leave no gaps."""
    ranks = pl.Series(counts).rank().to_numpy()
    thins_out = np.ptp(ranks) > 0 and np.corrcoef(np.arange(len(ranks)), ranks)[0, 1] < -0.5
    return bool(values[0] <= 1 and thins_out and (not _is_dense(values) or numbers.has_nulls()))


def _has_trend(counts: np.ndarray, rates: np.ndarray, variance: float) -> bool:
    """Whether a value's neighbours foretell its clicks. Alternate values make two halves that share none."""
    if len(counts) <= _FEW_VALUES:
        excess = counts @ (rates - np.average(rates, weights=counts)) ** 2 / variance - (len(counts) - 1)
        return bool(excess > 2 * _CLEAR * np.sqrt(2 * len(counts)))
    # No value weighs much, or one popular code would pass for a trend.
    weights = np.minimum(counts, np.quantile(counts, 0.75))
    halves = np.arange(len(counts)) % 2
    excess = weights * (rates - (np.bincount(halves, weights * rates) / np.bincount(halves, weights))[halves])
    cells = np.arange(len(counts)) * _BANDS // len(counts) * 2 + halves
    sums = np.bincount(cells, excess) / np.sqrt(np.bincount(cells, weights**2))
    noise = np.sum(excess**2) / np.sum(weights**2)
    return bool(sums[::2] @ sums[1::2] > 1.5 * _CLEAR * noise * np.sqrt(_BANDS))


def _steps(counts: np.ndarray, rates: np.ndarray, variance: float) -> np.ndarray:
    """The change in the click rate from each common value to the next, in standard errors."""
    common = counts * variance >= 2.5
    counts, rates = counts[common], rates[common]
    return np.diff(rates) / np.sqrt(variance * (1 / counts[1:] + 1 / counts[:-1]))


def _jumps(counts: np.ndarray, rates: np.ndarray, variance: float) -> bool:
    """Between neighbouring counts the rate moves by chance alone, which puts this median near 0.45."""
    steps = _steps(counts, rates, variance)
    if len(steps) < _FEW_VALUES:
        return _zigzags(counts, rates, variance)
    return bool(np.median(steps**2) >= 1.5)


def _zigzags(counts: np.ndarray, rates: np.ndarray, variance: float) -> bool:
    """A count's effect rises, falls, or turns once."""
    steps = _steps(counts, rates, variance)
    return int(np.count_nonzero(np.diff(np.sign(steps[np.abs(steps) > _CLEAR])))) >= 2
