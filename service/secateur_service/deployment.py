"""One revision of a rollout with its versions loaded, and the following of later revisions."""

import logging
import math
import time
from collections.abc import Mapping
from itertools import islice

from secateur_core.features.batch import Batch
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog, bucket
from secateur_service.loaded import Loaded, Ranker, load_version
from secateur_service.metrics import Metrics
from secateur_service.rows import RowReader

logger = logging.getLogger("secateur")

_RETRY_SECONDS = 10
_REVISIONS_BACK = 50


class Deployment:
    """Never changes, so a request that holds one is not touched by a reload."""

    def __init__(self, name: str, rollout: Rollout, versions: Mapping[str, Loaded], max_rows: int) -> None:
        self.name = name
        self.rollout = rollout
        self.versions = versions
        """Without any arm's version that failed to load."""
        self.incumbent = versions[rollout.incumbent]
        self._arms = rollout.bucket_versions()
        wanted = {name: each.schema.columns for name, each in versions.items() if isinstance(each, Ranker)}
        # A request has to suit every arm, so that it is not refused for some units only.
        columns = tuple(dict.fromkeys(column for each in wanted.values() for column in each))
        self.reader = RowReader(columns, max_rows)
        position = {column: index for index, column in enumerate(columns)}
        self._positions = {
            version: [position[column] for column in each]
            for version, each in wanted.items()
            if each != columns
        }

    def assign(self, unit: str) -> str:
        return self._arms[bucket(self.rollout.salt, unit)]

    def batch_for(self, version: str, batch: Batch) -> Batch:
        """From the columns of all arms to those of one."""
        if (positions := self._positions.get(version)) is None:
            return batch
        shared = batch.shared and tuple([batch.shared[index] for index in positions])
        return Batch(batch.size, [batch.columns[index] for index in positions], shared, batch.sizes)

    def flush_tallies(self) -> None:
        for loaded in self.versions.values():
            if isinstance(loaded, Ranker):
                loaded.misses.flush()


class Follower:
    """Keeps `current` at the newest revision whose incumbent loads."""

    def __init__(self, registry: Registry, metrics: Metrics, max_rows: int, threads: int) -> None:
        self.current: Deployment | None = None
        self._registry = registry
        self._log = RolloutLog(registry)
        self._metrics = metrics
        self._max_rows = max_rows
        self._threads = threads
        self._tried = 0
        self._retry_at = math.inf
        metrics.reload_failures.labels(registry.name)

    def refresh(self) -> None:
        """Raises `StoreError` only if the rollout cannot even be looked at."""
        newest, problems = self._log.newest_number(), dict[str, str]()
        if newest == self._tried and time.monotonic() < self._retry_at:
            return
        oldest = self.current.rollout.revision if self.current else 0
        for rollout in islice(self._log.history(), _REVISIONS_BACK):
            if rollout.revision < oldest or self._adopt(rollout, problems):
                break
        self._tried = newest
        current = self.current
        healthy = current is not None and current.rollout.revision >= newest and not problems
        self._retry_at = math.inf if healthy else time.monotonic() + _RETRY_SECONDS
        self._metrics.reload_failing.labels(self._registry.name).set(not healthy)
        if not healthy:
            self._metrics.reload_failures.labels(self._registry.name).inc()
            causes = (
                " ".join(f"{version}: {why}" for version, why in problems.items()) or "It cannot be read."
            )
            logger.error("Revision %d of %s is not served in full. %s", newest, self._registry.name, causes)

    def _adopt(self, rollout: Rollout, problems: dict[str, str]) -> bool:
        if (incumbent := self._load(rollout.incumbent, rollout, problems)) is None:
            return False
        versions = {rollout.incumbent: incumbent}
        for version in rollout.shares.keys() - versions.keys():
            if type(loaded := self._load(version, rollout, problems)) is type(incumbent) and loaded:
                versions[version] = loaded
            elif loaded:
                problems[version] = "It is another kind of model than the incumbent."
        self._swap(Deployment(self._registry.name, rollout, versions, self._max_rows))
        return True

    def _load(self, version: str, rollout: Rollout, problems: dict[str, str]) -> Loaded | None:
        refresh, loaded = rollout.refresh_of(version), self.current and self.current.versions.get(version)
        if loaded and loaded.refresh == refresh:
            return loaded
        if (name := f"{version} with refresh {refresh}" if refresh else version) not in problems:
            try:
                return load_version(self._registry, version, refresh, self._metrics, self._threads)
            except Exception as error:  # onnxruntime's errors have no base class of their own.
                problems[name] = str(error)
        return None

    def _swap(self, deployment: Deployment) -> None:
        old, self.current = self.current, deployment
        name, rollout = deployment.name, deployment.rollout
        shares = dict.fromkeys(old.rollout.shares if old else (), 0.0) | rollout.shares
        for version, share in shares.items():
            self._metrics.share.labels(name, version).set(share)
        self._metrics.revision.labels(name).set(rollout.revision)
        if old:
            old.flush_tallies()
        if not old or old.rollout.revision != rollout.revision:
            split = ", ".join(f"{version} {share * 100:g}%" for version, share in rollout.shares.items())
            refresh = f", with refresh {number}" if (number := rollout.refreshes.live.number) else ""
            logger.info("Serving %s at revision %d: %s%s.", name, rollout.revision, split, refresh)
