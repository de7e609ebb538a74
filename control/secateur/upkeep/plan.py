"""The re-prune job's decision table: from a reading to what the job does."""

from dataclasses import dataclass

from secateur.monitoring.limits import drift_figures, in_doubt, past_limits
from secateur.upkeep.reading import Reading
from secateur_core.home.manifest import Manifest

# With no safer point to go by, the next search keeps half as much again of the parent's cost.
_RETREAT = 1.5


@dataclass(frozen=True)
class Plan:
    reason: str
    retrain: bool = False
    """Whether a new dense parent is trained."""
    search: bool = False
    """Whether to search again even if the old parent stays."""
    stale: bool = False
    gap: bool = False
    sibling: int | None = None
    """The point of the incumbent's frontier to move to at once."""
    max_rate: float | None = None

    @property
    def does_something(self) -> bool:
        return self.search or self.retrain


def make_plan(
    reading: Reading, incumbent: Manifest, limits: dict[str, float], *, due: bool, asked: bool
) -> Plan:
    """`due` says that the month is up, and `asked` that someone ran the job although it may not be."""
    figures, past = drift_figures(reading.drift), past_limits(reading.drift, limits)
    stale, gap = "staleness" in past, "compression_gap" in past
    findings = [
        f"its {name.replace('_', ' ')} is {figure}, {'past' if name in past else 'too wide to tell from'} "
        f"the limit of {limits[name]:.2%}"
        for name, figure in figures.items()
        if figure and name in {*past, *in_doubt(reading.drift, limits)}
    ]
    if reading.unknown:
        findings.append(f"its drift is unknown ({reading.unknown}), so nothing bolder is shipped")
    reason = f"{incumbent.version} is live and {'; '.join(findings) or 'healthy'}."
    if due:
        reason += " A scheduled run is due."
    if gap:
        safer = [
            i for i, point in enumerate(incumbent.frontier) if point.certified and point.rate < incumbent.rate
        ]
        nearest = incumbent.frontier[safer[-1]] if safer else None
        fits = nearest and nearest.figures.latency_ms <= 1000 * limits["latency_seconds"]
        below = max(1 - _RETREAT * (1 - incumbent.rate), incumbent.rate / 2)
        return Plan(
            reason,
            retrain=due or stale,
            search=True,
            stale=stale,
            gap=True,
            sibling=safer[-1] if fits else None,
            max_rate=below,
        )
    if stale or due or asked:
        return Plan(
            reason,
            retrain=True,
            search=asked,
            stale=stale,
            max_rate=incumbent.rate if reading.unknown else None,
        )
    return Plan(reason)
