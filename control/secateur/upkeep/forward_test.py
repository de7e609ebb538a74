"""Judging models on rows that came after all that they trained on, as they would have been served."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from secateur.monitoring.figures import Interval
from secateur.monitoring.intervals import one_look
from secateur.monitoring.tally import GROUPS, Tally
from secateur.upkeep.refresh.learner import TRAINED_ON, Learner
from secateur.upkeep.refresh.lessons import MOST_STORED_ROWS, where_shown
from secateur_core.features.schema import Schema
from secateur_core.features.scorer import Scorer
from secateur_core.logs.splits import TIME, Splits, unit_codes
from secateur_core.quality.levels import shift_to_mean
from secateur_core.quality.metrics import logits_of, relative_loss
from secateur_core.quality.outcomes import Outcomes, metric_title
from secateur_core.settings import Settings

_IN_TEST = "__in_test__"
_MOST_PERIODS, _ALPHA = 30, 0.025


class Change(NamedTuple):
    """From an older model to a newer one. The figures are NaN without both clicks and non-clicks."""

    auc_loss: Interval
    log_loss_rise: Interval
    metric: str

    def __str__(self) -> str:
        loss, title = self.auc_loss, metric_title(self.metric)
        return f"gains {loss.negated()} of {title}" if loss.estimate <= 0 else f"loses {loss} of {title}"


class ForwardTest:
    def __init__(self, splits: Splits, settings: Settings, bias: Sequence[float], *, refreshed: bool) -> None:
        """If `refreshed`, each model learns the rows as it goes, once it has scored their period."""
        self._settings, self._bias, self.refreshed = settings.loop, bias, refreshed
        self._earlier = (
            splits.train.top_k(MOST_STORED_ROWS, by=TIME).sort(TIME).collect() if refreshed else None
        )
        parts = (
            rows.with_columns(pl.lit(rows is splits.test).alias(_IN_TEST))
            for rows in (splits.valid, splits.test)
        )
        self._held_out = pl.concat(parts).sort(TIME).collect()
        self._rows = self._held_out.filter(_IN_TEST)
        self._outcomes = Outcomes.of(self._rows, splits.roles, settings.compress.target.metric)
        times = self._rows[TIME].to_numpy()
        self._periods = (
            times // max(self._settings.period, np.ptp(times) / _MOST_PERIODS) if len(times) else times
        )

    def scores(self, scorer: Scorer, parent: Schema, trained_until: float = np.inf) -> np.ndarray:
        if self._earlier is None:
            return scorer.score_frame(self._rows)
        rows = pl.concat(
            [
                self._earlier.with_columns((pl.col(TIME) <= trained_until).alias(TRAINED_ON)),
                self._held_out.drop(_IN_TEST).with_columns(pl.lit(False).alias(TRAINED_ON)),
            ]
        )
        own = where_shown(scorer.score_frame(rows), rows, self._bias)
        served = Learner.new(scorer.schema, parent).learn(rows, own, self._settings)
        return served[self._earlier.height :][self._held_out[_IN_TEST].to_numpy()]

    def change(self, old: np.ndarray, new: np.ndarray) -> Change:
        blocks = [np.flatnonzero(self._periods == period) for period in np.unique(self._periods)]
        before = self._tally(blocks, [old[block] for block in blocks])
        if not before.has_auc:
            return Change(unknown := Interval(np.nan, np.nan, np.nan), unknown, self._outcomes.metric)
        # Refreshed versions share one guess at the base rate.
        after = self._tally(
            blocks,
            [_levelled(new[block], old[block]) if self.refreshed else new[block] for block in blocks],
        )
        return Change(
            one_look(relative_loss(before.auc(), after.auc()), _ALPHA),
            one_look(relative_loss(before.log_loss(), after.log_loss()), _ALPHA).negated(),
            self._outcomes.metric,
        )

    def _tally(self, blocks: list[np.ndarray], scores: list[np.ndarray]) -> Tally:
        """As the controller sums live rows, so that a ramp goes on to measure the same thing."""
        groups, parts = unit_codes(self._rows) % GROUPS, zip(blocks, scores, strict=True)
        return Tally.by_period(
            [Tally.of(self._outcomes.part(block), each, groups[block]) for block, each in parts]
        )


def _levelled(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    logits = logits_of(scores)
    return expit(logits + shift_to_mean(logits, others.mean()))
