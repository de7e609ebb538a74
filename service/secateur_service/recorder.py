"""What one model's requests and feedback leave in the journal, and the upkeep of its files."""

import logging
import math
import threading
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from secateur_core.home.registry import Registry
from secateur_core.home.rollout import BUCKETS, bucket
from secateur_core.journal import spool, trimming, watermarks
from secateur_core.journal.blocks import Feedback, Request, feedback_batch, fingerprint, request_batch
from secateur_core.journal.segments import hour_of
from secateur_core.journal.writer import JournalWriter
from secateur_core.settings.loop import DAY
from secateur_core.settings.serving import ServeSettings
from secateur_service.cpus import worker_count
from secateur_service.limits import Refusal
from secateur_service.metrics import Metrics
from secateur_service.sampling import Sampler
from secateur_service.scoring import Job

logger = logging.getLogger("secateur")

_TRIM_SECONDS = 600
_TRIM_SHARE = 0.02
"""The journal is also trimmed whenever a worker has added this much of its share."""
_NOTICED_WITHIN = 120
"""How many seconds after its removal a model may still have been journaled."""


class Recorder:
    def __init__(
        self, registry: Registry, settings: ServeSettings, metrics: Metrics, unread_seconds: float
    ) -> None:
        """`unread_seconds` is for how long the controller needs a segment, unless it says otherwise."""
        self._registry, self._settings, self._unread_seconds = registry, settings, unread_seconds
        self._workers = worker_count(settings)
        room = settings.journal_max_size / self._workers
        self._writer = JournalWriter(registry, room, settings.journal_seal_seconds)
        self._sampler = Sampler(settings.journal_sample, room, self._needed_for(unread_seconds))
        self._accounted, self._was_limited = 0, False
        self._sampling, self._sealing = threading.Lock(), threading.Lock()
        self._untrimmed: dict[str, int] = {}
        """The bytes that it has added to each hour since."""
        self._trimmed_at = self._sealed_at = -math.inf
        self._discarded = False
        self._acknowledged = metrics.feedback.labels(registry.name)
        self._shown = metrics.shown.labels(registry.name)
        self._dropped = metrics.journal_dropped.labels(registry.name)
        self._evicted = metrics.journal_evicted.labels(registry.name)
        self._failing = metrics.journal_failing.labels(registry.name)
        self._backlog = metrics.journal_backlog.labels(registry.name)
        self._chance = metrics.journal_chance.labels(registry.name)
        self._limited = metrics.journal_limited.labels(registry.name)

    def _needed_for(self, unread_seconds: float) -> float:
        return unread_seconds + 2 * self._settings.journal_seal_seconds

    def _kept_buckets(self, now: float) -> int:
        writer = self._writer
        with self._sampling:
            size, self._accounted = writer.appended - self._accounted, writer.appended
            self._sampler.account(now, size * writer.shrinkage, writer.backlog / writer.max_backlog)
            return self._sampler.buckets

    def record(self, jobs: Sequence[Job]) -> None:
        """A request that sampling leaves out is still noted, so that no other is given its feedback."""
        now = self._registry.clock()
        buckets = self._kept_buckets(now)
        # The salt is not the rollout's, or some arm would be sampled out, and it changes, or some units.
        salt = f"journal:{self._registry.name}:{int(now // DAY)}" if buckets < BUCKETS else ""
        for deployment, group in groupby(jobs, attrgetter("deployment")):
            requests, values, journaled = [], list[bytes](), deployment.journaled
            for job in group:
                kept = not salt or bucket(salt, job.unit or job.request_id) < buckets
                rows = job.size if job.version and job.layout != "tensors" else 0
                columns = (
                    journaled.pack(job.layout, job.raw, job.body) if rows and (kept or job.named) else b""
                )
                if kept and rows:
                    values += job.result.tobytes(), columns
                requests.append(
                    Request(
                        job.request_id,
                        job.unit,
                        job.assigned,
                        job.version,
                        deployment.rollout.revision,
                        buckets / BUCKETS if kept else 0.0,
                        job.latency if kept else 0.0,
                        job.error,
                        rows,
                        fingerprint(job.unit, columns) if job.named else 0,
                        4 * rows + len(columns) if kept else 0,
                    )
                )
            if not self._writer.append(request_batch(journaled.names, requests, b"".join(values))):
                self._dropped.inc(len(requests))
                self._failing.set(1)

    def acknowledge(self, feedback: Feedback) -> None:
        if not self._writer.append(feedback_batch((feedback,))):
            self._failing.set(1)
            raise Refusal(503, "The journal has no room, so the feedback was not kept. Send it again later.")
        self._acknowledged.inc()
        self._shown.inc(len(feedback.shown))

    def sync(self) -> None:
        self._backlog.set(self._writer.backlog)
        self._writer.sync()

    def compress(self) -> None:
        self._writer.compress()

    def _report_sampling(self) -> None:
        chance, limited = self._kept_buckets(self._registry.clock()) / BUCKETS, self._sampler.is_limited
        self._chance.set(chance)
        self._limited.set(limited)
        if limited and not self._was_limited:
            logger.warning(
                "The journal of %s cannot hold all requests until they are labelled, so it keeps those of a "
                "sample of the units. A larger serve.journal_max_size keeps more.",
                self._registry.name,
            )
        self._was_limited = limited

    def seal(self) -> None:
        refusing = not self._writer.accepting
        try:
            with self._sealing:
                if not self._discarded:
                    for segment, size in self._writer.seal().items():
                        hour = hour_of(segment.start)
                        self._untrimmed = self._untrimmed | {hour: self._untrimmed.get(hour, 0) + size}
                    self._sealed_at = self._registry.clock()
        finally:
            self._report_sampling()
            self._backlog.set(self._writer.backlog)
            # The gauge falls only after a whole period without a refusal, so that it does not flicker.
            if not refusing or not self._writer.accepting:
                self._failing.set(not self._writer.accepting)

    def tidy(self) -> None:
        """Seal what dead workers left, and keep the journal within its age and size."""
        registry, cap, age = (
            self._registry,
            self._settings.journal_max_size,
            self._settings.journal_days * DAY,
        )
        if recovered := spool.recover(registry):
            logger.warning("Sealed %d journal segments that a dead worker left.", recovered)
        grown = sum(self._untrimmed.values()) > _TRIM_SHARE * self._sampler.room
        interval = min(_TRIM_SECONDS, age / 2, self._sampler.seconds)
        if grown or abs(registry.clock() - self._trimmed_at) > interval:
            usage, self._trimmed_at = trimming.load_usage(registry), registry.clock()
            if self._untrimmed or abs(registry.clock() - usage.time) > interval:
                added, self._untrimmed = self._untrimmed, {}
                self._evicted.inc(trimming.trim(registry, usage, cap, age, added))
            self._sampler.room = cap / max(usage.writers, self._workers)
            self._sampler.seconds = self._needed_for(
                watermarks.unread_seconds(registry) or self._unread_seconds
            )

    def close(self) -> None:
        self._writer.close()

    def discard(self) -> None:
        """The model is gone, and its records must not turn up under another of the same name."""
        with self._sealing:
            self._discarded = True
            self._writer.discard(since=self._sealed_at - _NOTICED_WITHIN)
