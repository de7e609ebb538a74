"""A rival against the incumbent: paired quality, live CTR, errors, latency and the sample ratio."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from secateur.monitoring.figures import Comparison, Interval, Paired
from secateur.monitoring.intervals import (
    ALPHA,
    GUARD_ALPHA,
    multiplier,
    one_look,
    sequence,
    until_periods_tell,
    variance_over_units,
)
from secateur.monitoring.tally import MIN_CLICKS, MIN_GROUPS, Tally, ratio
from secateur_core.home.rollout import Rollout
from secateur_core.quality.metrics import Estimate, relative_loss

KEPT_UNITS = 16_384
_LARGEST_LOG = 10
_CLICKS_A_PERIOD_IS_WORTH = 2_000


class Cell(NamedTuple):
    """Whose rows a tally holds, and whose scores."""

    arms_revision: int
    arm: str
    scorer: str
    beside: str
    """The version whose tally covers exactly the same rows. For an arm's own figures it is the scorer."""
    refresh: int = 0
    """Where an arm is compared with its own unrefreshed scores, the refresh that it served."""

    @property
    def pair(self) -> tuple[str, str, str]:
        return self.arm, self.scorer, self.beside


@dataclass(frozen=True)
class Experiment:
    """What has been seen since the present salt was drawn."""

    tallies: Mapping[Cell, Tally]
    """Each by period, and all for the same periods."""
    units: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each of the present arms, what `smallest_hashes` keeps of its units."""
    health: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each arm, its requests, failed requests and slow requests by group."""


def tallies_by_period(periods: Sequence[Mapping[Cell, Tally]]) -> dict[Cell, Tally]:
    nothing, cells = Tally.total(()), dict.fromkeys(cell for period in periods for cell in period)
    return {cell: Tally.by_period([period.get(cell, nothing) for period in periods]) for cell in cells}


def smallest_hashes(*hashes: np.ndarray) -> np.ndarray:
    """A sample of distinct units that is bounded in size, and the same however the units were batched."""
    return np.unique(np.concatenate(hashes))[:KEPT_UNITS]


def compare(rival: str, rollout: Rollout, seen: Experiment) -> Comparison:
    incumbent = rollout.incumbent
    pairs = {
        arm: (_total(seen, arm, incumbent, rival), _total(seen, arm, rival, incumbent))
        for arm in (incumbent, rival)
    }
    everywhere = (
        Tally.total(pair[0] for pair in pairs.values()),
        Tally.total(pair[1] for pair in pairs.values()),
    )
    own_stage = seen.tallies.get(Cell(rollout.arms_revision, rival, rival, rival))
    errors, slow = _health(seen.health.get(incumbent), seen.health.get(rival))
    return Comparison(
        version=rival,
        impressions=everywhere[0].rows,
        clicks=everywhere[0].clicked_rows,
        stage_clicks=own_stage.clicked_rows if own_stage else 0,
        pooled=paired_losses([everywhere]),
        balanced=paired_losses(list(pairs.values()), final=True),
        ctr_change=_ctr_change(seen.tallies, incumbent, rival),
        error_rate=errors,
        extra_slow_rate=slow,
        sample_ratio_mismatch=sample_ratio_mismatch(seen.units, rollout.shares),
    )


def _total(seen: Experiment, *wanted: str) -> Tally:
    return Tally.total(tally for cell, tally in seen.tallies.items() if cell.pair == wanted)


def paired_losses(pairs: Sequence[tuple[Tally, Tally]], *, final: bool = False) -> Paired | None:
    """The mean loss over sets of rows, each scored by the incumbent and by the rival.

    A `final` figure decides on all traffic, so however many rows one day has, it does not settle that.
    """
    if not all(incumbent.is_enough for incumbent, _ in pairs):
        return None
    clicks = min(incumbent.clicked_rows for incumbent, _ in pairs) * len(pairs)
    aucs = [relative_loss(incumbent.auc(), rival.auc()) for incumbent, rival in pairs]
    falls = [relative_loss(incumbent.log_loss(), rival.log_loss()) for incumbent, rival in pairs]
    share, periods = 1 / len(pairs), min(incumbent.periods for incumbent, _ in pairs)

    def bounded(loss: Estimate) -> Interval:
        of_a_period = variance_over_units(loss) * clicks / _CLICKS_A_PERIOD_IS_WORTH
        return sequence(loss, clicks, ALPHA, until_periods_tell(of_a_period, periods) if final else 0.0)

    auc, log_loss = _weighted_sum(aucs, [share] * len(pairs)), _weighted_sum(falls, [-share] * len(pairs))
    return Paired(bounded(auc), bounded(log_loss), periods, one_look(auc, ALPHA / 2))


def _weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    values, influences = [each.value for each in estimates], [each.influence for each in estimates]
    return Estimate(float(np.dot(weights, values)), np.tensordot(weights, influences, 1))


def _ctr_change(tallies: Mapping[Cell, Tally], incumbent: str, rival: str) -> Interval | None:
    """The rival's CTR over the incumbent's, less 1. Stages are pooled with Mantel-Haenszel weights."""
    stages = [
        (tallies[other], tally)
        for cell, tally in tallies.items()
        if cell.pair == (rival,) * 3 and (other := Cell(cell.arms_revision, *(incumbent,) * 3)) in tallies
    ]
    old_rows, new_rows = Tally.total(old for old, _ in stages), Tally.total(new for _, new in stages)
    expected = sum(new.rows * old.ctr().value for old, new in stages)
    if (
        min(old_rows.groups, new_rows.groups) < MIN_GROUPS
        or min(old_rows.clicked_rows, expected) < MIN_CLICKS
    ):
        return None
    if not new_rows.clicked_rows:
        return Interval(-1.0, -1.0, multiplier(expected, GUARD_ALPHA) ** 2 / expected - 1)
    weights = [1 / (1 / old.impressions + 1 / new.impressions) for old, new in stages]
    before, after = (_weighted_sum([stage[side].ctr() for stage in stages], weights) for side in (0, 1))
    influence = after.influence / after.value - before.influence / before.value
    logs = sequence(Estimate(math.log(after.value / before.value), influence), expected)
    return Interval(
        math.expm1(logs.estimate), math.expm1(logs.lower), math.expm1(min(logs.upper, _LARGEST_LOG))
    )


def _health(
    incumbent: np.ndarray | None, rival: np.ndarray | None
) -> tuple[Interval | None, Interval | None]:
    if incumbent is None or rival is None:
        return None, None
    (requests, failed, slow), (others, _, others_slow) = rival, incumbent
    if min(np.count_nonzero(requests), np.count_nonzero(others)) < MIN_GROUPS:
        return None, None
    extra_slow = _weighted_sum([ratio(slow, requests), ratio(others_slow, others)], [1, -1])
    return sequence(ratio(failed, requests), requests.sum()), sequence(extra_slow, requests.sum())


def sample_ratio_mismatch(units: Mapping[str, np.ndarray], shares: Mapping[str, float]) -> bool:
    """Whether some arm has more or fewer distinct units than its share can explain."""
    if len(shares) < 2:
        return False
    # Every arm's sample is complete below the lowest hash at which one of them was cut off.
    cutoff = min([int(kept[-1]) for kept in units.values() if len(kept) == KEPT_UNITS], default=2**64 - 1)
    counts = {arm: int(np.count_nonzero(units[arm] <= cutoff)) if arm in units else 0 for arm in shares}
    total = sum(counts.values())
    # Two arms mirror each other, which makes two one-sided tests. More arms make two for each.
    sides = 2 if len(shares) == 2 else 2 * len(shares)
    bound = multiplier(total * 2**64 / (cutoff + 1), GUARD_ALPHA / sides)
    return any(
        abs(counts[arm] - total * share) > bound * math.sqrt(total * share * (1 - share))
        for arm, share in shares.items()
        if total * min(share, 1 - share) >= MIN_GROUPS
    )
