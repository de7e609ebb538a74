"""A user's batches, whatever their form, as flat tuples of tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.parents.module.task import Loader
from secateur_core.errors import InputError

FEWEST_ROWS = 50
MOST_HELD_BYTES = 8 << 30


@dataclass(frozen=True)
class Rows:
    inputs: tuple[Tensor, ...]
    target: Tensor
    weight: Tensor | None = None
    units: np.ndarray | None = None
    """Rows with the same code are not independent."""

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return self._mapped(lambda tensor: tensor[index])

    def to(self, device: torch.device) -> "Rows":
        return self._mapped(lambda tensor: tensor.to(device))

    def split(self, size: int) -> Iterator["Rows"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        weight = None if self.weight is None else change(self.weight)
        return Rows(tuple(map(change, self.inputs)), change(self.target), weight)


class Batches(Protocol):
    """One epoch for each iteration."""

    def __iter__(self) -> Iterator[Rows]: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Signature:
    """The names of a model's inputs, and how they are passed to it."""

    names: tuple[str, ...]
    form: Literal["tensor", "tuple", "dict"]
    spread: bool
    """Whether the model takes the members of a tuple or a dict as separate arguments."""

    @staticmethod
    def of(model: nn.Module, inputs: Any) -> "Signature":
        declared = inspect.signature(model.forward)
        if isinstance(inputs, Mapping):
            named = any(name in declared.parameters for name in inputs)
            return Signature(tuple(inputs), "dict", (named or not _binds(declared, inputs)))
        if isinstance(inputs, tuple | list):
            names = tuple(f"input_{place}" for place in range(len(inputs)))
            return Signature(names, "tuple", _binds(declared, *inputs))
        return Signature(("input",), "tensor", spread=True)

    def flatten(self, inputs: Any) -> tuple[Tensor, ...]:
        if self.form == "dict":
            inputs = [inputs[name] for name in self.names]
        values = [inputs] if self.form == "tensor" else inputs
        return tuple(
            _tensor(value, f"input {name!r}") for name, value in zip(self.names, values, strict=True)
        )

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        if self.form == "dict":
            named = dict(zip(self.names, inputs, strict=True))
            output = model(**named) if self.spread else model(named)
        else:
            output = model(*inputs) if self.spread else model(tuple(inputs))
        if isinstance(output, Mapping):
            output = output["logits"] if "logits" in output else next(iter(output.values()))
        if isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor):
            raise InputError(f"The model returns a {type(output).__name__}, and has to return a tensor.")
        return output


def _binds(declared: inspect.Signature, *arguments: object) -> bool:
    try:
        declared.bind(*arguments)
    except TypeError:
        return False
    return True


def _tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray) or value.ndim == 0:
        raise InputError(f"The {what} is a {type(value).__name__}, and has to be a tensor with a batch axis.")
    return torch.as_tensor(value).detach().cpu()


def pairs(loader: Loader, split: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
        raise InputError(
            f"The {split} loader is a {type(loader).__name__}. It has to give batches more than once: "
            "pass a DataLoader or a list of batches."
        )
    empty = True
    for batch in loader:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"The {split} loader has to yield pairs of (inputs, target).")
        empty = False
        yield batch[0], batch[1]
    if empty:
        raise InputError(f"The {split} loader yields no batches.")


@dataclass(frozen=True)
class LoaderBatches:
    loader: Loader
    signature: Signature
    split: str

    def __iter__(self) -> Iterator[Rows]:
        for inputs, target in pairs(self.loader, self.split):
            rows = Rows(self.signature.flatten(inputs), _tensor(target, "target"))
            for name, tensor in zip(self.signature.names, rows.inputs, strict=True):
                if len(tensor) != len(rows):
                    raise InputError(
                        f"In the {self.split} loader, {name!r} has {len(tensor)} rows and the target has "
                        f"{len(rows)}. The batch has to be the first axis of each."
                    )
            yield rows

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except TypeError:
            return sum(1 for _ in self.loader)

    def held(self) -> Rows:
        """All rows at once, so that two models are compared on the same ones whatever the loader shuffles."""
        batches: list[tuple[Tensor, ...]] = []
        size = 0
        for rows in self:
            batches.append((*rows.inputs, rows.target))
            size += sum(tensor.nbytes for tensor in batches[-1])
            if size > MOST_HELD_BYTES:
                raise InputError(f"The {self.split} rows pass {MOST_HELD_BYTES >> 30} GiB. Give a sample.")
            if [tensor.shape[1:] for tensor in batches[-1]] != [tensor.shape[1:] for tensor in batches[0]]:
                raise InputError(f"The {self.split} batches differ in shape. Pad them all to one length.")
        *inputs, target = (torch.cat(column) for column in zip(*batches, strict=True))
        if len(target) < FEWEST_ROWS:
            raise InputError(f"The {self.split} loader has {len(target)} rows, and needs {FEWEST_ROWS}.")
        return Rows(tuple(inputs), target)


@dataclass(frozen=True)
class Shuffled:
    rows: Rows
    size: int

    def __iter__(self) -> Iterator[Rows]:
        return (self.rows[index] for index in torch.randperm(len(self.rows)).tensor_split(len(self)))

    def __len__(self) -> int:
        return max(1, len(self.rows) // self.size)


def endlessly(batches: Batches) -> Iterator[Rows]:
    """Epoch after epoch. BatchNorm cannot train on one row, so such a batch is left out."""
    while True:
        usable = 0
        for rows in batches:
            if len(rows) > 1:
                usable += 1
                yield rows
        if not usable:
            raise InputError("The train loader needs batches of at least 2 rows.")
