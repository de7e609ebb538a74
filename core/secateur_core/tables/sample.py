"""A sample of a whole table, in one pass and in bounded memory."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from secateur_core.conform import conform_series
from secateur_core.schema import Column
from secateur_core.values import NO_NUMBER

SAMPLE_ROWS = 100_000


def own_random(purpose: str, seed: int = 0) -> np.random.Generator:
    """A log that was itself made up from this seed must not meet the same draws again."""
    return np.random.default_rng([seed, *purpose.encode()])


def take_sample(batches: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, int]:
    """Rows drawn evenly from all batches, in their order, and how many rows there were.

    One row in a million can show that a column is not constant, or not numeric. The first such row of each
    column is always in the sample.
    """
    random = own_random("sample")
    sample, draws, rows = pl.DataFrame(), np.empty(0), 0
    witness = _Witness()
    for batch in batches:
        rows += batch.height
        new = random.random(batch.height)
        new[witness.find(batch)] = 0
        draws = np.concatenate([draws, new])
        limit = np.partition(draws, SAMPLE_ROWS)[SAMPLE_ROWS] if len(draws) > SAMPLE_ROWS else 1
        kept = draws < limit
        fresh = batch.filter(kept[sample.height :])
        sample = _stack(sample.filter(kept[: sample.height]), fresh) if sample.width else fresh
        draws = draws[kept]
    return sample, rows


def _stack(top: pl.DataFrame, bottom: pl.DataFrame) -> pl.DataFrame:
    """Files can store one column in different types. Those are compared as text."""
    differing = [name for name, dtype in top.schema.items() if dtype != bottom.schema[name]]

    def as_text(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(
            conform_series(frame[name], Column(name, "list" if frame[name].dtype.is_nested() else "id"))
            for name in differing
        )

    both = pl.concat([as_text(top), as_text(bottom)])
    # Filtered text still points into its batch's buffers, and would keep every batch in memory.
    return pl.read_ipc(both.write_ipc(None).getvalue())


class _Witness:
    def __init__(self) -> None:
        self._first: dict[str, object] = {}
        self._varied: set[str] = set()
        self._wordy: set[str] = set()

    def find(self, batch: pl.DataFrame) -> list[int]:
        rows = []
        for series in batch.iter_columns():
            name = series.name
            if name not in self._varied and not series.dtype.is_nested():
                text = conform_series(series, Column(name, "id"))
                differs = text != self._first.setdefault(name, text[0])
                if differs.any():
                    self._varied.add(name)
                    rows += [0, differs.arg_true()[0]]
            if name not in self._wordy and series.dtype == pl.String:
                suspects = (series.cast(pl.Float64, strict=False).is_null() & series.is_not_null()).arg_true()
                cells = series.gather(suspects).str.strip_chars().str.to_lowercase()
                found = suspects.filter(~cells.is_in(list(NO_NUMBER)) & cells.str.contains(r"[^-+0-9.,]"))
                if len(found):
                    self._wordy.add(name)
                    rows.append(found[0])
        return rows
