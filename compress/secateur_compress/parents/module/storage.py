"""Weights on disk: safetensors in the pruned shape, with a sparse tensor as a bitmask and its values."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from secateur_compress.parents.module.attention import Attention, open_attention
from secateur_compress.parents.module.shapes import assign, head_sizes, set_head_sizes, tensors_of
from secateur_core.errors import DamagedFile, InputError
from secateur_core.files import replacing
from secateur_core.home.formats import decode

FORMAT = 1
Model = TypeVar("Model", bound=nn.Module)

_HEADER = "secateur-module"
_MASK, _VALUES, _EXTRA = ":mask", ":values", "extra:"
_LEAST_ZEROS = 0.1
_SMALLEST_PACKED = 256


def pack(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A bit for each element, highest first, and the elements that are not zero, if that is worth it."""
    present = values.ravel() != 0
    if values.dtype != np.float32 or values.size < _SMALLEST_PACKED or present.mean() > 1 - _LEAST_ZEROS:
        return None
    return np.packbits(present), values.ravel()[present]


def _unpack(mask: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    present = torch.from_numpy(np.unpackbits(mask.numpy(), count=int(np.prod(shape))).view(bool))
    return torch.zeros(len(present)).masked_scatter_(present, values).reshape(shape)


def save(model: nn.Module, path: str | Path, extras: Mapping[str, Tensor] | None = None) -> None:
    """Write a model's weights and shape, without pickle. `extras` are tensors to keep beside them."""
    tensors = {_EXTRA + name: tensor.cpu().contiguous() for name, tensor in (extras or {}).items()}
    shapes = {}
    for name, tensor in tensors_of(model).items():
        tensor = tensor.detach().cpu().contiguous()
        if tensor.dtype == torch.float32 and (packed := pack(tensor.numpy())):
            tensors[name + _MASK], tensors[name + _VALUES] = map(torch.from_numpy, packed)
            shapes[name] = list(tensor.shape)
        else:
            tensors[name] = tensor.clone()
    header = {
        "format": FORMAT,
        "packed": shapes,
        "heads": head_sizes(model),
        "open_attention": any(isinstance(module, Attention) for module in model.modules()),
    }
    with replacing(Path(path)) as partial:
        save_file(tensors, partial, {_HEADER: json.dumps(header)})


def _read(path: str | Path, extras: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            document, names = (file.metadata() or {}).get(_HEADER), file.keys()
            wanted = [name for name in names if name.startswith(_EXTRA) == extras]
            stored = {name.removeprefix(_EXTRA): file.get_tensor(name).clone() for name in wanted}
    except SafetensorError as error:
        raise DamagedFile(f"{path} is damaged: {error}") from None
    if document is None:
        raise InputError(f"{path} was not written by secateur.save.")
    return decode(document.encode(), dict, FORMAT, str(path)), stored


def read_extras(path: str | Path) -> dict[str, Tensor]:
    return _read(path, extras=True)[1]


def restore(model: nn.Module, path: str | Path) -> None:
    """Give the model the stored shape and weights."""
    header, stored = _read(path, extras=False)
    for name, shape in header["packed"].items():
        stored[name] = _unpack(stored.pop(name + _MASK), stored.pop(name + _VALUES), shape)
    if header["open_attention"]:
        open_attention(model)
    if strangers := sorted(stored.keys() ^ tensors_of(model).keys()):
        raise InputError(f"{path} is of another architecture: only one of the two has {strangers[0]!r}.")
    assign(model, stored)
    set_head_sizes(model, header["heads"])


def load(model: Model, path: str | Path) -> Model:
    """A copy of `model`, any instance of the parent's architecture, with the stored shape and weights."""
    loaded = copy.deepcopy(model)
    restore(loaded, path)
    return loaded.eval()


def is_stored_module(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return _HEADER in (file.metadata() or {})


def rescale(source: Path, target: Path, slope: float, shift: float) -> None:
    """Copy a ranker's file, with one more line applied to its logits."""
    header, stored = _read(source, extras=False)
    extras = read_extras(source)
    extras["calibration"] = extras["calibration"] * slope + torch.tensor([0, shift])
    stored |= {_EXTRA + name: tensor for name, tensor in extras.items()}
    save_file(stored, target, {_HEADER: json.dumps(header)})
