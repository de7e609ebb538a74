"""Encoded rows for training: shuffled shards on disk, so that memory does not grow with the log."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS, Schema, row_values
from secateur_core.logs.splits import LABEL, POSITION, WEIGHT

_SHARD_BYTES = 64 << 20
_READ_ROWS, _READ_VALUES = 250_000, 30_000_000


class Shards:
    """Rows are dealt out at random, so each shard is a fair sample however the log was sorted."""

    def __init__(self, rows: pl.LazyFrame, schema: Schema, folder: Path, random: np.random.Generator) -> None:
        slots = sum(field.width for field in schema.fields)
        about = [("label", np.float32), ("weight", np.float32), ("position", np.int32)]
        self._record = np.dtype([("ids", np.int32, (slots,)), *about])
        weights = pl.col(WEIGHT).cast(float)
        totals = rows.select(pl.len(), clicks=(pl.col(LABEL) * weights).sum(), weight=weights.sum())
        self.rows, clicks, weight = totals.collect(engine="streaming").row(0)
        if not 0 < clicks < weight:
            raise InputError("The training rows need both clicks and non-clicks. Give a longer log.")
        self.click_rate = clicks / weight
        self.counts = np.zeros(schema.offsets[-1], np.int64)
        """How often each row of the table is used."""
        self._paths = [
            folder / f"{shard}.rows" for shard in range(1 + self.rows * self._record.itemsize // _SHARD_BYTES)
        ]
        encoder = Encoder(schema)
        for frame in rows.collect_batches(
            chunk_size=min(_READ_ROWS, _READ_VALUES // row_values(schema.columns))
        ):
            records = np.empty(len(frame), self._record)
            records["ids"] = encoder.encode_frame(frame)[IDS]
            records["label"] = frame[LABEL].to_numpy()
            records["weight"] = frame[WEIGHT].to_numpy() * (self.rows / weight)
            records["position"] = frame.get_column(POSITION, default=pl.Series([-1])).fill_null(-1).to_numpy()
            self.counts += np.bincount(records["ids"].ravel(), minlength=len(self.counts))
            dealt = random.integers(len(self._paths), size=len(records))
            for shard, path in enumerate(self._paths):
                with path.open("ab") as file:
                    file.write(records[dealt == shard].data)

    def shuffled(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        """One pass, by shards: records with `ids`, `label`, `position` and `weight` (whose mean is 1)."""
        for shard in random.permutation(len(self._paths)):
            records = np.fromfile(self._paths[shard], self._record)
            yield records.take(random.permutation(len(records)))

    def sample(self, most: int, random: np.random.Generator) -> np.ndarray:
        sample, filled = np.empty(min(most, self.rows), self._record), 0
        for records in self.shuffled(random):
            taken = records[: len(sample) - filled]
            sample[filled : filled + len(taken)] = taken
            if (filled := filled + len(taken)) == len(sample):
                break
        return sample
