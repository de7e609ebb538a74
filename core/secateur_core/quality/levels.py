"""Moving scores to a given mean, without changing their order."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit


def shift_to_mean(logits: np.ndarray, mean: float, weights: np.ndarray | None = None) -> float:
    """What has to be added to all logits, for their probabilities to have this mean."""

    def excess(shift: float) -> float:
        return float(np.average(expit(logits + shift), weights=weights)) - mean

    reach = 50 + float(np.abs(logits).max())
    return brentq(excess, -reach, reach, xtol=1e-7)
