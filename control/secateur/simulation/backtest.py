"""What the loop would have done on a past log: the real engine, controller and job, on its clock."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from secateur.controller.supervisor import job_is_wanted
from secateur.controller.tick import Controller
from secateur.labelling.exclusions import without
from secateur.monitoring.figures import Snapshot
from secateur.monitoring.overview import moment
from secateur.simulation.replay import refuse_weights, visits
from secateur.upkeep.reprune import reprune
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
from secateur_service.engine import Engine, answering_version

LINE = "__line__"
_LEAST_ROWS, _TIMED_ROWS = 2_000, 256
_MARGIN = 1.01


@dataclass
class Clock:
    now: float

    def __call__(self) -> float:
        return self.now


@dataclass(frozen=True)
class Outcome:
    served: pl.DataFrame
    """A row for each live row, in the log's order: time, unit and label, then `version`, `speedup`, and the
    scores as served (`score`), by that version's parent, refreshed as it was (`dense`), and by the first
    version without any refresh (`frozen`)."""
    decisions: list[Rollout]
    refreshes: int
    excluded_rows: int
    """Those that were left out of statistics and learning, because a feed looked broken."""


class Rehearsal:
    """The whole loop in one process, in a home of its own. Time passes only as `clock.now` is set."""

    def __init__(self, home: Path, settings: Settings, start: float) -> None:
        self.settings = settings
        self.clock = Clock(start)
        self.registry = Registry(Store(home), settings.name, self.clock)
        self.log = RolloutLog(self.registry)
        self.engine = Engine(
            self.registry.store, settings.serve, settings.name, self.clock, loop=settings.loop
        )
        self.controller = Controller(self.registry, self.settings)
        self._refresh_problem: str | None = None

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
        """Coarser than the controller's own tick, which makes a rollout a little slower than it would be.

        One tick falls just after each period's last rows have matured, so that no refresh is late.
        """
        rollout, loop = self.log.latest(), self.settings.loop
        step = min(loop.period / (8 if rollout and rollout.ramp else 2), loop.refresh or math.inf)
        step = max(loop.attribution_window, step)
        return step - (self.clock.now - _MARGIN * loop.attribution_window + 1e-3) % step + 1e-3

    def tick(self, now: float) -> Snapshot:
        self.clock.now = now
        self.engine.seal()
        before, snapshot = self.log.newest_number(), self.controller.tick()
        assert snapshot
        for number in range(before + 1, snapshot.revision + 1):
            if (rollout := self.controller.catalogue.revision(number)).action != "refresh":
                say(f"{moment(now)}  {rollout.reason}")
        if snapshot.refresh_problem not in (None, self._refresh_problem):
            say(f"{moment(now)}  {snapshot.refresh_problem}")
        self._refresh_problem = snapshot.refresh_problem
        if self.settings.loop.run_schedule and job_is_wanted(self.log, snapshot, self.settings):
            say(f"{moment(now)}  The re-prune job runs.")
            try:
                reprune(self.registry, self.settings, if_due=True)
            except InputError as error:
                say(f"The job failed, and will be repeated: {error}")
        self.engine.refresh()
        return snapshot


def backtest(log: Log, start: float | None, settings: Settings, home: Path) -> Outcome:
    """Go live at `start`, by default after the first quarter of the rows. Only column kinds look ahead."""
    refuse_weights(settings)
    if log.roles.time is None:
        raise InputError("A backtest needs to know when each row was shown. Name that column with --time.")
    rows = log.rows.with_row_index(LINE).sort(TIME, maintain_order=True).collect()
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
    first = rehearsal.go_live(Rows(columns, log.roles, rows[:done].drop(LINE).lazy(), float(times[done - 1])))
    frozen, parts, now = Scorer.from_registry(rehearsal.registry, first), [], start
    replay = _Replay(rehearsal, columns, rows[done - _TIMED_ROWS : done])
    try:
        while done < len(times):
            step = rehearsal.next_step()
            # Nothing that happens in a long silence is lost by passing over it.
            silence = times[done] - now > 2 * settings.loop.deadline
            now = float(times[done]) if silence else now + step
            upto = int(np.searchsorted(times, now))
            if upto > done:
                part = rows[done:upto]
                parts.append(replay.serve(part).with_columns(frozen=frozen.score_frame(part)))
            if (done := upto) < len(times):
                rehearsal.tick(now)
    finally:
        rehearsal.engine.close()
    served = pl.concat(parts).sort(LINE).drop(LINE)
    sound = without(served, rehearsal.controller.labeller.state.excluded(rehearsal.registry))
    revisions = list(rehearsal.log.history())[::-1]
    decisions = [each for each in revisions if each.action != "refresh"]
    return Outcome(served, decisions, len(revisions) - len(decisions), served.height - sound.height)


class _Replay:
    """Sends a log's rows through the engine, and scores them as the parent of each one's version would."""

    def __init__(self, rehearsal: Rehearsal, columns: tuple[Column, ...], timed_rows: pl.DataFrame) -> None:
        self._rehearsal, self._columns, self._timed_rows = rehearsal, columns, timed_rows
        self._catalogue = rehearsal.controller.catalogue
        self._speedups: dict[object, float] = {}

    def serve(self, rows: pl.DataFrame) -> pl.DataFrame:
        engine, clock, catalogue, scores, versions = (
            self._rehearsal.engine,
            self._rehearsal.clock,
            self._catalogue,
            [],
            [],
        )
        for time, together in groupby(visits(rows, self._columns), key=lambda visit: visit.time):
            assert time is not None
            clock.now, batch = time, list(together)
            jobs = [engine.admit_predict(msgspec.json.encode(visit.request())) for visit in batch]
            engine.run(jobs)
            for visit, job in zip(batch, jobs, strict=True):
                engine.feedback(msgspec.json.encode(visit.feedback(job.request_id)))
                scores.append(job.result)
                versions += [answering_version(job)] * job.size
        rollout, answered = engine.deployment(None).rollout, np.array(versions)
        dense, speedups = np.empty(rows.height, np.float32), np.empty(rows.height)
        for version in set(versions):
            mask, parent = answered == version, catalogue.dense_version(version)
            dense[mask] = catalogue.refreshed(parent, rollout.refresh_of(parent)).score_frame(
                rows.filter(mask)
            )
            speedups[mask] = self._speedup(version, rollout.refresh_of(version))
        return rows.select(LINE, TIME, UNIT, LABEL).with_columns(
            version=pl.Series(versions), speedup=speedups, score=np.concatenate(scores), dense=dense
        )

    def _speedup(self, version: str, refresh: int) -> float:
        """Of the graph as served, over its unrefreshed parent's. It is timed again when it has grown."""
        from secateur_compress.pipeline.latency import time_interleaved

        catalogue = self._catalogue
        if not refresh:
            return catalogue.manifest(version).figures.speedup
        served, parent = (
            catalogue.refreshed(version, refresh),
            catalogue.scorer(catalogue.dense_version(version)),
        )
        if (
            shape := (version, len(served.schema.fields), served.schema.offsets[-1].bit_length())
        ) not in self._speedups:
            calls = [
                partial(each.session.run, None, each.frame_inputs(self._timed_rows))
                for each in (served, parent)
            ]
            seconds = time_interleaved(calls, 0.2)
            self._speedups[shape] = float(np.median(seconds[:, 1] / seconds[:, 0]))
        return self._speedups[shape]
