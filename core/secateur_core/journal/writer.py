"""One worker's end of one model's journal."""

import math
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from secateur_core.errors import StoreError
from secateur_core.home.registry import Registry
from secateur_core.journal import segments
from secateur_core.journal.blocks import Batch, encode, header
from secateur_core.journal.sealed import Index, Sealer
from secateur_core.journal.spool import Spool, open_name, spools_folder
from secateur_core.journal.watermarks import Watermark, publish, watermark_key

SEGMENT_BYTES = 16 * 2**20
_CACHED_TAIL = 2**16
"""Without its last page in memory, the next append to a segment would wait for the disk."""


@dataclass
class _Open:
    path: Path
    file: int
    batches: list[Batch] = field(default_factory=list)
    """Not yet given to the sealer. The file is read only if this process dies."""
    sealer: Sealer = field(default_factory=Sealer)
    finished: tuple[Index, bytes] | None = None
    size: int = 0
    synced: int = 0


class JournalWriter:
    """Stamps records with the registry's clock. Any thread may call anything; one at a time seals.

    Nothing is accepted before the first `seal`, which tells the store that this writer exists.
    """

    def __init__(self, registry: Registry, max_backlog: float = math.inf, period: float = 10.0) -> None:
        self.registry = registry
        self.max_backlog = max_backlog
        self.backlog = 0
        """Bytes that are on this machine and not yet in the store."""
        self.appended = 0
        self.shrinkage = 1.0
        """The size of the last sealed segment, over its size when it was open."""
        self.accepting = False
        self._name, now = secrets.token_hex(6), self._now()
        self._spool = Spool(
            registry, spools_folder(registry) / self._name, Watermark(now, now, period=period)
        )
        self._enrolled, self._published = False, self._spool.sealed
        self._is_away = False
        self._lock, self._compressing = threading.Lock(), threading.Lock()
        self._current: _Open | None = None
        self._uncompressed: list[_Open] = []
        """The current one included."""
        self._compressed: dict[int, int] = {}
        """The sizes of those that wait for the store, by their numbers."""
        self._started = self._shown = 0
        self._refused_since: float | None = None

    def _now(self) -> float:
        """To the microsecond, which is what a segment's name keeps."""
        return round(float(self.registry.clock()), 6)

    def append(self, batch: Batch) -> bool:
        """True once the kernel has the records, which then survive this process. False if there is no room.

        After one refusal everything is refused until the next `seal`, so that small feedback is not
        acknowledged while the larger requests that it refers to are dropped.
        """
        with self._lock:
            batch.time, batch.refused_since = self._now(), self._refused_since
            if self.accepting:
                self.accepting = self._write(batch, self.max_backlog - self.backlog)
            if self.accepting:
                self._refused_since = None
                self._shown += batch.shown
            elif self._refused_since is None:
                self._refused_since = batch.time
            return self.accepting

    def _write(self, batch: Batch, room: float) -> bool:
        payload = encode(batch)
        if (size := len(head := header(payload)) + len(payload)) > room:
            return False
        try:
            segment = self._current = self._current or self._start_segment(batch.time)
            written = os.writev(segment.file, (head, payload))
        except OSError:
            return False
        segment.size += written
        self.backlog += written
        self.appended += written
        if segment.size >= SEGMENT_BYTES:
            self._current = None
        if written == size:
            segment.batches.append(batch)
        return written == size

    def _start_segment(self, now: float) -> _Open:
        self._spool.claim()
        path = self._spool.folder / open_name(now, self._name, self._started, self._shown)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        os.fchmod(file, self.registry.store.file_mode)
        self._started += 1
        self._uncompressed.append(_Open(path, file))
        return self._uncompressed[-1]

    def sync(self) -> None:
        """Make what has been appended survive a power cut."""
        self._spool.beat()
        with self._lock:
            behind = [each for each in self._uncompressed if each.synced < each.size]
        for segment in behind:
            segment.synced = segment.size
            with suppress(FileNotFoundError), segment.path.open("rb") as file:
                os.fsync(file.fileno())
                # Nothing reads these pages, and reusing them is cheaper than filling fresh ones.
                if segment.synced > _CACHED_TAIL and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, segment.synced - _CACHED_TAIL, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def _in_the_spool(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot keep the journal in {self._spool.folder}: {error}") from error

    def compress(self) -> None:
        """What has been appended, and seal the segments that are finished. This needs no store."""
        with self._compressing, self._in_the_spool():
            while self._uncompressed:
                with self._lock:
                    segment = self._uncompressed[0]
                    batches, segment.batches, is_open = segment.batches, [], segment is self._current
                if batches:
                    segment.sealer.add(batches)
                if is_open:
                    return
                segment.finished = segment.finished or segment.sealer.finish()
                with self._lock:
                    self._spool.claim()
                size = self._spool.seal(segment.path, *segment.finished)
                with self._lock:
                    os.close(self._uncompressed.pop(0).file)
                    self._compressed[self._spool.sealed.segments - 1] = size
                    self.backlog += size - segment.size
                self.shrinkage = size / max(segment.size, size)

    def seal(self) -> dict[segments.Segment, int]:
        """Move everything appended so far to the store, and publish a watermark. Returns what was moved."""
        was_away, self._is_away = self._is_away, True
        with self._in_the_spool():
            if not self._enrolled:
                self._enrol()
            until = self._finish_segment()
            self.compress()
            with self._compressing:
                sealed, paths = self._spool.sealed, self._spool.waiting()
            away = (self._published.until, until) if was_away else self._published.away
            moved = {}
            for path in paths:
                # Someone can have removed the file, and the controller then finds its number missing.
                with suppress(FileNotFoundError):
                    segment, size = segments.segment_at(path.name), path.stat().st_size
                    self._spool.hand_in(path)
                    moved[segment] = size
                    self._handed_in(segment.number + 1)
                # A long upload after an outage must not pass for silence.
                if abs(self._now() - self._published.written) > 2 * sealed.period and path != paths[-1]:
                    self._publish(self._published)
            self._handed_in(sealed.segments)
        self._publish(replace(sealed, until=until, away=away))
        self._is_away = False
        return moved

    def _finish_segment(self) -> float:
        """Returns a time that no later record is older than."""
        with self._lock:
            now = self._now()
            if self._refused_since is not None:
                note = Batch(now, refused_since=self._refused_since)
                self._refused_since = None if self._write(note, math.inf) else self._refused_since
            # Even if the store is away, there may be room on this disk again.
            self._current, self.accepting = None, True
            return now

    def _publish(self, watermark: Watermark) -> None:
        stamped = replace(watermark, written=self._now())
        publish(self.registry, self._name, stamped)
        self._published = stamped

    def _handed_in(self, count: int) -> None:
        with self._lock:
            for number in [number for number in self._compressed if number < count]:
                self.backlog -= self._compressed.pop(number)

    def _enrol(self) -> None:
        with self._lock:
            self._spool.claim()
        self._publish(replace(self._spool.sealed, until=self._now()))
        self._enrolled = True

    def _stop(self) -> None:
        with self._lock:
            self._current, self.accepting = None, False

    def close(self) -> None:
        """Seal everything and stop holding labelling back. What fails here is left to recovery."""
        if self._enrolled:
            self._finish_segment()
        self._stop()
        try:
            if self._enrolled:
                self.compress()
                self._spool.retire()
                self._enrolled = False
        finally:
            self._spool.release()

    def discard(self, since: float) -> None:
        """For a model that is gone: withdraw what waits here, and what was handed in after `since`."""
        self._stop()
        with self._compressing, self._lock:
            while self._uncompressed:
                os.close(self._uncompressed.pop().file)
            self._enrolled = False
            self._spool.remove()
        for segment, _ in segments.list_format_2(self.registry, since):
            if segment.writer == self._name:
                self.registry.store.delete(segment.key)
        self.registry.store.delete(watermark_key(self.registry, self._name))
