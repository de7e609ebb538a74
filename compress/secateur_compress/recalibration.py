"""A ranker whose click rate has moved, registered again with scores that fit it."""

import polars as pl
from scipy.special import logit

from secateur_compress.learning.calibration import fit_calibration
from secateur_compress.learning.rows import HeldOut
from secateur_compress.parents.built_in import jobs as ranking_jobs
from secateur_compress.parents.module import jobs as module_jobs
from secateur_compress.parents.module.storage import is_stored_module
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import REPORT, SAMPLE, SCHEMA, WEIGHTS, Manifest
from secateur_core.home.registry import Registry


def recalibrate(registry: Registry, manifest: Manifest, rows: pl.DataFrame) -> Manifest:
    """The order of its scores does not change."""
    outcomes = HeldOut.collect(rows.lazy(), "calibration").outcomes
    scores = Scorer.from_registry(registry, manifest.version).score_frame(rows)
    logits = logit(scores.astype(float).clip(1e-7, 1 - 1e-7))
    jobs = module_jobs if is_stored_module(registry.file(manifest, WEIGHTS)) else ranking_jobs
    with scratch_folder() as folder:
        registry.copy_files(manifest, (SCHEMA, SAMPLE, REPORT), folder)
        jobs.rescale(registry, manifest, folder, *fit_calibration(logits, outcomes.labels, outcomes.weights))
        note = f"{manifest.version}, recalibrated on {len(rows):,} rows."
        changes = {"parent": manifest.dense_version, "frontier": (), "notes": (note,)}
        return registry.register(manifest.model_copy(update=changes), folder)
