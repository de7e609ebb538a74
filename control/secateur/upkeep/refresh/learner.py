"""What one version has learnt from the labels that came after it.

The first stage corrects its logit by a weight for each id and bucket: a refresh serves that. The second adds
weights for pairs of small fields. It is never served, and shows what a refresh cannot mend.
"""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from secateur.upkeep.refresh.base_rate import BaseRate
from secateur.upkeep.refresh.regression import Expert, Impressions, Regression
from secateur.upkeep.refresh.vocabulary import Vocabulary
from secateur_core.features.schema import Schema
from secateur_core.logs.splits import LABEL, TIME, WEIGHT
from secateur_core.quality.levels import shift_to_mean
from secateur_core.quality.metrics import logits_of
from secateur_core.settings.loop import LoopSettings

TRAINED_ON = "__trained_on__"
"""True in the rows that the version itself has learnt from."""

EXPERTS = (
    Expert(variance=1.0, forgetting=0.001, share=0.0, corrects=False),
    Expert(variance=1.0, forgetting=0.0, share=0.5),
    Expert(variance=0.1, forgetting=0.003, share=0.3),
    Expert(variance=0.5, forgetting=0.1, share=0.05),
)
PAIR_EXPERTS = (Expert(variance=0.02, forgetting=0.05, share=0.5),)
PAIR_ROWS = 1 << 14

_PAIRED_FIELDS, _SMALL_FIELD_ROWS = 6, 200
_DEAD_AFTER_HALF_LIVES = 2
_LONGEST_SILENCE = 30
"""A stretch without any rows counts as this many periods at most."""
_MOST_STEPS, _FIRST_STEP_ROWS = 400, 1_000
_LEAST_WEIGHT = 0.02
"""An added id that would move a logit by less is not worth a row in the served table."""
_LEAST_FIELD_GAIN, _FIELD_MEMORY_ROWS = 1e-4, 20_000
"""A dropped field is read again while it has lately saved this much log loss a row."""


class Correction(NamedTuple):
    """The refreshed logit is `slope` times the version's, plus `shift`, plus `table` at each of the ids."""

    vocabulary: Vocabulary
    slope: float
    shift: float
    table: np.ndarray

    def levelled(self, rows: pl.DataFrame, scores: np.ndarray, click_rate: float) -> "Correction":
        """With this mean score on the rows, to which the version itself gives `scores`."""
        logits = self.slope * logits_of(scores) + self.table[self.vocabulary.encode(rows)].sum(1)
        return self._replace(shift=shift_to_mean(logits, click_rate))


@dataclass
class Learner:
    vocabulary: Vocabulary
    ids: Regression
    pairs: Regression
    base_rate: BaseRate
    paired_fields: np.ndarray
    last_used: np.ndarray
    """For each table row, the `age` at which it last occurred."""
    slot_gains: np.ndarray
    """For each slot, the log loss that it saved on recent rows, before they were learnt."""
    age: int = 0
    """In periods."""
    period: int = 0
    """The number of the period that was learnt last."""
    new_rows: int = 0
    """How many it has learnt that the version had not."""

    @staticmethod
    def new(own: Schema, parent: Schema) -> "Learner":
        vocabulary, sizes = Vocabulary.of(own, parent), {field.name: field.rows for field in parent.fields}
        small = sorted(
            (sizes[field.name], index)
            for index, field in enumerate(vocabulary.schema.fields)
            if field.kind != "list" and field.rows and 0 < sizes.get(field.name, 0) <= _SMALL_FIELD_ROWS
        )
        return Learner(
            vocabulary,
            Regression.new(EXPERTS, vocabulary.scales()),
            Regression.new(PAIR_EXPERTS, np.ones(PAIR_ROWS)),
            BaseRate(),
            paired_fields=np.array([index for _, index in small[:_PAIRED_FIELDS]], int),
            last_used=np.zeros(vocabulary.schema.offsets[-1], np.int32),
            slot_gains=np.zeros(len(vocabulary.field_of_slot)),
        )

    def up_to_date(self, rows: pl.DataFrame, scores: np.ndarray) -> np.ndarray:
        """The best scores that it can give, from the version's own."""
        ids = self.vocabulary.encode(rows)
        logits = self.ids.predict(ids, logits_of(scores))
        return expit(self.pairs.predict(self._pair_ids(ids), logits)).astype(np.float32)

    def learn(self, rows: pl.DataFrame, scores: np.ndarray, settings: LoopSettings) -> np.ndarray:
        """Learn rows in their order, given the version's own scores.

        Returns the scores that a refresh after each period would have served, or NaN where `TRAINED_ON`.
        """
        self._rearrange(*self.vocabulary.grown(rows))
        weights = rows[WEIGHT].to_numpy()
        # A row that stands for ten is still the evidence of one.
        weights = weights / max(weights.mean(), 1)
        everything = Impressions(
            self.vocabulary.encode(rows), logits_of(scores), rows[LABEL].to_numpy(), weights
        )
        periods, trained = (rows[TIME].to_numpy() // settings.period).astype(int), rows[TRAINED_ON].to_numpy()
        foretold = np.full(rows.height, np.nan)
        for start, end in pairwise(self._steps(periods, trained)):
            part = everything.part(slice(start, end))
            if trained[start]:
                self._take_in(part, int(periods[end - 1]), self.ids)
                self.ids.learn(part, self.vocabulary.is_own)
            else:
                foretold[start:end] = self._learn_new(part, int(periods[end - 1]))
            self.last_used[part.ids] = self.age
        self._forget(_DEAD_AFTER_HALF_LIVES * settings.half_life / settings.period)
        return expit(foretold)

    def _steps(self, periods: np.ndarray, trained: np.ndarray) -> list[int]:
        """Where the rows are cut: at each period, and at first sooner, so that the blend is tested early."""
        least, cuts, tested = len(periods) // _MOST_STEPS, [0], self.new_rows
        changes = np.flatnonzero((np.diff(periods) != 0) | np.diff(trained)) + 1
        for end in [*changes.tolist(), len(periods)]:
            if end - cuts[-1] >= least or end == len(periods) or trained[end] != trained[end - 1]:
                while not trained[end - 1] and end - cuts[-1] > 2 * (size := max(tested, _FIRST_STEP_ROWS)):
                    cuts.append(cuts[-1] + size)
                    tested += size
                tested += 0 if trained[end - 1] else end - cuts[-1]
                cuts.append(end)
        return cuts

    def _learn_new(self, rows: Impressions, period: int) -> np.ndarray:
        foretold = self.ids.predict(rows.ids, rows.logits)
        self._note_gains(rows._replace(logits=foretold))
        pairs = rows._replace(ids=self._pair_ids(rows.ids), logits=foretold)
        self.ids.reblend(rows)
        self.pairs.reblend(pairs)
        self._take_in(rows, period, self.ids, self.pairs)
        self.ids.learn(rows)
        self.ids.set_level(rows, self.base_rate.expected(expit(rows.logits)))
        self.pairs.learn(pairs._replace(logits=self.ids.predict(rows.ids, rows.logits)))
        self.new_rows += len(foretold)
        return foretold

    def _take_in(self, rows: Impressions, period: int, *stages: Regression) -> None:
        """Move on to the rows' period, and count their clicks."""
        elapsed = int(np.clip(period - self.period, 0, _LONGEST_SILENCE))
        self.base_rate.observe(rows.weights @ rows.labels, rows.weights @ expit(rows.logits), elapsed)
        if period != self.period:
            self.period, self.age = period, self.age + elapsed
            for stage in stages:
                stage.begin_period(elapsed)

    def _pair_ids(self, ids: np.ndarray) -> np.ndarray:
        slots = np.searchsorted(self.vocabulary.field_of_slot, self.paired_fields)
        local = (ids[:, slots] - np.take(self.vocabulary.schema.offsets, self.paired_fields)).astype(
            np.uint64
        )
        first, second = np.array([*combinations(range(len(slots)), 2)], np.intp).reshape(-1, 2).T
        keys = (np.arange(len(first), dtype=np.uint64) << 48) + (local[:, first] << 24) + local[:, second]
        return ((keys * np.uint64(0x9E3779B97F4A7C15) >> 32) * np.uint64(0x9E3779B1) >> 18).astype(
            np.int32
        ) & (PAIR_ROWS - 1)

    def _note_gains(self, rows: Impressions) -> None:
        rows = rows.sample(_FIELD_MEMORY_ROWS)
        added, chances = self.ids.correction()[2][rows.ids], expit(rows.logits)[:, None]
        varying = added - added.mean(0)
        saved = (rows.labels[:, None] - chances) * varying + chances * (1 - chances) * varying**2 / 2
        share = len(added) / (len(added) + min(self.new_rows, _FIELD_MEMORY_ROWS))
        self.slot_gains += share * (saved.mean(0) - self.slot_gains)

    def _forget(self, dead_after: float) -> None:
        vocabulary, silence = self.vocabulary, self.age - self.last_used
        unwanted, room = silence > dead_after, vocabulary.room_in_a_field
        for start, end in pairwise(vocabulary.schema.offsets):
            added = start + np.flatnonzero(vocabulary.is_added_id[start:end])
            if len(added) > room:
                unwanted[added[np.argsort(silence[added], kind="stable")[room:]]] = True
        self._rearrange(*vocabulary.without(unwanted))

    def _rearrange(self, vocabulary: Vocabulary, sources: np.ndarray) -> None:
        if vocabulary is not self.vocabulary:
            self.ids.rearrange(sources, vocabulary.scales())
            self.vocabulary, self.last_used = (
                vocabulary,
                np.where(sources < 0, self.age, self.last_used[sources]),
            )

    def correction(self) -> Correction:
        """The first stage, without the ids and the dropped fields that would only cost time."""
        vocabulary, (slope, shift, table) = self.vocabulary, self.ids.correction()
        gains = np.bincount(vocabulary.field_of_slot, self.slot_gains, len(vocabulary.schema.fields))
        dropped = range(len(vocabulary.own.fields), len(gains)) if vocabulary.own.offsets[-1] else ()
        idle = [field for field in dropped if gains[field] < _LEAST_FIELD_GAIN]
        served, sources = vocabulary.without(np.abs(table) < _LEAST_WEIGHT, idle)
        return Correction(served, slope, shift, table[sources])
