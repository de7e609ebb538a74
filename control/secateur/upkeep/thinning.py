"""Sampling more rows than a re-prune may train on. The newest weigh most, and are likeliest to stay."""

import numpy as np
import polars as pl
from scipy.optimize import brentq

from secateur_core.logs.splits import TIME, WEIGHT

CHANCE = "__chance__"
"""That a row has come through all sampling so far, so that the first log is not sampled anew each month."""


def _chances(times: np.ndarray, horizon: float, half_life: float) -> np.ndarray:
    return 0.5 ** (np.maximum(horizon - times, 0) / half_life)


def find_horizon(counts: pl.DataFrame, most: int, half_life: float) -> float:
    """The time before which a row's chance halves with each half-life, if `most` rows are to stay.

    `counts` has a number of `rows` for each time and earlier chance.
    """
    times, earlier, rows = (counts[name].to_numpy() for name in (TIME, CHANCE, "rows"))

    def excess(horizon: float) -> float:
        return rows @ np.minimum(_chances(times, horizon, half_life) / earlier, 1) - most

    return brentq(excess, times.min(), times.max() + 64 * half_life) if rows.sum() > most else -np.inf


def thin(rows: pl.DataFrame, horizon: float, half_life: float, seed: int) -> pl.DataFrame:
    """A row that stays takes on the weight of those that went."""
    earlier = rows[CHANCE].to_numpy()
    chances = np.minimum(_chances(rows[TIME].to_numpy(), horizon, half_life), earlier)
    stays = (
        np.random.default_rng([seed, *np.float64(horizon).tobytes()]).random(rows.height) * earlier < chances
    )
    kept = rows.with_columns(pl.Series(CHANCE, chances)).filter(stays)
    return kept.with_columns((pl.col(WEIGHT) / pl.col(CHANCE)).cast(pl.Float32))
