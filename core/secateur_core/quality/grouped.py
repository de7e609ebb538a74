"""Metrics that compare a row only with those of its group. Groups are numbered from 0, without gaps."""

from dataclasses import dataclass

import numpy as np

from secateur_core.quality.metrics import Estimate


@dataclass(frozen=True)
class _Levels:
    """Runs of equal scores within a group, by group and then by rising score."""

    of_row: np.ndarray
    group: np.ndarray

    @staticmethod
    def of(scores: np.ndarray, groups: np.ndarray) -> "_Levels":
        distinct, ranks = np.unique(scores, return_inverse=True)
        keys, of_row = np.unique(groups * len(distinct) + ranks, return_inverse=True)
        return _Levels(of_row, keys // max(len(distinct), 1))

    def below(self, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sums of the rows' amounts: below each level within its group, in the level, and in each group."""
        own = np.bincount(self.of_row, amounts)
        totals = np.bincount(self.group, own)
        return np.cumsum(own) - own - (np.cumsum(totals) - totals)[self.group], own, totals


def _placements(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each row's share of the other class that it is rightly ordered with, and for each group its AUC, its
    clicks and its non-clicks. A group that lacks either class has none of both."""
    levels, clicked = _Levels.of(scores, groups), labels > 0
    (lower_clicks, tied_clicks, clicks), (lower, tied, others) = (
        levels.below(weights * side) for side in (clicked, ~clicked)
    )
    usable = (clicks > 0) & (others > 0)
    clicks, others = np.where(usable, clicks, np.inf), np.where(usable, others, np.inf)
    of_clicks = (lower + tied / 2) / others[levels.group]
    of_others = 1 - (lower_clicks + tied_clicks / 2) / clicks[levels.group]
    aucs = np.bincount(levels.group, tied_clicks * of_clicks) / clicks
    placements = np.where(clicked, of_clicks[levels.of_row], of_others[levels.of_row])
    return placements, aucs, np.where(usable, clicks, 0), np.where(usable, others, 0)


def stratified_auc(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> Estimate:
    """The mean AUC of a few large groups, weighted by their clicks."""
    placements, aucs, clicks, others = _placements(labels, scores, weights, strata)
    if not clicks.any():
        return Estimate.unknown(len(labels))
    value, clicked = float(aucs @ clicks / clicks.sum()), labels > 0
    shares = (
        weights * np.where(clicked, clicks[strata] > 0, (clicks / (others + 1e-300))[strata]) / clicks.sum()
    )
    return Estimate(value, shares * (placements - np.where(clicked, value, aucs[strata])), shares * clicked)


def group_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean AUC of many small groups, weighted by their impressions."""
    _, aucs, clicks, others = _placements(labels, scores, weights, groups)
    return _mean_of_groups(aucs, clicks + others, groups)


def ndcg(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray, k: int) -> Estimate:
    """Of the groups with both classes. Rows with equal scores share their ranks."""
    levels, clicked = _Levels.of(scores, groups), labels > 0
    lower, tied, sizes = levels.below(np.ones(len(labels)))
    _, tied_clicks, clicks = levels.below(clicked)
    sums = np.append(0, np.cumsum(1 / np.log2(np.arange(k) + 2)))

    def discounts_up_to(rank: np.ndarray) -> np.ndarray:
        return sums[np.minimum(rank.round(), k).astype(int)]

    last = sizes[levels.group] - lower
    gains = np.bincount(
        levels.group, tied_clicks * (discounts_up_to(last) - discounts_up_to(last - tied)) / tied
    )
    counted = np.bincount(groups, weights * clicked) / np.maximum(clicks, 1) * (clicks < sizes)
    return _mean_of_groups(gains / np.maximum(discounts_up_to(clicks), 1), counted, groups)


def _mean_of_groups(values: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Estimate:
    """A group is one draw, so one of its rows bears all its influence."""
    if not weights.any():
        return Estimate.unknown(len(groups))
    shares, value = np.zeros(len(groups)), float(np.average(values, weights=weights))
    bearers = np.empty(len(values), int)
    bearers[groups] = np.arange(len(groups))
    shares[bearers] = weights / weights.sum()
    return Estimate(value, shares * (values[groups] - value), shares)


def top_pick_changes(before: np.ndarray, after: np.ndarray, groups: np.ndarray) -> float | None:
    """Of the groups with several rows, the share whose best row `after` is none of the best `before`."""
    sizes = np.bincount(groups)
    last = np.cumsum(sizes) - 1
    old, new = (np.lexsort((scores, groups))[last] for scores in (before, after))
    return float((before[new] < before[old])[sizes > 1].mean()) if (sizes > 1).any() else None
