"""Pruning of single weights: unstructured or N:M, with masks that hold, or that RigL or SR-STE move."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.pipeline.subject import SCAN_RATES, Layer
from secateur_compress.recipes.prune.criteria import WEIGHT_SCORES, choose, lowest
from secateur_compress.recipes.prune.evidence import Evidence
from secateur_compress.recipes.prune.plan import ALL_LAYERS, Pruner, Rates, check_names, limit_of, rate_of
from secateur_core.settings.pruning import PruneSettings

_MOST = 0.995
_RIGL_UPDATES, _RIGL_SHARE, _RIGL_UNTIL = 20, 0.2, 0.75
_SR_STE_DECAY = 2e-4


def _matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that can be made sparse, by their parameters' names. Biases and scales stay dense."""
    return {name: weight for name, weight in model.named_parameters() if weight.squeeze().ndim > 1}


class WeightPlan:
    def __init__(self, model: nn.Module, settings: PruneSettings) -> None:
        self.settings = settings
        weights = _matrices(model)
        self.layer_of = {name: self._layer(name, weight) for name, weight in weights.items()}
        self.layers = list(self.layer_of.values())
        check_names((layer.name for layer in self.layers), settings)
        self._sizes = {name: weight.numel() for name, weight in weights.items()}
        self._parameters = sum(weight.numel() for weight in model.parameters())

    def _layer(self, parameter: str, weight: Tensor) -> Layer:
        name, note = parameter.removesuffix(".weight"), f"{weight.numel():,} weights."
        limit = limit_of([name], self.settings)
        if limit == 0:
            return Layer(name=name, max_rate=0, note=f"{note} Protected.")
        if self.settings.block is None:
            return Layer(name=name, max_rate=min(limit, _MOST), scan_rates=(*SCAN_RATES, 0.97), note=note)
        kept, size = self.settings.block
        rate = 1 - kept / size
        if weight.shape[1] % size:
            return Layer(
                name=name, max_rate=0, note=f"Its {weight.shape[1]} inputs are no multiple of {size}."
            )
        return Layer(name=name, max_rate=rate * (rate <= limit), scan_rates=(rate,), stepped=True, note=note)

    def counts(self, rates: Rates) -> dict[str, int]:
        """How many weights each layer loses. Under one threshold only their sum is kept to."""
        return {name: round(size * rate_of(self.layer_of[name], rates)) for name, size in self._sizes.items()}

    def cost(self, rates: Rates) -> float:
        return 1 - sum(self.counts(rates).values()) / self._parameters

    def pruner(self, model: nn.Module) -> "Masker":
        return {"rigl": RigL, "sr-ste": SrSte}.get(self.settings.chosen_method, Masker)(self, model)


def _blocks(values: Tensor, size: int) -> Tensor:
    """A row for each run of neighbours along the input axis, which is what sparse tensor cores read."""
    return values.movedim(1, -1).reshape(-1, size)


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.reshape(like.movedim(1, -1).shape).movedim(-1, 1)


def _flat(values: Tensor) -> np.ndarray:
    return values.detach().flatten().cpu().numpy()


class Masker(Pruner):
    """A masked weight is exactly zero after every step, whatever momentum and weight decay do."""

    def __init__(self, plan: WeightPlan, model: nn.Module) -> None:
        self._plan = plan
        self._weights = _matrices(model)
        self.masks: dict[str, Tensor] = {}
        """1 for a live weight and 0 for a cut one, in each layer that has been cut."""

    def cut(self, rates: Rates, evidence: Evidence) -> None:
        counts = {name: count for name, count in self._plan.counts(rates).items() if count}
        if counts and ALL_LAYERS in rates and self._plan.settings.allocation == "global":
            self._cut_together(list(counts), sum(counts.values()), evidence)
        else:
            for name, count in counts.items():
                if self._plan.settings.block:
                    self._cut_blocks(name, count, evidence)
                else:
                    self._cut_together([name], count, evidence)
        self._apply()

    def _scores(self, criterion: str, name: str, evidence: Evidence) -> Tensor:
        scores = WEIGHT_SCORES[criterion](evidence, name)
        return scores.masked_fill(self.masks[name] == 0, -math.inf) if name in self.masks else scores

    def _cut_together(self, names: Sequence[str], count: int, evidence: Evidence) -> None:
        def within_limit(criterion: str, name: str) -> np.ndarray:
            scores = _flat(self._scores(criterion, name, evidence))
            most = round(len(scores) * self._plan.layer_of[name].max_rate)
            return np.where(lowest(scores, most), scores, np.inf) if len(names) > 1 else scores

        def score(criterion: str) -> np.ndarray:
            return np.concatenate([within_limit(criterion, name) for name in names])

        stays = torch.from_numpy(~choose(self._plan.settings.chosen_criterion, score, count, units=False))
        for name, mask in zip(
            names, stays.split([self._weights[name].numel() for name in names]), strict=True
        ):
            self._set_mask(name, mask.reshape(self._weights[name].shape))

    def _cut_blocks(self, name: str, count: int, evidence: Evidence) -> None:
        assert self._plan.settings.block
        size, weight = self._plan.settings.block[1], self._weights[name]

        def score(criterion: str) -> np.ndarray:
            return _blocks(self._scores(criterion, name, evidence), size).cpu().numpy()

        each = round(size * count / weight.numel())
        gone = choose(self._plan.settings.chosen_criterion, score, each, units=False)
        self._set_mask(name, _from_blocks(torch.from_numpy(~gone), weight))

    def _set_mask(self, name: str, stays: Tensor) -> None:
        self.masks[name] = torch.empty_like(self._weights[name]).copy_(stays)

    @torch.no_grad()
    def _apply(self) -> None:
        for name, mask in self.masks.items():
            self._weights[name].mul_(mask)

    def after_step(self) -> None:
        self._apply()

    def _gone(self) -> dict[str, int]:
        return {name: int((mask == 0).sum()) for name, mask in self.masks.items()}

    def reached(self) -> dict[str, float]:
        gone = self._gone()
        return {self._plan.layer_of[name].name: gone[name] / self.masks[name].numel() for name in gone}

    def removed(self) -> int:
        return sum(self._gone().values())

    def state(self) -> dict[str, Tensor]:
        return {name: mask.bool() for name, mask in self.masks.items()}

    def resume(self, state: Mapping[str, Tensor]) -> None:
        for name in self._weights.keys() & state.keys():
            self._set_mask(name, state[name])


class RigL(Masker):
    """Evci et al., 2020: drops the smallest live weights, and regrows as many by their gradient."""

    def before_step(self, step: int, steps: int) -> None:
        progress = step / (_RIGL_UNTIL * steps)
        if (step + 1) % max(1, steps // _RIGL_UPDATES) or progress >= 1:
            return
        share = _RIGL_SHARE * (1 + math.cos(math.pi * progress)) / 2
        for name, mask in self.masks.items():
            weight, live = self._weights[name], _flat(mask) > 0
            if weight.grad is None:
                continue
            pull = np.where(live, 0, np.abs(_flat(weight.grad)))
            count = min(int(share * live.sum()), int(np.count_nonzero(pull)))
            dropped = lowest(np.where(live, np.abs(_flat(weight)), np.inf), count)
            self._set_mask(name, torch.from_numpy(live & ~dropped | lowest(-pull, count)).reshape(mask.shape))


class SrSte(Masker):
    """Zhou et al., 2021: the gradient of the masked weights updates dense ones, which give the next mask."""

    def __init__(self, plan: WeightPlan, model: nn.Module) -> None:
        super().__init__(plan, model)
        self._hidden: dict[str, Tensor] = {}
        """The dense values of the weights that are masked at present."""

    def cut(self, rates: Rates, evidence: Evidence) -> None:
        for name, count in self._plan.counts(rates).items():
            if count and name not in self.masks:
                self._mask_anew(name)

    @torch.no_grad()
    def _mask_anew(self, name: str) -> None:
        assert self._plan.settings.block
        (kept, size), weight = self._plan.settings.block, self._weights[name]
        blocks = _blocks(weight.abs(), size)
        stays = torch.zeros_like(blocks).scatter_(1, blocks.topk(kept, sorted=False).indices, 1)
        self._set_mask(name, _from_blocks(stays, weight))
        self._hidden[name] = weight * (1 - self.masks[name])
        weight.mul_(self.masks[name])

    @torch.no_grad()
    def before_step(self, step: int, steps: int) -> None:
        for name, hidden in self._hidden.items():
            weight = self._weights[name].add_(hidden)
            if weight.grad is not None:
                weight.grad.add_(hidden, alpha=_SR_STE_DECAY)

    def after_step(self) -> None:
        for name in self.masks:
            self._mask_anew(name)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"{name}:hidden": hidden for name, hidden in self._hidden.items()}

    def resume(self, state: Mapping[str, Tensor]) -> None:
        super().resume(state)
        self._hidden = {name: state[f"{name}:hidden"].to(mask.device) for name, mask in self.masks.items()}
