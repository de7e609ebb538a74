"""From one global rate to a rate for each layer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from secateur_compress.pipeline.subject import Layer
from secateur_core.errors import InputError

Rates = dict[str, float]
Sensitivity = Mapping[str, Mapping[float, float]]

_STEPS_BETWEEN_SCANS = 4
# Breaks ties between cuts that the scan found free, in favour of spreading them over the layers.
_LEAST_LOSS = 1e-6
# Each round prices every layer. With very many, it takes several steps, so that the rounds do not multiply.
_LAYERS_FOR_A_STEP = 40


class Allocator:
    """Orders every possible cut by the loss that it adds for the cost that it saves.

    A global rate is a prefix of that order, so no layer's rate falls as the global rate rises, and any trial
    can start from a milder one.
    """

    def __init__(
        self, layers: Sequence[Layer], sensitivity: Sensitivity, cost: Callable[[Rates], float]
    ) -> None:
        self._cost = cost
        self._stepped = {layer.name for layer in layers if layer.stepped}
        curves = {
            layer.name: _curve(layer, sensitivity[layer.name]) for layer in layers if layer.max_rate > 0
        }
        self._path = [{layer.name: 0.0 for layer in layers}]
        while steps := self._cheapest_steps(curves):
            for step in steps:
                if cost(self._path[-1] | step) < cost(self._path[-1]):
                    self._path.append(self._path[-1] | step)
        self.min_rate = max(0.0, round(1 - cost(self._path[0]), 12))
        """Above 0 for a recipe whose model is cheaper than the parent before any cut."""
        self.max_rate = 1 - cost(self._path[-1])

    def _cheapest_steps(self, curves: Mapping[str, Mapping[float, float]]) -> list[Rates]:
        rates = self._path[-1]
        cost = self._cost(rates)
        offers = [
            ((loss - curve[rates[name]]) / saved, name, rate)
            for name, curve in curves.items()
            for rate, loss in curve.items()
            if rate > rates[name] and (saved := cost - self._cost(rates | {name: rate})) > 0
        ]
        steps: dict[str, Rates] = {}
        for _, name, rate in sorted(offers):
            steps.setdefault(name, {name: rate})
        return list(steps.values())[: max(1, len(curves) // _LAYERS_FOR_A_STEP)]

    def rates(self, rate: float) -> Rates:
        """The mildest cut that removes at least `rate` of the cost."""
        if rate > self.max_rate + 1e-9:
            raise InputError(
                f"A rate of {rate:.1%} is out of reach: with its protected layers and rate limits, "
                f"this model can lose at most {self.max_rate:.1%}."
            )
        target = 1 - rate + 1e-9
        index = next(index for index, rates in enumerate(self._path) if self._cost(rates) <= target)
        rates, before = self._path[index], self._path[max(index - 1, 0)]
        for name in rates.keys() - self._stepped:
            low, high = before[name], rates[name]
            while high - low > 1e-6:
                middle = (low + high) / 2
                low, high = (low, middle) if self._cost(rates | {name: middle}) <= target else (middle, high)
            rates = rates | {name: high}
        return rates


def _curve(layer: Layer, scanned: Mapping[float, float]) -> dict[float, float]:
    """A layer's loss at each rate that it may take: rising, and continued past the last scanned rate."""
    rates = np.array([0.0, *sorted(scanned)])
    losses = np.maximum.accumulate(np.nan_to_num([0.0, *(scanned[rate] for rate in rates[1:])], nan=1.0))
    if layer.stepped:
        grid = rates[rates <= layer.max_rate]
    else:
        knots = np.append(rates[rates < layer.max_rate], layer.max_rate)
        grid = np.unique(np.linspace(knots[:-1], knots[1:], _STEPS_BETWEEN_SCANS + 1))
    beyond = np.where(grid > rates[-1], (1 - rates[-1]) / np.maximum(1 - grid, 1e-6), 1)
    found = np.interp(grid, rates, losses) * beyond + _LEAST_LOSS * grid**2
    return dict(zip(grid.tolist(), found.tolist(), strict=True))
