"""One round of learning: which rows count, and bringing each version's learner up to them."""

from functools import cache

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.exclusions import clipped, without
from secateur.upkeep.refresh.learner import Learner
from secateur.upkeep.refresh.learners import Progress, Pupil
from secateur.upkeep.refresh.lessons import new_rows, stored_rows, where_shown
from secateur.upkeep.training_rows import list_ingested
from secateur_core.errors import SecateurError
from secateur_core.features.schema import Column
from secateur_core.home.refreshes import Learnt, Span
from secateur_core.home.rollout import Refreshes
from secateur_core.logs.splits import TIME
from secateur_core.settings.loop import LoopSettings

_QUIET_PERIODS = 30


class Course:
    """All ingested rows, and the labelled ones before `until`, less what is excluded or was taken back."""

    def __init__(
        self,
        catalogue: Catalogue,
        settings: LoopSettings,
        refreshes: Refreshes,
        until: float,
        excluded: list[Span],
    ) -> None:
        self._catalogue, self._registry, self._settings = catalogue, catalogue.registry, settings
        self._until, self._excluded = until, excluded
        self._before = (
            catalogue.refresh(refreshes.newest) if refreshes.newest else Learnt(rows=0, since=0, until=0)
        )
        undone = list(map(catalogue.refresh, refreshes.taken_back))
        self._undone_spans = [(each.since, each.until) for each in undone if each.since < each.until]
        self._all_ingested = list_ingested(self._registry)
        self._ingested = frozenset(self._all_ingested).difference(*(each.newly_ingested for each in undone))
        self._rows = cache(self._read)

    def teach(self, version: str) -> Pupil:
        learners = self._catalogue.learners
        pupil = learners.take(version)
        if pupil is None or not self._still_holds(pupil.progress):
            pupil = self._begin(version)
        known = pupil.progress
        until = max(self._until, known.labelled_until)
        self._learn(
            version,
            pupil.learner,
            self._since(version, known.stored_until, known.labelled_until, known.ingested),
        )
        pupil.progress = Progress(known.stored_until, until, self._ingested, self._left_out(until))
        learners.put(version, pupil)
        return pupil

    def news(self, version: str) -> tuple[Learnt, pl.DataFrame]:
        """What the course adds to the last refresh, for a version that has been taught."""
        pupil, before = self._catalogue.learners.get(version), self._before
        assert pupil
        rows = self._since(version, pupil.progress.stored_until, before.until, frozenset(before.ingested))
        learnt = Learnt(
            rows=rows.height,
            since=before.until,
            until=max(self._until, before.until),
            ingested=tuple(self._all_ingested),
            newly_ingested=tuple(sorted(self._ingested.difference(before.ingested))),
            excluded=clipped(self._excluded, max(self._until, before.until)),
        )
        return learnt, rows

    def latest_rows(self, version: str) -> pl.DataFrame:
        """Something like today's traffic, for a refresh that has nothing new to learn."""
        period = self._settings.period
        rows = self._since(version, 0.0, self._until - period, self._ingested)
        return (
            rows
            if rows.height
            else self._since(version, 0.0, self._until - _QUIET_PERIODS * period, frozenset())
        )

    def _left_out(self, until: float) -> tuple[Span, ...]:
        return clipped([*self._excluded, *self._undone_spans], until)

    def _still_holds(self, known: Progress) -> bool:
        """Nothing can be unlearnt, so a learner that has had rows which no longer count begins again."""
        return known.ingested <= self._ingested and known.left_out == self._left_out(known.labelled_until)

    def _begin(self, version: str) -> Pupil:
        catalogue = self._catalogue
        learner = Learner.new(catalogue.schema(version), catalogue.schema(catalogue.dense_version(version)))
        rows = stored_rows(self._registry, catalogue.manifest(version))
        self._learn(version, learner, without(rows, self._excluded))
        return Pupil(learner, Progress(stored_until=rows.select(pl.max(TIME)).item() or 0.0))

    def _since(
        self, version: str, stored_until: float, labelled: float, ingested: frozenset[str]
    ) -> pl.DataFrame:
        return self._rows(
            self._catalogue.schema(version).columns, stored_until, labelled, self._ingested - ingested
        )

    def _read(
        self, columns: tuple[Column, ...], stored_until: float, labelled: float, ingested: frozenset[str]
    ) -> pl.DataFrame:
        return new_rows(
            self._registry,
            columns,
            (labelled, self._until),
            sorted(ingested),
            after=stored_until,
            excluded=self._excluded,
            undone=self._undone_spans,
            period=self._settings.period,
        )

    def _learn(self, version: str, learner: Learner, rows: pl.DataFrame) -> None:
        if rows.height:
            bias = self._catalogue.manifest(version).position_bias
            learner.learn(rows, where_shown(self.own_scores(version, rows), rows, bias), self._settings)

    def own_scores(self, version: str, rows: pl.DataFrame) -> np.ndarray:
        if (scores := self._catalogue.score(version, rows)) is None:
            raise SecateurError(self._catalogue.problems[version])
        return scores
