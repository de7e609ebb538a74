"""Platt scaling."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from secateur_compress.pipeline.gate import Outcomes

# Without a floor, noise could turn a model with little signal upside down.
_SLOPES = (0.01, 100.0)


def fit_calibration(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, float]:
    """The slope and shift of the logits that minimise log loss. Targets are labels or probabilities."""
    logits = logits.astype(np.float64)
    shares = np.full(len(logits), 1 / len(logits)) if weights is None else weights / weights.sum(dtype=float)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        moved = line[0] * logits + line[1]
        errors = shares * (expit(moved) - targets)
        return shares @ (np.logaddexp(0, moved) - targets * moved), np.array([errors @ logits, errors.sum()])

    fit = minimize(loss, (1.0, 0.0), jac=True, bounds=(_SLOPES, (None, None)), tol=1e-12)
    return float(fit.x[0]), float(fit.x[1])


def imitate(logits: np.ndarray, outcomes: Outcomes, parent_scores: np.ndarray) -> tuple[float, float]:
    """A child's calibration: the slope that the labels ask for, at its parent's mean score."""
    slope = fit_calibration(logits, outcomes.labels, outcomes.weights)[0]

    def excess(shift: float) -> float:
        return float(np.average(expit(slope * logits + shift) - parent_scores, weights=outcomes.weights))

    reach = 50 + slope * float(np.abs(logits).max())
    return slope, brentq(excess, -reach, reach, xtol=1e-7)
