"""The segments whose requests wait for their window to close. Only compressed indexes are in memory."""

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.journal.reader import feedback_of, requests_of
from secateur_core.journal.sealed import ValuesReader, read_index
from secateur_core.journal.segments import INDEX, VALUES, Segment, Unreadable, fetch_block

BATCH_BYTES = 128 * 2**20
_ROW_BYTES, _SHRINKAGE = 400, 4
"""About what a request or an impression takes in a batch, and how far values are compressed."""


@dataclass
class _Held:
    segment: Segment
    head: memoryview | None
    first: float = math.inf
    last: float = -math.inf
    """The times of its requests."""
    size: float = 0.0
    values: memoryview | None = None


class Taken(NamedTuple):
    requests: pl.DataFrame
    feedback: pl.DataFrame
    outages: list[Span]
    numbers: dict[Segment, int]
    """What the frames call each segment."""
    unreadable: dict[Segment, str]


class HeldSegments:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._numbers = registry, itertools.count()
        self._reader = ValuesReader()
        self._held: dict[int, _Held] = {}

    def take(self, segments: Iterable[Segment]) -> Taken:
        indexes, numbers, unreadable = {}, {}, {}
        for segment in segments:
            number = numbers[segment] = next(self._numbers)
            held = self._held[number] = _Held(segment, None)
            try:
                held.head = fetch_block(self._registry, segment, INDEX)
                indexes[number] = read_index(held.head)
            except Unreadable as error:
                unreadable[segment] = error.reason
        requests = requests_of(indexes)
        size = pl.sum("size") / _SHRINKAGE + pl.len() * float(_ROW_BYTES)
        spans = requests.group_by("segment").agg(first=pl.min("time"), last=pl.max("time"), size=size)
        for number, first, last, size in spans.iter_rows():
            held = self._held[number]
            held.first, held.last, held.size = first, last, size + indexes[number].shown * _ROW_BYTES
        outages = [outage for index in indexes.values() for outage in index.outages]
        return Taken(requests, feedback_of(indexes), outages, numbers, unreadable)

    def first_request(self, since: float) -> float:
        """No request from `since` on is older than this."""
        return min(
            (max(each.first, since) for each in self._held.values() if each.last >= since), default=math.inf
        )

    def batch_end(self, start: float) -> float:
        """Where a batch that begins at `start` is as large as it may be."""
        size = 0.0
        for held in sorted(
            (each for each in self._held.values() if each.last >= start), key=lambda each: each.first
        ):
            if size >= BATCH_BYTES and held.first > start:
                return held.first
            size += held.size
        return math.inf

    def requests(self, start: float, end: float) -> tuple[pl.DataFrame, dict[Segment, str]]:
        """Those of a batch, and the segments whose values turn out to be unreadable."""
        indexes, unreadable = {}, {}
        for number, held in self._held.items():
            if held.head and held.first < end and held.last >= start:
                indexes[number] = read_index(held.head)
                try:
                    held.values = held.values or fetch_block(self._registry, held.segment, VALUES)
                except Unreadable as error:
                    unreadable[held.segment] = error.reason
        return requests_of(indexes).filter(pl.col("time").is_between(start, end, closed="left")), unreadable

    def values_of(self, number: int) -> memoryview:
        values = self._held[number].values
        assert values
        return self._reader.read(values)

    def keys(self) -> dict[int, str]:
        return {number: held.segment.key for number, held in self._held.items()}

    def release(self, until: float, with_feedback: Collection[int]) -> list[str]:
        """Let go of the segments that have nothing left from `until` on. Returns their keys."""
        done = [
            number for number, held in self._held.items() if held.last < until and number not in with_feedback
        ]
        for held in self._held.values():
            if held.last < until:
                held.head = held.values = None
        return [self._held.pop(number).segment.key for number in done]
