"""A candidate against its parent on held-out rows."""

import math

import numpy as np
from scipy.special import stdtrit

from secateur_core.home.manifest import Verdict
from secateur_core.quality.bounds import LEAST_EVENTS, PairedLoss
from secateur_core.quality.grouped import top_pick_changes
from secateur_core.quality.metrics import Estimate, relative_loss, standard_error
from secateur_core.quality.outcomes import Outcomes, metric_title
from secateur_core.quality.slices import SLICE_BUDGETS, judge_slices
from secateur_core.settings.compression import LOG_LOSS_LIMIT

CONFIDENCE = 0.95
MEAN_SCORE_LIMIT = 0.02

_USUAL_NDCG = "ndcg@10"
_CHANCE_ERRORS, _SURELY_BETTER = 2.33, 0.62


def judge(
    parent: Estimate, candidate: Estimate, budget: float, metric: str, units: np.ndarray | None = None
) -> Verdict:
    """Pass if the one-sided upper bound of the paired relative loss is within the budget."""
    loss = relative_loss(parent, candidate)
    error, freedom = standard_error(loss, units)
    return _verdict(
        parent, candidate, loss, loss.value + float(stdtrit(freedom, CONFIDENCE)) * error, budget, metric
    )


def _verdict(
    parent: Estimate, candidate: Estimate, loss: Estimate, upper_bound: float, budget: float, metric: str
) -> Verdict:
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


def judge_order(outcomes: Outcomes, parent: np.ndarray, candidate: np.ndarray, budget: float) -> Verdict:
    """Judge how probabilities order the rows. On few clicks, nothing passes."""
    paired, metric = PairedLoss.of(outcomes, parent, candidate), outcomes.metric
    upper_bound, column = paired.upper_bound(CONFIDENCE)
    verdict = _verdict(paired.before, paired.after, paired.loss, upper_bound, budget, metric)
    if (events := paired.events) < LEAST_EVENTS:
        what = "clicks" if metric == "auc" else "groups with both a click and a non-click"
        what = "non-clicks" if events == np.count_nonzero(outcomes.labels == 0) and metric == "auc" else what
        rows = math.ceil(len(outcomes) * LEAST_EVENTS / max(events, 1))
        reason = (
            f"The test rows have {events} {what}, too few to certify any loss of {metric_title(metric)}. "
            f"That takes at least {LEAST_EVENTS}, or about {rows:,} test rows in place of {len(outcomes):,}."
        )
        return verdict.model_copy(update={"passed": False, "events": events, "reason": reason})
    clustering = f" Rows with the same {column!r} count as one draw." if column else ""
    return verdict.model_copy(update={"clustered_by": column, "reason": verdict.reason + clustering})


def judge_ranking(outcomes: Outcomes, parent: np.ndarray, candidate: np.ndarray, budget: float) -> Verdict:
    """Judge click probabilities: their order, as a whole and in each slice, and their calibration."""
    verdict = judge_order(outcomes, parent, candidate, budget)
    has_groups = outcomes.groups is not None
    verdict = verdict.model_copy(
        update={
            "parent": verdict.parent | figures_of(outcomes, parent),
            "candidate": verdict.candidate | figures_of(outcomes, candidate),
            "slices": judge_slices(outcomes, parent, candidate, budget),
            "top_pick_changes": top_pick_changes(parent, candidate, outcomes.group_numbers)
            if has_groups
            else None,
        }
    )
    faults = lasting_faults(verdict)
    return verdict.model_copy(
        update={"passed": verdict.passed and not faults, "reason": " ".join([verdict.reason, *faults])}
    )


def as_lossless(verdict: Verdict) -> Verdict:
    """The parent's own graph needs no clicks to vouch for it. Equal scores on a few rows would not do."""
    if verdict.events is None or lasting_faults(verdict):
        return verdict
    reason = "It is the parent's own graph, and loses nothing."
    return verdict.model_copy(update={"passed": True, "upper_bound": 0.0, "events": None, "reason": reason})


def figures_of(outcomes: Outcomes, scores: np.ndarray) -> dict[str, float]:
    names = ["auc"]
    if outcomes.groups is not None:
        names += ["gauc", outcomes.metric if outcomes.metric.startswith("ndcg") else _USUAL_NDCG]
    ranking = {name: outcomes.estimate(scores, name).value for name in names}
    return {name: value for name, value in ranking.items() if name == "auc" or not math.isnan(value)} | {
        "log_loss": float(np.average(outcomes.log_losses(scores), weights=outcomes.weights)),
        "mean_score": float(np.average(scores, weights=outcomes.weights)),
    }


def lasting_faults(verdict: Verdict) -> list[str]:
    """What no number of rows would mend. Only a ranker has these figures."""
    before, after = verdict.parent, verdict.candidate
    if not before.keys() >= {"log_loss", "mean_score"}:
        return []
    rise, shift = (after[name] / before[name] - 1 for name in ("log_loss", "mean_score"))
    faults = []
    if not rise <= LOG_LOSS_LIMIT:
        faults.append(f"Log loss is {rise:.1%} above the parent's, and the limit is {LOG_LOSS_LIMIT:.0%}.")
    if not abs(shift) <= MEAN_SCORE_LIMIT:
        faults.append(f"The mean score moved by {shift:+.1%}, and the limit is {MEAN_SCORE_LIMIT:.0%}.")
    return faults + [
        f"The slice {each.name!r} loses {each.loss:.2%}, and at least {each.lower_bound:.2%}, where a slice "
        f"may lose {SLICE_BUDGETS * verdict.budget:.2%}."
        for each in verdict.slices
        if each.failed
    ]


def chance_fault(outcomes: Outcomes, scores: np.ndarray) -> str | None:
    """Why these scores cannot be told from random ones. On few clicks, a high AUC is proof enough."""
    found, clicks = outcomes.estimate(scores, "auc").value, np.count_nonzero(outcomes.labels)
    by_chance = ((1 / clicks + 1 / (len(outcomes) - clicks)) / 12) ** 0.5
    if found > min(0.5 + _CHANCE_ERRORS * by_chance, _SURELY_BETTER):
        return None
    return (
        f"The parent is no better than chance: its AUC on the {len(outcomes):,} held-out rows is "
        f"{found:.3f}, and random scores get 0.5 ± {2 * by_chance:.3f}. Check the label and the columns."
    )
