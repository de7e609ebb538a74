"""The revisions and versions that the journal refers to, read once."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import polars as pl

from secateur_core.errors import SecateurError, StoreError
from secateur_core.features.conform import conform
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog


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

    def _revision(self, number: int) -> Rollout:
        if rollout := self.log.revision(number):
            return rollout
        raise StoreError(f"The journal names revision {number} of the rollout, which is missing.")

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

    def score(self, version: str, features: pl.DataFrame) -> np.ndarray | None:
        """None if the version cannot be loaded: the rows are labelled all the same, without its scores."""
        try:
            scorer = self.scorer(version)
            scores = scorer.score_frame(conform(features, scorer.schema.columns))
        except SecateurError as error:
            self.problems[version] = f"{version} cannot be scored: {error}"
            return None
        self.problems.pop(version, None)
        # A failed score counts as a coin toss, which the paired comparison then holds against the version.
        return np.nan_to_num(scores, nan=0.5, posinf=0.5, neginf=0.5)
