"""One model's state as the store has it, for `status`, the status page and the metrics."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, islice

from secateur.controller.lease import JOB, Lease
from secateur.labelling.books import GAP_REASONS, REUSED_ID_LIMIT, SKEW_LIMIT
from secateur.monitoring.figures import Snapshot, load_snapshot
from secateur.monitoring.limits import DRIFT_METRICS, in_doubt, past_limits
from secateur.rollouts.policy import harm, serving_fault
from secateur.upkeep.runs import Run, next_scheduled, recent_runs
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.settings.loop import LoopSettings

_REVISIONS_READ, _GAPS_SHOWN = 60, 5


@dataclass(frozen=True)
class Overview:
    name: str
    now: float
    rollout: Rollout | None
    decisions: list[Rollout]
    """The newest first, like `runs`."""
    snapshot: Snapshot | None
    runs: list[Run]
    job_running: bool
    next_run: float | None

    @property
    def current(self) -> Snapshot | None:
        """The snapshot, unless the rollout has changed since: its comparisons are then about other arms."""
        matches = self.snapshot and self.rollout and self.snapshot.revision == self.rollout.revision
        return self.snapshot if matches else None

    @property
    def last_run_failed(self) -> bool:
        outcome = self.runs[0].outcome if self.runs else None
        return outcome == "failed" or (outcome == "running" and not self.job_running)


def look(log: RolloutLog, settings: LoopSettings, decisions: int = 10) -> Overview:
    registry = log.registry
    rollout, runs = log.latest(), recent_runs(registry, least=5)
    snapshot = load_snapshot(registry)
    return Overview(
        name=registry.name,
        now=registry.clock(),
        rollout=rollout,
        decisions=list(islice(without_routine(islice(log.history(), _REVISIONS_READ)), decisions)),
        snapshot=snapshot,
        runs=runs,
        job_running=bool(runs) and runs[0].outcome == "running" and Lease(registry, JOB).is_taken(),
        next_run=next_scheduled(log, runs, settings) if snapshot else None,
    )


def without_routine(revisions: Iterable[Rollout]) -> Iterator[Rollout]:
    """From the newest. Of the refreshes only the first stays, or they would crowd out all else."""
    refreshes = count()
    return (each for each in revisions if each.action != "refresh" or not next(refreshes))


def doubts(view: Overview) -> list[str]:
    """The incumbent's figures that are unknown or too wide to tell. With any, it is not called healthy."""
    snapshot = view.snapshot
    quality = snapshot and view.rollout and snapshot.quality(view.rollout.incumbent)
    names = in_doubt(quality.drift, snapshot.limits) if snapshot and quality else DRIFT_METRICS.values()
    return [name.replace("_", " ") for name in names]


def alarms(view: Overview, settings: LoopSettings) -> list[str]:
    """What an operator should look into, the gravest first."""
    found, snapshot = [], view.snapshot
    if snapshot:
        if view.now - snapshot.time > settings.reading_max_age:
            found.append(f"The controller has not run since {moment(snapshot.time)}.")
        if snapshot.lag > settings.allowed_lag:
            found.append(f"Labelling is {snapshot.lag:,.0f} s behind.")
        if snapshot.broken_feed:
            what = (
                f"Many values of {snapshot.odd_column!r} are missing, or far outside those that the model "
                "was trained on."
                if snapshot.odd_column
                else f"The {snapshot.broken_feed} feed looks broken."
            )
            found.append(
                f"{what} Decisions and learning are held, and these rows are left out. If the change is "
                "real, run `secateur exclude --undo`."
            )
        found += _lost_labels(snapshot)
        found += filter(None, (*snapshot.problems, snapshot.refresh_problem))
        for quality in snapshot.qualities:
            # A holdback grows stale with its child, and is not what anyone would re-prune.
            if view.rollout and quality.version != view.rollout.holdback:
                found += [
                    f"The {name.replace('_', ' ')} of {quality.version} is past its limit of "
                    f"{snapshot.limits[name]:.2%}."
                    for name in sorted(past_limits(quality.drift, snapshot.limits))
                ]
    if view.current and view.rollout:
        for seen in view.current.comparisons:
            fault = serving_fault(seen, settings) or harm(seen, view.current.limits["compression_gap"])
            if fault and seen.version in view.rollout.challengers:
                found.append(f"{seen.version} is on trial, and {fault}.")
    if view.rollout and view.rollout.refreshes.newest in view.rollout.refreshes.taken_back:
        found.append(
            f"Refresh {view.rollout.refreshes.newest} was taken back. The next is made without the rows "
            "that it had learnt."
        )
    if view.last_run_failed:
        found.append(f"The last re-prune failed. {view.runs[0].result or 'It was interrupted.'}")
    return found


def _lost_labels(snapshot: Snapshot) -> Iterator[str]:
    for gap in snapshot.gaps[-_GAPS_SHOWN:]:
        yield (
            f"The journal's records from {moment(gap.start)} to {moment(gap.end)} {GAP_REASONS[gap.reason]}. "
            "Requests that could have had a click among them are not labelled."
        )
    if snapshot.reused_id_share > REUSED_ID_LIMIT:
        yield (
            f"{snapshot.reused_id_share:.0%} of recent requests share their `request_id` with a different "
            "request, and are not labelled. Send an id that is unique to each, or none."
        )
    if snapshot.clock_skew > SKEW_LIMIT:
        yield f"The replicas' and the controller's clocks differ by at least {snapshot.clock_skew:,.0f} s."


def moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
