"""A sample of a whole table, in one pass and in bounded memory."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.features.values import NO_NUMBER

SAMPLE_ROWS = 100_000
_SAMPLE_BYTES, _FEWEST_ROWS = 400 << 20, 20_000


def own_random(purpose: str, seed: int = 0) -> np.random.Generator:
    """A log that was itself made up from this seed must not meet the same draws again."""
    return np.random.default_rng([seed, *purpose.encode()])


def copy_of_rows(batch: pl.DataFrame, wanted: np.ndarray) -> pl.DataFrame:
    """Filtered text would still point into its batch's buffers, and keep all of that in memory."""
    return pl.read_ipc(batch.filter(wanted).write_ipc(None).getvalue())


def take_sample(batches: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, int]:
    """Rows drawn evenly from all batches, in their order, and how many rows there were.

    One row in a million can show that a column is not constant, or not numeric. The first such row of each
    column is always in the sample.
    """
    random = own_random("sample")
    pieces: list[pl.DataFrame] = []
    draws: list[np.ndarray] = []
    witness, limit, held, rows, most = _Witness(), 1.0, 0, 0, SAMPLE_ROWS
    for batch in batches:
        most = min(most, max(int(_SAMPLE_BYTES * batch.height / (batch.estimated_size() + 1)), _FEWEST_ROWS))
        rows += batch.height
        new = random.random(batch.height)
        new[witness.find(batch)] = 0
        pieces.append(copy_of_rows(batch, new < limit))
        draws.append(new[new < limit])
        held += len(draws[-1])
        if held > 2 * most:
            sample, kept = _lowest(pieces, draws, most)
            pieces, draws, limit, held = [sample], [kept], kept.max(), len(kept)
    return (_lowest(pieces, draws, most)[0] if rows else pl.DataFrame()), rows


def _lowest(
    pieces: list[pl.DataFrame], draws: list[np.ndarray], most: int
) -> tuple[pl.DataFrame, np.ndarray]:
    """The rows with the lowest draws, and those draws."""
    joined = np.concatenate(draws)
    kept = np.sort(np.argsort(joined)[:most])
    # Files can store one column in different types. Those are compared as text.
    schemas = [piece.schema for piece in pieces]
    differing = [name for name in schemas[0] if len({schema[name] for schema in schemas}) > 1]
    alike = (piece.with_columns(_as_text(piece[name]) for name in differing) for piece in pieces)
    return pl.concat(alike)[kept], joined[kept]


def _as_text(series: pl.Series) -> pl.Series:
    return conform_series(series, Column(series.name, "list" if series.dtype.is_nested() else "id"))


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
                text = _as_text(series)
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
