"""A writer's folder on its own machine, where segments wait until the store has them."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from secateur_core.errors import DamagedFile
from secateur_core.files import lock_folder
from secateur_core.home.formats import decode
from secateur_core.home.registry import Registry
from secateur_core.journal import segments
from secateur_core.journal.blocks import block, header
from secateur_core.journal.sealed import (
    Contents,
    Index,
    compress_index,
    compress_values,
    join_batches,
    read_open,
)
from secateur_core.journal.segments import SUFFIX, Segment, segment_at
from secateur_core.journal.watermarks import Watermark, publish, watermark_key
from secateur_core.processes import Process, this_machine, this_process

FORMAT = 1
OPEN_SUFFIX = ".open"
BEAT_SECONDS, DEAD_AFTER_SECONDS = 5.0, 120.0
_OWNER = "owner.json"


class _Owner(msgspec.Struct):
    machine: str
    process: Process
    sealed: Watermark
    """Counts the segments that have been compressed."""
    format: int = FORMAT


def spools_folder(registry: Registry) -> Path:
    return registry.store.scratch / "journal" / registry.name


def open_name(start: float, writer: str, number: int, shown_before: int) -> str:
    return f"{segments.stamp(start)}-{writer}-{number:08d}-{shown_before}{OPEN_SUFFIX}"


def _opened(path: Path) -> Segment:
    start, writer, number, shown_before = path.stem.split("-")
    return Segment(path.name, float(start), writer, int(number), float(start), int(shown_before))


class Spool:
    def __init__(self, registry: Registry, folder: Path, sealed: Watermark) -> None:
        self.registry, self.folder, self.sealed = registry, folder, sealed
        self._lock: int | None = None
        self._beaten = 0.0

    def claim(self) -> None:
        """Make the folder, also anew if someone has removed it."""
        with suppress(FileNotFoundError):
            if self._lock is not None and os.path.samestat(os.fstat(self._lock), self.folder.stat()):
                return
        self.release()
        # Recovery passes over hidden folders, so it cannot take this one before it is locked.
        folder = self.folder if self.folder.is_dir() else self.folder.with_name(f".{self.folder.name}")
        self._lock = lock_folder(self.registry.store.make_folder(folder))
        self._write_owner(folder)
        folder.rename(self.folder)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def beat(self) -> None:
        """Tell other machines, which cannot see the lock, that the folder is in use."""
        if time.monotonic() - self._beaten > BEAT_SECONDS:
            self._beaten = time.monotonic()
            with suppress(FileNotFoundError):
                os.utime(self.folder)

    def _write_owner(self, folder: Path) -> None:
        owner = _Owner(this_machine(), this_process(), self.sealed)
        self.registry.store.write_local(folder / _OWNER, msgspec.json.encode(owner))

    def seal(self, path: Path, index: Index, values: bytes) -> int:
        """Put a sealed segment in the place of a finished open one, and return its size."""
        opened, head = _opened(path), block(compress_index(index))
        start, end = min(index.times, default=opened.start), max(index.times, default=opened.start)
        name = segments.sealed_name(
            start, opened.writer, opened.number, end, opened.shown_before, index.shown, len(head)
        )
        data = b"".join([head, header(values), values])
        self.registry.store.write_local(self.folder / name, data)
        self.sealed = msgspec.structs.replace(
            self.sealed, until=end, segments=opened.number + 1, shown=opened.shown_before + index.shown
        )
        self._write_owner(self.folder)
        path.unlink(missing_ok=True)
        return len(data)

    def waiting(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{SUFFIX}"), key=lambda path: segment_at(path.name).number)

    def hand_in(self, path: Path) -> None:
        """Repeating this after a crash writes the same key again."""
        self.registry.store.move_in(segments.segment_key(self.registry, path.name), path)

    def retire(self) -> int:
        """Hand in all that is left, and close the watermark. Returns the number of segments."""
        for path in sorted(self.folder.glob(f"*{OPEN_SUFFIX}"), key=lambda path: _opened(path).number):
            batches, damaged = read_open(path.read_bytes())
            index, values = join_batches(batches)
            if damaged:
                index.outages.append((_opened(path).start, max(index.times, default=_opened(path).start)))
            self.seal(path, index, compress_values(values))
        paths = self.waiting()
        for path in paths:
            self.hand_in(path)
        if self.sealed.format == 1:
            self.registry.store.delete(watermark_key(self.registry, self.folder.name))
        else:
            publish(self.registry, self.folder.name, msgspec.structs.replace(self.sealed, closed=True))
        self.remove()
        return len(paths)

    def remove(self) -> None:
        # Renamed first, since a folder that has lost only its owner's file passes for one of format 1.
        with suppress(FileNotFoundError):
            shutil.rmtree(
                self.folder.rename(self.folder.with_name(f".{self.folder.name}")), ignore_errors=True
            )
        self.release()


def recover(registry: Registry) -> int:
    """Seal the segments of dead workers, and return how many there were."""
    recovered = 0
    for folder in spools_folder(registry).glob("[!.]*"):
        with suppress(FileNotFoundError):
            if (lock := lock_folder(folder)) is not None:
                try:
                    if sealed := _left_by_the_dead(folder):
                        recovered += Spool(registry, folder, sealed).retire()
                finally:
                    os.close(lock)
    return recovered


def _left_by_the_dead(folder: Path) -> Watermark | None:
    """Over NFS the lock on a folder is free to every machine but its owner's, so that is not proof enough."""
    if all(path.suffix == SUFFIX and segment_at(path.name).is_format_1 for path in folder.iterdir()):
        return Watermark(0.0, format=1)
    try:
        owner = decode((folder / _OWNER).read_bytes(), _Owner, FORMAT, str(folder / _OWNER))
    except (DamagedFile, FileNotFoundError):
        return Watermark(0.0) if _is_stale(folder) else None
    here = owner.machine == this_machine()
    return owner.sealed if (here and not owner.process.is_running) or _is_stale(folder) else None


def _is_stale(folder: Path) -> bool:
    """By the file server's own clock."""
    os.utime(folder.parent)
    return folder.parent.stat().st_mtime - folder.stat().st_mtime > DEAD_AFTER_SECONDS


def unsealed(registry: Registry) -> Iterator[tuple[Segment, Contents, int]]:
    """What waits on this machine, with its damaged bytes. A segment can come twice."""
    for path in spools_folder(registry).glob(f"*/*{OPEN_SUFFIX}"):
        with suppress(FileNotFoundError):
            batches, damaged = read_open(path.read_bytes())
            yield _opened(path), join_batches(batches), damaged
    for path in spools_folder(registry).glob(f"*/*{SUFFIX}"):
        with suppress(FileNotFoundError, segments.Unreadable):
            segment = segment_at(path.name)
            yield segment, *segments.contents_of(segment, path.read_bytes())
