"""A version in memory: verified against its checksums and known answers, warmed and timed."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnxruntime import NodeArg

from secateur_core.errors import SecateurError
from secateur_core.features.batch import Batch, batch_of_rows
from secateur_core.features.scorer import Scorer
from secateur_core.home.known_answers import check_answers, sample_inputs
from secateur_core.home.manifest import MODEL, SAMPLE, Manifest
from secateur_core.home.refreshes import RefreshLog
from secateur_core.home.registry import Registry
from secateur_core.runtime import open_session
from secateur_service.metrics import Metrics, MissTally, VersionMeters

Tensors = dict[str, np.ndarray]

_NOT_FINITE = "The model's outputs are not finite."


class Ranker:
    def __init__(
        self, registry: Registry, manifest: Manifest, refresh: int, metrics: Metrics, threads: int
    ) -> None:
        self.manifest, self.version, self.refresh = manifest, manifest.version, refresh
        self.schema, model, known = RefreshLog(registry).ranker(manifest, refresh)
        self._scorer = Scorer(self.schema, model, threads, serving=True)
        check_answers(known, self._scorer.score_rows(known.rows))
        self._fixed_seconds = self._time(known.rows[:1])
        self._row_seconds = max(self._time(known.rows * 8) - self._fixed_seconds, 0) / (len(known.rows) * 8)
        self.meters = VersionMeters(metrics, registry.name, self.version, ("predict", "rank", "infer"))
        self.misses = MissTally(metrics, registry.name, self.version, self._scorer.encoder)

    def _time(self, rows: Sequence[dict[str, object]]) -> float:
        batch, best = batch_of_rows(self.schema.columns, rows), math.inf
        for _ in range(3):
            started = time.perf_counter()
            self._scorer.score_batch(batch)
            best = min(best, time.perf_counter() - started)
        return best

    def seconds(self, rows: int) -> float:
        """About how long this many rows take."""
        return self._fixed_seconds + rows * self._row_seconds

    def score(self, batch: Batch) -> np.ndarray:
        scores, codes = self._scorer.score_batch(batch)
        if not math.isfinite(scores.dot(scores)):
            raise SecateurError(_NOT_FINITE)
        self.misses.add(codes)
        return scores


@dataclass(frozen=True)
class Port:
    """An input or an output of a model. A dimension of any size is −1."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


class TensorModel:
    refresh = 0

    def __init__(self, registry: Registry, manifest: Manifest, metrics: Metrics, threads: int) -> None:
        self.manifest, self.version = manifest, manifest.version
        self._session = open_session(registry.file(manifest, MODEL), threads, serving=True)
        sample = sample_inputs(registry.file(manifest, SAMPLE))
        results = self._session.run(None, sample)
        check_answers(manifest.known_answers, results[0])
        self.inputs = [_port(node, sample[node.name]) for node in self._session.get_inputs()]
        self.outputs = list(map(_port, self._session.get_outputs(), results))
        self.meters = VersionMeters(metrics, registry.name, self.version, ("infer",))

    def seconds(self, rows: int) -> float:
        """Unknown, since dimensions other than the rows can vary too."""
        return math.inf

    def score(self, inputs: Tensors) -> Tensors:
        results = self._session.run(None, inputs)
        if not all(np.isfinite(result).all() for result in results):
            raise SecateurError(_NOT_FINITE)
        return {port.name: result for port, result in zip(self.outputs, results, strict=True)}


def _port(node: NodeArg, example: np.ndarray) -> Port:
    shape = (size if isinstance(size, int) else -1 for size in node.shape or [None] * example.ndim)
    return Port(node.name, example.dtype, tuple(shape))


Loaded = Ranker | TensorModel


def load_version(registry: Registry, version: str, refresh: int, metrics: Metrics, threads: int) -> Loaded:
    manifest = registry.manifest(version)
    if manifest.kind == "ranker":
        return Ranker(registry, manifest, refresh, metrics, threads)
    return TensorModel(registry, manifest, metrics, threads)
