"""The service's Prometheus metrics. No label's value comes from a request."""

import os
import threading
from bisect import bisect_left, bisect_right
from functools import partial
from math import inf
from pathlib import Path

import numpy as np
import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from secateur_core.features.encoder import Encoder

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, inf)
_STATUSES = (400, 401, 403, 404, 405, 408, 413, 415, 422, 500, 503)
_HELD_CODES = 65_536


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="secateur", registry=self._registry)
        gauge = partial(Gauge, namespace="secateur", registry=self._registry, multiprocess_mode="livemax")
        model, version = ["model"], ["model", "version"]
        route, feature = [*version, "route"], [*version, "feature"]

        self.requests = counter("requests", "Requests answered, by the version that answered.", route)
        self.seconds = Histogram(
            "secateur_request_seconds",
            "Time from a request's last byte to its scores.",
            route,
            registry=self._registry,
            buckets=_SECONDS,
        )
        self.rows = counter("rows", "Rows scored.", version)
        self.model_errors = counter("model_errors", "Requests on which a version threw or gave NaN.", version)
        self.fallbacks = counter("fallbacks", "Requests that the incumbent answered for a version.", version)
        self.refusals = counter("refusals", "Responses with a status of 400 or more.", ["status"])
        self.feedback = counter("feedback", "Feedback acknowledged.", model)
        self.shown = counter("feedback_shown", "Rows that acknowledged feedback lists as shown.", model)
        self.cut_lists = counter("cut_lists", "Lists that were too long, and lost their oldest ids.", feature)
        self.unseen = counter("unseen_values", "Ids outside a version's vocabulary.", feature)
        self.nulls = counter("null_values", "Missing values.", feature)

        self.reload_failures = counter("reload_failures", "Failed attempts to load a rollout.", model)
        self.reload_failing = gauge(
            "reload_failing", "1 while the newest rollout is not served in full.", model
        )
        self.revision = gauge(
            "served_revision", "The oldest revision served.", model, multiprocess_mode="livemin"
        )
        self.share = gauge("served_share", "The share of units assigned to a version.", version)
        self.store_failing = gauge("store_failing", "1 while the home cannot be read or written.")

        self.journal_failing = gauge("journal_failing", "1 while the journal has no room.", model)
        self.journal_backlog = gauge(
            "journal_backlog_bytes", "Journal bytes not yet in the store.", model, multiprocess_mode="livesum"
        )
        self.journal_chance = gauge(
            "journal_chance", "The share of units that is journaled.", model, multiprocess_mode="livemin"
        )
        self.journal_limited = gauge("journal_limited", "1 while the journal's size forces sampling.", model)
        self.journal_dropped = counter("journal_dropped", "Requests answered and not journaled.", model)
        self.journal_evicted = counter("journal_evicted_bytes", "Journal bytes deleted for size.", model)
        # Prometheus sees no increase in a series that is born above zero.
        for status in _STATUSES:
            self.refusals.labels(status)

    def exposition(self) -> bytes:
        """The sum over all workers, where the server has given them a folder to share."""
        if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
            return generate_latest(self._registry)
        try:
            for pid in {int(path.stem.rpartition("_")[2]) for path in Path(folder).glob("gauge_live*.db")}:
                if not psutil.pid_exists(pid):
                    multiprocess.mark_process_dead(pid, folder)
        except FileNotFoundError:
            pass  # Another worker is clearing up after the same one.
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry, folder)
        return generate_latest(registry)


class VersionMeters:
    """One version's series, looked up once and not for each request."""

    def __init__(self, metrics: Metrics, model: str, version: str, routes: tuple[str, ...]) -> None:
        self._requests = {route: metrics.requests.labels(model, version, route) for route in routes}
        self._seconds = {route: metrics.seconds.labels(model, version, route) for route in routes}
        self._rows = metrics.rows.labels(model, version)
        metrics.model_errors.labels(model, version)
        metrics.fallbacks.labels(model, version)

    def answered(self, route: str, latencies: list[float], rows: int) -> None:
        self._requests[route].inc(len(latencies))
        self._rows.inc(rows)
        # prometheus_client observes one value at a time, and each costs as much as scoring a row.
        histogram, ordered, done = self._seconds[route], sorted(latencies), 0
        histogram._sum.inc(sum(ordered))
        while done < len(ordered):
            bucket = bisect_left(_SECONDS, ordered[done])
            end = bisect_right(ordered, _SECONDS[bucket])
            histogram._buckets[bucket].inc(end - done)
            done = end


class MissTally:
    """Counts unseen and missing values for many requests at once, which costs little more than for one.

    A vector is counted by its first value.
    """

    def __init__(self, metrics: Metrics, model: str, version: str, encoder: Encoder) -> None:
        self._encoder = encoder
        counters = metrics.unseen, metrics.nulls, metrics.cut_lists
        self._series = {
            field.name: [
                each.labels(model, version, field.name) for each in counters[: 2 + (field.kind == "list")]
            ]
            for field in encoder.schema.fields
            if not field.part
        }
        self._lock = threading.Lock()
        self._held: list[np.ndarray] = []
        self._size = 0

    def add(self, codes: np.ndarray) -> None:
        with self._lock:
            self._held.append(codes)
            self._size += codes.size
        if self._size > _HELD_CODES:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            held, self._held, self._size = self._held, [], 0
        if held:
            for name, counts in self._encoder.count_misses(np.concatenate(held, axis=1)).items():
                for series, count in zip(self._series.get(name, ()), counts, strict=False):
                    if count:
                        series.inc(count)
