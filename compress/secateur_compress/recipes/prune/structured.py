"""Structured pruning: whole neurons, channels and heads go, and the tensors shrink."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.parents.module.hooks import watching
from secateur_compress.parents.module.shapes import CONVOLUTIONS, TRANSPOSED
from secateur_compress.parents.module.wrappers import Wrapper
from secateur_compress.pipeline.subject import SCAN_RATES, Layer
from secateur_compress.recipes.prune.coupling import find_groups
from secateur_compress.recipes.prune.criteria import UNIT_SCORES, choose
from secateur_compress.recipes.prune.evidence import Evidence
from secateur_compress.recipes.prune.groups import Group, shrink, surviving
from secateur_compress.recipes.prune.plan import Pruner, Rates, check_names, limit_of, rate_of
from secateur_core.errors import InputError
from secateur_core.settings.pruning import PruneSettings

# What an output costs in activations and memory traffic, counted in multiplications.
_WORK_OF_AN_OUTPUT = 16
_RIDGE = 1e-3
_WIDEST_REGRESSION = 4096


class UnitPlan:
    """`speed_share` says what the cost is: 0 for parameters, 1 for arithmetic, and between them a blend."""

    def __init__(
        self, wrapper: Wrapper, inputs: Sequence[Tensor], settings: PruneSettings, speed_share: float
    ) -> None:
        self.criterion = settings.chosen_criterion
        self.groups, whole = find_groups(wrapper, inputs)
        check_names([*(name for group in self.groups for name in _producers(group)), *whole], settings)
        self.steps = {group.name: _step(group, settings.round_to) for group in self.groups}
        self.layers = [self._layer(group, settings) for group in self.groups]
        self.layers += [Layer(name=name, max_rate=0, note=note) for name, note in whole.items()]
        if not self.groups:
            reasons = "".join(f" {name or 'The model'}: {note}" for name, note in list(whole.items())[:5])
            raise InputError(f"No layer can lose whole units, so use the method 'unstructured'.{reasons}")

        parameters = dict(wrapper.model.named_parameters())
        work = _work(wrapper, inputs)
        self._sizes = np.array([[tensor.numel(), work[name]] for name, tensor in parameters.items()], float)
        self._speed_share = speed_share if self._sizes[:, 1].any() else 0
        # The share of each parameter's axis that belongs to each group.
        axes = max(tensor.ndim for tensor in parameters.values())
        self._shares = np.zeros((len(parameters), axes, len(self.groups)))
        rows = {name: row for row, name in enumerate(parameters)}
        for column, group in enumerate(self.groups):
            for part in (part for part in group.slices if part.tensor in rows):
                self._shares[rows[part.tensor], part.axis, column] = (part.unit_of >= 0).double().mean()

    def _layer(self, group: Group, settings: PruneSettings) -> Layer:
        width, producers = len(group.units), _producers(group)
        limit = limit_of(producers, settings)
        most = min(limit, 1 - max(self.steps[group.name], 1 if group.counters else 2) / width)
        others = [name for name in producers if not f"{name}.".startswith(f"{group.name}.")]
        shared = f", shared with {', '.join(others[:3])}{', …' * (len(others) > 3)}" if others else ""
        return Layer(
            name=group.name,
            max_rate=most,
            scan_rates=tuple(rate for rate in SCAN_RATES if 1 / width <= rate <= most) or (most,),
            note=f"{width} {group.kind}{shared}.{' Protected.' * (limit == 0)}",
        )

    def widths(self, rates: Rates) -> list[int]:
        """Rounded up to each group's step, so that no layer passes its limit."""
        widths = []
        for group, layer in zip(self.groups, self.layers, strict=False):
            step, width = self.steps[group.name], len(group.units)
            widths.append(min(width, step * math.ceil(width * (1 - rate_of(layer, rates)) / step - 1e-6)))
        return widths

    def cost(self, rates: Rates) -> float:
        gone = 1 - np.array(self.widths(rates)) / [len(group.units) for group in self.groups]
        size, work = (1 - self._shares @ gone).prod(1) @ self._sizes / np.maximum(self._sizes.sum(0), 1)
        return float(size ** (1 - self._speed_share) * work**self._speed_share)

    def pruner(self, model: nn.Module) -> "Shrinker":
        return Shrinker(self, model)


def _producers(group: Group) -> list[str]:
    return [part.module for part in group.having("producer")]


def _step(group: Group, round_to: int | None) -> int:
    """Widths follow the CPU's vectors: onnxruntime pads a convolution's channels to 16 in any case."""
    if group.counters:
        return 1
    fitting = [step for step in (16 if group.kind == "channels" else 8, 8) if 4 * step <= len(group.units)]
    return min(round_to or max(fitting, default=1), len(group.units))


@torch.no_grad()
def _work(wrapper: Wrapper, inputs: Sequence[Tensor]) -> Counter[str]:
    """The multiplications that each weight takes part in."""
    work: Counter[str] = Counter()

    def count(name: str, module: nn.Module, given: Tensor, output: Tensor) -> None:
        each = 0
        if isinstance(module, nn.Linear):
            each = module.in_features
        elif isinstance(module, CONVOLUTIONS + TRANSPOSED):
            taps = math.prod(map(min, module.kernel_size, given.shape[2:]))
            each = module.in_channels // module.groups * taps
        work[f"{name}.weight"] += output.numel() * (each + _WORK_OF_AN_OUTPUT)

    with watching(wrapper.model, (nn.Linear, nn.Embedding, *CONVOLUTIONS, *TRANSPOSED), count):
        wrapper(*inputs)
    return work


class Shrinker(Pruner):
    def __init__(self, plan: UnitPlan, model: nn.Module) -> None:
        self._plan = plan
        self._model = model
        self._parameters = _parameters(model)
        self.groups = plan.groups

    def choose(self, rates: Rates, evidence: Evidence) -> dict[str, Tensor]:
        """The units to keep, for each group that has to lose some."""

        def keep(group: Group, width: int) -> Tensor:
            def score(criterion: str) -> np.ndarray:
                return UNIT_SCORES[criterion](evidence, group).double().numpy()

            return group.units[~choose(self._plan.criterion, score, len(group.units) - width, units=True)]

        widths = zip(self.groups, self._plan.widths(rates), strict=True)
        return {group.name: keep(group, width) for group, width in widths if width < len(group.units)}

    def cut(self, rates: Rates, evidence: Evidence) -> None:
        kept = self.choose(rates, evidence)
        stays = surviving(self.groups, kept)
        readers = {
            part.module: stays[part.tensor, part.axis]
            for group in self.groups
            for part in group.having("consumer")
            if (part.tensor, part.axis) in stays and part.axis == 1
        }
        for name, mask in readers.items():
            if name in evidence.activations:
                _absorb(self._model.get_submodule(name), evidence.activations[name], mask)
        self.groups = shrink(self._model, self.groups, kept)

    def reached(self) -> dict[str, float]:
        pairs = zip(self.groups, self._plan.groups, strict=True)
        return {now.name: 1 - len(now.units) / len(first.units) for now, first in pairs}

    def removed(self) -> int:
        return self._parameters - _parameters(self._model)

    def state(self) -> dict[str, Tensor]:
        return {group.name: group.units for group in self.groups}

    def resume(self, state: Mapping[str, Tensor]) -> None:
        self.groups = shrink(self._model, self.groups, state)


def _parameters(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in model.parameters())


@torch.no_grad()
def _absorb(layer: nn.Module, samples: Tensor, stays: Tensor) -> None:
    """Hand the weights of the inputs that go to the inputs that best predict them, by ridge regression.

    Their constant part goes into the bias, except where padding would make it differ from place to place.
    """
    assert isinstance(layer, (nn.Linear, *CONVOLUTIONS))
    stays = stays.to(layer.weight.device)
    kept, lost = (samples[:, mask.to(samples.device)].to(layer.weight.device) for mask in (stays, ~stays))
    outgoing = layer.weight[:, ~stays].movedim(1, -1)
    bias = layer.bias if isinstance(layer, nn.Linear) or not any(layer.padding) else None
    kept_mean, lost_mean = (side.mean(0) * (bias is not None) for side in (kept, lost))
    mixing = kept.new_zeros(kept.shape[1], lost.shape[1])
    if kept.shape[1] <= min(_WIDEST_REGRESSION, len(samples) // 2):
        kept = kept - kept_mean
        gram = kept.T @ kept
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        mixing = torch.linalg.solve(gram, kept.T @ (lost - lost_mean))
    layer.weight[:, stays] += (outgoing @ mixing.T).movedim(-1, 1)
    if bias is not None:
        bias += (outgoing @ (lost_mean - kept_mean @ mixing)).reshape(len(bias), -1).sum(1)
