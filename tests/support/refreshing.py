"""A check that any kind of ranker can be refreshed."""

import numpy as np
import polars as pl
import pytest

from secateur.upkeep.refresh.job import refresh_now
from secateur.upkeep.training_rows import ingest
from secateur_core.features.scorer import Scorer
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.logs.splits import LABEL, TIME, UNIT, WEIGHT
from secateur_core.quality.metrics import auc
from secateur_core.settings.loop import DAY, LoopSettings


def assert_follows_a_fall_in_clicks(registry, version, rows):
    """`rows` come again over the next week, with half of their clicks."""
    RolloutLog(registry).change(lambda current: split(current, {version: 100}, ""))
    columns = registry.schema(registry.manifest(version)).columns
    random, start = np.random.default_rng(int(version[1:])), registry.manifest(version).created
    rows = rows.select(*(column.name for column in columns), LABEL, WEIGHT, UNIT).with_columns(
        pl.col(LABEL) * pl.Series(random.integers(2, size=len(rows)), dtype=pl.Int8),
        pl.Series(TIME, start + DAY * random.uniform(1, 8, len(rows))),
    )
    ingest(registry, rows.lazy())
    number = refresh_now(registry, LoopSettings()).number
    own, refreshed = (Scorer.from_registry(registry, version, refresh=each) for each in (0, number))
    labels, scores = rows[LABEL].to_numpy(), refreshed.score_frame(rows)
    assert scores.mean() == pytest.approx(labels.mean(), rel=0.2)
    assert auc(labels, scores) > auc(labels, own.score_frame(rows)) - 0.005
    np.testing.assert_allclose(refreshed.score_rows(rows.head(20).to_dicts()), scores[:20], atol=1e-6)
