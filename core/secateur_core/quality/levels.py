"""Making scores true probabilities, without changing their order."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

# Without a floor, noise could turn a model with little signal upside down.
_SLOPES = (0.01, 100.0)


def fit_calibration(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, float]:
    """Platt scaling: the slope and shift that minimise log loss. Targets are labels or probabilities."""
    logits = logits.astype(np.float64)
    shares = np.full(len(logits), 1 / len(logits)) if weights is None else weights / weights.sum(dtype=float)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        moved = line[0] * logits + line[1]
        errors = shares * (expit(moved) - targets)
        return shares @ (np.logaddexp(0, moved) - targets * moved), np.array([errors @ logits, errors.sum()])

    fit = minimize(loss, (1.0, 0.0), jac=True, bounds=(_SLOPES, (None, None)), tol=1e-12)
    return float(fit.x[0]), float(fit.x[1])


def shift_to_mean(logits: np.ndarray, mean: float, weights: np.ndarray | None = None) -> float:
    """What has to be added to all logits, for their probabilities to have this mean."""

    def excess(shift: float) -> float:
        return float(np.average(expit(logits + shift), weights=weights)) - mean

    reach = 50 + float(np.abs(logits).max())
    return brentq(excess, -reach, reach, xtol=1e-7)


def position_offsets(positions: np.ndarray, bias: Sequence[float]) -> np.ndarray:
    """What each row's position adds to its logit. An unknown one, below 0, adds nothing."""
    return np.where(positions < 0, 0, np.take(bias or (0.0,), positions, mode="clip")).astype(np.float32)
