"""What one raw value means. `conform` applies the same rules to whole columns."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from secateur_core.errors import InputError
from secateur_core.features.schema import Column

WHOLE_NUMBER = r"^(0|-?[1-9][0-9]*)\.0$"
BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
"""How pandas and spreadsheets write what a request sends as `true` and `false`."""
NO_NUMBER = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"})
"""How exports spell a missing quantity or time, in lower case. In an id column these are ids."""
LARGEST = 3e38
"""Quantities are clipped to this, so that infinity and huge numbers still fit a float32."""
TIME_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))
"""From which size a Unix time is in nano-, micro- and milliseconds, and how many of them make a second."""
TIME_LIMIT = 1e20
SERIAL_DAYS, SERIAL_1970 = (20_000, 80_000), 25_569
"""A spreadsheet counts days from 1899-12-30. These are 1954 to 2119."""
WRAPPING = "[](){}'\" \t\r\n"
NUMBER_IN_A_VECTOR = r"[^\[\](){}\s,;|^'\"]+"

_whole_number = re.compile(WHOLE_NUMBER).fullmatch
_numbers_in = re.compile(NUMBER_IN_A_VECTOR).findall


def _refuse(column: Column, value: object, wanted: str) -> InputError:
    return InputError(f"Column {column.name!r} needs {wanted}, and got {repr(value)[:60]}.")


def read_id(column: Column, value: object) -> str:
    """An id as text: 42, "42" and 42.0 are one id, and a missing value is the empty id."""
    if isinstance(value, str):
        return value[:-2] if value.endswith(".0") and _whole_number(value) else BOOLEANS.get(value, value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if value is None:
        return ""
    raise _refuse(column, value, "an id")


def read_list(column: Column, value: object) -> list[str]:
    """The ids in an array, or in text joined by the column's separator."""
    parts = value if isinstance(value, list) else [value]
    pieces = (piece for part in parts for piece in read_id(column, part).split(column.separator))
    if column.loose:
        pieces = (piece.strip(WRAPPING) for piece in pieces)
    return [text for piece in pieces if piece and (text := read_id(column, piece)) != column.padding]


def read_vector(column: Column, value: object) -> np.ndarray:
    """From an array, or from text that spells one. A missing value, or a missing vector's, is NaN."""
    parts = _numbers_in(value) if isinstance(value, str) else value
    parts = parts.tolist() if isinstance(parts, np.ndarray) else parts
    if not isinstance(parts, list | tuple):
        parts = [parts]
    if len(parts) == column.width:
        with suppress(TypeError, ValueError, OverflowError):
            if (numbers := np.array(parts, np.float64)).ndim == 1:
                return numbers.clip(-LARGEST, LARGEST).astype(np.float32)
        return np.array([read_quantity(column, part) for part in parts], np.float32)
    if len(parts) > 1 or (parts and str(parts[0]).lower() not in NO_NUMBER):
        raise InputError(f"Column {column.name!r} needs {column.width} numbers a row, and got {len(parts)}.")
    return np.full(column.width, np.nan, np.float32)


def read_quantity(column: Column, value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except OverflowError:
        return LARGEST if value > 0 else -LARGEST  # type: ignore[operator]
    except (TypeError, ValueError):
        if value is None or (isinstance(value, str) and value.strip().lower() in NO_NUMBER):
            return None
        raise _refuse(column, value, "a number") from None
    if -LARGEST <= number <= LARGEST:
        return number
    return None if math.isnan(number) else math.copysign(LARGEST, number)


def read_time(column: Column, value: object) -> float | None:
    """Unix seconds, from the column's own pattern, Unix time or ISO 8601. A time without a zone is UTC."""
    if isinstance(value, list | dict):
        raise _refuse(column, value, "a time")
    text = read_id(column, value).strip()
    if text.lower() in NO_NUMBER:
        return None
    if column.time_format:
        # Unix seconds can fit a pattern of digits too, but only as a year long past.
        with suppress(ValueError, OverflowError):
            if (seconds := _seconds(datetime.strptime(text, column.time_format))) >= 0 or not text.isdigit():
                return seconds
        if text.isdigit() and len(text) == len("YYMMDDHH"):
            raise _refuse(column, value, f"a time written as {column.time_format}")
    with suppress(ValueError):
        if column.dated and SERIAL_DAYS[0] <= float(text) <= SERIAL_DAYS[1]:
            return float(round((float(text) - SERIAL_1970) * 86_400))
        if abs(number := float(text)) < TIME_LIMIT:
            return number / next((unit for size, unit in TIME_UNITS if abs(number) >= size), 1.0)
    try:
        return _seconds(datetime.fromisoformat(text.removesuffix(" UTC")))
    except (ValueError, OverflowError):
        raise _refuse(column, value, "a time") from None


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
