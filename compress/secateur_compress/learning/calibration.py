"""The line that a ranker's logits pass through."""

import numpy as np
from scipy.special import expit
from torch import Tensor

from secateur_core.quality.levels import fit_calibration, shift_to_mean
from secateur_core.quality.outcomes import Outcomes

_CHANCE_ERRORS = 2.5


def imitate(logits: np.ndarray, outcomes: Outcomes, parent_scores: np.ndarray) -> tuple[float, float]:
    """A child's calibration: the slope that the labels ask for, at its parent's mean score."""
    slope = fit_calibration(logits, outcomes.labels, outcomes.weights)[0]
    mean = float(np.average(parent_scores, weights=outcomes.weights))
    return slope, shift_to_mean(slope * logits, mean, outcomes.weights)


def steadier_shift(
    logits: np.ndarray, records: np.ndarray, valid_logits: np.ndarray, valid: Outcomes
) -> float:
    """From the level of the validation rows to that of the far more training `records`, whose logits are given,
    as far as chance explains the difference. One that stands out is drift, or overfitting, and stays."""
    weights = records["weight"]
    shift = shift_to_mean(logits, float(np.average(records["label"], weights=weights)), weights)
    chances, counts = expit(valid_logits), valid.row_weights
    error = float(np.linalg.norm(counts * (valid.labels - chances)) / (counts @ (chances * (1 - chances))))
    return shift * min(1, (_CHANCE_ERRORS * error / max(abs(shift), 1e-9)) ** 2)


def followed_by(line: Tensor, slope: float, shift: float) -> Tensor:
    """The slope and shift that do the work of `line` and then of one more."""
    return line * slope + line.new_tensor([0, shift])
