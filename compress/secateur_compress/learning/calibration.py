"""The line that a ranker's logits pass through."""

import numpy as np
from torch import Tensor

from secateur_core.quality.levels import fit_calibration, shift_to_mean
from secateur_core.quality.outcomes import Outcomes


def imitate(logits: np.ndarray, outcomes: Outcomes, parent_scores: np.ndarray) -> tuple[float, float]:
    """A child's calibration: the slope that the labels ask for, at its parent's mean score."""
    slope = fit_calibration(logits, outcomes.labels, outcomes.weights)[0]
    mean = float(np.average(parent_scores, weights=outcomes.weights))
    return slope, shift_to_mean(slope * logits, mean, outcomes.weights)


def followed_by(line: Tensor, slope: float, shift: float) -> Tensor:
    """The slope and shift that do the work of `line` and then of one more."""
    return line * slope + line.new_tensor([0, shift])
