"""The record of the re-prune job's runs, and when the next is owed."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

import msgspec
from cronsim import CronSim

from secateur_core.errors import InputError
from secateur_core.home.formats import load_cached
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.settings.loop import HOUR, LoopSettings

FORMAT = 1


class Run(msgspec.Struct, frozen=True):
    number: int
    started: float
    reason: str
    """What was read, and why the job ran."""
    source: Literal["controller", "prometheus"] = "controller"
    unknown: bool = False
    refresh: bool = False
    """Whether it set out to train a new parent, which is what the schedule asks for."""
    early: bool = False
    """Whether drift started it."""
    gap_of: str | None = None
    """The version whose compression gap it set out to close, if any."""
    outcome: Literal["running", "failed", "skipped", "done"] = "running"
    """A run that was killed stays `running`."""
    finished: float | None = None
    result: str = ""
    parent: str | None = None
    version: str | None = None
    format: int = FORMAT


def live_ranker(log: RolloutLog) -> Rollout:
    """The rollout that a refresh or a re-prune works on."""
    registry, rollout = log.registry, log.latest()
    if rollout is None:
        raise InputError(
            f"Model {registry.name!r} in {registry.store.home} serves nothing yet. Run `compress` first."
        )
    if registry.manifest(rollout.incumbent).kind != "ranker":
        raise InputError(f"{registry.name} takes tensors. Only a ranker has labelled rows to learn from.")
    return rollout


def _folder(registry: Registry) -> str:
    return f"{registry.prefix}/loop/runs"


def next_number(registry: Registry) -> int:
    keys = list(registry.store.sizes(_folder(registry)))
    return int(keys[-1].rpartition("/")[2].removesuffix(".json")) + 1 if keys else 1


def save_run(registry: Registry, run: Run) -> Run:
    registry.store.put(f"{_folder(registry)}/{run.number:08d}.json", msgspec.json.encode(run))
    return run


def recent_runs(registry: Registry, least: int = 1) -> list[Run]:
    """Newest first: back to the last finished retraining, and no fewer than `least`."""
    runs: list[Run] = []
    for key in reversed(registry.store.sizes(_folder(registry))):
        if len(runs) >= least and _last_retraining(runs):
            break
        if run := load_cached(registry, key, Run, FORMAT):
            runs.append(run)
    return runs


def _last_retraining(runs: Sequence[Run]) -> Run | None:
    return next((run for run in runs if run.refresh and run.outcome == "done"), None)


def next_scheduled(log: RolloutLog, runs: Sequence[Run], settings: LoopSettings) -> float:
    """The schedule's first time after the last retraining. If that is past, the run is owed.

    The job's own ramp is let finish, or one that takes longer than the schedule's step would never end. That
    does not hold for a ramp that drift began.
    """
    if retraining := _last_retraining(runs):
        since = retraining.started
    else:
        first = log.readable(1)
        since = first.time if first else log.registry.clock()
    fires = next(CronSim(settings.schedule, datetime.fromtimestamp(since, UTC))).timestamp()
    ramp = rollout.ramp if (rollout := log.latest()) else None
    if ramp and ramp.by == "job" and not any(run.early and run.version == ramp.candidate for run in runs):
        return max(fires, ramp.deadline)
    return fires


def resting(runs: Sequence[Run], settings: LoopSettings, now: float, *, urgent: bool) -> bool:
    """Whether it is too soon after earlier runs. The cooldown does not hold back what is `urgent`."""
    rests = {
        "running": 0.0,
        "failed": min(HOUR, settings.cooldown),
        "skipped": min(settings.period, settings.cooldown),
        "done": 0.0 if urgent else settings.cooldown,
    }
    return any(now < (run.finished or run.started) + rests[run.outcome] for run in runs)
