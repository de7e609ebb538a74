"""Everything that the statistics keep of some labelled rows. Summaries add up."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.impressions import pairs_on
from secateur.labelling.labelled import ASSIGNED, LATENCY, REQUEST, REVISION, UNIT_HASH, score_column
from secateur.monitoring.comparison import Cell, smallest_hashes
from secateur.monitoring.tally import GROUPS, Tally
from secateur_core.errors import SecateurError
from secateur_core.features.conform import conform
from secateur_core.features.schema import FALLBACK, IDS, NUMBERS
from secateur_core.logs.splits import LABEL, WEIGHT

LATENCY_EDGES_MS = np.geomspace(0.01, 100_000, 141)
FEATURE_BINS = 32
_FEATURE_ROWS = 4_000

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Summary:
    tallies: dict[Cell, Tally] = field(default_factory=dict)
    units: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    """By the revision of the arms, and arm."""
    latencies: dict[str, np.ndarray] = field(default_factory=dict)
    """A histogram for each arm."""
    features: dict[tuple[str, str, bool], np.ndarray] = field(default_factory=dict)
    """A histogram by arm, feature, and whether it holds ids. Bin 0 is the parent's fallback row."""

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            _merge(self.tallies, other.tallies, operator.add),
            _merge(self.units, other.units, smallest_hashes),
            _merge(self.latencies, other.latencies, operator.add),
            _merge(self.features, other.features, operator.add),
        )

    def tally(self, arm: str, scorer: str | None = None, beside: str | None = None) -> Tally:
        wanted = (arm, scorer or arm, beside or arm)
        return Tally.total(tally for cell, tally in self.tallies.items() if cell[1:] == wanted)


def _merge(
    first: Mapping[Key, Value], second: Mapping[Key, Value], add: Callable[[Value, Value], Value]
) -> dict[Key, Value]:
    return {
        **first,
        **{key: add(first[key], value) if key in first else value for key, value in second.items()},
    }


def summarise(rows: pl.DataFrame, catalogue: Catalogue) -> Summary:
    summary = Summary()
    for (revision, arm), part in rows.group_by(REVISION, ASSIGNED):
        rollout = catalogue.revision(revision)
        hashes = part[UNIT_HASH].to_numpy()
        latencies = part[LATENCY].filter(part[REQUEST].is_first_distinct()).to_numpy() * 1000
        summary += Summary(
            _tallies(part, rollout.arms_revision, pairs_on(arm, rollout, catalogue)),
            {(rollout.arms_revision, arm): smallest_hashes(hashes)} if len(rollout.arms) > 1 else {},
            {
                arm: np.histogram(latencies.clip(*LATENCY_EDGES_MS[[0, -1]]), LATENCY_EDGES_MS)[0].astype(
                    float
                )
            },
            _feature_histograms(part, arm, catalogue),
        )
    return summary


def _tallies(rows: pl.DataFrame, arms_revision: int, pairs: list[tuple[str, str]]) -> dict[Cell, Tally]:
    def tally(part: pl.DataFrame, version: str) -> Tally:
        labels, scores, weights = (part[name].to_numpy() for name in (LABEL, score_column(version), WEIGHT))
        groups = (part[UNIT_HASH].to_numpy() % GROUPS).astype(np.intp)
        return Tally.of(labels, scores, weights.astype(np.float64), groups)

    tallies: dict[Cell, Tally] = {}
    for arm, other in pairs:
        both = rows.drop_nulls({score_column(arm), score_column(other)})
        if not both.is_empty():
            own = tallies.get(Cell(arms_revision, arm, arm, arm))
            ours = own if own and own.rows == both.height else tally(both, arm)
            tallies[Cell(arms_revision, arm, arm, other)] = ours
            if other != arm:
                tallies[Cell(arms_revision, arm, other, arm)] = tally(both, other)
    return tallies


def _feature_histograms(
    rows: pl.DataFrame, arm: str, catalogue: Catalogue
) -> dict[tuple[str, str, bool], np.ndarray]:
    """By the parent's encoder, which still reads the fields that were pruned."""
    sample = rows.gather_every(-(-rows.height // _FEATURE_ROWS))
    try:
        scorer = catalogue.scorer(catalogue.dense_version(arm))
    except SecateurError:
        return {}  # The catalogue has reported it, when it was to score these rows.
    inputs = scorer.encoder.encode_frame(conform(sample, scorer.schema.columns))
    histograms, slot, number = {}, 0, 0
    for feature, offset in zip(scorer.schema.fields, scorer.schema.offsets, strict=False):
        if feature.kind == "number":
            sizes = np.arcsinh(inputs[NUMBERS][:, number]).round().clip(-15, 15)
            bins, number = sizes.astype(np.intp) + 16, number + 1
        else:
            local, slot = inputs[IDS][:, slot] - offset, slot + feature.width
            bins = np.where(local == FALLBACK, 0, 1 + local % (FEATURE_BINS - 1))
        if feature.kind not in ("hour", "weekday"):
            counts = np.bincount(bins, minlength=FEATURE_BINS) * rows.height / sample.height
            histograms[arm, feature.name, feature.kind in ("id", "list")] = counts
    return histograms
