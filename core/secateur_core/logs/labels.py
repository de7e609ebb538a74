"""The label, the weight and the position of each row."""

import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.splits import LAST_POSITION

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}


class LabelReader:
    """Remembers how "no" was spelled, since a log with -1, 0 and 1 has three classes."""

    def __init__(self) -> None:
        self._negatives: set[float] = set()

    def read(self, series: pl.Series) -> pl.Series:
        text = conform_series(series, Column(series.name, "id"))
        meanings = {cell: self._meaning(series.name, cell) for cell in text.unique(maintain_order=True)}
        return text.replace_strict(meanings, return_dtype=pl.Int8)

    def _meaning(self, name: str, cell: str) -> int:
        word = cell.strip().lower()
        if not word:
            raise InputError(f"The label {name!r} is empty in some rows. Fill them in or leave them out.")
        try:
            number = _WORDS[word] if word in _WORDS else float(word.replace(",", "."))
        except ValueError:
            number = None
        if number is None or number not in (-1, 0, 1):
            raise InputError(
                f"The label {name!r} is not binary: it holds {cell[:60]!r}. "
                "Use 0/1, -1/1, true/false or yes/no."
            )
        if number < 1:
            self._negatives.add(number)
        if len(self._negatives) > 1:
            raise InputError(f"The label {name!r} is not binary: it holds both -1 and 0.")
        return int(number == 1)


def read_weights(series: pl.Series) -> pl.Series:
    weights = conform_series(series, Column(series.name, "quantity"))
    bad = ~weights.is_between(0, 1e12).fill_null(False)
    if bad.any():
        cell = series.filter(bad)[0]
        found = "an empty cell" if cell is None else repr(cell)
        raise InputError(f"The weight {series.name!r} has to be between 0 and 1e12, and holds {found}.")
    return weights.cast(pl.Float32)


def read_positions(series: pl.Series) -> pl.Series:
    """Whole numbers from 0 or 1, or empty. Past the longest page, all are alike."""
    places = conform_series(series, Column(series.name, "quantity"))
    if (bad := (places < 0) | (places != places.floor())).any():
        raise InputError(
            f"The position {series.name!r} has to count from 0 or 1, and holds {series.filter(bad)[0]!r}."
        )
    return places.clip(0, LAST_POSITION).cast(pl.Int16)
