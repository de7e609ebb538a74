"""The cap on one unit's weight, so that a bot or a crawler can sway neither a decision nor a model."""

import numpy as np
import polars as pl

from secateur_core.logs.splits import TIME, WEIGHT, unit_codes

MOST_SHARE, MOST_MEDIANS = 0.002, 10
"""A unit weighs at most this share of the rows, or as much as this many median units if that is more."""


def unit_weights(units: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
    """A factor for each row, which is 1 unless its unit is over the cap within its block."""
    rows = pl.DataFrame({"unit": units, "block": np.zeros(len(units), np.int8) if blocks is None else blocks})
    size = pl.col("len")
    cap = pl.max_horizontal(MOST_SHARE * size.sum().over("block"), MOST_MEDIANS * size.median().over("block"))
    factors = rows.group_by("block", "unit").len().with_columns(factor=(cap / size).clip(upper_bound=1))
    return rows.join(factors, on=["block", "unit"], how="left", maintain_order="left")["factor"].to_numpy()


def with_capped_units(rows: pl.DataFrame, period: float) -> pl.DataFrame:
    factors = unit_weights(unit_codes(rows), rows[TIME].to_numpy() // period)
    return rows.with_columns((pl.col(WEIGHT) * pl.Series(factors)).cast(pl.Float32))
