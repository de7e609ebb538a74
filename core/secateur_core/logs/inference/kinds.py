"""Deciding from a sample whether a column of single values holds ids, quantities or times."""

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.inference.counts import nature_of
from secateur_core.logs.inference.times import inferred_time
from secateur_core.logs.names import words
from secateur_core.logs.numbers import filled
from secateur_core.settings.data import DataSettings

_DECORATED_NUMBER = r"^[\W]{0,3}[0-9,]+[.,][0-9]+ ?[^0-9]{0,4}$"


def infer_column(series: pl.Series, labels: np.ndarray, settings: DataSettings) -> Column:
    """`series` is a sample in the order of the log."""
    if time := inferred_time(series, settings):
        return time
    name = series.name
    text = conform_series(series, Column(name, "id"))
    cells = filled(text).str.strip_chars()
    if cells.is_empty() or "id" in words(name):
        return Column(name, "id")
    numbers = cells.cast(pl.Float64, strict=False)
    # A stray word among fractions is a fault to report. Among whole numbers it shows that they are ids.
    fractions = (numbers.is_finite() & (numbers != numbers.floor())).sum()
    if fractions > 10 * numbers.null_count() and not cells.str.contains(r"^-?0[0-9]").any():
        return Column(name, "quantity")
    if numbers.has_nulls() and cells.n_unique() > 100 and cells.str.contains(_DECORATED_NUMBER).all():
        raise InputError(
            f"Column {name!r} seems to hold quantities, but {cells.filter(numbers.is_null())[0]!r} is not a "
            "plain number. Write it as one, or make the column an id in data.columns."
        )
    if not cells.str.contains(r"^(0|-?[1-9][0-9]{0,14})(\.0+)?$").all():
        return Column(name, "id")
    quantity = Column(name, "quantity")
    nature = nature_of(conform_series(text, quantity), labels)
    return quantity if nature == "count" else Column(name, "id", ordered=nature == "either")
