"""Chosen cells of MessagePack columns as polars series, without a Python object for any of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import polars as pl

from secateur_core.compiling import compiled, inlined

NULL, TEXT, INTEGER, FLOAT, OTHER, _ARRAY, _MAP = range(7)
"""OTHER is a boolean, a nested value, an integer from 2**63 on, or text that holds a zero byte."""
_SIZE_BITS = 28

_SIZES = np.zeros(256, np.int64)
"""Of a value, where its first byte tells."""
_SIZES[:0x80] = _SIZES[0xC0:0xC4] = _SIZES[0xE0:] = 1
_SIZES[0xA0:0xC0] = np.arange(1, 33)
_SIZES[0xCB:0xD4] = 9, 2, 3, 5, 9, 2, 3, 5, 9


@inlined
def _byte(data: np.ndarray, at: int) -> int:
    """An unsigned index is not checked for counting from the end."""
    return np.int64(data[np.uint64(at)])  # type: ignore[return-value]


@inlined
def _number(data: np.ndarray, at: int, size: int) -> int:
    number = 0
    for index in range(at, at + size):
        number = (number << 8) | _byte(data, index)
    return number


@inlined
def _token(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """The kind; a number's bits, or a length; and where its header ends."""
    first = _byte(data, at)
    if first < 0x80:
        return INTEGER, first, at + 1
    if first < 0xA0:
        return _MAP if first < 0x90 else _ARRAY, first & 15, at + 1
    if first < 0xC0:
        return TEXT, first & 31, at + 1
    if first >= 0xE0:
        return INTEGER, first - 256, at + 1
    if first < 0xCB:
        return NULL if first == 0xC0 else OTHER, 0, at + 1
    if first == 0xCB:
        return FLOAT, _number(data, at + 1, 8), at + 9
    if first < 0xD4:
        size = 1 << (first & 3)
        number, unused = _number(data, at + 1, size), 64 - 8 * size
        if first >= 0xD0:
            return INTEGER, (number << unused) >> unused, at + 1 + size
        return INTEGER if number >= 0 else OTHER, number, at + 1 + size
    size = 1 << (first - 0xD9) if first < 0xDC else 2 << (first & 1)
    return (
        TEXT if first < 0xDC else _ARRAY if first < 0xDE else _MAP,
        _number(data, at + 1, size),
        at + 1 + size,
    )


@inlined
def _skip(data: np.ndarray, at: int, count: int) -> int:
    while count:
        count -= 1
        size = _SIZES[_byte(data, at)]
        if size:
            at += size
        else:
            kind, number, at = _token(data, at)
            if kind == TEXT:
                at += number
            else:
                count += number * (1 + kind - _ARRAY)
    return at


@inlined
def _copy(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> bool:
    """Returns whether there was a zero byte."""
    has_zero, index = False, 0
    while index < size:
        target[np.uint64(at + index)] = byte = source[np.uint64(start + index)]
        has_zero, index = has_zero | (byte == 0), index + 1
    return has_zero


@compiled
def _read(
    data: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    targets: np.ndarray,
    kinds: np.ndarray,
    numbers: np.ndarray,
    heap: np.ndarray,
    base: int,
) -> int:
    at = used = 0
    for record in range(len(starts)):
        _, width, at = _token(data, at if starts[record] < 0 else starts[record])
        first, last = bounds[record], bounds[record + 1]
        for column in range(width):
            target = targets[column]
            if target < 0:
                at = _skip(data, at, 1)
                continue
            kind, length, inside = _token(data, at)
            at, length = (inside, length) if kind == _ARRAY else (at, 1)
            passed = number = 0
            for pick in range(first, last):
                row = rows[pick] if length > 1 else 0
                if row >= length:
                    break
                if row >= passed:
                    begin = _skip(data, at, row - passed)
                    kind, number, at = _token(data, begin)
                    passed = row + 1
                    if kind == TEXT and not _copy(data, at, number, heap, used):
                        at, used, number = at + number, used + number, (base + used) << _SIZE_BITS | number
                    elif kind == TEXT or kind >= OTHER:
                        kind, at = OTHER, _skip(data, begin, 1)
                        _copy(data, begin, at - begin, heap, used)
                        used, number = used + at - begin, (base + used) << _SIZE_BITS | at - begin
                kinds[target, places[pick]], numbers[target, places[pick]] = kind, number
            at = _skip(data, at, length - passed)
    return used


@compiled
def _texts(kinds: np.ndarray, numbers: np.ndarray, heap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The text of each cell and a zero byte, column after column; and where each column starts."""
    (width, height), mask = kinds.shape, (1 << _SIZE_BITS) - 1
    edges = np.zeros(width + 1, np.int64)
    for column in range(width):
        size = height
        for row in range(height):
            size += (numbers[column, row] & mask) * (kinds[column, row] == TEXT)
        edges[column + 1] = edges[column] + size
    text, ends = np.zeros(edges[-1], np.uint8), edges[:-1].copy()
    # The heap is in the order of the rows, so a few of those at a time stay in the cache.
    for first in range(0, height, 128):
        for column in range(width):
            at = ends[column]
            for row in range(first, min(first + 128, height)):
                number = numbers[column, row] * (kinds[column, row] == TEXT)
                _copy(heap, number >> _SIZE_BITS, number & mask, text, at)
                at += (number & mask) + 1
            ends[column] = at
    return text, edges


class Cells:
    """A table that is filled from records of `pack_columns`, and then read. Cells begin as NULL."""

    def __init__(self, width: int, height: int) -> None:
        self.kinds = np.zeros((width, height), np.uint8)
        self._numbers = np.zeros((width, height), np.int64)
        self._heaps = [np.empty(0, np.uint8)]

    def read(
        self,
        data: bytes | memoryview,
        starts: np.ndarray,
        bounds: np.ndarray,
        rows: np.ndarray,
        places: np.ndarray,
        targets: np.ndarray,
    ) -> None:
        """Record i starts at `starts[i]`, or for −1 after the last, and has the picks between two `bounds`.

        A pick copies the record's row in `rows`, which do not fall, to the table's row in `places`.
        `targets` has the table's column for each of the record's, or −1.
        """
        heap, base = np.empty(len(data), np.uint8), sum(map(len, self._heaps))
        arrays = (np.array(each, np.int64) for each in (starts, bounds, rows, places, targets))
        used = _read(np.frombuffer(data, np.uint8), *arrays, self.kinds, self._numbers, heap, base)
        self._heaps.append(heap[:used].copy())

    @cached_property
    def _heap(self) -> np.ndarray:
        return np.concatenate(self._heaps)

    @cached_property
    def _texts(self) -> tuple[np.ndarray, np.ndarray]:
        return _texts(self.kinds, self._numbers, self._heap)

    def texts(self, column: int) -> pl.Series:
        """Empty where a cell is no TEXT."""
        if not self.kinds.shape[1]:
            return pl.Series(dtype=pl.String)
        text, edges = self._texts
        joined = pl.Series([text[edges[column] : edges[column + 1] - 1].tobytes()]).cast(pl.String)
        return joined.str.split("\0").explode(empty_as_null=False)

    def series(self, column: int, kind: int) -> pl.Series:
        """The column's cells of one kind, and null for the others."""
        kinds, numbers = self.kinds[column], self._numbers[column]
        values = (
            self.texts(column)
            if kind == TEXT
            else pl.Series(numbers.view(np.float64) if kind == FLOAT else numbers)
        )
        present = kinds == kind
        return values if present.all() else values.zip_with(pl.Series(present), values.clear(1))

    def others(self, column: int) -> Iterator[tuple[int, Any]]:
        """The rows and values of the column's cells that are OTHER."""
        for row in np.flatnonzero(self.kinds[column] == OTHER).tolist():
            start, size = divmod(int(self._numbers[column, row]), 1 << _SIZE_BITS)
            yield row, msgspec.msgpack.decode(self._heap[start : start + size].data)
