"""A built-in ranker as a parent."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from secateur_compress.gate.exams import HeldOut
from secateur_compress.learning.calibration import steadier_shift
from secateur_compress.learning.network import Encoded, Network, Scores
from secateur_compress.learning.positions import Bias, without_position_bias
from secateur_compress.learning.rows import Shards
from secateur_compress.learning.schemas import fit_schema
from secateur_compress.learning.weekdays import without_chance_weekdays
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.built_in.models import ARCHITECTURES, Dense
from secateur_compress.parents.built_in.training import Regimen, new_network, train_dense
from secateur_compress.parents.module.problem import Problem
from secateur_compress.parents.module.rankers import built_in_ranker, ranker_problem
from secateur_compress.parents.parent import Parent
from secateur_compress.pipeline.export import SAMPLE_ROWS, export_onnx, write_sample
from secateur_core.console import say
from secateur_core.features.encoder import Encoder, cut_lists
from secateur_core.features.schema import IDS, SCORE
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, SCHEMA, WEIGHTS
from secateur_core.logs.splits import Splits
from secateur_core.settings.compression import TrainSettings


class BuiltInParent(Parent):
    @cached_property
    def network(self) -> Dense:
        return Weights.read(self.folder / WEIGHTS).network(
            lambda shape: ARCHITECTURES[shape.architecture](shape)
        )

    def embeddings(self) -> Encoded:
        return Encoded(self.scorer.schema, self.network)

    def parameters(self) -> int:
        return self.network.size

    def problem(self) -> Problem | None:
        schema = self.scorer.schema
        return ranker_problem(built_in_ranker(self.network, schema), schema, self.splits)


def train_built_in(
    splits: Splits, settings: TrainSettings, folder: Path, regimen: Regimen | None = None
) -> BuiltInParent:
    bias = write_dense(splits, settings, regimen or Regimen(), folder)
    parent = BuiltInParent(folder, splits)
    parent.describe(architecture=settings.arch, seed=settings.seed, position_bias=bias)
    return parent


def write_dense(splits: Splits, settings: TrainSettings, regimen: Regimen, folder: Path) -> Bias:
    """Train a ranker, and write its graph, weights, schema and sample."""
    schema = fit_schema(splits.train, splits.columns)
    valid = HeldOut.collect(splits.valid, "validation", splits.roles)
    if regimen.doubts_weekdays:
        schema = without_chance_weekdays(schema, splits.train)
    ids = Encoder(schema).encode_frame(valid.frame)[IDS]
    for name, share in cut_lists(schema, valid.frame).items():
        say(f"  {share:.1%} of the lists in {name!r} are too long, and lose their oldest ids")

    def train(bias: Bias) -> tuple[Network, np.ndarray]:
        if bias:
            say(f"Training again, with {np.exp(bias[-1] - bias[0]):.0%} of the top's odds at the bottom")
        untrained = new_network(schema, shards.click_rate, settings)
        trained = train_dense(
            untrained, schema, shards, valid, settings, replace(regimen, position_bias=bias)
        )
        return trained, trained.predict(ids)

    with scratch_folder() as scratch:
        shards = Shards(splits.train, schema, scratch, np.random.default_rng(settings.seed))
        say(f"Training {settings.arch} on {shards.rows:,} rows, with {schema.offsets[-1]:,} table rows")
        network, bias = without_position_bias(train, valid.outcomes)
        if splits.roles.negative_rate:
            # Each non-click stands for many, which makes the validation rows' click rate a noisy one.
            network.recalibrate(1, steadier_shift(network.predict(ids), valid.outcomes, shards.click_rate))
    sample = {IDS: ids[:SAMPLE_ROWS]}
    export_onnx(Scores(network), sample, folder / MODEL, output=SCORE)
    Weights.of(network).write(folder / WEIGHTS)
    write_sample(sample, folder)
    (folder / SCHEMA).write_bytes(schema.to_json())
    return bias
