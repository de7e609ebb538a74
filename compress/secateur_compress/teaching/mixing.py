"""Rows to ask teachers about.

On its own training rows a model shows what it memorised. Rows whose values are swapped with those of other
rows show how it generalises, which is what a child has to learn.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from secateur_compress.parents.parent import MADE_UP_ID
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import UNKNOWN_ID, Column, Schema, row_values
from secateur_core.logs.raw import raw_name
from secateur_core.logs.splits import LOGGED

SWAP_CHANCE = 0.15
_MOST_COLD_CHANCE = 0.8
_MADE_UP_CHANCE, _MADE_UP_ROWS = 0.01, 0.1
"""For each column, and at most for all of them together."""
_CHUNK_CELLS, _CHUNK_ROWS = 4_000_000, 131_072


class Mixer:
    def __init__(self, real: pl.DataFrame, valid: pl.DataFrame, schema: Schema) -> None:
        """An id that `schema` lacks is cold. Those come from `valid`, as often and together as there."""
        self._real, self._valid, self._columns = real, valid, schema.columns
        encoder = Encoder(schema)
        self._cold = encoder.unseen_rows(valid)
        self._donors = np.flatnonzero(np.any([np.zeros(len(valid), bool), *self._cold.values()], 0))
        usual = encoder.unseen_rows(real.gather_every(1 + len(real) // _CHUNK_ROWS))
        self._lacking = {
            name: max(cold.mean() - usual[name].mean(), 0) / max(1 - usual[name].mean(), 1e-9) / cold.mean()
            for name, cold in self._cold.items()
            if cold.any()
        }
        """The share of each column's cold ids that the real rows do not show."""

    def chunks(self, mixed: int, random: np.random.Generator) -> Iterator[pl.DataFrame]:
        """Each real row once, and `mixed` others, in random order."""
        order = random.permutation(len(self._real) + mixed)
        size = min(_CHUNK_ROWS, _CHUNK_CELLS // (self._real.width + row_values(self._columns) // 4))
        # The mixed rows make up for the real ones too.
        donated = len(self._donors) / len(self._valid) * len(order) / max(mixed, 1)
        for start in range(0, len(order), size):
            drawn = order[start : start + size]
            yield self._chunk(drawn % len(self._real), drawn >= len(self._real), donated, random)

    def _chunk(
        self, sources: np.ndarray, is_mixed: np.ndarray, donated: float, random: np.random.Generator
    ) -> pl.DataFrame:
        real, size = self._real, len(sources)
        rows = {name: real[name].gather(sources) for name in set(real.columns) - self._mixed_names()}
        # Values that change together come from one other row, and so stay as consistent as they can be.
        partners, any_made_up = random.integers(len(real), size=size), np.zeros(size, bool)
        donors = random.choice(self._donors if len(self._donors) else [0], size)
        chills = np.where(is_mixed, random.random(size, np.float32), np.inf)
        for column in self._columns:
            draws = np.where(is_mixed, random.random(size, np.float32), 0.5)
            picks = np.where(draws < SWAP_CHANCE, partners, sources)
            if lacking := self._lacking.get(column.name):
                chilled = self._cold[column.name][donors] & (
                    chills < min(donated * lacking, _MOST_COLD_CHANCE)
                )
                picks[chilled] = len(real) + donors[chilled]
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
