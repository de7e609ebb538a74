"""Small models gain little from a second core, so several are trained at once, each on a core of its own."""

from collections.abc import Callable, Iterable

import numpy as np
import polars as pl
import torch
from threadpoolctl import threadpool_limits

from secateur_core.threads import Item, Result, side_by_side

_SLICE_ROWS = 16_384


def on_separate_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    cores = torch.get_num_threads()
    try:
        with threadpool_limits(1, "blas"):
            torch.set_num_threads(1)
            return side_by_side(function, items, cores)
    finally:
        torch.set_num_threads(cores)


def by_slices(score: Callable[[pl.DataFrame], np.ndarray], rows: pl.DataFrame) -> np.ndarray:
    """Score rows on all cores. The rows lie along the last axis of each result."""
    return np.concatenate(on_separate_cores(score, rows.iter_slices(_SLICE_ROWS)), -1)
