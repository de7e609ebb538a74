"""Weighted quality figures, and the paired comparison of two models on the same rows."""

from dataclasses import dataclass

import numpy as np

SCORE_CLIP = 1e-7


def logits_of(scores: np.ndarray) -> np.ndarray:
    clipped = scores.astype(np.float64).clip(SCORE_CLIP, 1 - SCORE_CLIP)
    return np.log(clipped / (1 - clipped))


def row_log_losses(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    clipped = np.clip(scores.astype(np.float64), SCORE_CLIP, 1 - SCORE_CLIP)
    return -np.log(np.where(labels > 0, clipped, 1 - clipped))


def log_loss(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.average(row_log_losses(labels, scores), weights=weights))


@dataclass(frozen=True)
class Estimate:
    """A figure, and each row's part of its sampling error: the parts sum to zero."""

    value: float
    influence: np.ndarray
    shares: np.ndarray | None = None
    """For a ranking metric, the weight of each click or group in it. They sum to one."""

    @staticmethod
    def unknown(rows: int) -> "Estimate":
        return Estimate(float("nan"), np.zeros(rows), np.zeros(rows))


def mean_estimate(values: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
    mean = float(np.average(values, weights=weights))
    return Estimate(mean, weights * (values - mean) / weights.sum())


def auc_estimate(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """AUC with DeLong's placement values as the influences. A tie counts half."""
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    positive = labels > 0
    if not (weights[positive].any() and weights[~positive].any()):
        return Estimate.unknown(len(labels))
    share = weights / np.where(positive, weights[positive].sum(), weights[~positive].sum())
    level = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(level, share * positive), np.bincount(level, share * ~positive)
    negatives_below = np.cumsum(negatives) - negatives / 2
    positives_above = 1 - np.cumsum(positives) + positives / 2
    value = float((positives * negatives_below).sum())
    placement = np.where(positive, negatives_below[level], positives_above[level])
    return Estimate(value, share * (placement - value), share * positive)


def auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    return auc_estimate(labels, scores, weights).value


def expected_auc(chances: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The AUC to expect if each row were clicked with its chance. For chances of 0 and 1, the AUC itself."""
    weights = np.ones(len(chances)) if weights is None else weights
    both = np.concatenate([weights * chances, weights * (1 - chances)])
    return auc(np.repeat([1, 0], len(chances)), np.tile(scores, 2), both)


def relative_loss(parent: Estimate, candidate: Estimate) -> Estimate:
    """1 − candidate / parent, by the delta method."""
    ratio = candidate.value / parent.value
    return Estimate(1 - ratio, (ratio * parent.influence - candidate.influence) / parent.value, parent.shares)


def standard_error(estimate: Estimate, units: np.ndarray | None = None) -> tuple[float, int]:
    """The standard error and its degrees of freedom. Rows with the same `units` code count as one draw."""
    shares = estimate.influence
    if units is not None:
        shares = np.bincount(np.unique(units, return_inverse=True)[1], shares)
    count = len(shares)
    if count < 2:
        return float("inf"), 1
    return float(np.sqrt(np.square(shares).sum() * count / (count - 1))), count - 1
