"""What a team would do without Secateur, and the two controls."""

import copy
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import polars as pl
import scipy.sparse
import torch
import torch_pruning
from onnxruntime.quantization import QuantType, quantize_dynamic
from sklearn.linear_model import LogisticRegression

from secateur_compress.export import export_onnx
from secateur_compress.gate import judge_ranking
from secateur_compress.latency import read_sample
from secateur_compress.ranking.compact import Compact
from secateur_compress.ranking.lowering import lower
from secateur_compress.ranking.models import Parent
from secateur_compress.ranking.network import Layout, Network, Scores
from secateur_compress.ranking.rows import HeldOut, Shards
from secateur_compress.ranking.training import Recipe, train_network
from secateur_compress.ranking.weights import load_network
from secateur_core.encoder import Encoder
from secateur_core.manifest import MODEL, SAMPLE, SCHEMA, WEIGHTS, Verdict
from secateur_core.quality import auc, log_loss
from secateur_core.schema import IDS, SCORE, Schema
from secateur_core.scorer import Scorer
from secateur_core.settings import Settings
from secateur_core.splits import LABEL, Splits

RATES = (0.3, 0.5, 0.6, 0.68, 0.76, 0.84, 0.88, 0.92, 0.96, 0.98)
FINETUNE_PACES = (0.1, 0.5)
"""Shares of the parent's learning rates. Both are tried at each rate."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    gate: Verdict
    seconds: float
    setting: str = ""


@dataclass(frozen=True)
class Arena:
    parent: Path
    splits: Splits
    settings: Settings
    workdir: Path

    @cached_property
    def valid(self) -> HeldOut:
        return HeldOut.collect(self.splits.valid, "validation")

    @cached_property
    def test(self) -> HeldOut:
        return HeldOut.collect(self.splits.test, "test")

    def judge(self, folder: Path) -> Verdict:
        scores = (Scorer.from_folder(each).score_frame(self.test.frame) for each in (self.parent, folder))
        return judge_ranking(self.test.outcomes, *scores, self.settings.compress.budget_for("auc"))

    def folder_like(self, source: Path, name: str) -> Path:
        folder = self.workdir / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in (SCHEMA, SAMPLE):
            shutil.copyfile(source / file, folder / file)
        return folder

    def training_rows(self, source: Path) -> tuple[Schema, Shards]:
        schema = Schema.from_json((source / SCHEMA).read_bytes())
        folder = self.folder_like(source, "shards")
        return schema, Shards(
            self.splits.train, schema, folder, np.random.default_rng(self.settings.train.seed)
        )


def int8(arena: Arena, source: Entry) -> Entry:
    start = time.process_time()
    folder = arena.folder_like(source.folder, f"{source.folder.name}-int8")
    model = onnx.load(source.folder / MODEL)
    # The quantiser transposes weights in place, and then trips over their recorded shapes.
    del model.graph.value_info[:]
    quantize_dynamic(model, folder / MODEL, weight_type=QuantType.QInt8)
    return Entry(folder, arena.judge(folder), source.seconds + time.process_time() - start, source.setting)


def torch_pruning_rates(arena: Arena) -> Iterator[tuple[Entry, Entry]]:
    """Bisect for the boldest rate that passes, with and without int8. The peer may look at the test rows."""
    schema, shards = arena.training_rows(arena.parent)
    parent, sample, start = (
        load_network(arena.parent / WEIGHTS),
        read_sample(arena.parent),
        time.process_time(),
    )
    valid_ids = Encoder(schema).encode_frame(arena.valid.frame)[IDS]
    outcomes, usual = arena.valid.outcomes, Recipe()

    def validation_loss(network: Network) -> float:
        return log_loss(outcomes.labels, torch.from_numpy(network.predict(valid_ids)).sigmoid().numpy())

    low, high = -1, len(RATES)
    while high - low > 1:
        middle = (low + high) // 2
        pruned = _prune(copy.deepcopy(parent), RATES[middle], torch.from_numpy(sample[IDS]))
        recipes = (
            replace(usual, dense_rate=usual.dense_rate * pace, table_rate=usual.table_rate * pace,
                    forgetting_epochs=usual.forgetting_epochs / pace, patience=2)
            for pace in FINETUNE_PACES
        )  # fmt: skip
        tuned = [
            train_network(copy.deepcopy(pruned), schema, shards, arena.valid, arena.settings.train, recipe)
            for recipe in recipes
        ]
        folder = arena.folder_like(arena.parent, f"torch-pruning-{RATES[middle]}")
        export_onnx(Scores(min(tuned, key=validation_loss)), sample, folder / MODEL, output=SCORE)
        plain = Entry(folder, arena.judge(folder), time.process_time() - start, f"rate {RATES[middle]:.0%}")
        quantised = int8(arena, plain)
        yield plain, quantised
        low, high = (middle, high) if plain.gate.passed or quantised.gate.passed else (low, middle)


def _prune(parent: Network, rate: float, ids: torch.Tensor) -> Network:
    assert isinstance(parent, Parent)
    first = parent.mlp.linears[0]
    torch_pruning.pruner.MagnitudePruner(
        parent.mlp,
        torch.zeros(len(ids), first.in_features),
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=rate,
        ignored_layers=[parent.mlp.head],
        round_to=8,
    ).step()
    return parent


def from_scratch(arena: Arena, ours: Path) -> Entry:
    """Our model's shape, vocabulary and graph, trained on the labels with no parent, and left in float32."""
    start = time.process_time()
    schema, shards = arena.training_rows(ours)
    shape = load_network(ours / WEIGHTS).shape
    torch.manual_seed(arena.settings.train.seed)
    network = Compact(replace(shape, bits=32))
    with torch.no_grad():
        network.table.weight.normal_(0, 0.05).index_fill_(0, Layout.of(schema).padding_rows, 0)
    # With no normalisation to make the table's scale irrelevant, it needs a faster table and a weaker prior.
    recipe = Recipe(dense_decay=0.01, table_rate=0.03, prior_precision=10, forgetting_epochs=10)
    trained = train_network(network, schema, shards, arena.valid, arena.settings.train, recipe)
    folder = arena.folder_like(ours, "scratch")
    onnx.save(lower(trained), folder / MODEL)
    return Entry(folder, arena.judge(folder), time.process_time() - start, "float32")


def logistic_regression_auc(arena: Arena) -> float:
    """On the parent's one-hot features and the logarithm of each quantity, with C tuned on validation rows."""
    schema = Schema.from_json((arena.parent / SCHEMA).read_bytes())
    encoder, quantities = Encoder(schema), [field.column for field in schema.fields if field.kind == "bucket"]

    def matrix(frame: pl.DataFrame) -> scipy.sparse.csr_matrix:
        ids = encoder.encode_frame(frame)[IDS]
        starts = np.arange(0, ids.size + 1, ids.shape[1])
        ones = scipy.sparse.csr_matrix(
            (np.ones(ids.size), ids.ravel(), starts), (len(ids), schema.offsets[-1])
        )
        logs = [np.arcsinh(frame[name].fill_null(0).to_numpy())[:, None] / 2 for name in quantities]
        return scipy.sparse.hstack([ones, *logs], format="csr")

    train = arena.splits.train.collect()
    rows, valid = matrix(train), matrix(arena.valid.frame)
    models = [
        LogisticRegression(C=strength, solver="liblinear").fit(rows, train[LABEL])
        for strength in (0.01, 0.03, 0.1, 0.3, 1, 3)
    ]
    best = max(models, key=lambda model: auc(arena.valid.outcomes.labels, model.decision_function(valid)))
    return auc(arena.test.outcomes.labels, best.decision_function(matrix(arena.test.frame)))
