"""The gate: is a candidate provably within the budget of its parent?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from secateur_core.home.manifest import Verdict
from secateur_core.quality.metrics import (
    Estimate,
    auc_estimate,
    log_loss,
    mean_estimate,
    relative_loss,
    row_log_losses,
    standard_error,
)
from secateur_core.settings.compression import LOG_LOSS_LIMIT

CONFIDENCE = 0.95
MEAN_SCORE_LIMIT = 0.02
SURE = 0.995
"""A chance of passing that is as good as certain."""

# Validation rows also calibrated the candidate, and lie nearer in time to the training rows than test rows.
_OVERCONFIDENCE = 1.25


@dataclass(frozen=True)
class Outcomes:
    """What happened to each held-out row. Rows with the same code in `units` are not independent."""

    labels: np.ndarray
    weights: np.ndarray | None = None
    units: np.ndarray | None = None


def metric_title(name: str) -> str:
    return "AUC" if name == "auc" else name.replace("_", " ")


def judge(
    parent: Estimate, candidate: Estimate, budget: float, metric: str, units: np.ndarray | None = None
) -> Verdict:
    """Pass if the one-sided upper bound of the paired relative loss is within the budget."""
    loss = relative_loss(parent, candidate)
    error, freedom = standard_error(loss, units)
    upper_bound = loss.value + float(stdtrit(freedom, CONFIDENCE)) * error
    passed = upper_bound <= budget
    return Verdict(
        passed=passed,
        loss=loss.value,
        upper_bound=upper_bound,
        budget=budget,
        rows=len(loss.influence),
        metric=metric,
        parent={metric: parent.value},
        candidate={metric: candidate.value},
        reason=f"The loss of {metric_title(metric)} is {loss.value:.3%}, and at most {upper_bound:.3%} "
        f"with {CONFIDENCE:.0%} confidence: {'within' if passed else 'over'} the budget of {budget:.3%}.",
    )


def judge_ranking(outcomes: Outcomes, parent: np.ndarray, candidate: np.ndarray, budget: float) -> Verdict:
    """Judge click probabilities. AUC is blind to calibration, so log loss and the mean score count too."""
    labels, weights = outcomes.labels, outcomes.weights
    aucs = (auc_estimate(labels, scores, weights) for scores in (parent, candidate))
    verdict = judge(next(aucs), next(aucs), budget, "auc", outcomes.units)
    before, after = (
        {
            "log_loss": log_loss(labels, scores, weights),
            "mean_score": float(np.average(scores, weights=weights)),
        }
        for scores in (parent, candidate)
    )
    faults = _faults(before, after)
    return verdict.model_copy(
        update={
            "passed": verdict.passed and not faults,
            "parent": verdict.parent | before,
            "candidate": verdict.candidate | after,
            "reason": " ".join([verdict.reason, *faults]),
        }
    )


def _faults(before: Mapping[str, float], after: Mapping[str, float]) -> list[str]:
    """What no budget and no number of rows would mend. Only a ranker has these figures."""
    if not before.keys() >= {"log_loss", "mean_score"}:
        return []
    rise, shift = (after[name] / before[name] - 1 for name in ("log_loss", "mean_score"))
    faults = []
    if not rise <= LOG_LOSS_LIMIT:
        faults.append(f"Log loss is {rise:.1%} above the parent's, and the limit is {LOG_LOSS_LIMIT:.0%}.")
    if not abs(shift) <= MEAN_SCORE_LIMIT:
        faults.append(f"The mean score moved by {shift:+.1%}, and the limit is {MEAN_SCORE_LIMIT:.0%}.")
    return faults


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
    valid: Outcomes, parent: np.ndarray, candidate: np.ndarray, budget: float, test_rows: int
) -> float:
    """The chance that a ranker with these scores on the validation rows passes all three checks."""

    def within(before: np.ndarray, after: np.ndarray, lowest: float, highest: float) -> float:
        fall = relative_loss(mean_estimate(before, valid.weights), mean_estimate(after, valid.weights))
        spread = _spread(standard_error(fall, valid.units)[0], len(before), test_rows)[1]
        return float(
            np.nan_to_num(ndtr((highest + fall.value) / spread) - ndtr((lowest + fall.value) / spread))
        )

    return (
        foresee(judge_ranking(valid, parent, candidate, budget), test_rows)
        * within(
            row_log_losses(valid.labels, parent),
            row_log_losses(valid.labels, candidate),
            -np.inf,
            LOG_LOSS_LIMIT,
        )
        * within(parent, candidate, -MEAN_SCORE_LIMIT, MEAN_SCORE_LIMIT)
    )


def advice(verdict: Verdict) -> str:
    """What it would take for a failed candidate to pass."""
    if faults := _faults(verdict.parent, verdict.candidate):
        return " ".join(faults)
    if not verdict.upper_bound > verdict.budget or np.isinf(verdict.upper_bound):
        return verdict.reason
    wider = f"It would pass at a budget of {np.ceil(verdict.upper_bound * 1e4 - 1e-9) / 1e4:.2%}"
    # Where the loss itself is nearly the budget, no likely number of rows would settle it.
    if not verdict.budget - verdict.loss > 0.1 * (verdict.upper_bound - verdict.loss):
        return f"{wider}."
    rows = verdict.rows * ((verdict.upper_bound - verdict.loss) / (verdict.budget - verdict.loss)) ** 2
    return f"{wider}, or with about {float(f'{rows:.2g}'):,.0f} test rows in place of {verdict.rows:,}."
