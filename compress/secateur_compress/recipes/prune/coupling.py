"""Finds the groups of a model. Torch-Pruning's graph proposes each, and running the model confirms it."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn

from secateur_compress.parents.module.shapes import (
    CONVOLUTIONS,
    HEAD_COUNTS,
    HEAD_WIDTHS,
    TRANSPOSED,
    tensors_of,
)
from secateur_compress.parents.module.wrappers import Wrapper
from secateur_compress.recipes.prune.groups import Group, Role, Slice, reorder, shrink

_ROOTS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)


class _WholeError(Exception):
    """Why a layer has to stay whole."""


def find_groups(wrapper: Wrapper, inputs: Sequence[Tensor]) -> tuple[list[Group], dict[str, str]]:
    """The groups that can be cut, and for each other layer with weights the reason why it cannot."""
    model = wrapper.model
    graph = torch_pruning.DependencyGraph()
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        graph.build_dependency(model, inputs, forward_fn=lambda _, given: wrapper(*given), verbose=False)
    groups: list[Group] = []
    whole: dict[str, str] = {}
    settled: set[str] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            whole[name] = f"A {type(module).__name__} of this kind cannot be cut by unit."
        # A depthwise convolution goes with the layer that feeds it.
        if not isinstance(module, _ROOTS) or name in settled or _depthwise(module):
            continue
        members = [name]
        try:
            proposal = _proposal(graph, model, name)
            members = [part.module for part in proposal.having("producer")]
            group = _confirmed(wrapper, inputs, proposal)
            if any(_overlap(group, other) for other in groups):
                raise _WholeError("Its units are mixed with those of another layer.")
            groups.append(group)
        except _WholeError as reason:
            whole |= dict.fromkeys(members, str(reason))
        settled.update(members)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and name not in settled:
            whole[name] = "Only the methods for single weights cut this table."
    return groups, whole


def _depthwise(module: Any) -> bool:
    return isinstance(module, CONVOLUTIONS) and 1 < module.groups == module.in_channels == module.out_channels


def _proposal(graph: Any, model: nn.Module, name: str) -> Group:
    root = model.get_submodule(name)
    if root not in graph.module2node:
        raise _WholeError("The output does not depend on it, or its weights are read directly.")
    pruner = graph.get_pruner_of_module(root)
    width = pruner.get_out_channels(root)
    if width < 3:
        raise _WholeError("It has too few units.")
    try:
        found = graph.get_pruning_group(root, pruner.prune_out_channels, list(range(width)))
    except (TypeError, IndexError, ZeroDivisionError, RecursionError):
        raise _WholeError("Its units cannot be followed through the operations after it.") from None
    names = {id(tensor): key for key, tensor in tensors_of(model).items()}
    slices: dict[tuple[str, int], Slice] = {}
    for item in found:
        outputs = graph.is_out_channel_pruning_fn(item.dep.handler)
        for tensor, axis, role in _parts(item.dep.target, outputs):
            if id(tensor) not in names:
                raise _WholeError("A layer tied to it computes its weights, or has a pruning hook.")
            unit_of = torch.full((tensor.shape[axis],), -1)
            for place, unit in zip(item.idxs, item.root_idxs, strict=True):
                if unit is not None and 0 <= place < len(unit_of):
                    unit_of[place] = unit
            slices.setdefault((names[id(tensor)], axis), Slice(names[id(tensor)], axis, unit_of, role))
    kind = "neurons" if isinstance(root, nn.Linear) else "channels"
    return Group(name, kind, torch.arange(width), tuple(slices.values()))


def _parts(node: Any, outputs: bool) -> Iterator[tuple[Tensor, int, Role]]:
    target = node.module
    if isinstance(target, nn.Parameter):
        yield target, node.pruning_dim, "follower"
    elif isinstance(target, nn.Embedding):
        yield target.weight, 1, "producer"
    elif isinstance(target, _ROOTS):
        if getattr(target, "groups", 1) > 1 and not _depthwise(target):
            raise _WholeError("It is, or it feeds, a grouped convolution.")
        axis = int(outputs == isinstance(target, TRANSPOSED))
        yield target.weight, axis, "producer" if outputs else "consumer"
        if outputs and target.bias is not None:
            yield target.bias, 0, "follower"
    elif isinstance(target, nn.RNNBase | nn.MultiheadAttention):
        raise _WholeError(f"It is tied to a {type(target).__name__}.")
    else:
        for tensor in (*target.parameters(recurse=False), *target.buffers(recurse=False)):
            if tensor.numel() > 1:
                yield tensor, tensor.ndim - 1, "follower"


def _confirmed(wrapper: Wrapper, inputs: Sequence[Tensor], proposal: Group) -> Group:
    if not proposal.having("consumer"):
        raise _WholeError("Its units make up the model's output.")
    reason = "It has too few units."
    for group in (*_as_heads(wrapper.model, proposal), _by_norm_groups(wrapper.model, proposal)):
        if len(group.units) > (1 if group.counters else 2):
            if not _ignores_order(wrapper, inputs, group):
                reason = "The model's code or its output depends on the order of its units."
            elif not _runs_narrower(wrapper, inputs, group):
                raise _WholeError("The model's code fixes its width.")
            else:
                return group
    raise _WholeError(reason)


def _as_heads(model: nn.Module, group: Group) -> Iterator[Group]:
    """The readings of a group as attention heads. One layer may hold query, key and value, in two layouts."""
    owner = group.name.rpartition(".")[0]
    sizes = {key: value for key, value in vars(model.get_submodule(owner)).items() if type(value) is int}
    count = next((sizes[key] for key in HEAD_COUNTS if key in sizes), 0)
    width = min(len(part.unit_of) for part in group.having("consumer"))
    fused = sum(len(part.unit_of) for part in group.having("producer")) == 3 * width
    if not (count and fused) or width % count or any(len(part.unit_of) % width for part in group.slices):
        return
    counters = [(owner, key, 1) for key in HEAD_COUNTS if sizes.get(key) == count]
    counters += [(owner, key, width // count) for key in HEAD_WIDTHS if sizes.get(key) == width]
    for interleaved in (False, True):
        slices = []
        for part in group.slices:
            period = len(part.unit_of) if interleaved else width
            slices.append(
                replace(part, unit_of=torch.arange(len(part.unit_of)) % period // (period // count))
            )
        yield Group(owner or group.name, "heads", torch.arange(count), tuple(slices), tuple(counters))


def _by_norm_groups(model: nn.Module, group: Group) -> Group:
    """Channels that a GroupNorm normalises together go together."""
    norms = {
        part.module: module.num_groups
        for part in group.slices
        if isinstance(module := model.get_submodule(part.module), nn.GroupNorm) and module.num_groups > 1
    }
    count = min(norms.values(), default=0)
    if not count or len(group.units) % count:
        return group
    size = len(group.units) // count
    slices = tuple(replace(part, unit_of=part.unit_of // size) for part in group.slices)
    counters = tuple((name, "num_groups", groups // count) for name, groups in norms.items())
    return Group(group.name, "groups of channels", torch.arange(count), slices, counters)


@torch.no_grad()
def _ignores_order(wrapper: Wrapper, inputs: Sequence[Tensor], group: Group) -> bool:
    """Numbering the units anew changes nothing if, and hardly unless, every part of them is in the group."""
    count = len(group.units)
    for part in group.slices:
        places = part.unit_of[part.unit_of >= 0].bincount(minlength=count)
        if places.min() != places.max() or not places.min():
            return False
    cycle = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    changed = copy.deepcopy(wrapper)
    reorder(changed.model, group, cycle.roll(1)[cycle.argsort()])
    expected = wrapper(*inputs)
    return bool((changed(*inputs) - expected).abs().max() <= 1e-4 * expected.abs().max())


@torch.no_grad()
def _runs_narrower(wrapper: Wrapper, inputs: Sequence[Tensor], group: Group) -> bool:
    narrower = copy.deepcopy(wrapper)
    shrink(narrower.model, [group], {group.name: group.units[1:]})
    try:
        same_shape = narrower(*inputs).shape == wrapper(*inputs).shape
        narrower.train()(*inputs)  # Some layers, such as auxiliary heads, run only in training.
    except (RuntimeError, AssertionError, ValueError, IndexError):
        return False
    return same_shape


def _overlap(group: Group, other: Group) -> bool:
    return any(
        (mine.tensor, mine.axis) == (theirs.tensor, theirs.axis)
        and bool(((mine.unit_of >= 0) & (theirs.unit_of >= 0)).any())
        for mine in group.slices
        for theirs in other.slices
    )
