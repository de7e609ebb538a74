"""The whole loop on simulated traffic over real HTTP, with days shrunk to seconds."""

import dataclasses
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from secateur.controller.process import running_control
from secateur.monitoring.figures import Snapshot, load_snapshot
from secateur.monitoring.limits import past_limits
from secateur.rollouts import transitions
from secateur.simulation.traffic import Traffic, as_rows
from secateur.simulator import Simulator, World
from secateur.status.text import describe_comparisons, describe_qualities, notes
from secateur.upkeep.reading import read_drift
from secateur.upkeep.refresh.job import refresh_now
from secateur.upkeep.reprune import reprune
from secateur_compress import jobs
from secateur_core.console import say
from secateur_core.errors import SecateurError
from secateur_core.home.manifest import Manifest
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog, split
from secateur_core.settings import Settings
from secateur_service.process import free_port, running_service

SETTINGS: dict[str, dict[str, Any]] = {
    "train": {"hidden": (128, 128), "max_epochs": 8},
    "compress": {"budget": 0.005, "trials": 2, "effort": 0.2},
    "serve": {"host": "127.0.0.1", "workers": 1, "reload_seconds": 0.1, "journal_seal_seconds": 0.25},
    "loop": {
        "tick": 0.25,
        "attribution_window": 1,
        "period": 2,
        "half_life": 4,
        "ctr_patience": 1,
        # So few users pin CTR down only roughly, however long they click.
        "ctr_floor": 0.4,
        "deadline": 300,
        "cooldown": 1,
        "run_schedule": False,
        "refresh": 0,
    },
}
WORLD = World(users=1_500, items=150, zipf=0.5, click_delay=0.1, shift=0.6)
LOG_ROWS = 60_000
_BRISK, _GENTLE = 600, 100
_PATIENCE = 240.0

Found = TypeVar("Found")


def port_or_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return free_port()
    return port


class Demo:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry, self.settings, self.log = registry, settings, RolloutLog(registry)
        self.traffic = Traffic(Simulator(WORLD), _BRISK)
        self._started = time.monotonic()

    @contextmanager
    def played(self) -> Iterator[dict[str, Any]]:
        """Tell the story, and yield its outcome while everything is still running."""
        parent, first = self._compress()
        self.registry.store.make_folder(self.registry.store.scratch)
        with (
            (self.registry.store.scratch / "demo-service.log").open("wb") as messages,
            running_service(self.settings, log=messages) as service,
            running_control(self.settings) as page,
            self.traffic.flowing(service.url, self.settings),
        ):
            say(f"The service is at {service.url}, and the status page at {page}")
            self._compare(parent.version, first.version)
            self._drift(first.version)
            refresh = self._refresh(first.version)
            fresh = self._reprune()
            self._refuse(first.version)
            self.traffic.requests_a_second = _GENTLE
            yield {
                "home": self.registry.store.home,
                "service": service.url,
                "status_page": page,
                "first": first.version,
                "speedup": first.figures.speedup,
                "refresh": refresh,
                "promoted": fresh,
                "refused": first.version,
                "requests": self.traffic.requests,
                "seconds": round(time.monotonic() - self._started, 1),
            }

    def _chapter(self, title: str) -> None:
        say(f"\n[{time.monotonic() - self._started:3.0f} s] {title}")

    def _wait(self, what: str, find: Callable[[], Found | None]) -> Found:
        deadline = time.monotonic() + _PATIENCE
        while not (found := find()):
            if self.traffic.failure:
                raise SecateurError(f"The simulated traffic failed: {self.traffic.failure}")
            if time.monotonic() > deadline:
                raise SecateurError(f"The demo waited {_PATIENCE:.0f} s for {what}, in vain.")
            time.sleep(0.2)
        return found

    def _measured(self, what: str, enough: Callable[[Snapshot], object]) -> Snapshot:
        return self._wait(
            what,
            lambda: (snapshot := load_snapshot(self.registry)) and (snapshot if enough(snapshot) else None),
        )

    def _change(self, step: Callable[[Rollout], Rollout]) -> None:
        def on_latest(current: Rollout | None) -> Rollout:
            assert current
            return step(current)

        self.log.change(on_latest)

    def _compress(self) -> tuple[Manifest, Manifest]:
        self._chapter(f"1. Train a dense parent on {LOG_ROWS:,} simulated impressions, and compress it")
        rows = as_rows(self.traffic.simulator.log(LOG_ROWS, over=0.0))
        splits = rows.split(self.settings.compress.budget_for("auc"), self.settings.loop.history, 0)
        parent = jobs.train_parent(self.registry, splits, self.settings)
        first = jobs.compress(self.registry, parent, self.settings)
        figures = first.figures
        assert first.gate
        say(
            f"{first.version} is {figures.speedup:.1f}× faster and {figures.size_ratio:.1f}× smaller "
            f"than {parent.version}. It loses at most {first.gate.upper_bound:.2%} of AUC."
        )
        halves = {parent.version: 50.0, first.version: 50.0}
        self.log.change(lambda current: split(current, halves, "A fixed split: half of the users for each."))
        return parent, first

    def _compare(self, parent: str, first: str) -> None:
        self._chapter(f"2. Serve {parent} and {first} side by side, then roll {first} out")
        snapshot = self._measured(
            "the A/B test", lambda now: any(seen.clicks > 3_000 for seen in now.comparisons)
        )
        say("\n".join(describe_qualities(snapshot)))
        say("\n".join([f"Against {parent}:", *describe_comparisons(snapshot)]))
        self._change(
            lambda current: transitions.promote(
                current, first, "operator", f"An operator gave {first} all traffic."
            )
        )
        self._measured("a baseline", lambda now: (quality := now.quality(first)) and quality.drift.staleness)

    def _drift(self, first: str) -> None:
        self._chapter("3. Tastes change, and the live model grows stale")
        self.traffic.simulator = Simulator(dataclasses.replace(WORLD, shift_at=time.time()))
        limits = self._measured("the controller", bool).limits
        before = self._impressions()

        def stale() -> bool:
            return "staleness" in past_limits(
                read_drift(self.registry, first, self.settings.loop).drift, limits
            )

        self._wait("the drift to show", lambda: stale() and self._impressions() > before + LOG_ROWS / 2)

    def _impressions(self) -> float:
        return sum(totals.impressions for totals in self._measured("the controller", bool).totals.values())

    def _refresh(self, first: str) -> int:
        self._chapter(f"4. A refresh lets {first} learn the newest labels, in seconds")
        if (made := refresh_now(self.registry, self.settings.loop)) is None:
            raise SecateurError("The refresh found no new rows.")
        say(
            "\n".join(
                notes(self._measured("the refresh's effect", lambda now: now.refresh and now.refresh.recent))
            )
        )
        return made.number

    def _reprune(self) -> str:
        self._chapter(
            "5. The re-prune job trains a new parent, for what a refresh cannot mend, and searches again"
        )
        self.traffic.requests_a_second = _GENTLE
        run = reprune(self.registry, self.settings)
        self.traffic.requests_a_second = _BRISK
        if not (run and run.version):
            raise SecateurError("The re-prune job found no candidate.")
        self._chapter(f"6. The controller ramps {run.version} up on live evidence")
        if self._ramp_ended().incumbent != run.version:
            raise SecateurError(f"{run.version} was not promoted.")
        return run.version

    def _refuse(self, stale: str) -> None:
        self._chapter(f"7. Someone starts the stale {stale} again by mistake")
        reason = f"An operator began the ramp of {stale}, in the shadow."
        self._change(
            lambda current: transitions.start(
                current, stale, "operator", reason, self.settings.loop, time.time()
            )
        )
        if stale not in self._ramp_ended().sent_back:
            raise SecateurError(f"{stale} was not refused.")

    def _ramp_ended(self) -> Rollout:
        ended = self._wait("a decision", lambda: (now := self.log.latest()) and (None if now.ramp else now))
        self._measured("the controller", lambda now: now.revision >= ended.revision)
        return ended
