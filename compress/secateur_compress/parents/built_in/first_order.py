"""DeepFM's first-order weights, completed by a logistic regression.

The prior that keeps the vectors from overfitting is far too strong for a weight that stands alone, and on a
short log such weights carry much of the signal.
"""

import numpy as np
import scipy.sparse
import torch
from sklearn.linear_model import LogisticRegression

from secateur_compress.learning.network import Layout
from secateur_compress.parents.built_in.models import DeepFM
from secateur_core.quality.levels import fit_calibration
from secateur_core.quality.outcomes import Outcomes

MOST_ROWS = 500_000

_PRIOR_VARIANCES = (0.03, 0.2, 1.5)
_SHARES = np.linspace(0, 0.9, 10)


def one_hot(ids: np.ndarray, rows: int) -> scipy.sparse.csr_matrix:
    starts = np.arange(0, ids.size + 1, ids.shape[1])
    return scipy.sparse.csr_matrix((np.ones(ids.size), ids.flatten(), starts), (len(ids), rows))


@torch.no_grad()
def blend_first_order(
    parent: DeepFM,
    layout: Layout,
    records: np.ndarray,
    offsets: np.ndarray,
    valid_ids: np.ndarray,
    valid: Outcomes,
) -> None:
    """Add the regression, and the share of it, that validate best. The parent's shape does not change."""
    if np.unique(records["label"]).tolist() != [0, 1]:
        return
    usable = np.ones(parent.shape.rows)
    usable[layout.padding_rows.numpy()] = 0
    features = one_hot(records["ids"], parent.shape.rows) @ scipy.sparse.diags(usable)
    features = scipy.sparse.hstack([features, offsets[:, None]], "csr")
    regressions = [
        LogisticRegression(C=variance, solver="liblinear", tol=1e-3, random_state=0)
        .fit(features, records["label"], records["weight"])
        .coef_[0, :-1]
        for variance in _PRIOR_VARIANCES
    ]
    logits = parent.predict(valid_ids)

    def quality(scores: np.ndarray) -> float:
        return valid.estimate(scores, "auc").value

    weights = max(regressions, key=lambda weights: quality(weights[valid_ids].sum(1)))
    added = weights[valid_ids].sum(1)
    odds = max(_SHARES / (1 - _SHARES), key=lambda odds: quality(logits + odds * added))
    parent.table.weight[:, -1] += torch.from_numpy(odds * weights) / parent.calibration[0]
    slope, shift = fit_calibration(logits + odds * added, valid.labels, valid.weights)
    parent.recalibrate(slope, shift)
