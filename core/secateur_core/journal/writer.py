"""One worker's end of one model's journal."""

import math
import os
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from secateur_core.errors import StoreError
from secateur_core.files import lock_folder
from secateur_core.home.registry import Registry
from secateur_core.journal import segments
from secateur_core.journal.blocks import Block, Feedback, Request, pack

SEGMENT_BYTES = 32 * 2**20
_CACHED_TAIL = 2**16
"""Without its last page in memory, the next append to a segment would wait for the disk."""


class JournalWriter:
    """Stamps records with the registry's clock. Any thread may `append` and `sync`; one at a time seals.

    Nothing is accepted before the first `seal`, which tells the store that this writer exists.
    """

    def __init__(self, registry: Registry, max_backlog: float = math.inf) -> None:
        self.registry = registry
        self.backlog = 0
        """Bytes that are on this machine and not yet in the store."""
        self.accepting = False
        self._max_backlog = max_backlog
        self._name = secrets.token_hex(6)
        self._folder = segments.open_folder(registry) / self._name
        self._folder_lock: int | None = None
        self._lock = threading.Lock()
        self._file: int | None = None
        self._path = self._folder
        self._started = 0
        self._unsealed: dict[Path, int] = {}
        """Segments with their sizes, the open one included."""
        self._unsynced: set[Path] = set()
        self._floor = 0.0
        self._refused_since: float | None = None

    def _now(self) -> float:
        # A clock that steps back must not put a record behind a published watermark.
        self._floor = max(self._floor, segments.journal_time(self.registry))
        return self._floor

    def append(self, requests: Sequence[Request] = (), feedback: Sequence[Feedback] = ()) -> bool:
        """True once the kernel has the records, which then survive this process. False if there is no room.

        After one refusal everything is refused until the next `seal`, so that small feedback is not
        acknowledged while the larger requests that it refers to are dropped.
        """
        with self._lock:
            now = self._now()
            if self.accepting:
                self.accepting = self._write(pack(Block(now, requests, feedback, self._refused_since)), now)
            if self.accepting:
                self._refused_since = None
            elif self._refused_since is None:
                self._refused_since = now
            return self.accepting

    def _write(self, data: bytearray, now: float) -> bool:
        if self.backlog + len(data) > self._max_backlog:
            return False
        try:
            if self._file is None:
                self._file = self._start_segment(now)
            written = os.write(self._file, data)
        except OSError:
            return False
        self._unsealed[self._path] += written
        self._unsynced.add(self._path)
        self.backlog += written
        if self._unsealed[self._path] >= SEGMENT_BYTES:
            self._finish_segment()
        return written == len(data)

    def _start_segment(self, now: float) -> int:
        path = self._folder / segments.segment_name(now, self._name, self._started)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        self._started += 1
        self._path, self._unsealed[path] = path, 0
        return file

    def _finish_segment(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            with suppress(OSError):
                os.close(file)

    def sync(self) -> None:
        """Make what has been appended survive a power cut."""
        with self._lock:
            paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
                # Nothing reads these pages soon, and reusing them is cheaper than filling fresh ones.
                done = file.seek(0, os.SEEK_END) - _CACHED_TAIL
                if done > 0 and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, done, os.POSIX_FADV_DONTNEED)

    def seal(self) -> int:
        """Move everything appended so far to the store, publish a watermark, and return the bytes moved."""
        try:
            if self._folder_lock is None:
                self._enrol()
            with self._lock:
                self._finish_segment()
                until, finished = self._now(), list(self._unsealed)
                # Even if the store is away, there may be room on this disk again.
                self.accepting = True
            moved = sum(map(self._hand_in, finished))
            segments.publish_watermark(self.registry, self._name, until)
        except OSError as error:
            raise StoreError(f"Cannot keep the journal in {self._folder}: {error}") from error
        return moved

    def _hand_in(self, path: Path) -> int:
        # An earlier attempt can have failed after the move, or someone can have removed the file.
        with suppress(FileNotFoundError):
            segments.hand_in(self.registry, path)
        with self._lock:
            size = self._unsealed.pop(path)
            self._unsynced.discard(path)
            self.backlog -= size
        return size

    def _enrol(self) -> None:
        # Recovery passes over hidden folders, so it cannot take this one before it is locked.
        hidden = self._folder.with_name(f".{self._name}")
        hidden.mkdir(parents=True, exist_ok=True)
        descriptor = lock_folder(hidden)
        assert descriptor is not None
        try:
            hidden.rename(self._folder)
            segments.publish_watermark(self.registry, self._name, self._now())
        except (OSError, StoreError):
            os.close(descriptor)
            raise
        self._folder_lock = descriptor

    def close(self) -> None:
        """Seal everything and stop holding the watermark back. What fails here is left to recovery."""
        with self._lock:
            self._finish_segment()
            self.accepting = False
        if self._folder_lock is not None:
            try:
                segments.retire(self.registry, self._folder)
            finally:
                os.close(self._folder_lock)
                self._folder_lock = None
