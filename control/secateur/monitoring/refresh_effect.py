"""What refreshes have done for the incumbent: its scores as served, against those of its own weights."""

from collections.abc import Callable, Sequence

from secateur.labelling.labelled import unrefreshed
from secateur.monitoring.comparison import paired_losses
from secateur.monitoring.figures import LEAST_PERIODS, Paired, RefreshEffect
from secateur.monitoring.live_quality import paired_tallies
from secateur.monitoring.summary import Summary
from secateur_core.home.rollout import Rollout


def refresh_effect(rollout: Rollout, recent: Sequence[Summary]) -> RefreshEffect | None:
    """Each row was served before any refresh had learnt it. None while the incumbent has no refresh."""
    version = rollout.incumbent
    if not (live := rollout.refresh_of(version)):
        return None
    fresh_start = max(rollout.refreshes.taken_back, default=0)

    def losses(counts: Callable[[int], bool], least_periods: int) -> Paired | None:
        own_weights, served = paired_tallies(recent, version, unrefreshed(version), counts)
        return paired_losses([(own_weights, served)]) if served.periods >= least_periods else None

    return RefreshEffect(
        number=live,
        latest=losses(live.__eq__, 1),
        recent=losses(lambda number: number > fresh_start or number == live, LEAST_PERIODS),
    )
