"""Deciding from a sample whether a column holds ids, quantities, times or lists."""

from datetime import datetime

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.names import words
from secateur_core.logs.numbers import filled
from secateur_core.settings.data import DataSettings

_ID_WORDS = {"id", "ids", "uid", "uuid", "key", "code", "hash", "zip", "sku", "user", "item"}
_QUANTITY_WORDS = {"count", "cnt", "num", "n", "total", "price", "amount", "age", "duration", "cents"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "epoch"}
_DECORATED_NUMBER = r"^[\W]{0,3}[0-9,]+[.,][0-9]+ ?[^0-9]{0,4}$"
_YEARS_1995_TO_2050 = (7.9e8, 2.53e9)
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y")
_NAMED_DAYS = ("%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_WRITTEN_TIMES = tuple(day + clock for day in _DAYS + _NAMED_DAYS for clock in _CLOCKS)
_DIGIT_TIMES = {8: ("%y%m%d%H", "%Y%m%d"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}


def infer_column(series: pl.Series, labels: np.ndarray, settings: DataSettings) -> Column:
    """`series` is a sample in the order of the log."""
    name = series.name
    if series.dtype.is_nested():
        return Column(name, "list", settings.list_separator)
    if series.dtype in (pl.Date, pl.Datetime):
        return Column(name, "time")
    text = conform_series(series, Column(name, "id"))
    cells = filled(text).str.strip_chars()
    if cells.is_empty():
        return Column(name, "id")
    if text.str.contains(settings.list_separator, literal=True).mean() >= 0.01:  # type: ignore[operator]
        return Column(name, "list", settings.list_separator)
    if "id" in words(name):
        return Column(name, "id")
    numbers = cells.cast(pl.Float64, strict=False)
    if (time := _as_time(cells, settings)) and (numbers.has_nulls() or _acts_as_time(cells, time)):
        return time
    # A stray word among fractions is a fault to report. Among whole numbers it shows that they are ids.
    fractions = (numbers.is_finite() & (numbers != numbers.floor())).sum()
    if fractions > 10 * numbers.null_count() and not cells.str.contains(r"^-?0[0-9]").any():
        return Column(name, "quantity")
    if numbers.has_nulls() and cells.n_unique() > 100 and cells.str.contains(_DECORATED_NUMBER).all():
        raise InputError(
            f"Column {name!r} seems to hold quantities, but {cells.filter(numbers.is_null())[0]!r} is not a "
            "plain number. Write it as one, or make the column an id in data.columns."
        )
    if cells.str.contains(r"^(0|-?[1-9][0-9]{0,14})(\.0+)?$").all():
        quantity = Column(name, "quantity")
        if _is_count(conform_series(text, quantity), labels):
            return quantity
    return Column(name, "id")


def time_column(series: pl.Series, settings: DataSettings) -> Column:
    """A column that is known to hold times. If no spelling fits, reading it names the cell at fault."""
    if series.dtype.is_temporal():
        return Column(series.name, "time")
    cells = filled(conform_series(series, Column(series.name, "id"))).str.strip_chars()
    found = None if cells.is_empty() else _as_time(cells, settings, known=True)
    return found or Column(series.name, "time", time_format=settings.time_format)


def _as_time(cells: pl.Series, settings: DataSettings, *, known: bool = False) -> Column | None:
    name, first = cells.name, cells[0]
    if settings.time_format and _fits(cells, settings.time_format):
        return Column(name, "time", time_format=settings.time_format)
    patterns = _DIGIT_TIMES.get(len(first), ()) if first.isdigit() else _WRITTEN_TIMES
    fitting = [pattern for pattern in patterns if _fits(cells, pattern)]
    if len(fitting) > 1 and (known or not first.isdigit() or words(name) & _TIME_WORDS):
        raise InputError(
            f"The times in column {name!r}, such as {first!r}, could be {' or '.join(fitting)}. "
            "Set data.time_format to the right one in secateur.yaml."
        )
    if len(fitting) == 1:
        return Column(name, "time", time_format=fitting[0])
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        is_iso = cells.str.contains(r"^[0-9]{4}-[01][0-9]-[0-3][0-9]([T ][0-9]|$)").mean() >= 0.99  # type: ignore[operator]
        return Column(name, "time") if is_iso else None
    if not numbers.is_between(_YEARS_1995_TO_2050[0], _YEARS_1995_TO_2050[1] * 1e9).all():
        return None
    seconds = conform_series(numbers, Column(name, "time"))
    return Column(name, "time") if seconds.is_between(*_YEARS_1995_TO_2050).all() else None


def _fits(cells: pl.Series, pattern: str) -> bool:
    def fits(cell: str) -> bool:
        try:
            year = datetime.strptime(cell, pattern).year
        except ValueError:
            return False
        return not cell.isdigit() or (1995 <= year <= 2050 and len(cell) == len(cells[0]))

    if not fits(cells[0]):
        return False
    # One cell for each day is enough to tell the day from the month.
    days = cells.filter(cells.str.head(10).is_first_distinct())
    return all(map(fits, days))


def _acts_as_time(cells: pl.Series, column: Column) -> bool:
    """Digits that could be a time could be an id too. A time is named so, rises, or fills a few years."""
    if words(column.name) & _TIME_WORDS:
        return True
    if words(column.name) & (_ID_WORDS | _QUANTITY_WORDS):
        return False
    seconds = conform_series(cells, column).to_numpy()
    span, distinct = np.ptp(seconds), len(np.unique(seconds))
    if column.time_format:
        return distinct >= 12 and span < 3e8
    # Numbered rows and ids fill their range without gaps.
    return max(3600, 1.01 * distinct) < span < 3e8 and (is_rising(seconds) or distinct > len(seconds) / 2)


def is_named_as_id(name: str) -> bool:
    return bool(words(name) & _ID_WORDS)


def is_rising(seconds: np.ndarray) -> bool:
    return bool(np.mean(np.diff(seconds) >= 0) > 0.99)


def _is_count(numbers: pl.Series, labels: np.ndarray) -> bool:
    """Whole numbers are ids, unless named or shaped like counts, with a smooth effect on clicks."""
    name = words(numbers.name)
    rows = pl.DataFrame({"value": numbers, "label": labels}).drop_nulls()
    by_value = rows.group_by("value").agg(pl.len(), pl.col("label").mean()).sort("value")
    values, counts, rates = (by_value[column].to_numpy().astype(float) for column in by_value.columns)
    if len(values) < 3:
        return False
    if not name & _QUANTITY_WORDS:
        # Counts start near zero and thin out. Codes given out by popularity do too, but leave no gaps.
        ranks = by_value["len"].rank().to_numpy()
        thins_out = np.ptp(ranks) > 0 and np.corrcoef(np.arange(len(ranks)), ranks)[0, 1] < -0.5
        has_gaps = len(values) < 0.9 * (np.ptp(values) + 1) or numbers.has_nulls()
        if name & _ID_WORDS or not (values[0] <= 1 and thins_out and has_gaps):
            return False
    mean = labels.mean()
    common = counts * min(mean, 1 - mean) >= 3
    counts, rates = counts[common], rates[common]
    # Between neighbouring counts the click rate moves by chance alone, which puts this median near 0.45.
    jumps = np.diff(rates) ** 2 / (mean * (1 - mean) * (1 / counts[1:] + 1 / counts[:-1]))
    return len(jumps) < 30 or bool(np.median(jumps) < 1.5)
