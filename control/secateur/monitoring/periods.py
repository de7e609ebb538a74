"""A summary of the labelled files for each recent period. The stored copies are a cache of those files."""

import contextlib
import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.exclusions import without
from secateur.labelling.labelled import LabelledFile, list_labelled, read_rows
from secateur.monitoring.comparison import Cell
from secateur.monitoring.live_quality import RECENT_PERIODS, baseline_periods
from secateur.monitoring.summary import Summary, summarise
from secateur.monitoring.tally import TALLY_SHAPE, Tally
from secateur_core.errors import DamagedFile
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.settings.loop import LoopSettings

FORMAT = 2
KEPT_PERIODS = 28
POOLED_ROWS = 20_000
"""Small files are pooled up to this size, or AUC would mostly compare the rows of one user."""


class _Stored(msgspec.Struct):
    format: int
    seconds: float
    until: float
    excluded: list[Span]
    tallies: list[tuple[tuple[int, str, str, str, int], bytes]]
    units: list[tuple[tuple[int, str], bytes]]
    latencies: list[tuple[str, bytes]]
    features: list[tuple[tuple[str, str, bool], bytes]]
    heavy_units: dict[str, float]


@dataclass
class _Period:
    excluded: list[Span]
    until: float
    """The end of the last file read."""
    settled: Summary = field(default_factory=Summary)
    pool: list[pl.DataFrame] = field(default_factory=list)


def _folder(registry: Registry) -> str:
    return f"{registry.prefix}/loop/periods"


def _read(registry: Registry, key: str) -> _Stored | None:
    """None for a copy that is damaged or has another format."""
    with contextlib.suppress(zlib.error, msgspec.DecodeError):
        stored = msgspec.msgpack.decode(zlib.decompress(registry.store.get(key) or b""), type=_Stored)
        return stored if stored.format == FORMAT else None
    return None


def blank_periods(registry: Registry, spans: Sequence[Span]) -> None:
    """Have the copies that overlap these times made again from the files, old baselines included."""
    for key in [key for key, size in registry.store.sizes(_folder(registry)).items() if size]:
        number, stored = int(key.rpartition("/")[2]), _read(registry, key)
        if not stored or any(
            start <= stored.until and end >= number * stored.seconds for start, end in spans
        ):
            registry.store.put(key, b"")


class PeriodSummaries:
    def __init__(self, catalogue: Catalogue, settings: LoopSettings) -> None:
        self.catalogue, self.registry, self.seconds = catalogue, catalogue.registry, settings.period
        self.summaries: dict[int, Summary] = {}
        """By the number of the period since 1970."""
        self.problems: dict[str, str] = {}
        self._kept = max(KEPT_PERIODS, math.ceil(2 * settings.deadline / settings.period))
        self._folder = _folder(self.registry)
        self._periods: dict[int, _Period] = {}
        self._read_until = 0.0
        for key in self.registry.store.sizes(self._folder):
            self._load(key)

    def number(self, time: float) -> int:
        return math.floor(time / self.seconds + 1e-6)

    def recent(self, until: float) -> list[Summary]:
        newest = self.number(until)
        return [
            self.summaries[each]
            for each in range(newest - RECENT_PERIODS + 1, newest + 1)
            if each in self.summaries
        ]

    def catch_up(self, until: float, excluded: Sequence[Span], versions: Collection[str]) -> set[int]:
        """Take in the files up to the checkpoint, and return the periods that changed.

        Old periods are dropped, apart from the first ones of `versions`, which are their baselines.
        """
        oldest = self.number(until) - self._kept
        for number, period in self._periods.items():
            if period.excluded != self._overlapping(number, excluded):
                self._periods[number] = _Period(self._overlapping(number, excluded), 0.0)
                self.summaries[number] = Summary()
                self._read_until = min(self._read_until, number * self.seconds - 1)
        changed = set()
        for file in list_labelled(self.registry, self._read_until, until):
            number = self.number(file.start)
            if number >= oldest or number in self._periods:
                period = self._periods.setdefault(number, _Period(self._overlapping(number, excluded), 0.0))
                if file.end > period.until:
                    self._add(number, period, file)
                    changed.add(number)
        self._read_until = until
        for number, period in self._periods.items():
            if period.pool and number < self.number(until):
                self._settle(number, period)
            if number in changed:
                self.summaries[number] = period.settled + self._pooled(period)
        self._drop_before(oldest, versions)
        return changed

    def drop_from(self, time: float) -> None:
        """Delete the stored copies that have rows from this time on. This instance is then out of date."""
        for key in self.registry.store.sizes(self._folder):
            if int(key.rpartition("/")[2]) >= self.number(time):
                self.registry.store.delete(key)

    def _overlapping(self, number: int, excluded: Sequence[Span]) -> list[Span]:
        first, last = number * self.seconds, (number + 1) * self.seconds
        return [
            (max(start, first), min(end, last)) for start, end in excluded if start < last and end > first
        ]

    def _add(self, number: int, period: _Period, file: LabelledFile) -> None:
        try:
            rows = read_rows(self.registry, file.key)
        except DamagedFile as error:
            self.problems[file.key], rows = str(error), None
        period.until = file.end
        if rows is not None:
            period.pool.append(without(rows, period.excluded))
        if sum(frame.height for frame in period.pool) >= POOLED_ROWS:
            self._settle(number, period)

    def _pooled(self, period: _Period) -> Summary:
        if not period.pool:
            return Summary()
        period.pool = [pl.concat(period.pool, how="diagonal_relaxed", rechunk=True)]
        return summarise(period.pool[0], self.catalogue)

    def _settle(self, number: int, period: _Period) -> None:
        period.settled, period.pool = period.settled + self._pooled(period), []
        summary = period.settled
        stored = _Stored(
            FORMAT,
            self.seconds,
            period.until,
            period.excluded,
            [(cell, tally.sums.tobytes()) for cell, tally in summary.tallies.items()],
            [(key, values.tobytes()) for key, values in summary.units.items()],
            [(key, values.tobytes()) for key, values in summary.latencies.items()],
            [(key, values.tobytes()) for key, values in summary.features.items()],
            summary.heavy_units,
        )
        self.registry.store.put(f"{self._folder}/{number}", zlib.compress(msgspec.msgpack.encode(stored), 1))

    def _load(self, key: str) -> None:
        """A copy that is damaged, or has another format or period, is made again from the files."""
        number, stored = int(key.rpartition("/")[2]), _read(self.registry, key)
        self._periods[number], self.summaries[number] = _Period([], 0.0), Summary()
        if stored and stored.seconds == self.seconds:
            self.summaries[number] = Summary(
                {Cell(*cell): Tally(np.frombuffer(raw).reshape(TALLY_SHAPE)) for cell, raw in stored.tallies},
                {key: np.frombuffer(raw, np.uint64) for key, raw in stored.units},
                {key: np.frombuffer(raw) for key, raw in stored.latencies},
                {key: np.frombuffer(raw) for key, raw in stored.features},
                stored.heavy_units,
            )
            self._periods[number] = _Period(stored.excluded, stored.until, self.summaries[number])

    def _drop_before(self, oldest: int, versions: Collection[str]) -> None:
        newest = oldest + self._kept
        if old := [number for number in self._periods if not oldest <= number <= newest]:
            baselines = {
                number for version in versions for number in baseline_periods([version], self.summaries)
            }
            for number in set(old) - baselines:
                del self._periods[number], self.summaries[number]
                self.registry.store.delete(f"{self._folder}/{number}")
