"""Labelled rows as training, the gate and the loop pass them around."""

from collections.abc import Callable, Sequence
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

POSITION, GROUP = "__position__", "__group__"
"""Only where the log has these roles: Int16 from 0 at the top, and String for a group that is no feature."""
LAST_POSITION = 1000

LOGGED = "__logged__"
"""The score that a parent from outside gave a row, where that parent cannot be stored and run again."""

SPLIT_NAMES = ("train", "valid", "test")


def slice_column(name: str) -> str:
    """Where the rows keep a column that is no feature, but that the gate is to slice them by."""
    return f"__slice_{name}__"


def role_columns(roles: Roles, columns: Sequence[Column]) -> pl.Schema:
    """Those of `POSITION` and `GROUP` that rows with these roles and features have."""
    apart = roles.group not in (None, roles.unit, *(column.name for column in columns))
    wanted = {POSITION: pl.Int16() if roles.position else None, GROUP: pl.String() if apart else None}
    return pl.Schema({name: dtype for name, dtype in wanted.items() if dtype})


def weighted_up(negative_rate: float) -> pl.Expr:
    """The weights with which a log that kept this share of its non-clicks stands for all traffic."""
    return (pl.col(WEIGHT) / pl.when(pl.col(LABEL) == 0).then(negative_rate).otherwise(1)).cast(pl.Float32)


def whole_groups(draws: pl.Expr, seed: int) -> pl.Expr:
    """Draws from 0 to 1 that are the same for all rows of a request, so that no split tears one apart."""
    return pl.when(pl.col(GROUP).is_null()).then(draws).otherwise(pl.col(GROUP).hash(seed) / 2.0**64)


def codes_of(values: pl.Series) -> np.ndarray:
    """A number for each distinct value. Each missing one has a number of its own."""
    codes = pl.first().rank("dense").cast(int).fill_null(pl.len() + 1 + pl.int_range(pl.len()))
    return values.to_frame().select(codes).to_series().to_numpy()


def unit_codes(rows: pl.DataFrame) -> np.ndarray:
    """A number for each row's unit. A row whose unit is not known is a unit of its own."""
    return codes_of(rows[UNIT])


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
