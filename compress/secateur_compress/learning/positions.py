"""Position bias: learning how much of a click is owed to where a row was shown.

A ranker that knows nothing of positions credits an item with the clicks of the places that it was given.
Adding each position's bias to the logits in training takes that credit away. But a good ranker made the log,
so a high position is also a sign of a good item, and the right share of the bias has to be measured.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from sklearn.linear_model import LogisticRegression

from secateur_core.quality.metrics import relative_loss, standard_error
from secateur_core.quality.outcomes import Outcomes

Model = TypeVar("Model")
Bias = tuple[float, ...]

_LISTED, _OWN_TERMS = 100, 20
"""Later positions have the bias of the last listed one, and only the first have a term of their own."""
_OWN_SPREAD, _FREE = 0.15, 10.0
_LEAST_BIAS, _SHARES = 0.03, (0.5, 1.0)
_ERRORS = 1.0
"""A correction is taken if it orders the rows of each position better, by this many standard errors."""


def without_position_bias(
    train: Callable[[Bias], tuple[Model, np.ndarray]], valid: Outcomes
) -> tuple[Model, Bias]:
    """`train` gives a model and its validation logits, for a bias. It is called up to three times."""
    plain, plain_logits = train(())
    if valid.positions is None or not (known := valid.positions[valid.positions >= 0]).size:
        return plain, ()
    curve = _terms(np.arange(min(known.max() + 1, _LISTED))) @ _fit(plain_logits, valid)
    curve -= (usual := curve.take(known, mode="clip")).mean()
    if usual.std() < _LEAST_BIAS:
        return plain, ()
    before, best, most = valid.estimate(plain_logits, "auc"), (plain, Bias()), 0.0
    for share in _SHARES:
        model, logits = train(bias := tuple((share * curve).round(4).tolist()))
        loss = relative_loss(before, valid.estimate(logits, "auc"))
        if (gain := -loss.value - _ERRORS * standard_error(loss, valid.units)[0]) > most:
            best, most = (model, bias), gain
    return best


def _terms(positions: np.ndarray) -> np.ndarray:
    """A power law, from which the first positions may depart. Each column is scaled by its prior."""
    own = (positions[:, None] == np.arange(_OWN_TERMS)) * _OWN_SPREAD
    return np.column_stack([_FREE * np.log1p(positions.clip(0, _LISTED - 1)), _FREE * (positions < 0), own])


def _fit(logits: np.ndarray, valid: Outcomes) -> np.ndarray:
    """The weights of the positions' terms, beside that of the logits."""
    assert valid.positions is not None
    features = np.column_stack([_FREE * logits, _terms(valid.positions)])
    weights = valid.row_weights / valid.row_weights.mean()
    return LogisticRegression(solver="newton-cholesky").fit(features, valid.labels, weights).coef_[0, 1:]
