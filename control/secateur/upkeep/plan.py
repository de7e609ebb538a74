"""The re-prune job's decision table: from a reading to what the job does."""

from dataclasses import dataclass

from secateur.monitoring.limits import past_limits
from secateur.upkeep.reading import Reading
from secateur_core.home.manifest import Manifest

# With no safer point to go by, the next search keeps half as much again of the parent's cost.
_RETREAT = 1.5


@dataclass(frozen=True)
class Plan:
    reason: str
    refresh: bool = False
    search: bool = False
    stale: bool = False
    gap: bool = False
    recalibrate: bool = False
    sibling: int | None = None
    """The point of the incumbent's frontier to move to at once."""
    max_rate: float | None = None

    @property
    def does_something(self) -> bool:
        return self.search or self.recalibrate


def make_plan(
    reading: Reading, incumbent: Manifest, limits: dict[str, float], *, due: bool, asked: bool
) -> Plan:
    """`due` says that the month is up, and `asked` that someone ran the job although it may not be."""
    drift, past = reading.drift, past_limits(reading.drift, limits)
    stale, gap = "staleness" in past, "compression_gap" in past
    findings = [
        f"its {name.replace('_', ' ')} is {figure}, past the limit of {limits[name]:.2%}"
        for name, figure in (
            ("staleness", drift.staleness),
            ("compression_gap", drift.gap),
            ("calibration", drift.calibration),
        )
        if name in past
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
            refresh=due or stale,
            search=True,
            stale=stale,
            gap=True,
            sibling=safer[-1] if fits else None,
            max_rate=below,
        )
    if "calibration" in past and not (stale or due):
        return Plan(reason, recalibrate=True)
    if stale or due or asked:
        return Plan(
            reason,
            refresh=True,
            search=True,
            stale=stale,
            max_rate=incumbent.rate if reading.unknown else None,
        )
    return Plan(reason)
