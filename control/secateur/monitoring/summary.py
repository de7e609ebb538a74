"""Everything that the statistics keep of some labelled rows. Summaries add up."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.impressions import compared_on
from secateur.labelling.labelled import (
    ASSIGNED,
    LATENCY,
    REQUEST,
    REVISION,
    UNIT_HASH,
    score_column,
    unrefreshed,
    up_to_date,
)
from secateur.labelling.unit_weights import unit_weights
from secateur.monitoring.comparison import Cell, smallest_hashes
from secateur.monitoring.tally import GROUPS, Tally
from secateur_core.errors import SecateurError
from secateur_core.features.conform import conform
from secateur_core.features.schema import FALLBACK, IDS, NUMBERS
from secateur_core.home.rollout import Rollout
from secateur_core.logs.splits import GROUP, UNIT, WEIGHT
from secateur_core.quality.outcomes import Outcomes

LATENCY_EDGES_MS = np.geomspace(0.01, 100_000, 141)
FEATURE_BINS = 32
_FEATURE_ROWS, _WATCHED_PARTS = 4_000, 4
_NAMED_UNITS, _NAMED_SHARE = 3, 0.02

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
    heavy_units: dict[str, float] = field(default_factory=dict)
    """The impressions of the busiest of the units whose weight was capped."""

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            _merge(self.tallies, other.tallies, operator.add),
            _merge(self.units, other.units, smallest_hashes),
            _merge(self.latencies, other.latencies, operator.add),
            _merge(self.features, other.features, operator.add),
            _merge(self.heavy_units, other.heavy_units, operator.add),
        )

    def tally(
        self,
        arm: str,
        scorer: str | None = None,
        beside: str | None = None,
        refreshes: Callable[[int], bool] = lambda _: True,
    ) -> Tally:
        wanted = (arm, scorer or arm, beside or arm)
        return Tally.total(
            tally for cell, tally in self.tallies.items() if cell.pair == wanted and refreshes(cell.refresh)
        )


def _merge(
    first: Mapping[Key, Value], second: Mapping[Key, Value], add: Callable[[Value, Value], Value]
) -> dict[Key, Value]:
    return {
        **first,
        **{key: add(first[key], value) if key in first else value for key, value in second.items()},
    }


def summarise(rows: pl.DataFrame, catalogue: Catalogue) -> Summary:
    factors = unit_weights(rows[UNIT_HASH].to_numpy())
    summary = Summary(heavy_units=_heavy_units(rows, factors))
    rows = rows.with_columns(pl.col(WEIGHT) * pl.Series(factors))
    for (revision, arm), part in rows.group_by(REVISION, ASSIGNED):
        rollout = catalogue.revision(revision)
        hashes = part[UNIT_HASH].to_numpy()
        latencies = part[LATENCY].filter(part[REQUEST].is_first_distinct()).to_numpy() * 1000
        summary += Summary(
            _tallies(part, arm, rollout, catalogue),
            {(rollout.arms_revision, arm): smallest_hashes(hashes)} if len(rollout.arms) > 1 else {},
            {
                arm: np.histogram(latencies.clip(*LATENCY_EDGES_MS[[0, -1]]), LATENCY_EDGES_MS)[0].astype(
                    float
                )
            },
            _feature_histograms(part, arm, catalogue),
        )
    return summary


def heavy_units(summaries: Sequence[Summary]) -> dict[str, float]:
    """The capped units with a large share of these periods' impressions, the largest first."""
    counts = sum((Counter(summary.heavy_units) for summary in summaries), Counter[str]())
    rows = sum(summary.tally(arm).rows for summary in summaries for arm in summary.latencies)
    return {
        unit: count / rows
        for unit, count in counts.most_common(_NAMED_UNITS)
        if count > _NAMED_SHARE * rows > 0
    }


def _heavy_units(rows: pl.DataFrame, factors: np.ndarray) -> dict[str, float]:
    capped = rows.filter(factors < 1)[UNIT].drop_nulls().value_counts()
    return dict(capped.top_k(_NAMED_UNITS, by="count").iter_rows())


def _outcomes(rows: pl.DataFrame, arm: str, catalogue: Catalogue) -> Outcomes:
    """By the arm's own metric. A request without a unit is one."""
    roles, metric = None, "auc"
    with suppress(SecateurError):
        roles, metric = catalogue.manifest(arm).roles, catalogue.manifest(arm).target.metric
    by_request = roles and roles.group and roles.group not in rows.columns
    rows = rows.with_columns(
        pl.col(UNIT_HASH).alias(UNIT), *[pl.col(REQUEST).alias(GROUP)] * bool(by_request)
    )
    return Outcomes.of(rows, roles, metric)


def _tallies(rows: pl.DataFrame, arm: str, rollout: Rollout, catalogue: Catalogue) -> dict[Cell, Tally]:
    outcomes = _outcomes(rows, arm, catalogue)
    groups, own_scores = (
        (rows[UNIT_HASH].to_numpy() % GROUPS).astype(np.intp),
        rows[score_column(arm)].to_numpy(),
    )
    tallies: dict[Cell, Tally] = {}
    for other in (*compared_on(arm, rollout, catalogue), unrefreshed(arm), up_to_date(arm)):
        scores = rows[score_column(other)].to_numpy() if score_column(other) in rows.columns else np.nan
        if (both := ~np.isnan(scores + own_scores)).any():
            cell = Cell(
                rollout.arms_revision, arm, other, arm, rollout.refresh_of(arm) * (other == unrefreshed(arm))
            )
            part = outcomes if both.all() else outcomes.part(both)
            tallies[cell] = Tally.of(part, np.asarray(scores)[both], groups[both])
            own = tallies[Cell(rollout.arms_revision, arm, arm, arm)]
            if own.rows != tallies[cell].rows:
                own = Tally.of(part, own_scores[both], groups[both])
            tallies[cell._replace(scorer=arm, beside=other)] = own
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
        if feature.kind not in ("hour", "weekday") and (feature.part or 0) < _WATCHED_PARTS:
            counts = np.bincount(bins, minlength=FEATURE_BINS) * rows.height / sample.height
            histograms[arm, feature.name, feature.kind in ("id", "list")] = counts
    return histograms
