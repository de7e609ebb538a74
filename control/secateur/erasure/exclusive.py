"""Having a model's stored data to oneself."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from secateur.controller.lease import CONTROLLER, ERASURE, JOB, LAPSES_AFTER, Busy, Lease
from secateur_core.console import say
from secateur_core.home.registry import Registry
from secateur_core.journal.spool import recover
from secateur_core.journal.watermarks import Watermark, Watermarks
from secateur_core.settings.loop import LoopSettings

_POLL_SECONDS = 0.2
_SPARE_SECONDS = 5.0


@contextmanager
def exclusively(registry: Registry, settings: LoopSettings) -> Iterator[None]:
    """The controller pauses at its next tick, and then reads everything anew. Refused during a re-prune."""
    with ExitStack() as leases:
        for task in (ERASURE, JOB):
            leases.enter_context(Lease(registry, task).held())
        deadline, told = time.monotonic() + 2 * settings.tick + LAPSES_AFTER, False
        while True:
            try:
                leases.enter_context(Lease(registry, CONTROLLER).held())
                break
            except Busy:
                if time.monotonic() > deadline:
                    raise
                if not told:
                    say(f"Waiting for the controller of {registry.name} to pause.")
                told = True
                time.sleep(_POLL_SECONDS)
        yield


def wait_for_writers(
    registry: Registry, settings: LoopSettings, is_done: Callable[[Watermark], bool], longer: float = 0.0
) -> list[Watermark]:
    """Give each running worker two of its periods, and `longer`. Returns those that are not done by then."""
    watermarks, began = Watermarks(registry), time.monotonic()
    while True:
        recover(registry)
        left = [mark for mark in watermarks.read().values() if not (mark.closed or is_done(mark))]
        heard = [
            mark
            for mark in left
            if registry.clock() - max(mark.until, mark.written) < settings.replica_patience
        ]
        if not any(time.monotonic() - began < 2 * mark.period + _SPARE_SECONDS + longer for mark in heard):
            return left
        time.sleep(_POLL_SECONDS)
