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


def steadier_shift(logits: np.ndarray, valid: Outcomes, training_rate: float) -> float:
    """Towards the click rate of the far more training rows, as far as chance explains the difference.

    One that stands out is drift, and stays. So does the part that the rows' own scores account for.
    """
    shares = valid.row_weights / valid.row_weights.sum()
    rate = float(shares @ valid.labels)
    whole, unexplained = (np.square(shares * (valid.labels - each)).sum() for each in (rate, expit(logits)))
    by_chance = min(1, _CHANCE_ERRORS**2 * whole / max((training_rate - rate) ** 2, 1e-18))
    step = by_chance * min(unexplained / whole, 1) * (training_rate - rate)
    return shift_to_mean(logits, rate + step, shares)


def followed_by(line: Tensor, slope: float, shift: float) -> Tensor:
    """The slope and shift that do the work of `line` and then of one more."""
    return line * slope + line.new_tensor([0, shift])
