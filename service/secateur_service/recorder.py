"""What one model's requests and feedback leave in the journal, and the upkeep of its files."""

import logging
import math
import time
from collections.abc import Sequence

from secateur_core.home.registry import Registry
from secateur_core.home.rollout import BUCKETS, bucket
from secateur_core.journal import segments
from secateur_core.journal.blocks import Feedback, Request
from secateur_core.journal.writer import JournalWriter
from secateur_core.settings.loop import DAY
from secateur_core.settings.serving import ServeSettings
from secateur_service.cpus import worker_count
from secateur_service.limits import Refusal
from secateur_service.metrics import Metrics
from secateur_service.scoring import Job

logger = logging.getLogger("secateur")

_TRIM_SECONDS = 600
_TRIM_SHARE = 0.02
"""Listing the journal is slow, so it is trimmed only after this share of its cap has been added."""


class Recorder:
    def __init__(self, registry: Registry, settings: ServeSettings, metrics: Metrics) -> None:
        self._registry = registry
        self._settings = settings
        self._writer = JournalWriter(registry, settings.journal_max_size / worker_count(settings))
        self._kept_buckets = max(round(settings.journal_sample * BUCKETS), 1)
        self._untrimmed = 0
        self._trimmed_at = -math.inf
        self._acknowledged = metrics.feedback.labels(registry.name)
        self._dropped = metrics.journal_dropped.labels(registry.name)
        self._evicted = metrics.journal_evicted.labels(registry.name)
        self._failing = metrics.journal_failing.labels(registry.name)
        self._backlog = metrics.journal_backlog.labels(registry.name)

    def record(self, jobs: Sequence[Job]) -> None:
        if self._kept_buckets < BUCKETS:
            # The salt is not the rollout's, or some arm would be sampled out, and it changes, or some units.
            salt = f"journal:{self._registry.name}:{int(self._registry.clock() // DAY)}"
            jobs = [job for job in jobs if bucket(salt, job.unit or job.request_id) < self._kept_buckets]
        requests = [
            Request(
                job.request_id,
                job.unit,
                job.assigned,
                job.version,
                job.deployment.rollout.revision,
                self._kept_buckets / BUCKETS,
                job.latency,
                job.error,
                job.layout,
                job.body,
                job.result.tobytes() if job.version and job.layout != "tensors" else b"",
            )
            for job in jobs
        ]
        if requests and not self._writer.append(requests):
            self._dropped.inc(len(requests))
            self._failing.set(1)

    def acknowledge(self, feedback: Feedback) -> None:
        if not self._writer.append((), (feedback,)):
            self._failing.set(1)
            raise Refusal(503, "The journal has no room, so the feedback was not kept. Send it again later.")
        self._acknowledged.inc()

    def sync(self) -> None:
        self._backlog.set(self._writer.backlog)
        self._writer.sync()

    def seal(self) -> None:
        refusing = not self._writer.accepting
        try:
            self._untrimmed += self._writer.seal()
        finally:
            self._backlog.set(self._writer.backlog)
            # The gauge falls only after a whole period without a refusal, so that it does not flicker.
            if not refusing or not self._writer.accepting:
                self._failing.set(not self._writer.accepting)

    def tidy(self) -> None:
        """Keep the journal within its age and size, and seal what dead workers left."""
        cap, days = self._settings.journal_max_size, self._settings.journal_days
        if self._untrimmed > cap * _TRIM_SHARE or time.monotonic() - self._trimmed_at > _TRIM_SECONDS:
            self._evicted.inc(segments.trim(self._registry, cap, days * DAY))
            self._untrimmed, self._trimmed_at = 0, time.monotonic()
        if recovered := segments.recover(self._registry):
            logger.warning("Sealed %d journal segments that a dead worker left.", recovered)

    def close(self) -> None:
        self._writer.close()
