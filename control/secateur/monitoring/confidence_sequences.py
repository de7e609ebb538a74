"""Confidence sequences: bounds that stay valid when the controller looks at every tick.

They are the one-sided asymptotic normal mixtures of Waudby-Smith and others (arXiv:2103.06476).
"""

import math

from secateur.monitoring.figures import Interval
from secateur_core.quality.metrics import Estimate, standard_error

ALPHA = 0.05
"""The chance that a candidate beyond the margin is ever promoted."""
GUARD_ALPHA = ALPHA / 6
"""AUC, log loss, CTR, errors, latency and the sample ratio share the chance of a false alarm."""

# A sequence is tightest at this many events. It widens slowly after that, and quickly before it.
_TUNED_FOR = 1_000


def multiplier(events: float, alpha: float) -> float:
    """How many standard errors away a one-sided bound lies, after this many clicks, requests or units."""
    spent = -2 * math.log(2 * alpha)
    x = max(events, 1) / _TUNED_FOR * (spent + math.log(1 + spent))
    return math.sqrt(2 * (x + 1) / x * math.log(1 + math.sqrt(x + 1) / (2 * alpha)))


def interval(estimate: Estimate, events: float, upper_alpha: float = GUARD_ALPHA) -> Interval:
    """Each influence in `estimate` is one independent group of units."""
    error = standard_error(estimate)[0]
    return Interval(
        float(estimate.value),
        float(estimate.value - error * multiplier(events, GUARD_ALPHA)),
        float(estimate.value + error * multiplier(events, upper_alpha)),
    )
