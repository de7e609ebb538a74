"""Keeps one model's controller running: its lease, its recovery from errors, and its schedule."""

import contextlib
import os
import subprocess
import sys
import time

from secateur.controller.lease import CONTROLLER, ERASURE, JOB, Busy, Lease
from secateur.controller.tick import Controller
from secateur.monitoring.figures import Snapshot
from secateur.upkeep.reading import from_snapshot
from secateur.upkeep.reprune import plan_if_due
from secateur_core.console import say
from secateur_core.errors import SecateurError, StoreError
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.settings import Settings
from secateur_core.settings.loop import HOUR

_BACKLOG_SECONDS = 10.0
_LOWEST_PRIORITY = 19


def job_is_wanted(log: RolloutLog, snapshot: Snapshot, settings: Settings) -> bool:
    """By the controller's own figures. The job then reads for itself, from Prometheus if that is set."""
    rollout = log.latest()
    assert rollout
    reading = from_snapshot(snapshot, rollout.incumbent, settings.loop, log.registry.clock())
    plan = plan_if_due(log, rollout, reading, settings)
    return plan is not None and plan.does_something


class Supervisor:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry, self.settings = registry, settings
        self.log = RolloutLog(registry)
        self.errors = 0
        self._lease, self._holding = Lease(registry, CONTROLLER), contextlib.ExitStack()
        self._controller: Controller | None = None
        self._job: subprocess.Popen[bytes] | None = None
        self._no_job_before = 0.0
        self._last_trouble = ""
        self._announced = self.log.newest_number()

    def tick(self) -> bool:
        """True if there is a backlog, and the next tick should follow at once."""
        started = time.monotonic()
        try:
            if Lease(self.registry, ERASURE).is_taken():
                raise Busy("Its data is being erased.")
            if self._controller is None:
                # Otherwise a model that has just been deleted would come back as a lease and a checkpoint.
                if not self.log.newest_number():
                    return False
                self._holding.enter_context(self._lease.held())
                self._controller = Controller(self.registry, self.settings, self._lease.check)
            self._lease.check()
            if snapshot := self._controller.tick(_BACKLOG_SECONDS):
                self._announce(snapshot.revision)
                self._mind_schedule(snapshot)
        # Whatever went wrong, the store has the last good state, and the next tick starts again from it.
        except Exception as error:
            self._controller = None
            self._holding.close()
            self.errors += not isinstance(error, Busy)
            trouble = str(error) if isinstance(error, SecateurError) else repr(error)
            # A store that is away words each failure differently.
            kind = "store" if isinstance(error, StoreError) else trouble
            if kind != self._last_trouble:
                say(f"{self.registry.name}: {trouble} The controller tries again at each tick.")
            self._last_trouble = kind
            return False
        self._last_trouble = ""
        return time.monotonic() - started > _BACKLOG_SECONDS

    def _announce(self, newest: int) -> None:
        for number in range(self._announced + 1, newest + 1):
            if rollout := self.log.readable(number):
                say(f"{self.registry.name}: {rollout.reason}")
        self._announced = newest

    def _mind_schedule(self, snapshot: Snapshot) -> None:
        loop = self.settings.loop
        if self._job is not None:
            if self._job.poll() is None:
                return
            # A job that is killed for memory leaves no record, and one may find nothing to do by Prometheus.
            rest = HOUR if self._job.returncode else 4 * loop.tick
            self._job, self._no_job_before = None, time.monotonic() + min(rest, loop.cooldown)
        ready = loop.run_schedule and time.monotonic() >= self._no_job_before
        if (
            ready
            and job_is_wanted(self.log, snapshot, self.settings)
            and not Lease(self.registry, JOB).is_taken()
        ):
            command = [sys.executable, "-P", "-m", "secateur", "reprune", "--if-due"]
            self._job = subprocess.Popen(command, env=self._environment(), stdin=subprocess.DEVNULL, stdout=2)
            os.setpriority(os.PRIO_PROCESS, self._job.pid, _LOWEST_PRIORITY)

    def _environment(self) -> dict[str, str]:
        sections = {
            f"SECATEUR_{name.upper()}": getattr(self.settings, name).model_dump_json(exclude_unset=True)
            for name in ("data", "train", "compress", "prune", "loop")
        }
        return {
            # Threads that spin while they wait for each other get nowhere on cores that serving keeps busy.
            "OMP_WAIT_POLICY": "PASSIVE",
            **os.environ,
            **sections,
            "SECATEUR_HOME": self.registry.store.home,
            "SECATEUR_NAME": self.registry.name,
        }

    def close(self) -> None:
        if self._job is not None:
            self._job.terminate()
            self._job.wait()
        self._holding.close()
