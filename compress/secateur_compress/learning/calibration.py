"""Platt scaling: fitting a line to logits."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from secateur_compress.pipeline.gate import Outcomes
from secateur_core.quality.levels import shift_to_mean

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
    mean = float(np.average(parent_scores, weights=outcomes.weights))
    return slope, shift_to_mean(slope * logits, mean, outcomes.weights)


def followed_by(line: Tensor, slope: float, shift: float) -> Tensor:
    """The slope and shift that do the work of `line` and then of one more."""
    return line * slope + line.new_tensor([0, shift])
