"""Keeping one model's deployment at the newest revision of its rollout."""

import logging
import math
import time
from contextlib import suppress
from itertools import islice

from secateur_core.errors import StoreError
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.settings.serving import ServeSettings
from secateur_service.deployment import Deployment
from secateur_service.loaded import Loaded, load_version
from secateur_service.metrics import Metrics

logger = logging.getLogger("secateur")

_RETRY_SECONDS = 10
_REVISIONS_BACK = 50
_POLLS_A_CHECK = 5


class Follower:
    """Keeps `current` at the newest revision whose incumbent loads."""

    def __init__(self, registry: Registry, metrics: Metrics, settings: ServeSettings, threads: int) -> None:
        self.current: Deployment | None = None
        self.is_missing = False
        """Whether the store has lost the model that is being served."""
        self.generation = 0
        """Rises when the model has been deleted, or another has taken its name."""
        self._registry = registry
        self._log = RolloutLog(registry)
        self._metrics = metrics
        self._settings = settings
        self._threads = threads
        self._seen: tuple[int, Rollout | None] = 0, None
        """The newest number, with its revision if that can be read."""
        self._polls = 0
        self._retry_at = math.inf
        metrics.reload_failures.labels(registry.name)

    def has_news(self) -> bool:
        """Costs one read, and now and then two. It can miss a change that only a listing shows."""
        self._polls += 1
        number, rollout = self._seen
        if time.monotonic() >= self._retry_at or self._read(number + 1):
            return True
        return self._polls % _POLLS_A_CHECK == 0 and self._read(number) != rollout

    def _read(self, number: int) -> Rollout | None:
        with suppress(StoreError):
            return self._log.revision(number) if number else None
        return None

    def refresh(self) -> None:
        """Raises `StoreError` only if the rollout cannot even be looked at."""
        newest, problems = self._log.newest_number(), dict[str, str]()
        seen = newest, self._read(newest)
        if not newest and self.current and self._registry.store.get(self._registry.tombstone) is not None:
            self._withdraw("was deleted")
        if seen == self._seen and time.monotonic() < self._retry_at:
            return
        if newest and self.current and self._registry.has_replaced(self.current.incumbent.manifest):
            self._withdraw("was replaced by another model of that name")
        # A damaged revision is no reason to go back, and a deleted one is.
        oldest = min(self.current.rollout.revision, newest) if self.current else 0
        for rollout in islice(self._log.history(), _REVISIONS_BACK):
            if rollout.revision < oldest or self._adopt(rollout, problems):
                break
        self._seen, self.is_missing = seen, not newest and self.current is not None
        self._report(newest, problems)

    def _withdraw(self, why: str) -> None:
        assert self.current
        name = self._registry.name
        logger.info("%s %s.", name, why)
        for version in self.current.rollout.shares:
            self._metrics.share.labels(name, version).set(0)
        self._metrics.revision.labels(name).set(0)
        self.current, self.generation, self._retry_at = None, self.generation + 1, 0.0

    def _report(self, newest: int, problems: dict[str, str]) -> None:
        name, served = self._registry.name, self.current.rollout.revision if self.current else 0
        healthy = served == newest and not problems
        self._retry_at = math.inf if healthy else time.monotonic() + _RETRY_SECONDS
        self._metrics.reload_failing.labels(name).set(not healthy)
        if not healthy:
            self._metrics.reload_failures.labels(name).inc()
            causes = (
                " ".join(f"{version}: {why}" for version, why in problems.items()) or "It cannot be read."
            )
            logger.error("Revision %d of %s is not served in full. %s", newest or served, name, causes)

    def _adopt(self, rollout: Rollout, problems: dict[str, str]) -> bool:
        if (incumbent := self._load(rollout.incumbent, rollout, problems)) is None:
            return False
        versions = {rollout.incumbent: incumbent}
        for version in rollout.shares.keys() - versions.keys():
            if type(loaded := self._load(version, rollout, problems)) is type(incumbent) and loaded:
                versions[version] = loaded
            elif loaded:
                problems[version] = "It is another kind of model than the incumbent."
        self._swap(Deployment(self._registry.name, rollout, versions, self._settings))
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
