"""Which segments are new, which are missing, and up to when the journal is complete.

A writer's segments are numbered and its watermark counts them, so none of this depends on anyone's clock.
"""

import math
from collections import deque
from dataclasses import dataclass

from secateur.labelling.books import SKEW_TOLERANCE, Gap, add_gap, count_into
from secateur.labelling.checkpoint import Checkpoint, Cursor
from secateur.labelling.intake.clocks import ClockWatch
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.journal.segments import Segment, list_format_1, list_format_2, segment_at
from secateur_core.journal.watermarks import Watermark, Watermarks, watermark_key
from secateur_core.settings.loop import DAY, LoopSettings

_GRACE_PERIODS, _LEAST_GRACE_SECONDS = 6, 15.0
"""For how long the controller has to see a writer's silence itself. The store may have been away for both."""
_GROUP_SEGMENTS, _GROUP_BYTES = 64, 4 * 2**20
_CLOCK_STEP_SECONDS = 5.0
_GIVEN_UP_AFTER = 28 * DAY


@dataclass
class Lateness:
    since: float = math.inf
    """From when the journal is not what the labels took it to be."""
    records: Span | None = None
    """The time of the records that have come, or gone missing, behind the labels."""

    def add(self, start: float, end: float) -> None:
        first, last = self.records or (start, end)
        self.since, self.records = min(self.since, start), (min(first, start), max(last, end))


class Arrivals:
    def __init__(self, registry: Registry, state: Checkpoint, settings: LoopSettings) -> None:
        self._registry, self._state, self._settings = registry, state, settings
        self.clocks = ClockWatch(settings.attribution_window)
        self._watermarks = Watermarks(registry)
        self._marks: dict[str, Watermark] = {}
        self._looked_at: float | None = None
        self._silence: dict[str, float] = {}
        self._expects_format_1 = True
        self._until = 0.0
        self._queue: deque[tuple[float, Segment]] = deque()
        """Each with a time that no record of it, or of a later one, is older than."""

    @property
    def read_until(self) -> float:
        """Of the segments that are known to be in the store, all that start before this have been read."""
        return self._queue[0][0] if self._queue else math.inf

    @property
    def complete_until(self) -> float:
        return min(self._until, self.read_until)

    @property
    def unread_impressions(self) -> int:
        cursors = self._state.cursors
        return sum(max(mark.shown - cursors[name].shown, 0) for name, mark in self._marks.items())

    def look(self) -> Lateness:
        """Queue what is new. Call it once all of the last look has been read."""
        # Read first: a writer that the listing misses has not started, so its records will be later.
        before, now, late = self._looked_at, self._registry.clock(), Lateness()
        marks, state = self._watermarks.read(), self._state
        changed = {name for name, mark in marks.items() if mark != self._marks.get(name)}
        state.cursors = {name: state.cursors.get(name) or Cursor(mark.since) for name, mark in marks.items()}
        was_silent = {name for name, cursor in state.cursors.items() if cursor.silent}
        self._marks, self._looked_at = marks, self._registry.clock()
        if before is not None:
            self._compare_clocks(changed, before, self._looked_at)
        fell_silent = self._watch_silence(changed, 0.0 if before is None else abs(now - before), now, late)
        live = [mark.until for name, mark in marks.items() if not (mark.closed or state.cursors[name].silent)]
        self._until = min([now, *live])
        ended = {name for name in changed if marks[name].closed} | fell_silent
        queue = self._new_segments(ended, was_silent, late) + self._new_format_1()
        self._queue = deque(sorted(queue, key=lambda each: (each[0], each[1].number)))
        for _, segment in queue:
            if segment.start < state.complete_until:
                late.add(segment.start, segment.end)
        # The labels are ahead of every clock if one was wrong for a moment.
        if live and max(now, *live) < state.complete_until - _CLOCK_STEP_SECONDS:
            late.since = min(late.since, now)
        return late

    def _gap(self, reason: str, start: float, end: float, writer: str = "") -> None:
        gap = Gap(reason, start, max(end, start), self._registry.clock(), writer)
        add_gap(self._state.gaps, gap, self._settings.attribution_window)

    def _compare_clocks(self, changed: set[str], before: float, now: float) -> None:
        cursors = self._state.cursors
        live = {name: mark for name, mark in self._marks.items() if not (mark.closed or cursors[name].silent)}
        written = {name: mark.written for name, mark in live.items() if name in changed and mark.written}
        if self.clocks.observe(written, live, before, now) > SKEW_TOLERANCE:
            for name, time in written.items():
                self._gap("clock", time - abs(now - before) - live[name].period, time)

    def _watch_silence(self, changed: set[str], step: float, now: float, late: Lateness) -> set[str]:
        """Returns the writers that are no longer waited for from now on."""
        state, fell_silent, silence = self._state, set(), {}
        for name, mark in self._marks.items():
            cursor, grace = state.cursors[name], max(_GRACE_PERIODS * mark.period, _LEAST_GRACE_SECONDS)
            # One long step can be a jump of the clock.
            silence[name] = 0.0 if name in changed else self._silence.get(name, 0.0) + min(step, grace / 2)
            overdue = now - max(mark.until, mark.written) > self._settings.replica_patience
            if cursor.silent and (mark.closed or not overdue or (name in changed and name in self._silence)):
                cursor.silent = False
                late.since = min([late.since, *(gap.start for gap in state.gaps if gap.writer == name)])
                state.gaps = [gap for gap in state.gaps if gap.writer != name]
            elif not (cursor.silent or mark.closed) and overdue and silence[name] >= grace:
                cursor.silent = True
                fell_silent.add(name)
            if cursor.silent:
                self._gap("silent_replica", *self._unheard(mark, cursor), name)
        self._silence = silence
        return fell_silent

    def _unheard(self, mark: Watermark, cursor: Cursor) -> Span:
        """When a silent writer may have served: for one more period, or all through an outage."""
        start, slack = max(mark.until, cursor.until), 2 * mark.period
        outages = (other.away for other in self._marks.values() if other.away)
        ends = [end for since, end in outages if since <= start + slack + SKEW_TOLERANCE]
        return mark.until or start, max([start, *ends]) + slack

    def _new_segments(
        self, ended: set[str], was_silent: set[str], late: Lateness
    ) -> list[tuple[float, Segment]]:
        cursors, marks = self._state.cursors, self._marks
        # A writer that was killed can have handed in more than its watermark says.
        wanted = ended | {name for name, mark in marks.items() if mark.segments > cursors[name].segments}
        if not wanted:
            return []
        found = self._listed(wanted, min(cursors[name].until for name in wanted))
        counts = {name: max(marks[name].segments, max(own, default=-1) + 1) for name, own in found.items()}
        if short := {name for name in wanted if len(found[name]) < counts[name] - cursors[name].segments}:
            # A clock that stepped back files a segment before the place where the listing began.
            for name, own in self._listed(short, 0.0).items():
                found[name] = {number: each for number, each in own.items() if number < counts[name]}
        queue = []
        for name, own in found.items():
            ordered, floor = [own[number] for number in sorted(own)], math.inf
            self._note_missing(name, ordered, name in was_silent, late)
            for segment in reversed(ordered):
                floor = min(floor, segment.start)
                queue.append((floor, segment))
        return queue

    def _listed(self, writers: set[str], since: float) -> dict[str, dict[int, Segment]]:
        found: dict[str, dict[int, Segment]] = {name: {} for name in writers}
        for segment, _ in list_format_2(self._registry, since):
            if segment.writer in found and segment.number >= self._state.cursors[segment.writer].segments:
                found[segment.writer][segment.number] = segment
        return found

    def _note_missing(self, writer: str, segments: list[Segment], was_silent: bool, late: Lateness) -> None:
        cursor, mark, complete = self._state.cursors[writer], self._marks[writer], self._state.complete_until
        # Labelling has not passed the unread records of a writer that it waited for.
        number, time = cursor.segments, cursor.until if was_silent else max(cursor.until, complete)
        following = [(each.number, each.start, each.end) for each in segments] + [
            (mark.segments, mark.until, 0.0)
        ]
        for next_number, start, end in following:
            if next_number > number:
                self._gap("deleted", time, start)
                if time < complete:
                    late.add(time, start)
            number, time = next_number + 1, end

    def _new_format_1(self) -> list[tuple[float, Segment]]:
        """These are in the order of their keys, and are known to be all there only before the watermarks."""
        expected, through = self._expects_format_1, self._state.health.through
        self._expects_format_1 = any(mark.format == 1 for mark in self._marks.values())
        if not (expected or self._expects_format_1):
            return []
        listed = list_format_1(self._registry, segment_at(through).start if through else 0.0)
        new = [segment for segment in listed if segment.key > through]
        self._expects_format_1 |= any(segment.start >= self._until for segment in new)
        return [(segment.start, segment) for segment in new if segment.start < self._until]

    def take(self) -> list[Segment]:
        """The next few segments, which count as read from now on. None once the look has been worked off."""
        taken, size, state = list[Segment](), 0, self._state
        while self._queue and len(taken) < _GROUP_SEGMENTS and size < _GROUP_BYTES:
            taken.append(segment := self._queue.popleft()[1])
            size += segment.index_size or _GROUP_BYTES // 4
            if segment.is_format_1:
                state.health.through = max(state.health.through, segment.key)
            else:
                self._move(segment.writer, segment.end, segment.number + 1, segment.shown_before)
                state.cursors[segment.writer].shown += segment.shown
        if not self._queue:
            for name, mark in self._marks.items():
                if mark.segments >= state.cursors[name].segments and mark.until:
                    self._move(name, mark.until, mark.segments, mark.shown)
        return taken

    def _move(self, writer: str, until: float, segments: int, shown: int) -> None:
        cursor = self._state.cursors[writer]
        count_into(self._state.unread, {"deleted": max(shown - cursor.shown, 0)})
        cursor.until, cursor.segments, cursor.shown = until, segments, shown

    def dismiss_finished(self) -> None:
        """Delete the watermarks that the checkpoint, which has just been saved, has no more use for."""
        for name, mark in self._marks.items():
            cursor = self._state.cursors[name]
            age = self._state.labelled_until - mark.until
            if cursor.segments >= mark.segments and (
                age > 0 if mark.closed else cursor.silent and age > _GIVEN_UP_AFTER
            ):
                self._registry.store.delete(watermark_key(self._registry, name))
