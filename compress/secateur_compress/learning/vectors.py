"""Which numbers a ranker reads of a vector: each of its values, or a few directions of a long one."""

import numpy as np
from sklearn.linear_model import RidgeCV

MOST_VALUES, DIRECTIONS = 128, 48
_PENALTIES = np.geomspace(0.01, 100, 9)
_LEAST_HELD = 0.7
"""The share of its correlation that a fitted direction has to keep on other rows."""


def directions_of(vectors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A row for each: the direction that foretells the targets, if one does, and the principal axes."""
    vectors = np.nan_to_num(vectors).astype(np.float64).clip(-1e12, 1e12)
    vectors -= vectors.mean(0)
    axes = np.linalg.eigh(vectors.T @ vectors)[1].T[::-1]
    telling = _telling(vectors, targets)
    return np.vstack([*telling, *axes])[:DIRECTIONS].astype(np.float32)


def _telling(vectors: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """One that only fits the noise of its own rows would be trusted by a model that trains on them."""
    if len(vectors) < 2 * DIRECTIONS or not (spread := vectors.var()):
        return []
    ridge = RidgeCV(_PENALTIES * len(vectors) * spread, store_cv_results=True).fit(vectors, targets)
    fitted = 1 - np.mean((ridge.predict(vectors) - targets) ** 2) / targets.var()
    held = 1 - ridge.cv_results_.mean(0).min() / targets.var()
    return [ridge.coef_ / np.linalg.norm(ridge.coef_)] if held > _LEAST_HELD**2 * fitted > 0 else []
