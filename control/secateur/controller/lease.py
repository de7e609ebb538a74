"""At most one holder of a named task for a model, across machines. A dead holder's lease lapses."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import msgspec

from secateur_core.errors import SecateurError, StoreError
from secateur_core.home.formats import load_cached
from secateur_core.home.registry import Registry
from secateur_core.processes import Process, this_host, this_process

FORMAT = 1
LAPSES_AFTER, RENEWED_EVERY = 120.0, 10.0
CONTROLLER, JOB, ERASURE = "controller", "re-prune job", "erasure"


class Busy(SecateurError):
    """Another process holds the lease."""


class Holder(Process, frozen=True):
    renewed: float
    format: int = FORMAT

    @property
    def is_alive(self) -> bool:
        return time.time() - self.renewed <= LAPSES_AFTER and self.is_running is not False


class Lease:
    """Each holder creates the next numbered key, which only one of several can. It runs on the wall clock."""

    def __init__(self, registry: Registry, task: str) -> None:
        self.registry, self.task = registry, task
        self._folder = f"{registry.prefix}/loop/leases/{task.replace(' ', '-')}"
        self._key: str | None = None

    def _keys(self) -> list[str]:
        return list(self.registry.store.sizes(self._folder))

    def _holder(self, keys: list[str]) -> Holder | None:
        found = load_cached(self.registry, keys[-1], Holder, FORMAT) if keys else None
        return found if found and found.is_alive else None

    def is_taken(self) -> bool:
        return self._holder(self._keys()) is not None

    def check(self) -> None:
        """Call before a write that only the holder may make."""
        if self._keys()[-1:] != [self._key]:
            raise Busy(f"Another process has taken over the {self.task} of {self.registry.name}.")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(done,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            self._write(renewed=0.0)

    def _take(self) -> None:
        keys = self._keys()
        holder = self._holder(keys)
        if holder and keys[-1] == self._key and (holder.host, holder.pid) == (this_host(), os.getpid()):
            holder = None  # Our own, which the store was away for when it was to be given up.
        self._key = f"{self._folder}/{int(keys[-1].rpartition('/')[2]) + 1 if keys else 1:08d}"
        if holder or not self.registry.store.create(self._key, _mine(time.time())):
            who = f", as process {holder.pid} on {holder.host.partition('/')[0]}" if holder else ""
            raise Busy(f"The {self.task} of {self.registry.name} is running already{who}.")
        self.check()
        for key in keys:
            self.registry.store.delete(key)

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(RENEWED_EVERY):
            self._write(renewed=time.time())

    def _write(self, renewed: float) -> None:
        assert self._key
        # If this fails for long, the lease lapses, and `check` finds out whether anyone took it.
        with contextlib.suppress(StoreError):
            self.registry.store.put(self._key, _mine(renewed))


def _mine(renewed: float) -> bytes:
    own = this_process()
    return msgspec.json.encode(Holder(own.host, own.pid, own.born, renewed))
