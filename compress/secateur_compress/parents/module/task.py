"""What a user hands over: a model, its data, and how to tell how good it is."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from secateur_core.errors import InputError

Loader = Iterable[tuple[Any, Any]]
Metric = str | Callable[[Tensor, Tensor], Any]
OutputKind = Literal["logits", "probabilities", "values"]


@dataclass(frozen=True)
class Feature:
    """Ties one raw column to the input of a ranking model that carries it."""

    column: str
    vocabulary: Mapping[Any, int] | Sequence[Any] | None = None
    """Each raw id's index, or the ids in the order of their indices. Without it the column is a number."""
    _: KW_ONLY
    unknown: int | None = None
    """The index that the model is given for an unseen or missing id: 0, if no id has that."""
    input: str | int | None = None
    """The key of a dict input (by default the column's name), or the place in a tuple."""
    table: str | Sequence[str] = ()
    """The names of the `nn.Embedding`s that look this index up. A refresh adds new ids to them."""
    width: int = 1
    """Above 1, the column is a list of ids, filled up to this width with the index `padding`."""
    padding: int = 0


@dataclass(frozen=True)
class Task:
    """Each loader yields `(inputs, target)`, where the inputs are a tensor, a tuple or a dict of tensors."""

    model: nn.Module
    train: Loader
    valid: Loader
    test: Loader
    metric: Metric = "accuracy"
    """`accuracy`, `auc`, or a function of all outputs and targets for which higher is better."""
    schema: Sequence[Feature] | None = None
    """Makes the model a ranker, which serves raw rows. Features that share an input fill it in order."""
    _: KW_ONLY
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """The training loss, where it is not cross-entropy or squared error."""
    output: OutputKind | None = None
    """What the model returns. Unset, it is read from the validation outputs and targets."""


@cache
def load_task(name: str) -> Task:
    """Call the function that `module:function` names, looking in the current folder too.

    It is called once in a process, since a second call might train again or split the rows differently.
    """
    module_name, _, function_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise InputError(f"A task is named as module:function, such as tasks.click:task. Got {name!r}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"The task {name} cannot be imported from {Path.cwd()}: {error}.") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"The module {module_name} has no function {function_name!r}.")
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for a command's result.
        task = function()
    if not isinstance(task, Task):
        raise InputError(f"{name} returned a {type(task).__name__}, and has to return a secateur.Task.")
    return task
