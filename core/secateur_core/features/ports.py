"""Raw values as the inputs of a team's own ONNX graph, which reads columns and not rows of our table."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from secateur_core.features.schema import Column, Port
from secateur_core.features.values import read_id

MISSING_INTEGER = -1


def feed_ports(
    ports: Sequence[Port], columns: Sequence[Column], values_of: Callable[[str], Any]
) -> dict[str, np.ndarray]:
    """`values_of` gives a column's values by its name: a request's plain ones, or conformed ones."""
    named = {column.name: column for column in columns}
    feed = {}
    for port in ports:
        parts = [as_dtype(named[name], values_of(name), np.dtype(port.dtype)) for name in port.columns]
        feed[port.name] = parts[0] if port.flat else np.stack(parts, 1)
    return feed


def as_dtype(column: Column, values: Any, dtype: np.dtype) -> np.ndarray:
    """A missing value, or an id that is no number, is NaN for floats and −1 for integers."""
    if column.kind in ("quantity", "time", "vector"):
        numbers = np.asarray(values, np.float64)
        if dtype.kind != "f":
            numbers = np.nan_to_num(numbers, nan=MISSING_INTEGER * (dtype.kind != "b"))
        with np.errstate(invalid="ignore", over="ignore"):
            return numbers.astype(dtype)
    texts = {
        value: column.separator.join(value) if isinstance(value, tuple) else read_id(column, value)
        for value in set(values)
    }
    cells = texts if dtype.kind == "O" else {value: _number(text, dtype) for value, text in texts.items()}
    return np.fromiter(map(cells.__getitem__, values), dtype, len(values))


def _number(text: str, dtype: np.dtype) -> float:
    digits = {"true": "1", "false": "0"}.get(text, text)
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        return dtype.type(float(digits) if dtype.kind == "f" else int(digits))
    return {"f": math.nan, "b": False}.get(dtype.kind, MISSING_INTEGER)
