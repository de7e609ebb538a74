"""Who is to be forgotten, and in which columns they can stand."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id
from secateur_core.logs.splits import UNIT

_AGREEMENT, _LEAST_UNITS = 0.9, 3


def stand_ins(given: Iterable[str]) -> dict[str, str]:
    """Each unit as the service reads it, with the text that takes its row in vocabularies."""
    units = [read_id(Column("unit", "id"), unit) for unit in given]
    if not all(units):
        raise InputError("A unit cannot be empty.")
    return {unit: f"<forgotten {secrets.token_hex(4)}>" for unit in units}


@dataclass(frozen=True)
class Units:
    stand_ins: dict[str, str]
    columns: Sequence[Column]
    """The features whose values are units. Item 42 is not user 42."""
    elsewhere: set[str] = field(default_factory=set)
    """The other features in which the same text has been met."""

    def in_column(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)

    def rows(self, names: Sequence[str]) -> pl.Expr:
        """Whether a conformed row is about one of the units, in a frame that has these columns."""
        units, found = list(self.stand_ins), [pl.lit(False)]
        for column in (Column(UNIT, "id"), *self.columns):
            if column.name in names:
                values = pl.selectors.by_name(column.name).as_expr().cast(pl.String)
                if column.kind == "list":
                    found.append(
                        values.str.split(column.separator).list.eval(pl.element().is_in(units)).list.any()
                    )
                else:
                    found.append(values.is_in(units))
        return pl.any_horizontal(found).fill_null(False)


def repeating_the_unit(rows: pl.DataFrame, columns: Iterable[Column]) -> set[str]:
    """The id columns that hold the row's own unit. Small numbers can do so by chance in a few rows."""
    rows = rows.drop_nulls(UNIT)
    if not rows.height or (rows[UNIT].n_unique() < _LEAST_UNITS and rows[UNIT].str.contains(r"^\d+$").any()):
        return set()
    names = [column.name for column in columns if column.kind == "id" and column.name in rows.columns]
    return {
        name for name in names if (rows[name].cast(pl.String) == rows[UNIT]).sum() >= _AGREEMENT * rows.height
    }
