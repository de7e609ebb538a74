"""Every method has a plan, which knows the layers and their costs, and a pruner, which cuts one model."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Protocol

from torch import Tensor, nn

from secateur_compress.pipeline.subject import Layer
from secateur_compress.recipes.prune.evidence import Evidence
from secateur_core.errors import InputError
from secateur_core.settings.pruning import PruneSettings

Rates = Mapping[str, float]

ALL_LAYERS = "all layers"
"""The one rate that the search moves when layers get equal rates or share a threshold."""


class Pruner:
    def cut(self, rates: Rates, evidence: Evidence) -> None:
        """Cut on until these rates are reached."""
        raise NotImplementedError

    def reached(self) -> dict[str, float]:
        raise NotImplementedError

    def removed(self) -> int:
        """How many parameters are gone."""
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def resume(self, state: Mapping[str, Tensor]) -> None:
        """Take up an earlier pruner's state, before the model is given the weights that go with it."""
        raise NotImplementedError

    def before_step(self, step: int, steps: int) -> None:
        """Runs between the backward pass and the optimiser's step."""

    def after_step(self) -> None:
        pass


class Plan(Protocol):
    layers: list[Layer]

    def cost(self, rates: Rates) -> float: ...

    def pruner(self, model: nn.Module) -> Pruner: ...


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _limits(settings: PruneSettings) -> dict[str, float]:
    return settings.limits | dict.fromkeys(settings.protect, 0.0)


def limit_of(names: Collection[str], settings: PruneSettings) -> float:
    """The lowest limit that the settings put on any of these layers, or on a module around one."""
    limits = _limits(settings).items()
    return min(
        (rate for pattern, rate in limits if any(_matches(pattern, name) for name in names)), default=1
    )


def check_names(layers: Iterable[str], settings: PruneSettings) -> None:
    """A misspelt name would leave a layer unprotected without a word."""
    names = list(dict.fromkeys(layers))
    for pattern in _limits(settings):
        if not any(_matches(pattern, name) for name in names):
            listed = ", ".join(names[:40]) + (", …" if len(names) > 40 else "")
            raise InputError(f"No layer that could be cut is named {pattern!r}. The layers are: {listed}.")


def rate_of(layer: Layer, rates: Rates) -> float:
    return min(rates.get(layer.name, rates.get(ALL_LAYERS, 0.0)), layer.max_rate)
