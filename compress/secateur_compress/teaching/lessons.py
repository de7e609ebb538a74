"""Everything that a ranker's child is taught, whichever recipe makes it."""

import time
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from secateur_compress.learning.cores import by_slices
from secateur_compress.learning.network import Encoded
from secateur_compress.learning.schemas import fit_schema
from secateur_compress.learning.vectors import MOST_VALUES
from secateur_compress.parents.parent import Parent
from secateur_compress.teaching.mixing import Mixer
from secateur_compress.teaching.teachers import choose_shares, train_teachers
from secateur_core.console import progress
from secateur_core.features.encoder import Encoder, Inputs
from secateur_core.features.schema import IDS, Schema, row_values
from secateur_core.logs.sample import copy_of_rows
from secateur_core.logs.splits import LOGGED, TIME, WEIGHT, Splits
from secateur_core.quality.metrics import logits_of
from secateur_core.settings import Settings

MOST_REAL_ROWS, MOST_REAL_CELLS = 4_000_000, 60_000_000
MIXED_ROWS, MIXED_PER_REAL = 1_200_000, 12
MOST_SLOTS = 100_000_000
ASKING_SECONDS = 40
"""A slow parent is asked about fewer rows."""


@dataclass(frozen=True)
class Lessons:
    """Rows in random order, with the teachers' logits."""

    inputs: Inputs
    logits: np.ndarray
    weights: np.ndarray


class Teaching:
    def __init__(self, parent: Parent, settings: Settings) -> None:
        self.parent, self._settings, splits = parent, settings, parent.splits
        (self.valid, self.parent_valid), (self.test, self.parent_test) = parent.exams(
            settings.compress.target
        )
        self.real = _sample(splits, settings.train.seed)

    @cached_property
    def schema(self) -> Schema:
        """The fields of a child that starts afresh."""
        rows, columns = self.real, self.parent.splits.columns
        if any(column.width > MOST_VALUES for column in columns):
            # Which of a long vector's directions matters shows far better in scores than in clicks.
            rows = rows.with_columns(pl.Series(LOGGED, self.parent.scores(rows)))
        return fit_schema(rows.lazy(), columns, self.parent.known_features(), fine=True)

    @cached_property
    def teachers(self) -> list[Encoded]:
        return train_teachers(self.real, self.parent, self.valid, self._settings)

    @cached_property
    def shares(self) -> np.ndarray:
        """The parent's, and then each teacher's."""
        logits = [logits_of(self.parent_valid), *self._opinions(self.valid.frame, self.teachers)]
        budget = self._settings.compress.budget_for("auc")
        outcomes = self.valid.outcomes
        if self.valid.frame[TIME].count():
            # A gain that comes from a few popular items is gone when others are popular.
            outcomes = replace(outcomes, suspects=self.valid.clusters(self.parent.splits))
        return choose_shares(np.array(logits), outcomes, budget, len(self.test.frame))

    @property
    def summary(self) -> str:
        helping = int(np.count_nonzero(self.shares[1:]))
        if not helping:
            return "taught by its parent alone"
        rankers = "a built-in ranker" if helping == 1 else f"{helping} built-in rankers"
        return f"taught {self.shares[0]:.0%} by its parent and {1 - self.shares[0]:.0%} by {rankers}"

    def lessons(self, schema: Schema) -> Lessons:
        """Real and mixed rows, encoded by `schema`."""
        real, effort, shares = self.real, self._settings.compress.effort, self.shares
        room = MOST_SLOTS // sum(field.width for field in schema.fields)
        mixed = int(effort * min(MIXED_ROWS, MIXED_PER_REAL * len(real)))
        total, encoder = min(len(real) + mixed, room), Encoder(schema)
        parts: list[Lessons] = []
        asked, seconds = 0, 0.0
        random = np.random.default_rng(self._settings.train.seed)
        with progress("Scoring rows for the child to learn", total) as advance:
            for rows in Mixer(real, self.valid.frame, self.schema).chunks(mixed, random):
                start = time.monotonic()
                logits = logits_of(self.parent.scores(rows))
                seconds += time.monotonic() - start
                logits = self._blended(rows, logits, shares)
                if not (known := ~np.isnan(logits)).all():
                    rows, logits = rows.filter(known), logits[known]
                parts.append(Lessons(encoder.encode_frame(rows), logits, rows[WEIGHT].to_numpy()))
                advance(len(known))
                if (asked := asked + len(known)) >= total or seconds > ASKING_SECONDS * max(effort, 1):
                    break
        weights = np.concatenate([part.weights for part in parts])
        return Lessons(
            {name: np.concatenate([part.inputs[name] for part in parts]) for name in parts[0].inputs},
            np.concatenate([part.logits for part in parts]),
            weights / weights.mean(),
        )

    def _blended(self, rows: pl.DataFrame, parents: np.ndarray, shares: np.ndarray) -> np.ndarray:
        if self.teachers and (silent := np.isnan(parents)).any():
            parents[silent] = np.mean(self._opinions(rows.filter(silent), self.teachers), 0)
        helping = [teacher for teacher, share in zip(self.teachers, shares[1:], strict=True) if share]
        return (shares[shares > 0] @ np.array([parents, *self._opinions(rows, helping)])).astype(np.float32)

    @cached_property
    def _teachers_encoder(self) -> Encoder:
        return Encoder(self.teachers[0].schema)

    def _opinions(self, rows: pl.DataFrame, teachers: list[Encoded]) -> list[np.ndarray]:
        def ask(part: pl.DataFrame) -> np.ndarray:
            ids = encoder.encode_frame(part)[IDS]
            return np.array([teacher.network.predict(ids) for teacher in teachers])

        if not teachers:
            return []
        encoder = self._teachers_encoder
        return list(by_slices(ask, rows))


def _sample(splits: Splits, seed: int) -> pl.DataFrame:
    rows, further = splits.train, row_values(splits.columns) - len(splits.columns)
    count = rows.select(pl.len()).collect().item()
    most = min(MOST_REAL_ROWS, MOST_REAL_CELLS // (len(rows.collect_schema()) + further // 4))
    if count <= most:
        return rows.collect().rechunk()
    random = np.random.default_rng(seed)
    parts = [
        copy_of_rows(batch, random.random(len(batch)) < most / count)
        for batch in rows.collect_batches(chunk_size=250_000)
    ]
    return pl.concat(parts, rechunk=True)
