"""What to cut. A criterion scores each unit or weight, and the lowest scores go first."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from secateur_compress.recipes.prune.evidence import Evidence
from secateur_compress.recipes.prune.groups import Group, Slice
from secateur_core.settings.pruning import Criterion

_BINS = 32
_VETOED_SHARE = 0.25


def _by_place(values: Tensor, part: Slice) -> Tensor:
    return values.movedim(part.axis, 0).reshape(len(part.unit_of), -1).sum(1)


def _total(values: dict[str, Tensor], group: Group) -> Tensor:
    parts = group.having("producer") + group.having("consumer")
    return torch.stack([group.sums(part, _by_place(values[part.tensor].abs(), part)) for part in parts]).sum(
        0
    )


def _norm(power: int, evidence: Evidence, group: Group) -> Tensor:
    """The norm of all that goes into a unit times the norm of all that reads it, so that a unit is useless
    if either is small, and scale moved from one side to the other changes nothing."""
    sides = {"producer": torch.zeros(len(group.units)), "consumer": torch.zeros(len(group.units))}
    for part in group.having("producer") + group.having("consumer"):
        sizes = _by_place(evidence.weights[part.tensor].abs() ** power, part)
        gain = evidence.gains.get(part.module, 1) if part.role == "producer" else 1
        sides[part.role] += group.sums(part, sizes * gain**power)
    return (sides["producer"] * sides["consumer"]) ** (1 / power)


def _entropy(evidence: Evidence, group: Group) -> Tensor:
    scores = torch.zeros(len(group.units))
    for part in group.having("consumer"):
        if (samples := evidence.activations.get(part.module)) is not None:
            samples = samples.cpu()
            own = samples[:, part.unit_of >= 0]
            # One set of edges for the layer: on edges of its own, a nearly constant unit would look rich.
            bins = torch.bucketize(samples, torch.linspace(own.min(), own.max(), _BINS + 1)[1:-1])
            counts = torch.zeros(_BINS, samples.shape[1]).scatter_add_(0, bins, torch.ones_like(samples))
            scores += group.sums(part, torch.special.entr(counts / len(samples)).sum(0))
    return scores


UNIT_SCORES: dict[str, Callable[[Evidence, Group], Tensor]] = {
    "magnitude": lambda evidence, group: _total(evidence.weights, group),
    "gradient": lambda evidence, group: _total(evidence.saliency, group),
    "l1": partial(_norm, 1),
    "l2": partial(_norm, 2),
    "entropy": _entropy,
}

WEIGHT_SCORES: dict[str, Callable[[Evidence, str], Tensor]] = {
    "magnitude": lambda evidence, name: evidence.weights[name].abs(),
    "gradient": lambda evidence, name: evidence.saliency[name],
}


def lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly `count` places along the last axis, however many scores tie."""
    mask = np.zeros(scores.shape, bool)
    if count:
        np.put_along_axis(mask, np.argpartition(scores, count - 1)[..., :count], True, -1)
    return mask


def choose(criterion: Criterion, score: Callable[[str], np.ndarray], count: int, units: bool) -> np.ndarray:
    """Which places to cut. `score` gives a plain criterion's scores, with −∞ for what is gone already.

    `combined` takes half of the cut by magnitude and the rest by gradient. The quarter of the units with
    the highest entropy is vetoed, and goes only when nothing else is left.
    """
    if criterion != "combined":
        return lowest(score(criterion), count)
    coarse, fine = score("magnitude"), score("gradient")
    if units:
        vetoed = lowest(-score("entropy"), int(_VETOED_SHARE * len(coarse)))
        coarse, fine = (scores + vetoed * (scores.max() + 1.0) for scores in (coarse, fine))
    gone = int(np.isneginf(coarse).sum(-1).min())
    return lowest(np.where(lowest(coarse, (count + gone) // 2), -np.inf, fine), count)
