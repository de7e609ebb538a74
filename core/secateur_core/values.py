"""What one raw value means. `conform` applies the same rules to whole columns."""

import math
import re
from datetime import UTC, datetime

from secateur_core.errors import InputError
from secateur_core.schema import Column

WHOLE_NUMBER = r"^(0|-?[1-9][0-9]*)\.0$"
MILLISECONDS_FROM = 1e11
_whole_number = re.compile(WHOLE_NUMBER).fullmatch


def _refuse(column: Column, value: object, wanted: str) -> InputError:
    return InputError(f"Column {column.name!r} needs {wanted}, and got {repr(value)[:60]}.")


def read_id(column: Column, value: object) -> str:
    """An id as text: 42, "42" and 42.0 are one id, and a missing value is the empty id."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return value[:-2] if value.endswith(".0") and _whole_number(value) else value
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, int):
        return str(value)
    if value is None:
        return ""
    raise _refuse(column, value, "an id")


def read_list(column: Column, value: object) -> list[str]:
    """The ids in an array, or in text joined by the column's separator."""
    parts = value if isinstance(value, list) else [value]
    pieces = (piece for part in parts for piece in read_id(column, part).split(column.separator))
    return [read_id(column, piece) for piece in pieces if piece]


def read_quantity(column: Column, value: object) -> float | None:
    if value is None or value == "":
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise _refuse(column, value, "a number") from None
    return None if math.isnan(number) else number


def read_time(column: Column, value: object) -> float | None:
    """Unix seconds. A time without a zone is UTC."""
    text = read_id(column, value)
    if not text:
        return None
    try:
        if column.time_format:
            moment = datetime.strptime(text, column.time_format)
        elif text.replace(".", "", 1).isdigit():
            return float(text) / (1000 if float(text) >= MILLISECONDS_FROM else 1)
        else:
            moment = datetime.fromisoformat(text)
    except ValueError:
        raise _refuse(column, value, "a time") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
