"""Whether a column holds times, and how it spells them."""

from datetime import datetime

import msgspec
import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.features.values import SERIAL_DAYS
from secateur_core.logs.names import ID_WORDS, QUANTITY_WORDS, words
from secateur_core.logs.numbers import filled
from secateur_core.settings.data import DataSettings

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "hour", "at", "epoch"}
_YEARS_1995_TO_2050 = (7.9e8, 2.53e9)
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y")
_NAMED_DAYS = ("%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_WRITTEN_TIMES = tuple(day + clock for day in _DAYS + _NAMED_DAYS for clock in _CLOCKS)
_DIGIT_TIMES = {8: ("%y%m%d%H", "%Y%m%d"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_SERIAL_1995_TO_2050 = (34_700, 54_800)


def inferred_time(series: pl.Series, settings: DataSettings) -> Column | None:
    if series.dtype in (pl.Date, pl.Datetime):
        return Column(series.name, "time", dated=True)
    if series.dtype.is_nested() or "id" in words(series.name) or (cells := _cells(series)).is_empty():
        return None
    time = _as_time(cells, settings)
    if time and (cells.cast(pl.Float64, strict=False).has_nulls() or _acts_as_time(cells, time)):
        return time
    return None


def time_column(series: pl.Series, settings: DataSettings) -> Column:
    """A column that is known to hold times. If no spelling fits, reading it names the cell at fault."""
    if series.dtype.is_temporal():
        return Column(series.name, "time", dated=series.dtype != pl.Duration)
    found = None if (cells := _cells(series)).is_empty() else _as_time(cells, settings, known=True)
    return found or Column(series.name, "time", time_format=settings.time_format)


def _cells(series: pl.Series) -> pl.Series:
    return filled(conform_series(series, Column(series.name, "id"))).str.strip_chars()


def _as_time(cells: pl.Series, settings: DataSettings, *, known: bool = False) -> Column | None:
    name, first, plain = cells.name, cells[0], Column(cells.name, "time", dated=True)
    if settings.time_format and _fits(cells, settings.time_format):
        return msgspec.structs.replace(plain, time_format=settings.time_format)
    patterns = _DIGIT_TIMES.get(len(first), ()) if first.isdigit() else _WRITTEN_TIMES
    fitting = [pattern for pattern in patterns if _fits(cells, pattern)]
    if len(fitting) > 1 and (known or not first.isdigit() or words(name) & _TIME_WORDS):
        raise InputError(
            f"The times in column {name!r}, such as {first!r}, could be {' or '.join(fitting)}. "
            "Set data.time_format to the right one in secateur.yaml."
        )
    if len(fitting) == 1:
        return msgspec.structs.replace(plain, time_format=fitting[0])
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        is_iso = cells.str.contains(r"^[0-9]{4}-[01][0-9]-[0-3][0-9]([T ][0-9]|$)").mean() >= 0.99  # type: ignore[operator]
        return plain if is_iso else None
    if numbers.is_between(*SERIAL_DAYS).all():
        # A date of birth may lie further back. Whole numbers are more often counts than days.
        recent, fractions = (
            numbers.is_between(*_SERIAL_1995_TO_2050).all(),
            (numbers != numbers.floor()).any(),
        )
        named = words(name) & (_TIME_WORDS if recent else {"date"})
        return (
            plain if named or (recent and (known or (fractions and is_rising(numbers.to_numpy())))) else None
        )
    if not numbers.is_between(_YEARS_1995_TO_2050[0], _YEARS_1995_TO_2050[1] * 1e9).all():
        return None
    seconds = conform_series(numbers, plain)
    return plain if seconds.is_between(*_YEARS_1995_TO_2050).all() else None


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
    if words(column.name) & (ID_WORDS | QUANTITY_WORDS):
        return False
    seconds = conform_series(cells, column).to_numpy()
    span, distinct = np.ptp(seconds), len(np.unique(seconds))
    if column.time_format:
        return distinct >= 12 and span < 3e8
    # Numbered rows and ids fill their range without gaps.
    return max(3600, 1.01 * distinct) < span < 3e8 and (is_rising(seconds) or distinct > len(seconds) / 2)


def is_rising(seconds: np.ndarray) -> bool:
    return bool(np.mean(np.diff(seconds) >= 0) > 0.99)
