"""Labelled rows as training, the gate and the loop pass them around."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from secateur_core.features.schema import Column
from secateur_core.home.manifest import Roles

LABEL, WEIGHT, UNIT, TIME = "__label__", "__weight__", "__unit__", "__time__"
"""Every labelled frame has these beside its features: Int8 0 or 1, Float32, String and Float64 Unix seconds.

A unit or a time that is not known is null.
"""

LOGGED = "__logged__"
"""The score that a parent from outside gave a row, where that parent cannot be stored and run again."""

SPLIT_NAMES = ("train", "valid", "test")


def unit_codes(rows: pl.DataFrame) -> np.ndarray:
    """A number for each row's unit. A row whose unit is not known is a unit of its own."""
    codes = pl.col(UNIT).rank("dense").cast(int).fill_null(-1 - pl.int_range(pl.len()))
    return rows.select(codes).to_series().to_numpy()


@dataclass(frozen=True)
class Splits:
    """Each frame holds the four columns above, and `columns` as `conform` returns them."""

    columns: tuple[Column, ...]
    roles: Roles
    train: pl.LazyFrame
    valid: pl.LazyFrame
    test: pl.LazyFrame

    def changed(self, change: Callable[[pl.LazyFrame], pl.LazyFrame]) -> "Splits":
        return Splits(self.columns, self.roles, *map(change, (self.train, self.valid, self.test)))

    def write(self, folder: Path) -> None:
        for name in SPLIT_NAMES:
            getattr(self, name).sink_parquet(folder / f"{name}.parquet")
