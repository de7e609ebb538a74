"""What the loop would have done on a past log: the real engine, controller and job, on its clock."""

import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from secateur.controller.supervisor import job_is_wanted
from secateur.controller.tick import Controller
from secateur.monitoring.figures import Snapshot
from secateur.monitoring.overview import moment
from secateur.simulation.replay import refuse_weights, visits
from secateur.upkeep.reprune import reprune
from secateur.upkeep.runs import Run
from secateur.upkeep.training_rows import Rows
from secateur_core.console import say
from secateur_core.errors import InputError, SecateurError
from secateur_core.features.schema import Column
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.home.store import Store
from secateur_core.logs.log import Log
from secateur_core.logs.splits import LABEL, TIME, UNIT
from secateur_core.settings import Settings
from secateur_service.engine import Engine

POSITION = "__position__"
_LEAST_ROWS = 2_000


@dataclass
class Clock:
    now: float

    def __call__(self) -> float:
        return self.now


@dataclass(frozen=True)
class Outcome:
    served: pl.DataFrame
    """A row for each live row, in the log's order: time, unit and label, then `version`, `speedup`, and the
    scores as served (`score`), by that version's parent (`dense`) and by the first version (`frozen`)."""
    decisions: list[Rollout]
    runs: list[Run]


class Rehearsal:
    """The whole loop in one process, in a home of its own. Time passes only as `clock.now` is set."""

    def __init__(self, home: Path, settings: Settings, start: float) -> None:
        self.settings = settings
        self.clock = Clock(start)
        self.registry = Registry(Store(home), settings.name, self.clock)
        self.log = RolloutLog(self.registry)
        self.engine = Engine(self.registry.store, settings.serve, settings.name, self.clock)
        self.controller = Controller(self.registry, self.settings)
        self.runs: list[Run] = []

    def go_live(self, past: Rows) -> str:
        """Train and compress as the job does, and give the result all traffic."""
        from secateur_compress import jobs

        settings = self.settings
        splits = past.split(settings.compress.budget_for("auc"), settings.loop.half_life, settings.train.seed)
        first = jobs.compress(self.registry, jobs.train_parent(self.registry, splits, settings), settings)
        if not (first.gate and first.gate.passed):
            raise SecateurError("The first model did not pass the gate, so nothing would have gone live.")
        self.log.adopt_first(first.version)
        self.engine.refresh()
        return first.version

    def next_step(self) -> float:
        """Coarser than the controller's own tick, which makes a rollout a little slower than it would be."""
        rollout, loop = self.log.latest(), self.settings.loop
        return max(loop.attribution_window, loop.period / (12 if rollout and rollout.ramp else 4))

    def tick(self, now: float) -> Snapshot:
        self.clock.now = now
        self.engine.seal()
        before, snapshot = self.log.newest_number(), self.controller.tick()
        assert snapshot
        if snapshot.revision > before and (rollout := self.log.latest()):
            say(f"{moment(now)}  {rollout.reason}")
        if self.settings.loop.run_schedule and job_is_wanted(self.log, snapshot, self.settings):
            say(f"{moment(now)}  The re-prune job runs.")
            try:
                self.runs += filter(None, [reprune(self.registry, self.settings, if_due=True)])
            except InputError as error:
                say(f"The job failed, and will be repeated: {error}")
        self.engine.refresh()
        return snapshot


def backtest(log: Log, start: float | None, settings: Settings, home: Path) -> Outcome:
    """Go live at `start`, by default after the first quarter of the rows. Only column kinds look ahead."""
    refuse_weights(settings)
    if log.roles.time is None:
        raise InputError("A backtest needs to know when each row was shown. Name that column with --time.")
    rows = log.rows.with_row_index(POSITION).sort(TIME, maintain_order=True).collect()
    if missing := rows[TIME].null_count():
        raise InputError(
            f"{missing:,} rows have no time in {log.roles.time!r}. A backtest needs one in each."
        )
    times = rows[TIME].to_numpy()
    start = float(times[len(times) // 4]) if start is None else start
    done = int(np.searchsorted(times, start))
    if done < _LEAST_ROWS or done == len(times):
        raise InputError(
            f"The log runs from {moment(times[0])} to {moment(times[-1])}, with {done:,} of its "
            f"{len(times):,} rows before the start. It needs {_LEAST_ROWS:,} before, and some after."
        )
    # The rows hold seconds by now, whatever the file's pattern was.
    columns = tuple(msgspec.structs.replace(column, time_format=None) for column in log.columns)
    # A real Prometheus knows nothing of this clock, and there is no operator to ask.
    unattended = settings.loop.model_copy(
        update={"prometheus": None, "approval": False, "run_schedule": True}
    )
    rehearsal = Rehearsal(home, settings.model_copy(update={"loop": unattended}), start)
    first = rehearsal.go_live(
        Rows(columns, log.roles, rows[:done].drop(POSITION).lazy(), float(times[done - 1]))
    )
    frozen, parts, now = Scorer.from_registry(rehearsal.registry, first), [], start
    try:
        while done < len(times):
            step = rehearsal.next_step()
            # Nothing that happens in a long silence is lost by passing over it.
            silence = times[done] - now > 2 * settings.loop.deadline
            now += step * (math.floor((times[done] - now) / step) if silence else 1)
            upto = int(np.searchsorted(times, now))
            if upto > done:
                part = rows[done:upto]
                parts.append(_serve(rehearsal, part, columns).with_columns(frozen=frozen.score_frame(part)))
            if (done := upto) < len(times):
                rehearsal.tick(now)
    finally:
        rehearsal.engine.close()
    served = pl.concat(parts).sort(POSITION).drop(POSITION)
    return Outcome(served, list(rehearsal.log.history())[::-1], rehearsal.runs)


def _serve(rehearsal: Rehearsal, rows: pl.DataFrame, columns: tuple[Column, ...]) -> pl.DataFrame:
    scores, versions = [], []
    for visit in visits(rows, columns):
        assert visit.time is not None
        rehearsal.clock.now = visit.time
        answer = rehearsal.engine.predict(msgspec.json.encode(visit.request()))
        rehearsal.engine.feedback(msgspec.json.encode(visit.feedback(answer.request_id)))
        scores += answer.scores
        versions += [answer.version] * len(answer.scores)
    catalogue, answered = rehearsal.controller.catalogue, np.array(versions)
    dense, speedups = np.empty(len(scores), np.float32), np.empty(len(scores))
    for version in set(versions):
        mask = answered == version
        dense[mask] = catalogue.scorer(catalogue.dense_version(version)).score_frame(rows.filter(mask))
        speedups[mask] = catalogue.manifest(version).figures.speedup
    return rows.select(POSITION, TIME, UNIT, LABEL).with_columns(
        version=pl.Series(versions), speedup=speedups, score=pl.Series(scores, dtype=pl.Float32), dense=dense
    )
