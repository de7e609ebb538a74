"""One run of the re-prune job: read the drift, follow the plan, and keep a record."""

from msgspec.structs import replace

from secateur.controller.lease import JOB, Lease
from secateur.monitoring.limits import limits_of
from secateur.upkeep.plan import Plan, make_plan
from secateur.upkeep.reading import Reading, read_drift
from secateur.upkeep.runs import Run, live_ranker, next_number, next_scheduled, recent_runs, resting, save_run
from secateur_core.console import say
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.settings import Settings


def plan_if_due(log: RolloutLog, rollout: Rollout, reading: Reading, settings: Settings) -> Plan | None:
    """The plan for a run that nobody asked for. None while the job has to keep still."""
    registry, now = log.registry, log.registry.clock()
    runs = recent_runs(registry)
    due = next_scheduled(log, runs, settings.loop) <= now
    # A trial may be the answer to the drift already, and a pause stops all but the schedule.
    occupied = rollout.challengers or rollout.paused_at is not None
    if occupied and not due:
        return None
    incumbent = registry.manifest(rollout.incumbent)
    plan = make_plan(reading, incumbent, limits_of(settings, incumbent), due=due, asked=False)
    new_gap = plan.gap and all(run.gap_of != incumbent.version for run in runs)
    return None if resting(runs, settings.loop, now, urgent=due or new_gap) else plan


def reprune(
    registry: Registry, settings: Settings, *, parent: str | None = None, if_due: bool = False
) -> Run | None:
    """None if `if_due` was given and nothing is due."""
    log = RolloutLog(registry)
    rollout = live_ranker(log)
    given = registry.parent(parent) if parent else None

    lease = Lease(registry, JOB)
    with lease.held():
        rollout = log.latest() or rollout
        incumbent, reading = (
            registry.manifest(rollout.incumbent),
            read_drift(registry, rollout.incumbent, settings.loop),
        )
        due = bool(given) or next_scheduled(log, recent_runs(registry), settings.loop) <= registry.clock()
        if if_due and not given:
            plan = plan_if_due(log, rollout, reading, settings)
            if plan is None or not (plan.does_something or reading.unknown):
                return None
        else:
            plan = make_plan(reading, incumbent, limits_of(settings, incumbent), due=due, asked=True)
        say(plan.reason)
        run = Run(
            next_number(registry),
            registry.clock(),
            plan.reason,
            source="prometheus" if settings.loop.prometheus else "controller",
            unknown=bool(reading.unknown),
            refresh=plan.retrain,
            early=if_due and not due,
            gap_of=incumbent.version if plan.gap else None,
        )
        save_run(registry, run)
        try:
            if plan.does_something:
                from secateur.upkeep.candidate import CandidateMaker

                run = CandidateMaker(log, settings, incumbent, plan, lease.check).carry_out(run, given)
            else:
                run = replace(run, outcome="skipped", result="Nothing was changed.")
        except Exception as error:
            save_run(registry, replace(run, outcome="failed", result=str(error), finished=registry.clock()))
            raise
        run = save_run(registry, replace(run, finished=registry.clock()))
        if run.outcome == "done":
            from secateur.upkeep.retention import clean

            clean(registry, settings)
        return run
