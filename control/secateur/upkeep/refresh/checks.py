"""What a refreshed model has to pass before it goes live. One day's rows cannot show that it is better."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from secateur.upkeep.refresh.lessons import where_shown
from secateur_core.logs.splits import LABEL, WEIGHT
from secateur_core.quality.metrics import auc_estimate, relative_loss, standard_error

CHECKED_ROWS = 20_000

_MOST_AUC_LOSS, _ERRORS = 0.02, 3
_MOST_RATIO, _LEAST_CLICKS = 3, 20


def sanity_fault(
    rows: pl.DataFrame, own: np.ndarray, refreshed: np.ndarray, bias: Sequence[float]
) -> str | None:
    """It has just learnt `rows`, so it has to do well on them. `own` are the unrefreshed scores."""
    labels, weights = rows[LABEL].to_numpy(), rows[WEIGHT].to_numpy()
    if not np.isfinite(refreshed).all():
        return "its scores are not finite"
    observed, before, mean = (float(np.average(each, weights=weights)) for each in (labels, own, refreshed))
    if min(labels.sum(), (1 - labels).sum()) < _LEAST_CLICKS:
        return None
    if not min(observed, before) / _MOST_RATIO <= mean <= max(observed, before) * _MOST_RATIO:
        return f"its mean score is {mean:.2%}, where its own is {before:.2%} and {observed:.2%} were clicked"
    own, refreshed = (where_shown(each, rows, bias) for each in (own, refreshed))
    loss = relative_loss(auc_estimate(labels, own, weights), auc_estimate(labels, refreshed, weights))
    if loss.value - _ERRORS * standard_error(loss)[0] > _MOST_AUC_LOSS:
        return f"it loses {loss.value:.1%} of AUC on the rows that it has just learnt"
    return None
