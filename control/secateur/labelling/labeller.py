"""Follows the journal, and writes each stretch of it as a labelled file once its window has closed.

A batch is a file, its record and then the checkpoint. After a crash in between, the first two are dropped and
made again. Late records are handled the same way: the checkpoint is put back to before them.
An instance that has raised an error is not to be used any more: a new one starts from the checkpoint.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import polars as pl

from secateur.labelling.adoption import adopt
from secateur.labelling.batches import BatchLog
from secateur.labelling.books import SKEW_TOLERANCE, Books, Gap, add_gap, count_into
from secateur.labelling.catalogue import Catalogue
from secateur.labelling.checkpoint import Progress, load_checkpoint, save_checkpoint
from secateur.labelling.exclusions import list_exclusions
from secateur.labelling.feed.watch import Outage
from secateur.labelling.intake.arrivals import Arrivals, Lateness
from secateur.labelling.intake.health import count_health
from secateur.labelling.intake.held import HeldSegments, Taken
from secateur.labelling.join import SEEN, FeedbackJoin, memory_of
from secateur.labelling.labelled import list_labelled, write_labelled
from secateur.labelling.outcomes import Outcomes
from secateur_core.home.refreshes import Span
from secateur_core.journal.segments import Segment, list_segments, segment_at
from secateur_core.journal.spool import recover
from secateur_core.journal.watermarks import publish_unread_seconds
from secateur_core.settings.loop import DAY, LoopSettings

SLOTS_IN_A_WINDOW = 4
_GAPS_KEPT_SECONDS = 30 * DAY
_REREAD_AT_ONCE = 64


class Labeller:
    def __init__(
        self,
        catalogue: Catalogue,
        settings: LoopSettings,
        before_commit: Callable[[], None],
        before_relabelling: Callable[[float], None],
    ) -> None:
        """`before_relabelling` is told from when the labelled files are about to be replaced."""
        self.catalogue, self.registry, self.settings = catalogue, catalogue.registry, settings
        self.state = load_checkpoint(self.registry)
        self.arrivals = Arrivals(self.registry, self.state, settings)
        self._before_commit, self._before_relabelling = before_commit, before_relabelling
        self._window = settings.attribution_window
        self._slot = self._window / SLOTS_IN_A_WINDOW
        self._batches = BatchLog(self.registry, self._window)
        publish_unread_seconds(self.registry, settings.unread_seconds)
        if self.state.reread_from is not None:
            seen = adopt(self.registry, self.state, self._window)
            self._batches.drop_after(-1)
            self._batches.write(self.state, seen, [])
        self._resume()

    def _resume(self) -> None:
        state = self.state
        save_checkpoint(self.registry, state)
        for file in list_labelled(self.registry, since=state.labelled_until):
            self.registry.store.delete(file.key)
        self._batches.drop_after(state.labelled_until)
        if not self._batches:
            self._batches.write(state, SEEN.to_frame(), [])
        self._held, self._join = HeldSegments(self.registry), FeedbackJoin(self._window)
        self._outcomes = Outcomes(self.catalogue, self.settings, self._slot)
        self._join.remember(self._batches.seen(state.labelled_until))
        pending = [segment_at(key) for key in state.pending]
        groups = (
            pending[start : start + _REREAD_AT_ONCE] for start in range(0, len(pending), _REREAD_AT_ONCE)
        )
        # All requests are known before any feedback is found to be without one.
        taken = [self._hold(group)._replace(requests=pl.DataFrame()) for group in groups]
        for each in taken:
            self._join.add(each.feedback, state.settled_until)
        self._account_for_missing(taken, {each: state.pending[each.key] for each in pending}, "forgotten")

    def _hold(self, segments: Sequence[Segment]) -> Taken:
        taken = self._held.take(segments)
        self._join.expect(taken.requests.filter(pl.col("time") >= self.state.labelled_until))
        self._note_unreadable(taken.unreadable)
        return taken

    def _note_unreadable(self, reasons: Mapping[Segment, str]) -> None:
        for segment, reason in reasons.items():
            self._gap(reason, (segment.start, segment.end))

    def _gap(self, reason: str, span: Span) -> None:
        add_gap(self.state.gaps, Gap(reason, *span, self.registry.clock()), self._window)

    def _account_for_missing(
        self, taken: Sequence[Taken], expected: Mapping[Segment, int | None], why: str
    ) -> None:
        """For impressions that should be waiting and are not. `why` holds if the segment is readable."""
        waiting = self._join.waiting()
        for each in taken:
            for segment, number in each.numbers.items():
                missing = max((expected[segment] or 0) - waiting.get(number, 0), 0)
                count_into(self.state.unread, {each.unreadable.get(segment, why): missing})

    def books(self, excluded: int) -> Books:
        state = self.state
        return Books.of(
            Counter(state.accounted) + Counter(state.unread),
            waiting=sum(self._join.waiting().values()) + self.arrivals.unread_impressions,
            excluded=excluded,
        )

    def advance(self, seconds: float = math.inf) -> None:
        """Label what has matured. After `seconds` of a backlog, leave the rest to the next call."""
        stop, arrivals = time.monotonic() + seconds, self.arrivals
        if arrivals.read_until == math.inf:
            recover(self.registry)
            self._go_back_for(arrivals.look())
        self.state.feed.accept(list_exclusions(self.registry))
        while True:
            if segments := arrivals.take():
                self._take_in(segments)
            backlog = arrivals.read_until < math.inf
            self._label(only_full=backlog)
            if not backlog or time.monotonic() > stop:
                return

    def _go_back_for(self, late: Lateness) -> None:
        """Label again from before late records, or exclude that time if the journal has lost it."""
        state = self.state
        if late.since >= state.complete_until:
            return
        found = self._batches.before(late.since)
        if found is None or not self._are_kept([*found[1], *state.pending] if found[1] else []):
            if late.records:
                self._gap("overdue", late.records)
                start, end = (
                    late.records[0] - self._window,
                    min(late.records[1] + self._window, state.labelled_until),
                )
                state.feed.outages.append(Outage("journal", start, end))
            return
        progress, released = found
        self._before_commit()
        self._before_relabelling(progress.labelled_until)
        # These come from the segments, which are not counted a second time.
        progress.feed.outages += [
            each
            for each in state.feed.outages
            if each.feed == "journal" and each not in progress.feed.outages
        ]
        for name in Progress.__struct_fields__:
            setattr(state, name, getattr(progress, name))
        state.pending = dict.fromkeys([*released, *self._held.keys().values()])
        self._resume()

    def _are_kept(self, keys: Sequence[str]) -> bool:
        since = min((segment_at(key).start for key in keys), default=math.inf)
        return not keys or {segment.key for segment in list_segments(self.registry, since)}.issuperset(keys)

    def _take_in(self, segments: Sequence[Segment]) -> None:
        state, taken = self.state, self._hold(segments)
        shown = dict(taken.feedback.group_by("segment").agg(pl.sum("shown")).iter_rows())
        for segment, number in taken.numbers.items():
            missing = max(segment.shown - shown.get(number, 0), 0)
            count_into(state.unread, {taken.unreadable.get(segment, "forgotten"): missing})
        overdue = min(segment.start for segment in segments) < state.complete_until
        self._join.add(taken.feedback, state.settled_until if overdue else None)
        if overdue:
            self._account_for_missing(
                [taken], {each: shown.get(n) for each, n in taken.numbers.items()}, "overdue"
            )
        if (kept := taken.requests.filter(pl.col("probability") > 0)).height:
            state.chance = kept["probability"][-1]
            count_health(state.health, kept, self.catalogue, self.settings.latency_ceiling_ms)
        state.feed.outages += [
            Outage("journal", start - self._window, end + self._window) for start, end in taken.outages
        ]

    def _label(self, only_full: bool) -> None:
        state, period = self.state, self.settings.period
        # Whole microseconds, which is what a file's name keeps.
        mature = (
            math.floor((self.arrivals.complete_until - self._window - self.arrivals.clocks.allowance) * 1e6)
            / 1e6
        )
        while True:
            start = max(state.labelled_until, min(mature, self._held.first_request(state.labelled_until)))
            boundary = round((math.floor(start / period + 1e-6) + 1) * period, 6)
            full = min(boundary, self._held.batch_end(start))
            if mature < full and (only_full or mature - state.labelled_until < self._slot):
                return
            self._batch(start, min(mature, full))

    def _batch(self, start: float, end: float) -> None:
        state, allowance = self.state, self.arrivals.clocks.allowance
        requests, unreadable = self._held.requests(start, end)
        self._note_unreadable(unreadable)
        settled = max(state.settled_until, min(end, self.arrivals.read_until - SKEW_TOLERANCE))
        gaps = [gap for gap in state.gaps if gap.end > state.settled_until - memory_of(self._window)]
        versions = filter(
            self.catalogue.has, {*requests["assigned"].unique(), *requests["version"].drop_nulls().unique()}
        )
        joined = self._join.join(requests, end, settled, allowance, gaps, list(versions))
        rows = self._outcomes.label(joined, self._held.values_of, state)
        count_into(state.ignored_feedback, joined.ignored)
        count_into(state.accounted, joined.accounted)
        keep = 0.5 ** ((end - state.labelled_until) / self._window)
        state.recent_requests = keep * state.recent_requests + joined.asked
        state.recent_reused = keep * state.recent_reused + joined.reused

        waiting = self._join.waiting()
        released = self._held.release(end, waiting)
        state.labelled_until, state.settled_until = end, settled
        state.complete_until = max(state.complete_until, round(end + self._window + allowance - 2e-6, 6))
        state.pending = {key: waiting.get(number, 0) for number, key in self._held.keys().items()}
        state.gaps = [gap for gap in state.gaps if max(gap.end, gap.noticed) > end - _GAPS_KEPT_SECONDS]
        self._before_commit()
        if rows.height:
            write_labelled(self.registry, start, end, rows)
        if joined.asked or released or any(joined.ignored.values()):
            self._batches.write(state, joined.seen, released)
        save_checkpoint(self.registry, state)
        self.arrivals.dismiss_finished()
