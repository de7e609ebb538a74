"""Each live version's learner, and how far it has got. The stored copies are a cache."""

import io
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from secateur.upkeep.refresh.base_rate import BaseRate
from secateur.upkeep.refresh.learner import EXPERTS, PAIR_EXPERTS, Learner
from secateur.upkeep.refresh.regression import Regression
from secateur.upkeep.refresh.vocabulary import Vocabulary
from secateur_core.features.schema import Schema
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry

FORMAT = 1

_LEARNER_ARRAYS = ("paired_fields", "last_used", "slot_gains")
_STAGE_ARRAYS = ("scales", "means", "spreads", "blend", "evidence")
_STAGES = {"ids": EXPERTS, "pairs": PAIR_EXPERTS}


class Progress(msgspec.Struct, frozen=True):
    stored_until: float
    """The time of the newest row that the version's parent is stored with."""
    labelled_until: float = 0.0
    ingested: frozenset[str] = frozenset()
    left_out: tuple[Span, ...] = ()


@dataclass
class Pupil:
    learner: Learner
    progress: Progress


class _Header(msgspec.Struct):
    format: int
    created: float
    """Of the version, in case another has taken its number."""
    own: Schema
    schema: Schema
    counts: tuple[int, int, int]
    progress: Progress


def learners_folder(registry: Registry) -> str:
    return f"{registry.prefix}/loop/learners"


class Learners:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._folder = registry, learners_folder(registry)
        self._pupils: dict[str, Pupil | None] = {}

    def get(self, version: str) -> Pupil | None:
        if version not in self._pupils:
            self._pupils[version] = self._load(version)
        return self._pupils[version]

    def take(self, version: str) -> Pupil | None:
        """For a change. If that fails before `put`, the stored copy is read again."""
        self.get(version)
        return self._pupils.pop(version)

    def put(self, version: str, pupil: Pupil) -> None:
        learner, buffer = pupil.learner, io.BytesIO()
        header = _Header(
            FORMAT,
            self._registry.manifest(version).created,
            learner.vocabulary.own,
            learner.vocabulary.schema,
            (learner.age, learner.period, learner.new_rows),
            pupil.progress,
        )
        arrays = {name: getattr(learner, name) for name in _LEARNER_ARRAYS}
        arrays |= {
            f"{stage}.{name}": getattr(getattr(learner, stage), name)
            for stage in _STAGES
            for name in _STAGE_ARRAYS
        }
        arrays |= {"base_rate.sums": learner.base_rate.sums, "base_rate.misses": learner.base_rate.misses}
        np.savez(buffer, header=np.frombuffer(msgspec.json.encode(header), np.uint8), **arrays)
        self._registry.store.put(f"{self._folder}/{version}.npz", buffer.getvalue())
        self._pupils[version] = pupil

    def keep_only(self, versions: Collection[str]) -> None:
        self._pupils = {version: pupil for version, pupil in self._pupils.items() if version in versions}
        for key in self._registry.store.sizes(self._folder):
            if key.rpartition("/")[2].removesuffix(".npz") not in versions:
                self._registry.store.delete(key)

    def drop_past(self, time: float) -> None:
        """Those that have learnt labelled rows from after this time begin again."""
        stored = (
            key.rpartition("/")[2].removesuffix(".npz") for key in self._registry.store.sizes(self._folder)
        )
        pupils = {version: self.get(version) for version in stored}
        self.keep_only(
            [name for name, pupil in pupils.items() if pupil and pupil.progress.labelled_until <= time]
        )

    def _load(self, version: str) -> Pupil | None:
        """None for a copy that is absent or damaged, or has another format."""
        data = self._registry.store.get(f"{self._folder}/{version}.npz") or b""
        with (
            suppress(EOFError, KeyError, ValueError, zipfile.BadZipFile),
            np.load(io.BytesIO(data)) as stored,
        ):
            header = msgspec.json.decode(stored["header"].tobytes(), type=_Header)
            if (header.format, header.created) == (FORMAT, self._registry.manifest(version).created):
                ids, pairs = (
                    Regression(experts, *(stored[f"{stage}.{name}"] for name in _STAGE_ARRAYS))
                    for stage, experts in _STAGES.items()
                )
                base_rate = BaseRate(stored["base_rate.sums"], stored["base_rate.misses"])
                paired, used, gains = (stored[name] for name in _LEARNER_ARRAYS)
                learner = Learner(
                    Vocabulary(header.own, header.schema),
                    ids,
                    pairs,
                    base_rate,
                    paired,
                    used,
                    gains,
                    *header.counts,
                )
                return Pupil(learner, header.progress)
        return None
