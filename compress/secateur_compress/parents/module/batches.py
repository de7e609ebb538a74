"""A user's batches, whatever their form, as flat tuples of tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.parents.module.task import Loader, Task
from secateur_core.errors import InputError
from secateur_core.quality.outcomes import Outcomes

FEWEST_ROWS = 50
MOST_HELD_BYTES = 8 << 30


@dataclass(frozen=True)
class Rows:
    inputs: tuple[Tensor, ...]
    target: Tensor
    weight: Tensor | None = None
    units: np.ndarray | None = None
    """Rows with the same unit are not independent."""

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.target.numpy(), None if self.weight is None else self.weight.numpy(), self.units)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        units = (
            None if self.units is None else self.units[index if isinstance(index, slice) else index.numpy()]
        )
        return replace(self._mapped(lambda tensor: tensor[index]), units=units)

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

    def received(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Tensor]:
        """The inputs within a call that was meant for the model."""
        given: list[Any] = [*arguments, *named.values()]
        if self.form == "dict":
            members = dict(zip(self.names, arguments, strict=False), **named) if self.spread else given[0]
            return [members[name] for name in self.names]
        return given if self.spread else given[0]

    def whole_output(self, model: nn.Module, inputs: Sequence[Tensor]) -> Any:
        if self.form == "dict":
            named = dict(zip(self.names, inputs, strict=True))
            return model(**named) if self.spread else model(named)
        return model(*inputs) if self.spread else model(tuple(inputs))

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        output = self.whole_output(model, inputs)
        if isinstance(output, Mapping):
            output = output[output_key(output)]
        if isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor):
            raise InputError(f"The model returns a {type(output).__name__}, and has to return a tensor.")
        return output


def output_key(output: Mapping[str, Any]) -> str:
    return "logits" if "logits" in output else next(iter(output))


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


def batches_of(loader: Loader, split: str) -> Iterator[tuple[Any, Any, Mapping[str, Any]]]:
    """Each batch's inputs, target and facts."""
    if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
        raise InputError(
            f"The {split} loader is a {type(loader).__name__}. It has to give batches more than once: "
            "pass a DataLoader or a list of batches."
        )
    empty = True
    for batch in loader:
        if not isinstance(batch, tuple | list) or not (
            len(batch) == 2 or (len(batch) == 3 and isinstance(batch[2], Mapping))
        ):
            raise InputError(
                f"The {split} loader has to yield pairs of (inputs, target), or those and a dict of facts."
            )
        empty = False
        yield batch[0], batch[1], batch[2] if len(batch) == 3 else {}
    if empty:
        raise InputError(f"The {split} loader yields no batches.")


@dataclass(frozen=True)
class LoaderBatches:
    loader: Loader
    signature: Signature
    split: str
    unit: str | None = None
    weight: str | None = None
    """Keys of the batches' facts or inputs."""

    @staticmethod
    def of(task: Task, signature: Signature, split: str) -> "LoaderBatches":
        # A unit that is a column of the schema is read from the raw rows.
        in_schema = any(feature.column == task.unit for feature in task.schema or ())
        return LoaderBatches(
            getattr(task, split), signature, split, None if in_schema else task.unit, task.weight
        )

    def __iter__(self) -> Iterator[Rows]:
        for inputs, target, facts in batches_of(self.loader, self.split):
            rows = Rows(self.signature.flatten(inputs), _tensor(target, "target"))
            named = {**(inputs if isinstance(inputs, Mapping) else {}), **facts}
            if self.unit:
                rows = replace(rows, units=self._fact(named, self.unit, len(rows)))
            if self.weight:
                weights = self._fact(named, self.weight, len(rows))
                if weights.dtype.kind not in "fiub" or not (np.isfinite(weights) & (weights >= 0)).all():
                    raise InputError(
                        f"In the {self.split} loader, the weights {self.weight!r} have to be finite "
                        "numbers of 0 or more."
                    )
                rows = replace(rows, weight=torch.tensor(weights, dtype=torch.float32))
            for name, tensor in zip(self.signature.names, rows.inputs, strict=True):
                if len(tensor) != len(rows):
                    raise InputError(
                        f"In the {self.split} loader, {name!r} has {len(tensor)} rows and the target has "
                        f"{len(rows)}. The batch has to be the first axis of each."
                    )
            yield rows

    def _fact(self, named: Mapping[str, Any], key: str, rows: int) -> np.ndarray:
        if key not in named:
            raise InputError(
                f"The {self.split} loader's batches have no {key!r}. Yield (inputs, target, "
                f"{{{key!r}: values}})."
            )
        values = np.asarray(
            named[key].detach().cpu() if isinstance(named[key], Tensor) else named[key]
        ).ravel()
        if len(values) != rows:
            raise InputError(f"In the {self.split} loader, {key!r} has {len(values)} values for {rows} rows.")
        return values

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
        size, weights, units = 0, [], []
        for rows in self:
            weights += [] if rows.weight is None else [rows.weight]
            units += [] if rows.units is None else [rows.units]
            batches.append((*rows.inputs, rows.target))
            size += sum(tensor.nbytes for tensor in batches[-1])
            if size > MOST_HELD_BYTES:
                raise InputError(f"The {self.split} rows pass {MOST_HELD_BYTES >> 30} GiB. Give a sample.")
            if [tensor.shape[1:] for tensor in batches[-1]] != [tensor.shape[1:] for tensor in batches[0]]:
                raise InputError(f"The {self.split} batches differ in shape. Pad them all to one length.")
        *inputs, target = (torch.cat(column) for column in zip(*batches, strict=True))
        if len(target) < FEWEST_ROWS:
            raise InputError(f"The {self.split} loader has {len(target)} rows, and needs {FEWEST_ROWS}.")
        return Rows(
            tuple(inputs),
            target,
            torch.cat(weights) if weights else None,
            np.concatenate(units) if units else None,
        )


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
