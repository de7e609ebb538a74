"""Giving a model's tensors new shapes, and telling its layers about it."""

from collections.abc import Mapping

from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads", "num_groups")
HEAD_WIDTHS = ("all_head_size", "attn_dim", "inner_dim")
"""What modules call the number of their heads (or a GroupNorm its groups), and the width of them all."""


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and stored buffers themselves. A tensor that layers share is there once."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def assign(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set tensors to values of any shape. The tensor objects stay, so shared weights stay shared."""
    tensors = tensors_of(model)
    resized = set()
    for name, value in values.items():
        tensor = tensors[name]
        if tensor.shape == value.shape:
            tensor.data.copy_(value)
        else:
            tensor.data, tensor.grad = value.detach().to(tensor, copy=True), None
            resized.add(id(tensor))
    for module in model.modules():
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if changed := [tensor for tensor in own if id(tensor) in resized]:
            _refit(module, changed[0].shape)


def _refit(module: nn.Module, shape: tuple[int, ...]) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, CONVOLUTIONS + TRANSPOSED):
        first, second = module.weight.shape[:2]
        if module.groups > 1 and second == 1:
            module.groups = first
        sizes = first, second * module.groups
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = shape
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(shape)
    else:
        for attribute in vars(module).keys() & {"num_features", "num_channels", "num_parameters"}:
            setattr(module, attribute, shape[0])


def head_sizes(model: nn.Module) -> dict[str, dict[str, int]]:
    """The sizes that no tensor's shape gives away, by module."""
    return {
        name: sizes
        for name, module in model.named_modules()
        if (
            sizes := {
                key: value
                for key, value in vars(module).items()
                if key in HEAD_COUNTS + HEAD_WIDTHS and isinstance(value, int)
            }
        )
    }


def set_head_sizes(model: nn.Module, sizes: Mapping[str, Mapping[str, int]]) -> None:
    for name, present in head_sizes(model).items():
        for key in present.keys() & sizes.get(name, {}).keys():
            setattr(model.get_submodule(name), key, sizes[name][key])
