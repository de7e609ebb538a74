"""Raw rows to scores, for the service, `score`, the gate and the controller alike."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from secateur_core.errors import InputError
from secateur_core.features.batch import Batch, batch_of_rows
from secateur_core.features.encoder import Encoder, Inputs
from secateur_core.features.ports import feed_ports
from secateur_core.features.schema import IDS, IDS_BESIDE_PORTS, Schema
from secateur_core.home.manifest import MODEL, SCHEMA
from secateur_core.home.refreshes import RefreshLog
from secateur_core.runtime import open_session

if TYPE_CHECKING:
    import polars as pl

    from secateur_core.home.registry import Registry

_BATCH = 1024


class Scorer:
    def __init__(
        self, schema: Schema, model: Path | bytes, threads: int = 1, *, serving: bool = False
    ) -> None:
        self.schema = schema
        self.encoder = Encoder(schema)
        self.session = open_session(model, threads, serving=serving)
        self._ids_beside_ports = any(each.name == IDS_BESIDE_PORTS for each in self.session.get_inputs())

    @staticmethod
    def from_folder(folder: Path, threads: int = 1) -> "Scorer":
        return Scorer(Schema.from_json((folder / SCHEMA).read_bytes()), folder / MODEL, threads)

    @staticmethod
    def from_registry(registry: "Registry", version: str, threads: int = 1, refresh: int = 0) -> "Scorer":
        manifest = registry.manifest(version)
        if manifest.kind != "ranker":
            raise InputError(f"{registry.name} {version} takes tensors, not raw rows.")
        schema, model, _ = RefreshLog(registry).ranker(manifest, refresh)
        return Scorer(schema, model, threads)

    def score_inputs(self, inputs: Inputs) -> np.ndarray:
        size = len(next(iter(inputs.values())))
        if 0 < size <= _BATCH:
            return self.session.run(None, inputs)[0].astype(np.float32, copy=False).reshape(size)
        scores = np.empty(size, np.float32)
        for start in range(0, len(scores), _BATCH):
            batch = {name: values[start : start + _BATCH] for name, values in inputs.items()}
            scores[start : start + _BATCH] = self.session.run(None, batch)[0].ravel()
        return scores

    def score_batch(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The scores of a request's rows, and the codes that `Encoder.count_misses` reads."""
        inputs, codes = self.encoder.encode_batch(batch)
        if self.schema.ports:
            names = (column.name for column in self.schema.columns)
            values = dict(zip(names, batch.unshared(), strict=True))
            inputs = self._ported(values.__getitem__, lambda: inputs[IDS])
        return self.score_inputs(inputs), codes

    def score_rows(self, rows: Sequence[Mapping[str, object]]) -> np.ndarray:
        return self.score_batch(batch_of_rows(self.schema.columns, rows))[0]

    def frame_inputs(self, frame: "pl.DataFrame") -> Inputs:
        """The graph's inputs, for a frame that `conform` has been through."""
        if self.schema.ports:
            return self._ported(
                lambda name: frame[name].to_numpy(), lambda: self.encoder.encode_frame(frame)[IDS]
            )
        return self.encoder.encode_frame(frame)

    def _ported(self, values_of: Callable[[str], Any], ids: Callable[[], np.ndarray]) -> Inputs:
        inputs = feed_ports(self.schema.ports, self.schema.columns, values_of)
        return inputs | {IDS_BESIDE_PORTS: ids()} if self._ids_beside_ports else inputs

    def score_frame(self, frame: "pl.DataFrame") -> np.ndarray:
        return self.score_inputs(self.frame_inputs(frame))
