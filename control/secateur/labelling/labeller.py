"""Follows the journal, and writes each stretch of it as a labelled file once its window has closed.

A batch is a file and then the checkpoint. After a crash between the two, the file is dropped and made again.
An instance that has raised an error is not to be used any more: a new one starts from the checkpoint.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.checkpoint import Health, load_checkpoint, save_checkpoint
from secateur.labelling.exclusions import list_exclusions
from secateur.labelling.feed import Outage
from secateur.labelling.feed_counts import FeedCounter, witness
from secateur.labelling.impressions import label_rows, top_k_agreement, unit_of
from secateur.labelling.labelled import (
    REQUEST,
    hash_units,
    list_labelled,
    read_rows,
    score_column,
    write_labelled,
)
from secateur.labelling.odd_values import oddest_column
from secateur.labelling.pending_feedback import REMEMBERED_WINDOWS, PendingFeedback
from secateur.labelling.unit_weights import unit_weights
from secateur.monitoring.figures import Totals
from secateur.monitoring.tally import GROUPS
from secateur_core.errors import DamagedFile
from secateur_core.home.rollout import Rollout
from secateur_core.journal.reader import read_bytes, read_segment
from secateur_core.journal.segments import Segment, completeness, list_segments, recover
from secateur_core.logs.splits import TIME
from secateur_core.settings.loop import LoopSettings

BATCH_BYTES = 64 * 2**20
SLOTS_IN_A_WINDOW = 4
_AGREEMENT_MEMORY = 0.9


@dataclass(frozen=True)
class _Pending:
    segment: Segment
    last: float
    """The time of its newest record."""


class Labeller:
    def __init__(
        self, catalogue: Catalogue, settings: LoopSettings, before_commit: Callable[[], None]
    ) -> None:
        self.catalogue, self.registry, self.settings = catalogue, catalogue.registry, settings
        self.state = load_checkpoint(self.registry)
        self._before_commit = before_commit
        self._slot = settings.attribution_window / SLOTS_IN_A_WINDOW
        self._room = PendingFeedback(settings.attribution_window)
        self._counter = FeedCounter(self._slot)
        self._pending: list[_Pending] = []
        self._listed_until, self._taken_through = self.state.reread_from, ""
        self._resume()

    def _resume(self) -> None:
        save_checkpoint(self.registry, self.state)
        until = self.state.labelled_until
        for file in list_labelled(self.registry):
            if file.start >= until:
                self.registry.store.delete(file.key)
            elif file.end > until - REMEMBERED_WINDOWS * self._room.window:
                with contextlib.suppress(DamagedFile):  # Monitoring and the job report it.
                    if (rows := read_rows(self.registry, file.key, [REQUEST, TIME])) is not None:
                        self._room.remember(rows[REQUEST], rows[TIME])

    def advance(self, seconds: float = math.inf) -> None:
        """Label what has matured. After `seconds` of a backlog, leave the rest to the next call."""
        stop = time.monotonic() + seconds
        recover(self.registry)
        complete = completeness(self.registry, self.settings.replica_patience)
        self.state.feed.accept(list_exclusions(self.registry))
        for segment in list_segments(self.registry, self._listed_until, complete.until):
            if segment.key > self._taken_through:
                # Segments come in the order of their starts, so all that is older than this one is in.
                self._listed_until = segment.start
                self._label(segment.start, only_full=True)
                self._take_in(segment)
                if time.monotonic() > stop:
                    return
        self._listed_until = max(self._listed_until, complete.until)
        self._label(complete.until, only_full=False)

    def _take_in(self, segment: Segment) -> None:
        records = read_segment(self.registry, segment)
        needed_from = self.state.labelled_until - self._room.skew
        self._room.add_feedback(records.feedback.filter(pl.col("time") >= needed_from))
        times = pl.concat([records.requests["time"], records.feedback["time"], pl.Series([segment.start])])
        self._pending.append(_Pending(segment, float(times.to_numpy().max())))
        self._taken_through = segment.key
        if segment.key > self.state.health.through:
            self._count_health(records.requests)
            self.state.health.through = segment.key
            self.state.feed.outages += [
                Outage("journal", start - self._room.window, end) for start, end in records.outages
            ]

    def _count_health(self, requests: pl.DataFrame) -> None:
        """Errors and latency need no label, so they count as soon as they are in the store."""
        for (revision, arm), rows in requests.sort("revision").group_by(
            "revision", "assigned", maintain_order=True
        ):
            rollout = self.catalogue.revision(revision)
            if rollout.salt_revision > self.state.health.salt_revision:
                self.state.health = Health(rollout.salt_revision)
            if rollout.salt_revision == self.state.health.salt_revision and len(rollout.arms) > 1:
                hashes = hash_units(unit_of(rows)).to_numpy()
                groups, weights = (hashes % GROUPS).astype(np.intp), unit_weights(hashes)
                failed, slow = (
                    rows["error"].is_not_null(),
                    rows["latency"] > self.settings.latency_ceiling_ms / 1000,
                )
                counts = [
                    np.bincount(groups, weights * kind, GROUPS)
                    for kind in (1, failed.to_numpy(), slow.to_numpy())
                ]
                arms = self.state.health.arms
                arms[arm] = np.add(arms.get(arm, 0.0), counts).tolist()

    def _label(self, complete_until: float, only_full: bool) -> None:
        # Whole microseconds, which is what a file's name keeps.
        mature = math.floor((complete_until - self._room.window) * 1e6) / 1e6
        while True:
            start = max(
                self.state.labelled_until,
                min(mature, self._pending[0].segment.start if self._pending else mature),
            )
            period = self.settings.period
            boundary = round((math.floor(start / period + 1e-6) + 1) * period, 6)
            full = min(boundary, self._byte_limit(start))
            if mature < full and (only_full or mature - self.state.labelled_until < self._slot):
                return
            self._batch(start, min(mature, full))

    def _byte_limit(self, start: float) -> float:
        size = 0
        for pending in self._pending:
            if size >= BATCH_BYTES and pending.segment.start > start:
                return pending.segment.start
            size += pending.segment.size if pending.last >= start else 0
        return math.inf

    def _batch(self, start: float, end: float) -> None:
        within = pl.col("time").is_between(start, end, closed="left") & (pl.col("layout") != "tensors")
        segments = [each.segment for each in self._pending if each.segment.start < end and each.last >= start]
        parts = [read_segment(self.registry, segment).requests.filter(within) for segment in segments]
        requests = pl.concat(parts) if parts else read_bytes(b"").requests
        joined = self._room.join(requests, self.state.labelled_until, end)
        for reason, count in joined.ignored.items():
            self.state.ignored_feedback[reason] += count
        labelled = [
            self._label_revision(part, joined.picks)
            for _, part in joined.requests.group_by("revision", maintain_order=True)
        ]
        labelled = [rows for rows in labelled if not rows.is_empty()]
        self._before_commit()
        if labelled:
            write_labelled(self.registry, start, end, pl.concat(labelled, how="diagonal_relaxed"))
        self._pending = [each for each in self._pending if each.last >= end - self._room.skew]
        self.state.labelled_until = end
        self.state.reread_from = self._pending[0].segment.start if self._pending else self._listed_until
        save_checkpoint(self.registry, self.state)

    def _label_revision(self, requests: pl.DataFrame, picks: pl.DataFrame) -> pl.DataFrame:
        rollout = self.catalogue.revision(requests["revision"][0])
        rows = label_rows(requests, picks, rollout, self.catalogue)
        arm = witness(rollout)
        listed = picks.group_by("request_id").agg(
            impressions=pl.len(), shown=pl.sum("shown"), clicks=pl.sum("clicked")
        )
        odd = oddest_column(rows, self.catalogue.usual_values(rollout.incumbent))
        score = pl.col(score_column(arm))
        predicted = (
            rows.select(score, request_id=REQUEST, odd=odd)
            .group_by("request_id")
            .agg(predicted=score.sum(), predicted_unclicked=(-score).log1p().sum().exp(), odd=pl.mean("odd"))
        )
        for counts in (listed, predicted):
            requests = requests.join(counts, on="request_id", how="left", maintain_order="left")
        requests = requests.with_columns(pl.col(*listed.columns[1:], *predicted.columns[1:]).fill_null(0))
        for span, slot in self._counter.count(requests.filter(assigned=arm)):
            self.state.feed.observe(slot, span, self._room.window, self.settings.period, odd.name)
            if self.state.feed.unjudged_since is None:
                self._counter.forget_units()
        for (version,), answered in requests.group_by("version"):
            self._add_totals(version, answered, rollout)
        return rows

    def _add_totals(self, version: str, requests: pl.DataFrame, rollout: Rollout) -> None:
        totals = self.state.totals.setdefault(version, Totals())
        sums = requests.select((pl.col("impressions", "clicks", "rows") / pl.col("probability")).sum())
        impressions, clicks, rows = sums.row(0)
        figures = self.catalogue.manifest(version).figures
        totals.impressions += impressions
        totals.clicks += clicks
        saved_ms = figures.latency_ms * max(figures.speedup - 1, 0)
        totals.cpu_saved_seconds += rows / figures.latency_rows * saved_ms / 1000
        if (agreement := top_k_agreement(requests, version, rollout, self.catalogue)) is not None:
            before = agreement if totals.top_k_agreement is None else totals.top_k_agreement
            totals.top_k_agreement = _AGREEMENT_MEMORY * before + (1 - _AGREEMENT_MEMORY) * agreement
