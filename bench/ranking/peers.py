"""What a team would do without Secateur, and a control without any teacher."""

import copy
import shutil
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import onnx
import polars as pl
import scipy.sparse
import torch
import torch_pruning
from onnxruntime.quantization import QuantType, quantize_dynamic
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from secateur_compress.gate.exams import HeldOut
from secateur_compress.gate.verdicts import judge_ranking
from secateur_compress.learning.network import Layout, Network, Scores
from secateur_compress.learning.rows import Shards
from secateur_compress.parents.built_in.first_order import one_hot
from secateur_compress.parents.built_in.models import Dense
from secateur_compress.parents.built_in.training import Regimen, train_network
from secateur_compress.pipeline.export import export_onnx
from secateur_compress.pipeline.latency import read_sample
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.lowering import lower
from secateur_compress.saving import load
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS, SCORE, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, WEIGHTS, Verdict
from secateur_core.logs.splits import LABEL, Splits
from secateur_core.quality.metrics import auc
from secateur_core.settings import Settings

RATES = (0.98, 0.96, 0.92, 0.88, 0.84, 0.8, 0.76, 0.68, 0.6, 0.5, 0.3)
FINETUNES = ((0.01, 1), (0.1, 3), (0.7, 16))
"""A share of the parent's learning rates, and the most epochs. Validation rows choose one for each rate."""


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
    start = time.perf_counter()
    folder = arena.folder_like(source.folder, f"{source.folder.name}-int8")
    model = onnx.load(source.folder / MODEL)
    # The quantiser transposes weights in place, and then trips over their recorded shapes.
    del model.graph.value_info[:]
    quantize_dynamic(model, folder / MODEL, weight_type=QuantType.QInt8)
    return Entry(folder, arena.judge(folder), source.seconds + time.perf_counter() - start, source.setting)


def torch_pruning_boldest(arena: Arena) -> tuple[Entry, Entry]:
    """The boldest rate that passes, without and with int8. Unlike us, the peer may try until one does."""
    schema, shards = arena.training_rows(arena.parent)
    parent, sample = load(None, arena.parent / WEIGHTS), read_sample(arena.parent)
    valid_ids, budget = (
        Encoder(schema).encode_frame(arena.valid.frame)[IDS],
        arena.settings.compress.budget_for("auc"),
    )
    parent_scores, usual, start = expit(parent.predict(valid_ids)), Regimen(), time.perf_counter()

    def finetune(pruned: Network, pace: float, epochs: int) -> Network:
        regimen = replace(
            usual,
            dense_rate=usual.dense_rate * pace,
            table_rate=usual.table_rate * pace,
            round_rows=shards.rows // 2,
            patience=3,
        )
        settings = arena.settings.train.model_copy(update={"max_epochs": epochs})
        return train_network(copy.deepcopy(pruned), schema, shards, arena.valid, settings, regimen)

    def shortfall(network: Network) -> tuple[bool, float]:
        verdict = judge_ranking(
            arena.valid.outcomes, parent_scores, expit(network.predict(valid_ids)), budget
        )
        return not verdict.passed, verdict.upper_bound

    found: list[Entry] = []
    for rate in RATES:
        pruned = _prune(copy.deepcopy(parent), rate, torch.from_numpy(sample[IDS]))
        tuned = min((finetune(pruned, *each) for each in FINETUNES), key=shortfall)
        folder = arena.folder_like(arena.parent, f"torch-pruning-{rate}")
        export_onnx(Scores(tuned), sample, folder / MODEL, output=SCORE)
        plain = Entry(folder, arena.judge(folder), time.perf_counter() - start, f"rate {rate:.0%}")
        latest = [plain, int8(arena, plain)]
        found = [old if old.gate.passed else new for old, new in zip(found or latest, latest, strict=True)]
        if all(entry.gate.passed for entry in found):
            break
    return found[0], found[1]


def _prune(parent: Network, rate: float, ids: torch.Tensor) -> Network:
    assert isinstance(parent, Dense)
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
    start = time.perf_counter()
    schema, shards = arena.training_rows(ours)
    shape = load(None, ours / WEIGHTS).shape
    torch.manual_seed(arena.settings.train.seed)
    network = Compact(replace(shape, bits=32))
    with torch.no_grad():
        network.table.weight.normal_(0, 0.05).index_fill_(0, Layout.of(schema).padding_rows, 0)
    # With no normalisation to make the table's scale irrelevant, it needs more rate and less prior.
    regimen = Regimen(dense_decay=0.01, table_rate=0.03, prior_precision=10)
    trained = train_network(network, schema, shards, arena.valid, arena.settings.train, regimen)
    folder = arena.folder_like(ours, "scratch")
    onnx.save(lower(trained), folder / MODEL)
    return Entry(folder, arena.judge(folder), time.perf_counter() - start, "float32")


def logistic_regression_auc(arena: Arena) -> float:
    """On every id of the training rows, the parent's buckets and each quantity's logarithm, with C tuned."""
    schema, train = Schema.from_json((arena.parent / SCHEMA).read_bytes()), arena.splits.train.collect()
    fields = (
        msgspec.structs.replace(field, vocabulary=tuple(train[field.column].unique()))
        if field.kind == "id"
        else field
        for field in schema.fields
    )
    schema = Schema(schema.columns, tuple(fields))
    encoder, quantities = Encoder(schema), [field.column for field in schema.fields if field.kind == "bucket"]

    def matrix(frame: pl.DataFrame) -> scipy.sparse.csr_matrix:
        ones = one_hot(encoder.encode_frame(frame)[IDS], schema.offsets[-1])
        logs = [np.arcsinh(frame[name].fill_null(0).to_numpy())[:, None] / 2 for name in quantities]
        return scipy.sparse.hstack([ones, *logs], format="csr")

    rows, valid = matrix(train), matrix(arena.valid.frame)
    models = [
        LogisticRegression(C=strength, solver="liblinear").fit(rows, train[LABEL])
        for strength in (0.01, 0.03, 0.1, 0.3, 1, 3)
    ]
    best = max(models, key=lambda model: auc(arena.valid.outcomes.labels, model.decision_function(valid)))
    return auc(arena.test.outcomes.labels, best.decision_function(matrix(arena.test.frame)))
