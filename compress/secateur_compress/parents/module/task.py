"""What a user hands over: a model, its data, and how to tell how good it is."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, Literal

from torch import Tensor, nn

from secateur_compress.parents.importing import import_function
from secateur_core.errors import InputError
from secateur_core.features.schema import End

Loader = Iterable[Sequence[Any]]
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
    """The names of the `nn.Embedding`s that look this index up. A re-prune adds new ids to them."""
    width: int = 1
    """Above 1, the column is a list of ids, filled up to this width with the index `padding`. Without a
    vocabulary, it is a vector of this many numbers."""
    padding: int = 0
    newest: End = "last"
    """The end of a list that is kept if it is too long."""


@dataclass(frozen=True)
class Task:
    """Each loader yields `(inputs, target)`, where the inputs are a tensor, a tuple or a dict of tensors.

    A batch may have a third member: a dict of facts about its rows that the model does not read.
    """

    model: nn.Module
    train: Loader
    valid: Loader
    test: Loader
    metric: Metric = "accuracy"
    """`accuracy`, `auc`, or a function of all outputs and targets for which higher is better. That
    of a ranker is `auc`, or by its units `gauc` or `ndcg@K`."""
    schema: Sequence[Feature] | None = None
    """Makes the model a ranker, which serves raw rows. Features that share an input fill it in order."""
    _: KW_ONLY
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """The training loss, where it is not cross-entropy or squared error."""
    output: OutputKind | None = None
    """What the model returns. Unset, it is read from the validation outputs and targets."""
    unit: str | None = None
    """Says who saw each row, so that the gate counts one unit's rows as one draw. It is a key of the batches'
    facts or of their inputs, or a column of the schema."""
    weight: str | None = None
    """The key of each row's sample weight, among the batches' facts or their inputs."""


@cache
def load_task(name: str) -> Task:
    """Call the function that `module:function` names, looking in the current folder too.

    It is called once in a process, since a second call might train again or split the rows differently.
    """
    function = import_function(name, "task")
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for a command's result.
        task = function()
    if not isinstance(task, Task):
        raise InputError(f"{name} returned a {type(task).__name__}, and has to return a secateur.Task.")
    return task
