"""Sealed segments in the store, and the watermarks that say up to when they are all there."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from secateur_core.files import lock_folder
from secateur_core.home.formats import decode
from secateur_core.home.registry import Registry

FORMAT = 1
SUFFIX = ".seg"


@dataclass(frozen=True)
class Segment:
    key: str
    start: float
    """No record in it is older."""
    size: int


@dataclass(frozen=True)
class Completeness:
    until: float
    """Every record older than this is in the store, and so is every segment that starts before it."""
    writers: int
    abandoned: tuple[str, ...]
    """Writers that have been silent for longer than the patience, and no longer hold `until` back."""


class _Watermark(msgspec.Struct):
    format: int
    until: float


def journal_time(registry: Registry) -> float:
    """The clock to the microsecond, which is what a segment's name keeps."""
    return round(float(registry.clock()), 6)


def _stamp(time: float) -> str:
    return f"{max(time, 0):018.6f}"


def segment_name(start: float, writer: str, number: int) -> str:
    return f"{_stamp(start)}-{writer}-{number:08d}{SUFFIX}"


def segment_key(registry: Registry, name: str = "") -> str:
    return f"{registry.prefix}/journal/segments/{name}"


def open_folder(registry: Registry) -> Path:
    """Holds a folder of open segments for each writer on this machine."""
    return registry.store.scratch / "journal" / registry.name


def _watermark_key(registry: Registry, writer: str = "") -> str:
    return f"{registry.prefix}/journal/writers/{writer}"


def list_segments(registry: Registry, since: float = 0.0, until: float = float("inf")) -> list[Segment]:
    """The sealed segments that start at `since` or later and before `until`, oldest first.

    Calls whose `since` is the previous call's `until`, a watermark, see each segment exactly once.
    """
    sizes = registry.store.sizes(segment_key(registry).rstrip("/"), segment_key(registry, _stamp(since - 1)))
    found = (
        Segment(key, float(key.rpartition("/")[2].partition("-")[0]), size)
        for key, size in sizes.items()
        if key.endswith(SUFFIX)
    )
    return [segment for segment in found if since <= segment.start < until]


def publish_watermark(registry: Registry, writer: str, until: float) -> None:
    registry.store.put(_watermark_key(registry, writer), msgspec.json.encode(_Watermark(FORMAT, until)))


def _watermarks(registry: Registry) -> dict[str, float]:
    marks = {}
    for key in registry.store.sizes(_watermark_key(registry).rstrip("/")):
        # A writer that stopped since the listing has handed everything in.
        if (document := registry.store.get(key)) is not None:
            remedy = "A running worker writes it again. Otherwise delete it."
            marks[key.rpartition("/")[2]] = decode(document, _Watermark, FORMAT, key, remedy).until
    return marks


def completeness(registry: Registry, patience: float = 3600.0) -> Completeness:
    """How far the journal is complete. List segments after this call, not before it."""
    # Read first: a writer that the listing misses has not started, so its records will be later than this.
    now = journal_time(registry)
    marks = _watermarks(registry)
    abandoned = tuple(writer for writer, until in marks.items() if now - until > patience)
    live = [until for writer, until in marks.items() if writer not in abandoned]
    return Completeness(min([now, *live]), len(live), abandoned)


def hand_in(registry: Registry, path: Path) -> None:
    """Move a finished segment to the store. Repeating this after a crash writes the same key again."""
    if path.stat().st_size:
        registry.store.move_in(segment_key(registry, path.name), path)
    else:
        path.unlink()


def retire(registry: Registry, folder: Path) -> int:
    """Hand in all that a writer left, and withdraw its watermark. The caller owns the folder."""
    paths = sorted(folder.glob(f"*{SUFFIX}"))
    for path in paths:
        hand_in(registry, path)
    registry.store.delete(_watermark_key(registry, folder.name))
    shutil.rmtree(folder, ignore_errors=True)
    return len(paths)


def recover(registry: Registry) -> int:
    """Seal the segments of this machine's dead workers, and return how many there were."""
    recovered = 0
    for folder in open_folder(registry).glob("[!.]*"):
        try:
            descriptor = lock_folder(folder)
        except FileNotFoundError:
            continue
        if descriptor is not None:
            try:
                recovered += retire(registry, folder)
            finally:
                os.close(descriptor)
    return recovered


def trim(registry: Registry, max_bytes: int, max_age: float) -> int:
    """Delete segments past their age, then the oldest until the rest fit. Returns the bytes over the cap."""
    horizon = registry.clock() - max_age
    segments = list_segments(registry)
    total, evicted = sum(segment.size for segment in segments), 0
    for segment in segments:
        if segment.start >= horizon:
            if total <= max_bytes:
                break
            evicted += segment.size
        registry.store.delete(segment.key)
        total -= segment.size
    for writer, until in _watermarks(registry).items():
        if until < horizon:
            registry.store.delete(_watermark_key(registry, writer))
    return evicted
