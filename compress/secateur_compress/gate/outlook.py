"""From validation rows, the chance that a candidate will pass on the test rows."""

import numpy as np
from scipy.special import ndtr, ndtri

from secateur_compress.gate.verdicts import CONFIDENCE, MEAN_SCORE_LIMIT
from secateur_core.home.manifest import Verdict
from secateur_core.quality.metrics import mean_estimate, relative_loss, standard_error
from secateur_core.quality.outcomes import Outcomes
from secateur_core.quality.slices import FALSE_ALARMS, SLICE_BUDGETS
from secateur_core.settings.compression import LOG_LOSS_LIMIT

SURE = 0.995
"""A chance of passing that is as good as certain."""

# Validation rows also calibrated the candidate, and lie nearer in time to the training rows than test rows.
_OVERCONFIDENCE = 1.25


def _spread(error: float, valid_rows: int, test_rows: int) -> tuple[float, float]:
    """From a figure's standard error on validation rows: that on test rows, and that of their difference."""
    on_test = error * (valid_rows / test_rows) ** 0.5
    return on_test, max(_OVERCONFIDENCE * float(np.hypot(error, on_test)), 1e-12)


def outlook(loss: float, error: float, budget: float, valid_rows: int, test_rows: int) -> tuple[float, float]:
    """From a loss and its standard error on validation rows: the chance that the bound on test rows is within
    the budget, and how much more could be lost with that chance still `SURE`."""
    on_test, spread = _spread(error, valid_rows, test_rows)
    slack = budget - loss - ndtri(CONFIDENCE) * on_test
    return float(np.nan_to_num(ndtr(slack / spread))), float(slack - ndtri(SURE) * spread)


def foresee(valid: Verdict, test_rows: int) -> float:
    """The chance of passing, from the verdict on validation rows."""
    error = (valid.upper_bound - valid.loss) / ndtri(CONFIDENCE)
    return outlook(valid.loss, error, valid.budget, valid.rows, test_rows)[0]


def foresee_ranking(
    valid: Outcomes, parent: np.ndarray, candidate: np.ndarray, verdict: Verdict, test_rows: int
) -> float:
    """The chance that a ranker with these scores and this verdict on validation rows passes every check."""

    def within(before: np.ndarray, after: np.ndarray, lowest: float, highest: float) -> float:
        fall = relative_loss(mean_estimate(before, valid.weights), mean_estimate(after, valid.weights))
        spread = _spread(standard_error(fall, valid.units)[0], len(before), test_rows)[1]
        return float(
            np.nan_to_num(ndtr((highest + fall.value) / spread) - ndtr((lowest + fall.value) / spread))
        )

    return (
        foresee(verdict, test_rows)
        * within(valid.log_losses(parent), valid.log_losses(candidate), -np.inf, LOG_LOSS_LIMIT)
        * within(parent, candidate, -MEAN_SCORE_LIMIT, MEAN_SCORE_LIMIT)
        * _slices_pass(verdict, test_rows)
    )


def _slices_pass(valid: Verdict, test_rows: int) -> float:
    """Of many slices some look bad by chance, so only one that is clearly worse than the whole counts."""
    tested = [(each.loss or 0.0, each.lower_bound) for each in valid.slices if each.lower_bound is not None]
    errors, chances = -ndtri(FALSE_ALARMS / max(len(tested), 1)), [1.0]
    for loss, lower in tested:
        if lower > valid.loss:
            on_test, spread = _spread((loss - lower) / errors, valid.rows, test_rows)
            chances.append(float(ndtr((SLICE_BUDGETS * valid.budget + errors * on_test - loss) / spread)))
    return min(chances)
