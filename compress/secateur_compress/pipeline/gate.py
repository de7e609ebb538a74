"""The gate: is a candidate provably within the budget of its parent?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from secateur_core.home.manifest import Verdict
from secateur_core.quality.metrics import Estimate, auc_estimate, log_loss, relative_loss, standard_error
from secateur_core.settings.compression import LOG_LOSS_LIMIT

CONFIDENCE = 0.95
MEAN_SCORE_LIMIT = 0.02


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


def advice(verdict: Verdict) -> str:
    """What it would take for a failed candidate to pass."""
    if faults := _faults(verdict.parent, verdict.candidate):
        return " ".join(faults)
    if not verdict.upper_bound > verdict.budget or np.isinf(verdict.upper_bound):
        return verdict.reason
    wider = f"It would pass at a budget of {np.ceil(verdict.upper_bound * 1e4 - 1e-9) / 1e4:.2%}"
    if not verdict.loss < verdict.budget:
        return f"{wider}."
    rows = verdict.rows * ((verdict.upper_bound - verdict.loss) / (verdict.budget - verdict.loss)) ** 2
    return f"{wider}, or with about {float(f'{rows:.2g}'):,.0f} test rows in place of {verdict.rows:,}."
