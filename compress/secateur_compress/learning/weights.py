"""The one weights file: safetensors, with shapes as data, and a sparse tensor as a bitmask and its values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from secateur_compress.learning.network import Network, Shape
from secateur_core.errors import DamagedFile, InputError
from secateur_core.files import replacing
from secateur_core.home.formats import decode

FORMAT = 2
Built = TypeVar("Built", bound=Network)

_HEADER = "secateur-module"
_NETWORK_HEADER_OF_FORMAT_1 = "secateur"
_MASK, _VALUES, _EXTRA = ":mask", ":values", "extra:"
_LEAST_ZEROS = 0.1
_SMALLEST_PACKED = 256


class Header(msgspec.Struct, frozen=True):
    format: int = FORMAT
    shape: Shape | None = None
    """Set for one of Secateur's own networks, which can be built from it before any cut."""
    wiring: dict[str, Any] | None = None
    """How such a network takes the inputs of the user's module that it learnt from."""
    packed: dict[str, list[int]] = {}
    heads: dict[str, dict[str, int]] = {}
    open_attention: bool = False


@dataclass(frozen=True)
class Weights:
    header: Header
    tensors: Mapping[str, Tensor]
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Kept beside the model's own tensors."""

    @staticmethod
    def of(network: Network) -> "Weights":
        return Weights(Header(shape=network.shape), network.state_dict())

    def network(self, build: Callable[[Shape], Built]) -> Built:
        assert self.header.shape
        network = build(self.header.shape)
        network.load_state_dict(self.tensors)
        return network.eval()

    def write(self, path: str | Path) -> None:
        stored = {_EXTRA + name: tensor.cpu().contiguous() for name, tensor in self.extras.items()}
        shapes = {}
        for name, tensor in self.tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            if tensor.dtype == torch.float32 and (packed := pack(tensor.numpy())):
                stored[name + _MASK], stored[name + _VALUES] = map(torch.from_numpy, packed)
                shapes[name] = list(tensor.shape)
            else:
                stored[name] = tensor.clone()
        header = msgspec.structs.replace(self.header, format=FORMAT, packed=shapes)
        with replacing(Path(path)) as partial:
            save_file(stored, partial, {_HEADER: msgspec.json.encode(header).decode()})

    @staticmethod
    def read(path: str | Path) -> "Weights":
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
        except SafetensorError as error:
            raise DamagedFile(f"{path} is damaged: {error}") from None
        if (document := metadata.get(_HEADER) or metadata.get(_NETWORK_HEADER_OF_FORMAT_1)) is None:
            raise InputError(f"{path} was not written by secateur.save.")
        header = decode(document.encode(), Header, FORMAT, str(path))
        extras = {name.removeprefix(_EXTRA): tensors.pop(name) for name in names if name.startswith(_EXTRA)}
        for name, shape in header.packed.items():
            tensors[name] = _unpack(tensors.pop(name + _MASK), tensors.pop(name + _VALUES), shape)
        return Weights(header, tensors, extras)


def pack(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A bit for each element, highest first, and the elements that are not zero, if that is worth it."""
    present = values.ravel() != 0
    if values.dtype != np.float32 or values.size < _SMALLEST_PACKED or present.mean() > 1 - _LEAST_ZEROS:
        return None
    return np.packbits(present), values.ravel()[present]


def _unpack(mask: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    present = torch.from_numpy(np.unpackbits(mask.numpy(), count=int(np.prod(shape))).view(bool))
    return torch.zeros(len(present)).masked_scatter_(present, values).reshape(shape)
