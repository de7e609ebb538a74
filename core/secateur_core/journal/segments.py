"""Sealed segments in the store, in a folder for each hour."""

from collections.abc import Iterator
from dataclasses import dataclass

from secateur_core.home.registry import Registry
from secateur_core.journal.blocks import intact_blocks
from secateur_core.journal.format_1 import read_format_1
from secateur_core.journal.sealed import Contents, ValuesReader, compress_index, compress_values, read_index
from secateur_core.settings.loop import HOUR

SUFFIX = ".seg"
INDEX, VALUES = 0, 1


@dataclass(frozen=True)
class Segment:
    """All of this is in its name, and so outlasts damage. Format 1 has only the first four."""

    key: str
    start: float
    """The time of its oldest record."""
    writer: str
    number: int
    """A writer's segments count from 0, so a missing one shows."""
    end: float
    shown_before: int = 0
    """The rows that the feedback in the writer's earlier segments lists as shown."""
    shown: int = 0
    index_size: int = 0

    @property
    def is_format_1(self) -> bool:
        return not self.index_size


def stamp(time: float) -> str:
    return f"{max(time, 0):018.6f}"


def sealed_name(start: float, writer: str, number: int, end: float, *counts: int) -> str:
    return "-".join([stamp(start), writer, f"{number:08d}", stamp(end), *map(str, counts)]) + SUFFIX


def segment_at(key: str) -> Segment:
    start, writer, number, *more = key.rpartition("/")[2].removesuffix(SUFFIX).split("-")
    end, *counts = more or [start]
    return Segment(key, float(start), writer, int(number), float(end), *map(int, counts))


def hour_of(time: float) -> str:
    return f"{int(max(time, 0) // HOUR):07d}"


def hours_folder(registry: Registry) -> str:
    return f"{registry.prefix}/journal/hours"


def format_1_folder(registry: Registry) -> str:
    return f"{registry.prefix}/journal/segments"


def segment_key(registry: Registry, name: str) -> str:
    if (segment := segment_at(name)).is_format_1:
        return f"{format_1_folder(registry)}/{name}"
    return f"{hours_folder(registry)}/{hour_of(segment.start)}/{name}"


def _listed(registry: Registry, folder: str, since: float) -> dict[Segment, int]:
    sizes = registry.store.sizes(folder, after=f"{folder}/{stamp(since)}")
    return {segment_at(key): size for key, size in sizes.items() if key.endswith(SUFFIX)}


def list_hour(registry: Registry, hour: str, since: float = 0.0) -> dict[Segment, int]:
    """The segments that start in an hour, oldest first, with their sizes."""
    return _listed(registry, f"{hours_folder(registry)}/{hour}", since)


def list_format_1(registry: Registry, since: float = 0.0) -> dict[Segment, int]:
    return _listed(registry, format_1_folder(registry), since)


def list_format_2(registry: Registry, since: float = 0.0) -> Iterator[tuple[Segment, int]]:
    for hour in registry.store.folders(hours_folder(registry)):
        if hour >= hour_of(since):
            yield from list_hour(registry, hour, since).items()


def list_segments(registry: Registry, since: float = 0.0) -> dict[Segment, int]:
    """All that start at `since` or later, with their sizes."""
    return list_format_1(registry, since) | dict(list_format_2(registry, since))


class Unreadable(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        """`deleted` or `damaged`."""


def _payloads(data: bytes | None) -> list[memoryview]:
    if data is None:
        raise Unreadable("deleted")
    if len(payloads := intact_blocks(data)[0]) != 2:
        raise Unreadable("damaged")
    return payloads


def fetch_block(registry: Registry, segment: Segment, which: int) -> memoryview:
    """The INDEX or the VALUES, still compressed."""
    if segment.is_format_1:
        index, values = fetch(registry, segment)[0]
        return memoryview(compress_index(index) if which == INDEX else compress_values(values))
    span = (0, segment.index_size) if which == INDEX else (segment.index_size, None)
    if found := intact_blocks(registry.store.get_part(segment.key, *span) or b"")[0]:
        return found[0]
    # `forget` changes a segment, and keeps its name.
    return _payloads(registry.store.get(segment.key))[which]


def fetch(registry: Registry, segment: Segment) -> tuple[Contents, int]:
    """The contents, and the number of damaged bytes in a segment of format 1, which goes on after them."""
    return contents_of(segment, registry.store.get(segment.key))


def contents_of(segment: Segment, data: bytes | None) -> tuple[Contents, int]:
    if segment.is_format_1 and data is not None:
        return read_format_1(data)
    index, values = _payloads(data)
    return Contents(read_index(index), bytes(ValuesReader().read(values))), 0
