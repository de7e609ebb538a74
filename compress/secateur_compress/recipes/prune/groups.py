"""Groups of units, and the parts of tensors that go when a unit goes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from secateur_compress.parents.module.shapes import assign, tensors_of

Role = Literal["producer", "consumer", "follower"]
"""A weight that computes the units, a weight that reads them, or a bias, scale or statistic."""


@dataclass(frozen=True)
class Slice:
    tensor: str
    axis: int
    unit_of: Tensor
    """For each place on the axis, the parent's number of its unit, or −1 if it is not this group's."""
    role: Role

    @property
    def module(self) -> str:
        return self.tensor.rpartition(".")[0]


@dataclass(frozen=True)
class Group:
    """Neurons, channels or heads that have one number across several layers."""

    name: str
    kind: str
    units: Tensor
    """The parent's numbers of the units that are left, rising."""
    slices: tuple[Slice, ...]
    counters: tuple[tuple[str, str, int], ...] = ()
    """A module, an attribute of it that counts the units, and how much each unit counts."""

    def having(self, role: Role) -> list[Slice]:
        return [part for part in self.slices if part.role == role]

    def sums(self, part: Slice, by_place: Tensor) -> Tensor:
        """Values for the places on a slice's axis, added up for each unit."""
        own = part.unit_of >= 0
        places = torch.searchsorted(self.units, part.unit_of[own])
        return torch.zeros(len(self.units)).index_add_(0, places, by_place.cpu().float()[own])


def surviving(groups: Sequence[Group], kept: Mapping[str, Tensor]) -> dict[tuple[str, int], Tensor]:
    """For each tensor's axis that loses something, which places stay. Concatenated groups share an axis."""
    stays: dict[tuple[str, int], Tensor] = {}
    for group in groups:
        for part in group.slices if group.name in kept else ():
            mine = torch.isin(part.unit_of, kept[group.name]) | (part.unit_of < 0)
            stays[part.tensor, part.axis] = stays.get((part.tensor, part.axis), mine) & mine
    return {place: mask for place, mask in stays.items() if not mask.all()}


def shrink(model: nn.Module, groups: Sequence[Group], kept: Mapping[str, Tensor]) -> list[Group]:
    """Cut the model down to the `kept` units of each named group, and return its groups as they are then."""
    stays = surviving(groups, kept)
    tensors, values = tensors_of(model), dict[str, Tensor]()
    for (name, axis), mask in stays.items():
        value = values.get(name, tensors[name].detach())
        values[name] = value.index_select(axis, mask.nonzero()[:, 0].to(value.device))
    assign(model, values)
    narrowed = []
    for group in groups:
        units = kept.get(group.name, group.units).sort().values
        for module, attribute, each in group.counters:
            setattr(model.get_submodule(module), attribute, each * len(units))
        slices = [
            replace(part, unit_of=part.unit_of[stays.get((part.tensor, part.axis), slice(None))])
            for part in group.slices
        ]
        narrowed.append(replace(group, units=units, slices=tuple(slices)))
    return narrowed


def reorder(model: nn.Module, group: Group, order: Tensor) -> None:
    """Put unit `order[i]` in the place of unit i, in a group that has not been cut."""
    tensors, values = tensors_of(model), dict[str, Tensor]()
    for part in group.slices:
        places = defaultdict(list)
        for place, unit in enumerate(part.unit_of.tolist()):
            places[unit].append(place)
        source = torch.arange(len(part.unit_of))
        targets = [place for unit in range(len(order)) for place in places[unit]]
        source[targets] = torch.tensor([place for unit in order.tolist() for place in places[unit]])
        value = values.get(part.tensor, tensors[part.tensor].detach())
        values[part.tensor] = value.index_select(part.axis, source.to(value.device))
    assign(model, values)
