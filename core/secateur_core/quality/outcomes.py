"""What happened to some labelled rows, and how scores on them are judged, in the gate and the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import expit

from secateur_core.errors import InputError
from secateur_core.home.manifest import Roles
from secateur_core.logs.splits import GROUP, LABEL, POSITION, UNIT, WEIGHT, codes_of
from secateur_core.quality import grouped
from secateur_core.quality.metrics import Estimate, auc_estimate, logits_of, row_log_losses

_LEVELLING_STEPS = 4


def metric_title(name: str) -> str:
    return name.upper() if name in ("auc", "gauc") or name.startswith("ndcg@") else name.replace("_", " ")


def numbered(codes: np.ndarray) -> np.ndarray:
    """From 0, without gaps."""
    return np.unique(codes, return_inverse=True)[1]


@dataclass(frozen=True)
class Outcomes:
    labels: np.ndarray
    weights: np.ndarray | None = None
    units: np.ndarray | None = None
    """Rows with the same code are not independent."""
    metric: str = "auc"
    groups: np.ndarray | None = None
    """Rows with the same code were ranked together."""
    positions: np.ndarray | None = None
    """With these, no score is rewarded for telling where a row was shown."""
    suspects: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each column by which rows may cluster, its values as small numbers."""
    slices: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The rows of each."""

    @staticmethod
    def of(rows: pl.DataFrame, roles: Roles | None = None, metric: str = "auc") -> "Outcomes":
        group = roles.group if roles and roles.group != roles.unit else None
        groups = rows[UNIT if group is None else GROUP if GROUP in rows.columns else group]
        has_positions = bool(roles and roles.position) and POSITION in rows.columns
        return Outcomes(
            labels=rows[LABEL].to_numpy(),
            weights=rows[WEIGHT].to_numpy(),
            units=codes_of(rows[UNIT]) if rows[UNIT].count() else None,
            metric=metric,
            groups=codes_of(groups) if groups.count() else None,
            positions=rows[POSITION].fill_null(-1).to_numpy() if has_positions else None,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def part(self, rows: np.ndarray | slice) -> "Outcomes":
        """Without slices."""
        weights, units, groups, positions = (
            None if each is None else each[rows]
            for each in (self.weights, self.units, self.groups, self.positions)
        )
        suspects = {name: codes[rows] for name, codes in self.suspects.items()}
        return Outcomes(self.labels[rows], weights, units, self.metric, groups, positions, suspects)

    @cached_property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights.astype(np.float64)

    @cached_property
    def group_numbers(self) -> np.ndarray:
        return np.arange(len(self)) if self.groups is None else numbered(self.groups)

    @cached_property
    def _strata(self) -> np.ndarray | None:
        return None if self.positions is None else numbered(self.positions)

    def estimate(self, scores: np.ndarray, metric: str | None = None) -> Estimate:
        name, _, k = (metric or self.metric).partition("@")
        columns = self.labels, scores, self.row_weights
        if name == "gauc":
            return grouped.group_auc(*columns, self.group_numbers)
        if name == "ndcg":
            return grouped.ndcg(*columns, self.group_numbers, int(k))
        return (
            auc_estimate(*columns) if self._strata is None else grouped.stratified_auc(*columns, self._strata)
        )

    def require_groups(self) -> None:
        title = metric_title(self.metric)
        if self.metric != "auc" and self.groups is None:
            raise InputError(
                f"{title} compares the rows of a group. Name that column with --group or --unit."
            )
        if not self.estimate(self.labels).value > 0:
            what = "position" if self.metric == "auc" else "group"
            raise InputError(
                f"{title} needs a {what} with both a click and a non-click among the held-out rows."
            )

    def log_losses(self, scores: np.ndarray) -> np.ndarray:
        """For each row. What its position adds to the scores' general level is fitted, and granted."""
        if self._strata is not None:
            logits = logits_of(scores)
            scores = expit(
                logits + self._shifts(logits, self._strata) - self._shifts(logits, 0 * self._strata)
            )
        return row_log_losses(self.labels, scores)

    def _shifts(self, logits: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """By Newton's method, with a prior that keeps those of small strata small."""
        shifts, weights = np.zeros(strata.max(initial=0) + 1), self.row_weights / self.row_weights.mean()
        for _ in range(_LEVELLING_STEPS):
            chances = expit(logits + shifts[strata])
            slopes = np.bincount(strata, weights * (self.labels - chances)) - shifts
            shifts += (slopes / (np.bincount(strata, weights * chances * (1 - chances)) + 1)).clip(-1, 1)
        return shifts[strata]
