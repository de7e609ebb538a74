"""Brings a user's ranker up to date: new ids get rows, dead ids give theirs up, and training goes on."""

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import polars as pl
import torch
from torch import nn

from secateur_compress.learning.precision import choose_device, seeded
from secateur_compress.parents.module.batches import endlessly
from secateur_compress.parents.module.features import (
    column_of,
    read_vocabularies,
    schema_for,
    vocabularies_in,
)
from secateur_compress.parents.module.problem import Problem
from secateur_compress.parents.module.rankers import calibrate, ranker_problem, tables_of
from secateur_compress.parents.module.shapes import assign
from secateur_compress.parents.module.task import Feature
from secateur_compress.parents.module.wrappers import Ranker, predict
from secateur_core.console import progress
from secateur_core.features.schema import UNKNOWN_ID, Schema
from secateur_core.logs.splits import Splits
from secateur_core.quality.metrics import auc
from secateur_core.settings import Settings

_SIGHTINGS_OF_A_NEW_ID = 3
_LEARNING_RATE = 3e-3
_FEWEST_STEPS = 100
_WARM_UP = 0.03


def retrained(
    ranker: Ranker, schema: Schema, features: Sequence[Feature], splits: Splits, settings: Settings
) -> Problem:
    """Changes `ranker`, and returns it as a parent on the new rows."""
    schema = update_vocabularies(ranker, schema, features, splits.train)
    problem = ranker_problem(ranker, schema, splits)
    valid, device = problem.valid, choose_device(settings.train.device)

    def quality(model: Ranker) -> float:
        assert valid.weight is not None
        scores = predict(model, valid.inputs, problem.batch)
        return auc(valid.target.numpy(), scores.numpy(), valid.weight.numpy())

    student, best = copy.deepcopy(ranker).to(device), quality(ranker)
    for epoch in range(settings.train.max_epochs):
        with seeded(settings.train.seed + epoch):
            _train_epoch(problem, student, settings.prune.learning_rate or _LEARNING_RATE, device)
        if not (reached := quality(student)) > best:
            break
        best = reached
        ranker.load_state_dict(student.state_dict())
    calibrate(ranker, valid)
    return problem


@torch.enable_grad()
def _train_epoch(problem: Problem, ranker: Ranker, rate: float, device: torch.device) -> None:
    steps = max(len(problem.train), _FEWEST_STEPS)
    optimiser = torch.optim.Adam(ranker.train().parameters(), betas=(0.9, 0.99), fused=True)
    with progress("Training", steps) as advance:
        for step, batch in enumerate(itertools.islice(endlessly(problem.train), steps)):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            rows = batch.to(device)
            problem.objective.loss(ranker(*rows.inputs), rows).backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)


def update_vocabularies(
    ranker: Ranker, schema: Schema, features: Sequence[Feature], rows: pl.LazyFrame
) -> Schema:
    """Only a feature that names its tables changes. A new id starts as a copy of the unknown row."""
    assert ranker.indices is not None
    vocabularies, declared = vocabularies_in(schema, ranker.indices), read_vocabularies(features)
    for tables, sharing in _by_tables(features).items():
        # Columns with one vocabulary, such as an item and a history of items, keep giving an id one index.
        spaces = defaultdict(list)
        for feature in sharing:
            spaces[frozenset(declared[feature.column].items())].append(feature)
        newcomers = []
        for alike in spaces.values():
            counts = sum((_counts(feature, rows) for feature in alike), Counter[str]())
            live = {text: index for text, index in vocabularies[alike[0].column].items() if text in counts}
            vocabularies.update({feature.column: live for feature in alike})
            fresh = sorted(text for text, count in counts.items() if count >= _SIGHTINGS_OF_A_NEW_ID)
            newcomers += [(live, text, alike[0].unknown or 0) for text in fresh if text not in live]

        ids_rows = {index for feature in sharing for index in declared[feature.column].values()}
        taken = {index for feature in sharing for index in vocabularies[feature.column].values()}
        taken |= {feature.unknown or 0 for feature in sharing}
        taken |= {feature.padding for feature in sharing if feature.width > 1}
        # Rows that no id ever had may mean something to the model, such as a mask token.
        beyond = itertools.count(max(ranker.declared_rows[table] for table in tables))
        free = (index for index in itertools.chain(sorted(ids_rows), beyond) if index not in taken)
        sources = {}
        for (vocabulary, text, unknown), index in zip(newcomers, free, strict=False):
            vocabulary[text], sources[index] = index, unknown
        for table in tables if sources else ():
            _copy_rows(ranker.model.get_submodule(table), sources)
    grown, ranker.indices = schema_for(features, vocabularies)
    return Schema(schema.columns, grown.fields)


def _by_tables(features: Sequence[Feature]) -> dict[frozenset[str], list[Feature]]:
    """Features that share a table, directly or through another, with all their tables."""
    found: dict[frozenset[str], list[Feature]] = {}
    for feature in features:
        if tables := frozenset(tables_of(feature)):
            met = [key for key in found if key & tables]
            sharing = [other for key in met for other in found.pop(key)]
            found[tables.union(*met)] = [*sharing, feature]
    return found


def _counts(feature: Feature, rows: pl.LazyFrame) -> Counter[str]:
    ids = pl.col(feature.column)
    if feature.width > 1:
        lists = ids.filter(ids != "").str.split(column_of(feature).separator).list
        ids = (
            lists.head(feature.width) if feature.newest == "first" else lists.tail(feature.width)
        ).explode()
    counted = rows.select(ids.alias("id")).filter(pl.col("id") != UNKNOWN_ID).group_by("id").len().collect()
    return Counter(dict(counted.iter_rows()))


def _copy_rows(table: nn.Module, sources: dict[int, int]) -> None:
    assert isinstance(table, nn.Embedding)
    rows = torch.arange(max(table.num_embeddings, max(sources) + 1)).clamp(max=table.num_embeddings - 1)
    rows[list(sources)] = torch.tensor(list(sources.values()))
    assign(table, {"weight": table.weight.detach()[rows]})
