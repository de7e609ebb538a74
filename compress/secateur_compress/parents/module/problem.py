"""A parent with its data and its metric, in the one form that pruning, training and the gate work on."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.gate.outlook import foresee, foresee_ranking
from secateur_compress.gate.verdicts import judge_ranking
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module import metrics, storage
from secateur_compress.parents.module.attention import open_attention
from secateur_compress.parents.module.batches import Batches, LoaderBatches, Rows, Signature, batches_of
from secateur_compress.parents.module.objective import Objective, infer_objective
from secateur_compress.parents.module.task import Metric, Task
from secateur_compress.parents.module.wrappers import Wrapper, predict
from secateur_compress.pipeline.export import SAMPLE_ROWS, export_onnx, write_sample
from secateur_core.errors import InputError
from secateur_core.features.schema import Schema
from secateur_core.home.manifest import MODEL, SCHEMA, WEIGHTS, Verdict
from secateur_core.quality.outcomes import Outcomes
from secateur_core.runtime import open_session


@dataclass(frozen=True)
class Problem:
    wrapper: Wrapper
    """Secateur's own copy, on the CPU, which nothing changes."""
    objective: Objective
    metric: Metric
    train: Batches
    valid: Rows
    test: Rows
    batch: int
    """A number of rows that the model is known to take at once."""
    schema: Schema | None = None
    exams: tuple[Outcomes, ...] = ()
    """For a ranker that is being compressed, what the gate knows of `valid` and of `test`."""

    def run(self, folder: Path, rows: Rows) -> Tensor:
        """The exported file's outputs."""
        session = open_session(folder / MODEL, torch.get_num_threads())
        feeds = (as_feed(self.wrapper, part) for part in rows.split(self.batch))
        return torch.from_numpy(np.concatenate([session.run(None, feed)[0] for feed in feeds])).float()

    def judge(self, parent: Tensor, candidate: Tensor, rows: Rows, budget: float) -> Verdict:
        """Compare outputs as they are served."""
        if self.schema is None:
            return metrics.judge(self.metric, self.objective, parent, candidate, rows, budget)
        return judge_ranking(self.exams[rows is self.test], parent.numpy(), candidate.numpy(), budget)

    def foresee(self, parent: Tensor, candidate: Tensor, verdict: Verdict) -> float:
        """From outputs on the validation rows and their verdict, the chance of passing the gate."""
        if self.schema is None:
            return foresee(verdict, len(self.test))
        return foresee_ranking(self.exams[0], parent.numpy(), candidate.numpy(), verdict, len(self.test))

    def write_beside(self, wrapper: Wrapper, folder: Path, extras: dict[str, Tensor] | None = None) -> None:
        """Write the files that go with the export of this parent, or of a child."""
        storage.weights_of(wrapper.model, wrapper.extras() | (extras or {})).write(folder / WEIGHTS)
        write_sample(as_feed(wrapper, self.valid[:SAMPLE_ROWS]), folder)
        if self.schema is not None:
            (folder / SCHEMA).write_bytes(self.schema.to_json())


def as_feed(wrapper: Wrapper, rows: Rows) -> dict[str, np.ndarray]:
    return {
        name: each.contiguous().numpy() for name, each in zip(wrapper.input_names, rows.inputs, strict=True)
    }


def export(wrapper: Wrapper, rows: Rows, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    export_onnx(wrapper.served(), as_feed(wrapper, rows[:64]), folder / MODEL, wrapper.output_name)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` or data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def first_look(task: Task) -> tuple[Wrapper, Rows]:
    """A private copy of the task's model, which has run on the first validation batch."""
    if not isinstance(task.model, nn.Module):
        raise InputError(f"The model is a {type(task.model).__name__}, and has to be a torch.nn.Module.")
    model = unwrapped(task.model)
    if not any(weight.ndim > 1 for weight in model.parameters()):
        raise InputError("The model has no weights to prune.")
    if others := {weight.dtype for weight in model.parameters()} - {torch.float32}:
        raise InputError(f"The model has weights of {others.pop()}. Pass model.float().")
    try:
        model = copy.deepcopy(model).cpu().requires_grad_()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied, and pruning hooks must be removed first: {error}"
        ) from None
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    signature = Signature.of(model, next(batches_of(task.valid, "valid"))[0])
    wrapper, rows = (
        Wrapper(model, signature).eval(),
        next(iter(LoaderBatches(task.valid, signature, "valid"))),
    )
    try:
        output = predict(wrapper, rows.inputs, len(rows))
    except (RuntimeError, TypeError, IndexError, KeyError) as error:
        raise InputError(f"The model fails on the first validation batch: {error}") from error
    if len(output) != len(rows):
        raise InputError(f"The model returns {len(output)} outputs for a batch of {len(rows)} rows.")
    return wrapper, rows


def tensor_problem(task: Task, folder: Path | None, weights: Path | None = None) -> Problem:
    """Before anything slow, the parent's plain export goes into `folder`: a model without one ends here."""
    wrapper, first = first_look(task)
    if folder:
        export(wrapper, first, folder)
    open_attention(wrapper.model)
    if weights:
        storage.restore(wrapper.model, Weights.read(weights))
    train = LoaderBatches.of(task, wrapper.signature, "train")
    next(iter(train))
    valid, test = (LoaderBatches.of(task, wrapper.signature, name).held() for name in ("valid", "test"))
    output = predict(wrapper, valid.inputs, len(first))
    objective = infer_objective(output, valid.target, task.output, task.loss)
    metrics.check_metric(task.metric, objective, output, valid)
    # The first rows serve as a sample, and a loader may be sorted by class.
    valid = valid[torch.randperm(len(valid), generator=torch.Generator().manual_seed(0))]
    return Problem(wrapper, objective, task.metric, train, valid, test, len(first))
