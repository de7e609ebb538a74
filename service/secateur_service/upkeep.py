"""A worker's background threads. Each chore has its own, so that a slow store holds up no other."""

import logging
import threading
from collections.abc import Callable

from secateur_core.errors import StoreError
from secateur_service.engine import Engine, each_despite_errors
from secateur_service.recorder import Recorder

logger = logging.getLogger("secateur")

SYNC_SECONDS = 0.05
"""Flushing takes the CPU from requests for as long as there is to flush, so it is done in small steps."""
_TALLY_SECONDS = 1.0


class Upkeep:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stopping = threading.Event()
        self._failing: set[str] = set()
        settings = engine.settings
        chores = [
            ("Following the rollout", engine.refresh, settings.reload_seconds),
            ("Flushing the journal", self._sync, SYNC_SECONDS),
            ("Counting unseen values", engine.flush_tallies, _TALLY_SECONDS),
            ("Compressing the journal", self._compress, SYNC_SECONDS),
            ("Sealing the journal", engine.seal, settings.journal_seal_seconds),
            ("Tidying the journal", self._tidy, settings.journal_seal_seconds),
        ]
        self._threads = [threading.Thread(target=self._repeat, args=chore, daemon=True) for chore in chores]

    def start(self) -> None:
        """Returns once the models that can be loaded are."""
        self._try("Following the rollout", self._engine.refresh)
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._try("Closing the journal", self._engine.close)

    def _sync(self) -> None:
        each_despite_errors(Recorder.sync, self._engine.recorders.values())

    def _compress(self) -> None:
        each_despite_errors(Recorder.compress, self._engine.recorders.values())

    def _tidy(self) -> None:
        each_despite_errors(Recorder.tidy, self._engine.stored_recorders)

    def _repeat(self, title: str, chore: Callable[[], None], seconds: float) -> None:
        # The first round is at once: a worker that replaces a dead one has its segments to seal.
        while True:
            self._try(title, chore)
            if self._stopping.wait(seconds):
                return

    def _try(self, title: str, chore: Callable[[], None]) -> None:
        try:
            chore()
        except Exception as error:  # Whatever it is, serving goes on and the chore is tried again.
            if title not in self._failing:
                logger.error(
                    "%s failed: %s", title, error, exc_info=not isinstance(error, StoreError | OSError)
                )
            self._failing.add(title)
        else:
            if title in self._failing:
                logger.info("%s works again.", title)
            self._failing.discard(title)
        self._engine.metrics.store_failing.set(bool(self._failing))
