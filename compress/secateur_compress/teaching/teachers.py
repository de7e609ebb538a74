"""Built-in rankers that teach beside the parent, and how much each of them is listened to.

Models that were trained apart err apart, so the mean of their logits is better than any one of them. A child
that learns this mean can lose much to compression and still be as good as its parent.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from secateur_compress.gate.exams import HeldOut
from secateur_compress.gate.outlook import SURE, outlook
from secateur_compress.learning.cores import on_separate_cores
from secateur_compress.learning.network import Encoded
from secateur_compress.learning.rows import Shards
from secateur_compress.learning.schemas import fit_schema
from secateur_compress.parents.built_in.training import Regimen, new_network, train_dense
from secateur_compress.parents.parent import Parent
from secateur_core.console import say
from secateur_core.files import scratch_folder
from secateur_core.quality.bounds import PairedLoss
from secateur_core.quality.outcomes import Outcomes
from secateur_core.settings import Settings

# Narrow, for speed, and unlike each other: one is best where ids interact, the other where they are sparse.
_KINDS = ({"arch": "dlrm", "dimension": 24}, {"arch": "deepfm", "dimension": 10})
_HIDDEN = (64, 64)
_MOST_PAIRED_FIELDS = 64
"""DLRM's time grows with the square of the fields."""
_REGIMEN = Regimen(patience=2, least_gain=2e-4)
_MOST_SLOTS = 50_000_000

_LEAST_PARENT_SHARE, _SHARE_STEP = 0.25, 0.05
_MOST_BLEND_ROWS = 100_000
_CHILD_NOISE = 0.02
"""Of the spread of the logits. The closest children come about this near to what they are taught."""


def train_teachers(rows: pl.DataFrame, parent: Parent, valid: HeldOut, settings: Settings) -> list[Encoded]:
    if not (count := settings.compress.teachers):
        return []
    say(f"Training {count} further teacher{'s' * (count > 1)} on {len(rows):,} rows")
    schema, seed = fit_schema(rows.lazy(), parent.splits.columns), settings.train.seed
    kinds = _KINDS if len(schema.fields) <= _MOST_PAIRED_FIELDS else _KINDS[1:]
    regimen = replace(
        _REGIMEN,
        most_slots=_MOST_SLOTS * settings.compress.effort,
        position_bias=parent.description.position_bias,
    )
    plans = [
        settings.train.model_copy(
            update=kinds[index % len(kinds)] | {"hidden": _HIDDEN, "seed": seed + 1 + index}
        )
        for index in range(count)
    ]
    with scratch_folder() as scratch:
        shards = Shards(rows.lazy(), schema, scratch, np.random.default_rng(seed))
        # Made here, since a new network draws from torch's one random generator.
        untrained = [(new_network(schema, shards.click_rate, plan), plan) for plan in plans]
        trained = on_separate_cores(
            lambda pair: train_dense(pair[0], schema, shards, valid, pair[1], regimen), untrained
        )
    return [Encoded(schema, network) for network in trained]


def choose_shares(logits: np.ndarray, outcomes: Outcomes, budget: float, test_rows: int) -> np.ndarray:
    """A share for each row of `logits`, the parent's first, that gives a child the best outlook at the gate.

    Straying from the parent gains AUC, and also widens the gate's interval. On few rows it may not pay.
    """
    every = 1 + logits.shape[1] // _MOST_BLEND_ROWS
    part = (np.arange(len(outcomes)) if outcomes.metric == "auc" else outcomes.group_numbers) % every == 0
    outcomes, logits = outcomes.part(part), logits[:, part]
    parent = expit(logits[0])

    def compared(other: np.ndarray) -> tuple[float, float]:
        paired = PairedLoss.of(outcomes, parent, expit(other))
        return paired.loss.value, paired.error()

    # A child has an error of its own, whatever it is taught.
    own = compared(
        logits[0] + np.random.default_rng(0).normal(0, _CHILD_NOISE * logits[0].std(), len(outcomes))
    )[1]

    def room(shares: np.ndarray) -> tuple[float, float]:
        loss, error = compared(shares @ logits)
        chance, spare = outlook(loss, float(np.hypot(error, own)), budget, len(outcomes), test_rows)
        return min(chance, SURE), spare

    return _climb(np.eye(len(logits))[0], room)


def _climb(shares: np.ndarray, height: Callable[[np.ndarray], tuple[float, float]]) -> np.ndarray:
    best = height(shares)
    while True:
        found, step = max(
            ((height(each), each) for each in _steps(shares)),
            key=lambda pair: pair[0],
            default=(best, shares),
        )
        if not found > best:
            return shares
        best, shares = found, step


def _steps(shares: np.ndarray) -> Iterator[np.ndarray]:
    """Each way to pass a little of the parent's share to one teacher."""
    if shares[0] - _SHARE_STEP > _LEAST_PARENT_SHARE - 1e-9:
        for teacher in np.eye(len(shares))[1:]:
            yield shares + _SHARE_STEP * (teacher - np.eye(len(shares))[0])
