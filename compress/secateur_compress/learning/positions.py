"""Position bias: learning how much of a click is owed to where a row was shown.

A ranker that knows nothing of positions credits an item with the clicks of the places that it was given.
Adding each position's bias to the logits in training takes that credit away. But a good ranker made the log,
so a high position is also a sign of a good item, and the right share of the bias has to be measured.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from sklearn.linear_model import LogisticRegression

from secateur_core.quality.outcomes import Outcomes

Model = TypeVar("Model")
Bias = tuple[float, ...]

_LISTED, _OWN_TERMS = 100, 20
"""Later positions have the bias of the last listed one, and only the first have a term of their own."""
_OWN_SPREAD, _FREE = 0.15, 10.0
_LEAST_BIAS, _NEAR, _MOST_SHARE = 0.03, 0.2, 1.5


def without_position_bias(
    train: Callable[[Bias], tuple[Model, np.ndarray]], valid: Outcomes
) -> tuple[Model, Bias]:
    """`train` gives a model and its validation logits, for a bias. It is called up to three times."""
    plain, plain_logits = train(())
    if valid.positions is None or not (known := valid.positions[valid.positions >= 0]).size:
        return plain, ()
    curve = _terms(np.arange(min(known.max() + 1, _LISTED))) @ _fit([plain_logits], valid)[1:]
    curve -= (usual := curve.take(known, mode="clip")).mean()
    if usual.std() < _LEAST_BIAS:
        return plain, ()
    corrected, logits = train(bias := tuple(curve.round(4).tolist()))
    # Both are calibrated, so the best mix of the two says how far to go from one to the other.
    whole, step = _fit([plain_logits, (logits - plain_logits) / _FREE * 2], valid)[:2]
    share = float(np.clip(step * 2 / _FREE / max(whole, 1e-9), 0, _MOST_SHARE))
    if share < _NEAR:
        return plain, ()
    if abs(share - 1) < _NEAR:
        return corrected, bias
    bias = tuple((share * curve).round(4).tolist())
    return train(bias)[0], bias


def _terms(positions: np.ndarray) -> np.ndarray:
    """A power law, from which the first positions may depart. Each column is scaled by its prior."""
    own = (positions[:, None] == np.arange(_OWN_TERMS)) * _OWN_SPREAD
    return np.column_stack([_FREE * np.log1p(positions.clip(0, _LISTED - 1)), _FREE * (positions < 0), own])


def _fit(logits: list[np.ndarray], valid: Outcomes) -> np.ndarray:
    """The weights of the logits, and then of the positions' terms."""
    assert valid.positions is not None
    features = np.column_stack([*(_FREE * each for each in logits), _terms(valid.positions)])
    weights = valid.row_weights / valid.row_weights.mean()
    return LogisticRegression(solver="newton-cholesky").fit(features, valid.labels, weights).coef_[0]
