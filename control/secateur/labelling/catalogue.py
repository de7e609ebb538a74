"""The revisions, versions and refreshes that the journal refers to, read once."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import polars as pl

from secateur.labelling.feed.odd_values import UsualValues, usual_values
from secateur.upkeep.refresh.learners import Learners
from secateur_core.errors import DamagedFile, InputError, SecateurError
from secateur_core.features.conform import conform
from secateur_core.features.scorer import Scorer
from secateur_core.home.refreshes import RefreshLog
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import REPAIR, Rollout, RolloutLog


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.log = RolloutLog(registry)
        self.problems: dict[str, str] = {}
        """Why a version could not be scored, when it was last tried."""
        self.revision = lru_cache(256)(self._revision)
        self.manifest = lru_cache(64)(registry.manifest)
        self.schema = lru_cache(12)(lambda version: registry.schema(self.manifest(version)))
        self.scorer = lru_cache(12)(lambda version: Scorer.from_registry(registry, version))
        self.refreshes, self.learners = RefreshLog(registry), Learners(registry)
        self.refresh = lru_cache(64)(self.refreshes.read)
        self._refreshed = lru_cache(10)(
            lambda version, refresh: Scorer.from_registry(registry, version, refresh=refresh)
        )
        self.usual_values = lru_cache(12)(self._usual_values)

    def _revision(self, number: int) -> Rollout:
        """For one that is lost, the nearest other stands in. Its rows are then part of no experiment."""
        if rollout := self.log.readable(number):
            return rollout
        if not (others := sorted(self.log.history(), key=lambda other: abs(other.revision - number + 0.5))):
            raise DamagedFile(f"No revision of the rollout of {self.registry.name} can be read. {REPAIR}")
        return others[0].model_copy(update={"revision": number, "salt_revision": 0, "arms_revision": 0})

    def has(self, version: str) -> bool:
        with suppress(InputError):
            return bool(self.manifest(version))
        return False

    def _usual_values(self, version: str) -> dict[str, UsualValues]:
        """Nothing is known of a version whose training rows are not stored, or cannot be read."""
        with suppress(SecateurError):
            return usual_values(self.registry.splits(self.manifest(version)))
        return {}

    def dense_version(self, version: str) -> str:
        return self.manifest(version).dense_version

    def elders(self, version: str, rollout: Rollout) -> list[str]:
        """The earlier incumbents that have this version's dense parent."""
        found = []
        for earlier in rollout.previous:
            with suppress(SecateurError):
                if self.dense_version(earlier) == self.dense_version(version):
                    found.append(earlier)
        return found

    def refreshed(self, version: str, refresh: int) -> Scorer:
        return self._refreshed(version, refresh) if refresh else self.scorer(version)

    def score(self, version: str, features: pl.DataFrame, refresh: int = 0) -> np.ndarray | None:
        """None if the version cannot be loaded: the rows are labelled all the same, without its scores."""
        try:
            scorer = self.refreshed(version, refresh)
            scores = scorer.score_frame(conform(features, scorer.schema.columns))
        except SecateurError as error:
            self.problems[version] = f"{version} cannot be scored: {error}"
            return None
        self.problems.pop(version, None)
        # A failed score counts as a coin toss, which the paired comparison then holds against the version.
        return np.nan_to_num(scores, nan=0.5, posinf=0.5, neginf=0.5)
