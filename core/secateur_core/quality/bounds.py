"""One-sided bounds on a paired loss that also hold with few clicks, and with a few heavy users."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, ndtri, stdtrit

from secateur_core.logs.names import names_units
from secateur_core.quality.levels import fit_calibration
from secateur_core.quality.metrics import Estimate, logits_of, relative_loss
from secateur_core.quality.outcomes import Outcomes, numbered

LEAST_EVENTS = 50
"""With fewer clicks, or groups with a click, a bound is wrong more often than it says."""

_SIGNS_OF_CLUSTERING = 1.5
_UNSEEN_SKEW = 2.5
"""Of a single draw."""
_REDRAWN_CLICKS, _REDRAWN_ROWS, _MOST_REDRAWS = 2_000, 2_000_000, 20


@dataclass(frozen=True)
class Draws:
    """The independent draws that a figure's sampling error is the sum of."""

    errors: np.ndarray
    shares: np.ndarray
    """Of the figure's weight."""

    @staticmethod
    def of(loss: Estimate, clusters: np.ndarray | None) -> "Draws":
        assert loss.shares is not None
        if clusters is None:
            return Draws(loss.influence, loss.shares)
        return Draws(np.bincount(clusters, loss.influence), np.bincount(clusters, loss.shares))

    @property
    def variance(self) -> float:
        return float(np.square(self.errors).sum())

    def reach(self, confidence: float, least_variance: float = 0.0) -> float:
        """How far above the figure its bound lies.

        A heavy draw pulls the figure towards itself, which hides part of its error, and leaves fewer degrees
        of freedom. Errors with a long upper tail are allowed for by Johnson's correction. A sample
        tends to miss that tail, so some is always assumed.
        """
        if self.shares.max() > 0.999:
            return np.inf
        errors = self.errors / (1 - self.shares)
        if not (variance := max(float(errors @ errors), least_variance)):
            return 0.0
        count = 1 / float(self.shares @ self.shares)
        skew = max(float(np.sum(errors**3)) / variance**1.5, 0) + _UNSEEN_SKEW / count**0.5
        freedom = max(count - 1, 1)
        return variance**0.5 * float(
            stdtrit(freedom, confidence) + skew * (2 * ndtri(confidence) ** 2 + 1) / 6
        )


@dataclass(frozen=True)
class PairedLoss:
    """1 − candidate / parent, by the rows' metric."""

    outcomes: Outcomes
    parent: np.ndarray
    candidate: np.ndarray
    before: Estimate
    after: Estimate
    loss: Estimate

    @staticmethod
    def of(outcomes: Outcomes, parent: np.ndarray, candidate: np.ndarray) -> "PairedLoss":
        before, after = outcomes.estimate(parent), outcomes.estimate(candidate)
        loss = relative_loss(before, after) if before.value > 0 else Estimate.unknown(len(outcomes))
        return PairedLoss(outcomes, parent, candidate, before, after, loss)

    @property
    def events(self) -> int:
        assert self.loss.shares is not None
        others = np.count_nonzero(self.outcomes.row_weights * (self.outcomes.labels == 0))
        return int(min(np.count_nonzero(self.loss.shares), others))

    def upper_bound(self, confidence: float) -> tuple[float, str | None]:
        """The widest of those by each column that the rows cluster by, and that column's name."""
        if not self.events:
            return np.inf, None
        least = self._variance_of_other_clicks()
        reaches = {name: draws.reach(confidence, least) for name, draws in self._clusterings().items()}
        widest = max(reaches, key=reaches.__getitem__)
        return self.loss.value + reaches[widest], widest

    def error(self) -> float:
        """The largest of its standard errors."""
        return max(draws.variance for draws in self._clusterings().values()) ** 0.5

    def lower_bound(self, confidence: float) -> float:
        mirrored = (replace(draws, errors=-draws.errors) for draws in self._clusterings().values())
        return self.loss.value - max(draws.reach(confidence) for draws in mirrored)

    def _clusterings(self) -> dict[str | None, Draws]:
        """A column counts if it is named as a user is, or if the parent's misses or the losses go by it."""
        outcomes = self.outcomes
        units = None if outcomes.units is None else numbered(outcomes.units)
        misses = outcomes.row_weights * (outcomes.labels - self.parent)
        found: dict[str | None, Draws] = {None: Draws.of(self.loss, units)}
        for name, codes in outcomes.suspects.items():
            if names_units(name) or _err_together(codes, self.loss.influence, misses - misses.mean()):
                found[name] = Draws.of(self.loss, codes)
        return found

    def _variance_of_other_clicks(self) -> float:
        """A few clicks may all miss the rows that a candidate gets badly wrong. The scores show those rows
        all the same, so the error is also measured on clicks drawn from the parent's probabilities."""
        outcomes, random = self.outcomes, np.random.default_rng(0)
        redraws = min(_REDRAWN_CLICKS // self.events, _REDRAWN_ROWS // len(outcomes) + 1, _MOST_REDRAWS)
        if not redraws or not np.isfinite(logits := logits_of(self.parent)).all():
            return 0.0
        clicked, weights = (outcomes.labels > 0).astype(int), outcomes.row_weights
        slope, shift = fit_calibration(logits, clicked)
        chances = expit(slope * logits + shift)
        # A row that changes its class takes on that class's usual weight.
        usual, variances = np.bincount(clicked, weights) / np.bincount(clicked), []
        for _ in range(redraws):
            labels = (random.random(len(chances)) < chances).astype(int)
            redrawn = replace(outcomes, labels=labels, weights=weights * usual[labels] / usual[clicked])
            variances.append(
                Draws.of(PairedLoss.of(redrawn, self.parent, self.candidate).loss, None).variance
            )
        return float(np.mean(variances))


def _err_together(clusters: np.ndarray, *errors: np.ndarray) -> bool:
    """Whether, of any of these kinds, errors within a cluster agree more than by chance."""
    for each in errors:
        squares = np.square(each)
        excess = np.square(np.bincount(clusters, each)).sum() - squares.sum()
        noise = 2 * (np.square(np.bincount(clusters, squares)).sum() - squares @ squares)
        if noise > 0 and excess > _SIGNS_OF_CLUSTERING * noise**0.5:
            return True
    return False
