"""Columns that are only known once a row has been clicked."""

import numpy as np
import polars as pl
from scipy.special import bdtrc

from secateur_core.logs.sample import own_random
from secateur_core.quality.metrics import auc

_GIVEAWAY_AUC = 0.999
_LEAST_CLICKS = 20
"""A handful of clicks can fall on one side by chance."""


def leak_in(cells: pl.Series, labels: np.ndarray) -> str | None:
    """How a conformed column gives the label away, if it does."""
    if min(labels.sum(), len(labels) - labels.sum()) < _LEAST_CLICKS or cells.dtype.is_nested():
        return None
    cells = cells.fill_null(-np.inf) if cells.dtype == pl.Float64 else cells
    if _tells_clicks(cells, labels):
        return "it alone tells clicks from other rows"
    return "only clicked rows have a value in it" if _is_filled_by_clicks(cells, labels) else None


def _tells_clicks(cells: pl.Series, labels: np.ndarray) -> bool:
    if cells.dtype == pl.Float64 and abs(auc(labels, cells.to_numpy()) - 0.5) > _GIVEAWAY_AUC - 0.5:
        return True
    # Click rates are learnt on one half and judged on the other, or any rare id would seem to tell.
    first = own_random("halves").random(len(labels)) < 0.5
    rows = pl.DataFrame({"value": cells, "label": labels})
    rates = rows.filter(first).group_by("value").agg(rate=pl.col("label").mean())
    judged = rows.filter(~first).join(rates, on="value", how="left")
    return auc(judged["label"].to_numpy(), judged["rate"].fill_null(labels.mean()).to_numpy()) > _GIVEAWAY_AUC


def _is_filled_by_clicks(cells: pl.Series, labels: np.ndarray) -> bool:
    """Such as a dwell time or a purchase, which some clicks lack too. A few stray rows are allowed."""
    blank = cells.filter(labels == 0).mode().sort()[0]
    filled = labels[(cells != blank).to_numpy()]
    clicks = int(filled.sum())
    if clicks < _LEAST_CLICKS or clicks < 0.98 * len(filled):
        return False
    return bool(bdtrc(clicks - 1, len(filled), labels.mean()) < 1e-8)
