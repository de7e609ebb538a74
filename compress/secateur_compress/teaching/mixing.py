"""Rows to ask teachers about.

On its own training rows a model shows what it memorised. Rows whose values are swapped with those of other
rows show how it generalises, which is what a child has to learn.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from secateur_compress.parents.parent import MADE_UP_ID
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import FALLBACK, IDS, UNKNOWN_ID, Column, Schema
from secateur_core.logs.raw import raw_name
from secateur_core.logs.splits import LOGGED

SWAP_CHANCE = 0.15
_MOST_COLD_CHANCE = 0.5
_MADE_UP_CHANCE, _MADE_UP_ROWS = 0.01, 0.1
"""For each column, and at most for all of them together."""
_CHUNK_CELLS, _CHUNK_ROWS = 4_000_000, 131_072


class Mixer:
    def __init__(self, real: pl.DataFrame, valid: pl.DataFrame, schema: Schema) -> None:
        """An id that `schema` lacks is cold. Those are taken from `valid`, as often as they occur there."""
        self._real, self._valid, self._columns = real, valid, schema.columns
        ids, slot = Encoder(schema).encode_frame(valid)[IDS], 0
        self._cold: dict[str, np.ndarray] = {}
        for field, start in zip(schema.fields, schema.offsets, strict=False):
            if field.kind in ("id", "list"):
                self._cold[field.column] = (
                    (ids[:, slot : slot + field.width] == start + FALLBACK).any(1).nonzero()[0]
                )
            slot += field.width

    def chunks(self, mixed: int, random: np.random.Generator) -> Iterator[pl.DataFrame]:
        """Each real row once, and `mixed` others, in random order."""
        order = random.permutation(len(self._real) + mixed)
        size = min(_CHUNK_ROWS, _CHUNK_CELLS // self._real.width)
        for start in range(0, len(order), size):
            drawn = order[start : start + size]
            yield self._chunk(drawn % len(self._real), drawn >= len(self._real), random)

    def _chunk(self, sources: np.ndarray, is_mixed: np.ndarray, random: np.random.Generator) -> pl.DataFrame:
        real, size = self._real, len(sources)
        rows = {name: real[name].gather(sources) for name in set(real.columns) - self._mixed_names()}
        # Values that change together come from one other row, and so stay as consistent as they can be.
        partners = random.integers(len(real), size=size)
        any_made_up = np.zeros(size, bool)
        for column in self._columns:
            draws = np.where(is_mixed, random.random(size, np.float32), 0.5)
            picks = np.where(draws < SWAP_CHANCE, partners, sources)
            cold = self._cold.get(column.name, np.empty(0, int))
            chance = min(len(cold) / len(self._valid), _MOST_COLD_CHANCE)
            chilled = (is_mixed & (random.random(size, np.float32) < chance)).nonzero()[0]
            donors = random.choice(cold, len(chilled))
            picks[chilled] = len(real) + donors
            for name in {column.name, raw_name(column.name)} & set(real.columns):
                rows[name] = pl.concat([real[name], self._valid[name]], rechunk=False).gather(picks)
            # So that a column with no cold ids yet has a trained fallback too.
            made_up = draws > 1 - min(_MADE_UP_CHANCE, _MADE_UP_ROWS / len(self._columns))
            rows[column.name] = _with_unknown(rows[column.name], column, made_up)
            any_made_up |= made_up
        if LOGGED in rows:
            rows[LOGGED] = rows[LOGGED].scatter(is_mixed.nonzero()[0], None)
        return pl.DataFrame({name: rows[name] for name in real.columns} | {MADE_UP_ID: any_made_up})

    def _mixed_names(self) -> set[str]:
        return {name for column in self._columns for name in (column.name, raw_name(column.name))}


def _with_unknown(values: pl.Series, column: Column, where: np.ndarray) -> pl.Series:
    unknown = pl.Series([UNKNOWN_ID if column.kind in ("id", "list") else None], dtype=values.dtype)
    return unknown.zip_with(pl.Series(where), values)
