"""Labelled rows as sums over hashed groups of units, from which every live figure is a ratio.

Sums add up, so they take the same room for any amount of traffic. All rows of a unit fall into one group, so
the spread between groups accounts for the correlation within a user.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from secateur_core.quality.metrics import Estimate
from secateur_core.quality.outcomes import Outcomes

GROUPS = 256
MIN_GROUPS, MIN_CLICKS = 50, 100
"""Nothing is decided on less."""
_MIN_RANKED_GROUPS = 30

_ROWS, _CLICKED_ROWS, _IMPRESSIONS, _CLICKS, _RANKED_CLICKS, _PLACEMENTS, _LOSSES, _PREDICTED = range(8)
TALLY_SHAPE = (8, GROUPS)


def ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """The ratio of two totals, with each group's influence by the delta method."""
    total = denominators.sum()
    value = float(numerators.sum() / total)
    return Estimate(value, (numerators - value * denominators) / total)


@dataclass(frozen=True)
class Tally:
    """One version's scores on some rows. All but `rows` and `clicked_rows` carry sampling weights."""

    sums: np.ndarray
    """Of the shape `TALLY_SHAPE`, or with one of those for each period."""

    @staticmethod
    def of(outcomes: Outcomes, scores: np.ndarray, groups: np.ndarray) -> "Tally":
        """The metric is exact within these rows. Added tallies give a mean, weighted by their clicks."""
        labels, weights, quality = outcomes.labels, outcomes.row_weights, outcomes.estimate(scores)
        assert quality.shares is not None
        clicks = weights * labels
        ranked = clicks.sum() * quality.shares
        placements = ranked * np.nan_to_num(quality.value) + clicks.sum() * quality.influence
        losses = weights * outcomes.log_losses(scores)
        columns = (None, labels, weights, clicks, ranked, placements, losses, weights * scores)
        return Tally(np.array([np.bincount(groups, column, GROUPS) for column in columns], np.float64))

    @staticmethod
    def total(tallies: Iterable["Tally"]) -> "Tally":
        return Tally(sum((tally.sums for tally in tallies), np.zeros(TALLY_SHAPE)))

    @staticmethod
    def by_period(tallies: Sequence["Tally"]) -> "Tally":
        """Their total, with the periods kept apart in each estimate's influences."""
        return Tally(np.array([tally.sums for tally in tallies]).reshape(-1, *TALLY_SHAPE))

    def _of(self, kind: int) -> np.ndarray:
        return self.sums[..., kind, :]

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.sums + other.sums)

    @property
    def rows(self) -> int:
        return int(self._of(_ROWS).sum())

    @property
    def clicked_rows(self) -> int:
        return int(self._of(_CLICKED_ROWS).sum())

    @property
    def impressions(self) -> float:
        return float(self._of(_IMPRESSIONS).sum())

    @property
    def groups(self) -> int:
        return int(np.count_nonzero(self._of(_ROWS).reshape(-1, GROUPS).sum(0)))

    @property
    def periods(self) -> int:
        return int(np.count_nonzero(self._of(_ROWS).sum(-1)))

    @property
    def has_auc(self) -> bool:
        return bool(self._of(_PLACEMENTS).sum() > 0)

    @property
    def is_enough(self) -> bool:
        rarer = min(self.clicked_rows, self.rows - self.clicked_rows)
        ranked = int(np.count_nonzero(self._of(_RANKED_CLICKS).reshape(-1, GROUPS).sum(0)))
        return (
            self.groups >= MIN_GROUPS
            and rarer >= MIN_CLICKS
            and ranked >= _MIN_RANKED_GROUPS
            and self.has_auc
        )

    def ctr(self) -> Estimate:
        return ratio(self._of(_CLICKS), self._of(_IMPRESSIONS))

    def auc(self) -> Estimate:
        """Or the metric that the model has in its place."""
        return ratio(self._of(_PLACEMENTS), self._of(_RANKED_CLICKS))

    def log_loss(self) -> Estimate:
        return ratio(self._of(_LOSSES), self._of(_IMPRESSIONS))

    def calibration(self) -> Estimate:
        """Predicted over observed clicks, less 1."""
        return ratio(self._of(_PREDICTED) - self._of(_CLICKS), self._of(_CLICKS))
