"""Train or compress a built-in ranker, and register the result. No rollout is touched."""

import hashlib
from pathlib import Path

import numpy as np
import onnx
import polars as pl

from secateur_compress.learning.network import Network, Scores
from secateur_compress.learning.rows import HeldOut, Shards
from secateur_compress.learning.weights import load_network, save_network
from secateur_compress.parents.built_in.features import fit_schema
from secateur_compress.parents.built_in.models import Parent
from secateur_compress.parents.built_in.training import train_dense
from secateur_compress.pipeline import stages as pipeline
from secateur_compress.pipeline.export import SAMPLE_ROWS, export_onnx, write_sample
from secateur_compress.pipeline.latency import measure
from secateur_compress.recipes.compact.lowering import lower
from secateur_compress.recipes.compact.subject import RankerSubject
from secateur_core.console import say
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS, SCORE
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, WEIGHTS, Description, Manifest, TrainedOn
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import TIME, Splits
from secateur_core.quality.metrics import auc, log_loss
from secateur_core.settings import Settings


def load_parent(registry: Registry, manifest: Manifest) -> Network:
    """A version's module, which maps `ids` to logits."""
    return load_network(registry.file(manifest, WEIGHTS))


def train_parent(registry: Registry, splits: Splits, settings: Settings) -> Manifest:
    schema = fit_schema(splits.train, splits.columns)
    valid, test = HeldOut.collect(splits.valid, "validation"), HeldOut.collect(splits.test, "test")
    sample_ids = Encoder(schema).encode_frame(valid.frame.head(SAMPLE_ROWS))[IDS]
    with scratch_folder() as scratch, scratch_folder() as folder:
        shards = Shards(splits.train, schema, scratch, np.random.default_rng(settings.train.seed))
        say(f"Training {settings.train.arch} on {shards.rows:,} rows, with {schema.offsets[-1]:,} table rows")
        network = train_dense(schema, shards, valid, settings.train)

        export_onnx(Scores(network), {IDS: sample_ids}, folder / MODEL, output=SCORE)
        save_network(network, folder / WEIGHTS)
        write_sample({IDS: sample_ids}, folder)
        (folder / SCHEMA).write_bytes(schema.to_json())
        splits.write(folder)
        scores, outcomes = Scorer.from_folder(folder).score_frame(test.frame), test.outcomes
        description = Description(
            kind="ranker",
            architecture=settings.train.arch,
            roles=splits.roles,
            trained_on=trained_on(splits),
            seed=settings.train.seed,
            test={
                "auc": auc(outcomes.labels, scores, outcomes.weights),
                "log_loss": log_loss(outcomes.labels, scores, outcomes.weights),
            },
            figures=measure(folder),
        )
        return registry.register(description, folder)


def compress_parent(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    *,
    splits: Splits | None = None,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Manifest:
    """Search and gate on `splits`, or on the rows stored with the parent."""
    network = load_parent(registry, parent)
    assert isinstance(network, Parent)
    splits = splits or registry.splits(parent)
    valid, test = HeldOut.collect(splits.valid, "validation"), HeldOut.collect(splits.test, "test")
    with scratch_folder() as folder:
        registry.copy_files(parent, (MODEL, SCHEMA, SAMPLE), folder)
        shards = Shards(
            splits.train, registry.schema(parent), folder, np.random.default_rng(settings.train.seed)
        )
        identity = parent.files[WEIGHTS], settings.train, valid.frame.hash_rows().sum(), shards.counts.sum()
        fingerprint = hashlib.sha256(repr((*identity, start_rate, max_rate)).encode()).hexdigest()
        subject = RankerSubject(network, folder, shards, valid, test, settings, fingerprint)
        with pipeline.resumable(registry.store.scratch, subject, settings.compress) as workdir:
            outcome = pipeline.run(subject, settings.compress, workdir, start_rate, max_rate)
            return pipeline.register(registry, parent, outcome, trained_on=trained_on(splits, parent))


def rescale(registry: Registry, manifest: Manifest, folder: Path, slope: float, shift: float) -> None:
    """Write a version's graph and weights, with one more line applied to its logits."""
    network = load_parent(registry, manifest)
    network.recalibrate(slope, shift)
    onnx.save(lower(network), folder / MODEL)
    save_network(network, folder / WEIGHTS)


def trained_on(splits: Splits, ancestor: Manifest | None = None) -> TrainedOn:
    rows, until = splits.train.select(pl.len(), pl.col(TIME).max()).collect(engine="streaming").row(0)
    times = until, ancestor.trained_on.until if ancestor else None
    return TrainedOn(rows=rows, until=max((time for time in times if time is not None), default=None))
