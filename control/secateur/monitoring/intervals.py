"""Intervals that allow for both kinds of likeness among rows: those of one unit, and those of one period.

A rollout's bounds are confidence sequences, which stay valid when the controller looks at every tick: the
one-sided asymptotic normal mixtures of Waudby-Smith and others (arXiv:2103.06476).
"""

import math

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from secateur.monitoring.figures import Interval
from secateur.monitoring.tally import GROUPS
from secateur_core.quality.metrics import Estimate, standard_error

ALPHA = 0.05
"""The chance that a candidate beyond the margin is ever promoted."""
GUARD_ALPHA = ALPHA / 6
"""AUC, log loss, CTR, errors, latency and the sample ratio share the chance of a false alarm."""

# A sequence is tightest at this many events. It widens slowly after that, and quickly before it.
_TUNED_FOR = 1_000
_LEAST_FREEDOM, _TELLING_PERIODS = 2, 7
_LOOKS_AT_PERIODS = 3
"""Daily looks at a sum, from its fourth day to its fourteenth, spend about as much chance as this many."""


def multiplier(events: float, alpha: float) -> float:
    """How many standard errors away a one-sided bound lies, after this many clicks, requests or units."""
    spent = -2 * math.log(2 * alpha)
    x = max(events, 1) / _TUNED_FOR * (spent + math.log(1 + spent))
    return math.sqrt(2 * (x + 1) / x * math.log(1 + math.sqrt(x + 1) / (2 * alpha)))


def sequence(
    estimate: Estimate, events: float, upper_alpha: float = GUARD_ALPHA, assumed_variance: float = 0.0
) -> Interval:
    """`assumed_variance` is added for the upper bound alone: it is a reason to wait, and none to act."""
    spread = _Spread(estimate)

    def reach(alpha: float, assumed: float) -> float:
        # What periods share changes once in a period, so Pocock's rule for that many looks covers it.
        return spread.reach(multiplier(events, alpha), -ndtri(alpha / _LOOKS_AT_PERIODS), assumed)

    return Interval(
        spread.value,
        spread.value - reach(GUARD_ALPHA, 0.0),
        spread.value + reach(upper_alpha, assumed_variance),
    )


def one_look(estimate: Estimate, alpha: float, assumed_variance: float = 0.0) -> Interval:
    """Each bound is wrong with the chance `alpha`, at any one look."""
    spread = _Spread(estimate)
    reach = spread.reach(-ndtri(alpha), -ndtri(alpha), assumed_variance)
    return Interval(spread.value, spread.value - reach, spread.value + reach)


def until_periods_tell(variance_of_a_period: float, periods: int) -> float:
    """A few periods may agree by chance. Until a week has shown how they differ, they are taken to."""
    return variance_of_a_period / periods * max(_TELLING_PERIODS - periods, 0) / (_TELLING_PERIODS - 1)


def in_blocks(estimate: Estimate, periods: np.ndarray, units: np.ndarray) -> Estimate:
    """From an influence for each row to one for each period and group of units."""
    numbers, period_of_row = np.unique(periods, return_inverse=True)
    cells = np.bincount(period_of_row * GROUPS + units % GROUPS, estimate.influence, len(numbers) * GROUPS)
    return Estimate(estimate.value, cells.reshape(-1, GROUPS))


class _Spread:
    """The influences have a column for each group of units, and may have a row for each period."""

    def __init__(self, estimate: Estimate) -> None:
        cells = np.atleast_2d(estimate.influence)
        within = np.square(cells).sum(1)
        self.value, self._of_units = float(estimate.value), variance_over_units(estimate)
        self._of_periods = self._freedom = 0.0
        if (count := np.count_nonzero(within)) > 1:
            self._of_periods = max(np.square(cells.sum(1)).sum() * count / (count - 1) - within.sum(), 0.0)
            self._freedom = 1 / np.square(within / within.sum()).sum() - 1

    def reach(self, unit_errors: float, period_errors: float, assumed_variance: float) -> float:
        """How far away a bound lies, if it takes these many standard errors of each kind."""
        of_periods = max(self._of_periods, assumed_variance)
        reach = math.sqrt(unit_errors**2 * self._of_units + period_errors**2 * of_periods)
        if not self._of_periods:
            return reach
        # A few periods tell little of how periods differ, so Student's tails apply, by Satterthwaite's rule.
        error = math.sqrt(variance := self._of_units + of_periods)
        freedom = max(self._freedom * (variance / self._of_periods) ** 2, _LEAST_FREEDOM)
        return float(-error * stdtrit(freedom, ndtr(-reach / error)))


def variance_over_units(estimate: Estimate) -> float:
    return standard_error(Estimate(estimate.value, np.atleast_2d(estimate.influence).sum(0)))[0] ** 2
