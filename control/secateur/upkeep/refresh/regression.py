"""Online logistic regressions on top of a model's logits, blended by how well each has foretold new rows.

Each weight is a Gaussian, which a row moves by a Kalman step. Logs differ in how much one id matters and in
how soon that changes, so several regressions with different priors run side by side. All are sums over the
same table rows, so their blend is a single table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from secateur_core.compiling import compiled
from secateur_core.quality.levels import shift_to_mean

LEVEL, SHOCK = -2, -1
"""Rows that every impression uses, so that no id is blamed for the base rate or for one period's shock."""

_LEVEL_VARIANCE, _LEVEL_DRIFT, _SHOCK_VARIANCE = 0.25, 0.01, 0.05

_COMMON_SHARE = 0.6

_BLEND_PRECISION = 30.0
# The rows of one period have much in common, so they never count as more than this many.
_MOST_EVIDENCE, _EVIDENCE_HALF_LIFE = 5_000, 30_000
_MOST_BLEND_ROWS = 20_000
_SURPRISE, _AFTER_A_CHANGE = 4.0, 0.1
"""If forgetting all but this share of the evidence saves this much log loss, the world has changed."""


class Expert(NamedTuple):
    variance: float
    """Of the prior on one weight."""
    forgetting: float
    """The share of the way back to its prior that a weight goes in one period."""
    share: float
    """Its weight in the blend at first."""
    corrects: bool = True
    """Whether it adds to the model's logit. One that stands alone is of use when the model has gone wrong."""


class Impressions(NamedTuple):
    ids: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def part(self, which: slice) -> "Impressions":
        return Impressions(*(column[which] for column in self))

    def sample(self, most: int) -> "Impressions":
        return self.part(slice(None, None, -(-len(self.labels) // most)))


@dataclass
class Regression:
    """`means` and `spreads` have a column for each expert, and the table's rows, `LEVEL` and `SHOCK`."""

    experts: Sequence[Expert]
    scales: np.ndarray
    """Each table row's prior variance, as a multiple of an expert's."""
    means: np.ndarray
    spreads: np.ndarray
    blend: np.ndarray
    """The weights of a constant, of the model's logit, and then of each expert."""
    evidence: np.ndarray
    """The precision that rows have added to the blend's prior, apart from the constant."""

    @staticmethod
    def new(experts: Sequence[Expert], scales: np.ndarray) -> "Regression":
        blend = np.array([0, 1, *(expert.share for expert in experts)])
        spreads = _priors(experts, scales)
        return Regression(
            experts, scales, np.zeros_like(spreads), spreads, blend, np.zeros([len(blend) - 1] * 2)
        )

    def rearrange(self, sources: np.ndarray, scales: np.ndarray) -> None:
        """Give each row of a new table what its source had learnt, or for a source of −1 the prior."""
        known, rows = np.append(sources >= 0, [True, True])[:, None], np.append(sources, [LEVEL, SHOCK])
        self.scales, self.means = scales, self.means[rows] * known
        self.spreads = np.where(known, self.spreads[rows], _priors(self.experts, scales))

    def begin_period(self, elapsed: int) -> None:
        """Grow less sure of each weight, as `elapsed` periods have passed."""
        kept = (1 - np.array([expert.forgetting for expert in self.experts], np.float32)) ** elapsed
        doubt = np.minimum(self.spreads[LEVEL] + elapsed * _LEVEL_DRIFT, _LEVEL_VARIANCE)
        self.spreads += (1 - kept) * (_priors(self.experts, self.scales) - self.spreads)
        self.means[:LEVEL] *= np.sqrt(kept)
        self.spreads[LEVEL], self.spreads[SHOCK], self.means[SHOCK] = doubt, _SHOCK_VARIANCE, 0

    def correction(self) -> tuple[float, float, np.ndarray]:
        """The slope on the model's logit, a constant, and what each table row adds."""
        return (
            float(self.blend[1]),
            float(self.blend[0]),
            self.means[:LEVEL] @ self.blend[2:].astype(np.float32),
        )

    def predict(self, ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return self._features(ids, logits) @ self.blend

    def _features(self, ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(ids), len(self.experts)), np.float32)
        for slot in ids.T:
            sums += self.means.take(slot, 0)
        return np.column_stack([np.ones(len(ids)), logits, sums])

    def reblend(self, rows: Impressions) -> None:
        """Weigh the experts anew, by rows that none has learnt yet. The rows' base rate plays no part."""
        count = min(len(rows.labels), _MOST_EVIDENCE)
        rows = rows.sample(_MOST_BLEND_ROWS)
        features, weights = self._features(rows.ids, rows.logits), rows.weights * count / len(rows.labels)
        self.evidence *= 0.5 ** (count / _EVIDENCE_HALF_LIFE)
        steady, afresh = (
            _fit(features, rows.labels, weights, self.blend, share * self.evidence)
            for share in (1, _AFTER_A_CHANGE)
        )
        self.blend, self.evidence, curvature, _ = afresh if steady.cost - afresh.cost > _SURPRISE else steady
        self.evidence += curvature[1:, 1:] - np.outer(curvature[0, 1:], curvature[0, 1:]) / (
            curvature[0, 0] + 1
        )

    def set_level(self, rows: Impressions, click_rate: float) -> None:
        """Give the blend this mean score on such rows."""
        rows = rows.sample(_MOST_BLEND_ROWS)
        self.blend[0] += shift_to_mean(self.predict(rows.ids, rows.logits), click_rate)

    def learn(self, rows: Impressions, settled: np.ndarray | None = None) -> None:
        """`settled` marks the table rows that the model has itself learnt from these impressions.

        A correction does not count that evidence again: there it only grows surer that nothing is amiss.
        """
        corrects = np.array([expert.corrects for expert in self.experts], np.float32)
        fixed = np.zeros(len(self.means), np.float32)
        if settled is not None:
            fixed[:LEVEL], fixed[LEVEL] = settled, 1
        # What most rows have in common, such as the weekday, cannot be told from the period's shock.
        sample = rows.sample(_MOST_BLEND_ROWS).ids
        common = np.flatnonzero(np.bincount(sample.ravel()) > _COMMON_SHARE * len(sample))
        spreads, self.spreads[common] = self.spreads[common], 0
        columns = (np.ascontiguousarray(column, np.float32) for column in rows[1:])
        _kalman_steps(
            self.means, self.spreads, corrects, fixed, np.ascontiguousarray(rows.ids, np.int32), *columns
        )
        self.spreads[common] = spreads


class _Fit(NamedTuple):
    blend: np.ndarray
    evidence: np.ndarray
    curvature: np.ndarray
    cost: float


def _fit(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, before: np.ndarray, evidence: np.ndarray
) -> _Fit:
    """A logistic regression that `evidence` holds near to `before`, in all but its constant."""
    held, blend = block_diag(1, evidence + _BLEND_PRECISION * np.eye(len(evidence))), before

    def cost(blend: np.ndarray) -> float:
        logits, moved = features @ blend, blend - before
        return weights @ (np.logaddexp(0, logits) - labels * logits) + moved @ held @ moved / 2

    for _ in range(3):
        chances = expit(features @ blend)
        curvature = features.T @ (features * (weights * chances * (1 - chances))[:, None])
        slope = features.T @ (weights * (chances - labels)) + held @ (blend - before)
        step = np.linalg.solve(held + curvature, slope)
        # Newton's whole step overshoots where the scores are far off.
        blend = min((blend - share * step for share in (1, 0.3)), key=cost)
    return _Fit(blend, evidence, curvature, cost(blend))


def _priors(experts: Sequence[Expert], scales: np.ndarray) -> np.ndarray:
    table = np.outer(scales, [expert.variance for expert in experts])
    return np.vstack([table, np.full((2, len(experts)), [[_LEVEL_VARIANCE], [_SHOCK_VARIANCE]])]).astype(
        np.float32
    )


@compiled
def _kalman_steps(
    means: np.ndarray,
    spreads: np.ndarray,
    corrects: np.ndarray,
    fixed: np.ndarray,
    ids: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
) -> None:
    for index in range(len(labels)):
        for expert in range(len(corrects)):
            logit, doubt = np.float64(corrects[expert] * logits[index]), 0.0
            for slot in range(LEVEL, ids.shape[1]):
                row = slot if slot < 0 else ids[index, slot]
                logit += means[row, expert]
                doubt += spreads[row, expert]
            chance = 1 / (1 + np.exp(-min(max(logit, -30.0), 30.0)))
            curvature = weights[index] * chance * (1 - chance)
            damping = 1 / (1 + curvature * doubt)
            push = weights[index] * (labels[index] - chance) * damping
            for slot in range(LEVEL, ids.shape[1]):
                row = slot if slot < 0 else ids[index, slot]
                spread = spreads[row, expert]
                means[row, expert] += spread * push * (1 - fixed[row] * corrects[expert])
                spreads[row, expert] = spread * (1 - spread * curvature * damping)
