"""A user's ranking model as a problem on raw rows."""

from dataclasses import replace
from pathlib import Path

import polars as pl
import torch
from torch import Tensor, nn

from secateur_compress.gate.exams import HeldOut
from secateur_compress.learning.calibration import followed_by, imitate
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module import storage
from secateur_compress.parents.module.attention import open_attention
from secateur_compress.parents.module.batches import LoaderBatches, Rows, Shuffled, Signature
from secateur_compress.parents.module.features import (
    Vocabularies,
    raw_rows,
    read_vocabularies,
    schema_for,
    wires_for,
)
from secateur_compress.parents.module.hooks import watching
from secateur_compress.parents.module.objective import Objective, infer_objective
from secateur_compress.parents.module.problem import Problem, export, first_look
from secateur_compress.parents.module.task import Feature, Task
from secateur_compress.parents.module.wrappers import Ranker, Wire, predict
from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import Schema
from secateur_core.home.manifest import Roles
from secateur_core.logs.splits import LABEL, SPLIT_NAMES, WEIGHT, Splits
from secateur_core.quality.levels import fit_calibration
from secateur_core.settings.compression import metric_named

_LARGEST_BATCH, _SMALLEST_BATCH, _STEPS_IN_AN_EPOCH = 1024, 64, 50


def tables_of(feature: Feature) -> tuple[str, ...]:
    return (feature.table,) if isinstance(feature.table, str) else tuple(feature.table)


def _wrapped(task: Task) -> tuple[Ranker, Schema]:
    assert task.schema is not None
    try:
        metric_named(task.metric)
    except ValueError as error:
        raise InputError(f"A task with a schema is a ranker, so {error}.") from None
    wrapper, first = first_look(task)
    schema, indices = schema_for(task.schema, read_vocabularies(task.schema))
    wires = wires_for(task.schema, wrapper.signature, first.inputs)
    slots = sum(field.width for field in schema.fields if field.kind != "number")
    return Ranker(wrapper.model, wrapper.signature, wires, indices, slots).eval(), schema


def new_ranker(task: Task, folder: Path) -> tuple[Problem, Splits]:
    """Wrap the task's model, export it into `folder`, and turn the loaders' rows back into raw ones."""
    assert task.schema is not None
    ranker, schema = _wrapped(task)
    signature, vocabularies = ranker.signature, read_vocabularies(task.schema)
    valid = LoaderBatches.of(task, signature, "valid").held()
    own = predict(ranker.unwired(), valid.inputs, _LARGEST_BATCH)
    objective = infer_objective(own, valid.target, task.output, None)
    if objective.kind != "binary" or own.numel() != len(valid):
        raise InputError("A ranker has to return one score for each row, and its targets have to be 0 or 1.")
    ranker.gives_probabilities = objective.probabilities

    frames = {"valid": raw_rows(valid, task.schema, signature, vocabularies, task.unit)}
    encoded = _encoded(frames["valid"], schema)
    _check_tables(ranker, task, vocabularies, valid[:_LARGEST_BATCH], schema)
    scores = predict(ranker.served(), encoded.inputs, _LARGEST_BATCH)
    if not torch.allclose(scores, objective.logits(own).flatten().sigmoid(), atol=1e-5):
        raise InputError(
            "Raw rows encoded by the schema score differently from the loader's rows. A list has to be "
            "filled up at its end, and its ids cannot hold '|'."
        )
    export(ranker, encoded, folder)
    open_attention(ranker.model)
    for name in ("train", "test"):
        rows = LoaderBatches.of(task, signature, name).held()
        frames[name] = raw_rows(rows, task.schema, signature, vocabularies, task.unit)
    roles = Roles(label="label", unit=task.unit if task.unit in vocabularies else None)
    splits = Splits(schema.columns, roles, *(frames[name].lazy() for name in SPLIT_NAMES))
    return ranker_problem(ranker, schema, splits), splits


def _check_tables(ranker: Ranker, task: Task, vocabularies: Vocabularies, rows: Rows, schema: Schema) -> None:
    """The model has to take every index, and a named table has to be read by the index itself."""
    assert task.schema is not None
    read: dict[str, set[int]] = {}

    def note(name: str, module: nn.Module, given: Tensor, _: Tensor) -> None:
        read.setdefault(name, set()).update(given.flatten().tolist())

    example = raw_rows(rows[:2], task.schema, ranker.signature, vocabularies)
    for feature in task.schema:
        if not (vocabulary := vocabularies.get(feature.column)):
            continue
        last = max(vocabulary, key=vocabulary.__getitem__)
        extremes = example.with_columns(pl.Series(feature.column, [last, "<unseen>"]))
        read.clear()
        try:
            with watching(ranker.model, (nn.Embedding,), note):
                predict(ranker, _encoded(extremes, schema).inputs, 2)
        except IndexError:
            raise InputError(
                f"The model has no row for the highest or the unknown index of {feature.column!r}."
            ) from None
        for table in tables_of(feature):
            if not {vocabulary[last], feature.unknown or 0} <= read.get(table, set()):
                raise InputError(
                    f"{table!r} is no nn.Embedding that looks up the indices of {feature.column!r} as they "
                    f"are. The model's tables are: {', '.join(read) or 'none'}."
                )


def stored_ranker(task: Task, schema: Schema, weights: Path) -> Ranker:
    """A registered version, with the task's model as its architecture."""
    if task.schema is None:
        raise InputError("The task has no schema any more. Register it again.")
    ranker, declared = _wrapped(task)
    if [(each.column, each.width) for each in declared.fields] != [
        (each.column, each.width) for each in schema.fields
    ]:
        raise InputError("The task's columns are not those of the registered version. Register it again.")
    stored = Weights.read(weights)
    storage.restore(ranker.model, stored)
    extras = stored.extras
    ranker.indices, ranker.calibration = extras["indices"], extras["calibration"]
    ranker.gives_probabilities = bool(extras["gives_probabilities"])
    return ranker


def built_in_ranker(network: nn.Module, schema: Schema) -> Ranker:
    slots = sum(field.width for field in schema.fields)
    wire = Wire(tuple(range(slots)), (slots,), torch.int32)
    return Ranker(network.cpu(), Signature(("ids",), "tensor", True), [wire], None, slots).eval()


def _encoded(frame: pl.DataFrame, schema: Schema) -> Rows:
    inputs = tuple(map(torch.from_numpy, Encoder(schema).encode_frame(frame).values()))
    return Rows(inputs, torch.tensor(frame[LABEL].to_numpy()).float(), torch.tensor(frame[WEIGHT].to_numpy()))


def ranker_problem(ranker: Ranker, schema: Schema, splits: Splits) -> Problem:
    def held_out(rows: pl.LazyFrame, name: str) -> Rows:
        held = HeldOut.collect(rows, name)
        return replace(_encoded(held.frame, schema), units=held.outcomes.units)

    train = _encoded(splits.train.collect(), schema)
    batch = min(max(len(train) // _STEPS_IN_AN_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)
    valid, test = held_out(splits.valid, "validation"), held_out(splits.test, "test")
    return Problem(
        ranker, Objective("binary"), "auc", Shuffled(train, batch), valid, test, _LARGEST_BATCH, schema
    )


def calibrate(ranker: Ranker, rows: Rows, parent_scores: Tensor | None = None) -> None:
    """Fit the scores to the labels. A child keeps its parent's mean score."""
    logits, outcomes = predict(ranker, rows.inputs, _LARGEST_BATCH).numpy(), rows.outcomes
    if parent_scores is None:
        line = fit_calibration(logits, outcomes.labels, outcomes.weights)
    else:
        line = imitate(logits, outcomes, parent_scores.numpy())
    ranker.calibration = followed_by(ranker.calibration, *line)
