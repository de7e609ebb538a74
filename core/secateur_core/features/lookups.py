"""Plain values to rows of the table, for a few rows at a time. The loops over values all run in C.

A lookup yields codes: a row of the table, shifted left past flags that say why the value fell back, and
whether a list was too long.
"""

import re
import struct
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from secateur_core.features.schema import FALLBACK, PADDING, End, Field

FLAG_BITS, UNSEEN, NULL, CUT = 3, 1, 2, 4

# Seconds in a step, steps in the cycle, and the step that 1970-01-01, a Thursday, falls on.
_CYCLES = {"hour": (3600, 24, 0), "weekday": (86400, 7, 3)}
_looks_numeric = re.compile(r"-?[0-9]{1,4000}(\.[0-9]+)?(e-[0-9]+)?").fullmatch

Lookup = Callable[[Sequence[Sequence[Any]], int], np.ndarray]
"""From a column for each of some fields, and their length, to codes of the shape (slots, rows)."""


class Placed(NamedTuple):
    """A field, with where it reads and writes."""

    field: Field
    column: int
    offset: int
    slot: int

    def code(self, row: int, flag: int = 0) -> int:
        return (self.offset + row) << FLAG_BITS | flag


def id_codes(placed: Placed) -> dict[object, int]:
    """The code of each id under every spelling that `read_id` takes to it, so that none has to be called."""
    vocabulary, first = placed.field.vocabulary, placed.code(placed.field.first_row)
    step = 1 << FLAG_BITS
    codes: dict[object, int] = dict(zip(vocabulary, range(first, 2**31, step), strict=False))
    for word in filter(_looks_numeric, vocabulary):
        if word.lstrip("-").isdigit():
            if str(number := int(word)) == word:
                # A whole float finds the integer's entry, since the two are equal.
                codes[number] = codes[word + ".0"] = codes[word]
        elif repr(fraction := float(word)) == word and not fraction.is_integer():
            codes[fraction] = codes[word]
    for word in ("true", "false"):
        if word in codes:
            codes[word.title()] = codes[word.upper()] = codes[word]
    codes[None] = codes[""] = codes.get("", placed.code(FALLBACK)) | NULL
    return codes


def cycle_steps(kind: str, seconds: np.ndarray) -> np.ndarray:
    step, steps, shift = _CYCLES[kind]
    return (seconds // step + shift).astype(np.int64) % steps


def floats(columns: Sequence[Sequence[Any]], size: int) -> np.ndarray:
    """None becomes NaN."""
    if type(columns[0]) is np.ndarray and all(type(column) is np.ndarray for column in columns):
        return np.array(columns)
    return np.fromiter(chain.from_iterable(columns), np.float64, len(columns) * size).reshape(-1, size)


def id_lookup(fields: Sequence[Placed], codes: Sequence[dict[object, int]]) -> Lookup:
    getters = [known.get for known in codes]
    misses = [repeat(placed.code(FALLBACK, UNSEEN)) for placed in fields]

    def look_up(columns: Sequence[Sequence[Any]], size: int) -> np.ndarray:
        found = chain.from_iterable(map(map, getters, columns, misses))
        return np.ndarray((len(fields), size), np.int32, struct.pack(f"{len(fields) * size}i", *found))

    return look_up


def list_lookup(placed: Placed, codes: dict[object, int], newest: End) -> Lookup:
    width, miss, padding = placed.field.width, repeat(placed.code(FALLBACK, UNSEEN)), placed.code(PADDING)
    tails = [[padding] * (width - length) for length in range(width + 1)]
    tails[0][0] |= NULL
    window = slice(width) if newest == "first" else slice(-width, None)

    def look_up(columns: Sequence[Sequence[Any]], size: int) -> np.ndarray:
        found: list[int] = []
        for parts in columns[0]:
            found += map(codes.get, kept := parts[window], miss)
            found += tails[len(kept)]
            if len(parts) > width:
                found[-width] |= CUT
        return np.array(found, np.int32).reshape(size, width).T

    return look_up


def bucket_lookup(fields: Sequence[Placed]) -> Lookup:
    # One search among the edges of all the fields serves them all. NaN sorts last, into a place of its own.
    merged = np.array([*sorted({edge for placed in fields for edge in placed.field.edges}), np.nan])
    table = np.empty((len(fields), len(merged) + 1), np.int32)
    for codes, placed in zip(table, fields, strict=True):
        buckets = np.searchsorted(placed.field.edges, merged[:-1], side="right")
        codes[:-1] = placed.code(placed.field.first_row) + (np.append(0, buckets) << FLAG_BITS)
        codes[-1] = placed.code(FALLBACK, NULL)
    starts = np.arange(0, table.size, table.shape[1])[:, None]
    return lambda columns, size: table.take(merged.searchsorted(floats(columns, size), "right") + starts)


def cycle_lookup(placed: Placed) -> Lookup:
    def look_up(columns: Sequence[Sequence[Any]], size: int) -> np.ndarray:
        seconds = floats(columns, size)
        missing = np.isnan(seconds)
        seconds[missing] = 0
        codes = placed.code(placed.field.first_row) + (cycle_steps(placed.field.kind, seconds) << FLAG_BITS)
        codes[missing] = placed.code(FALLBACK, NULL)
        return codes

    return look_up
