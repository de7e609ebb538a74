"""Turns matured requests and their feedback into labelled, scored rows."""

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.labelled import (
    ANSWERED,
    ASSIGNED,
    LATENCY,
    REQUEST,
    REVISION,
    ROW,
    UNIT_HASH,
    hash_units,
    score_column,
    unrefreshed,
    up_to_date,
)
from secateur_core.features.conform import conform
from secateur_core.home.rollout import Rollout
from secateur_core.journal.reader import ValuesOf, every_row, scored_rows
from secateur_core.logs.splits import LABEL, POSITION, TIME, UNIT, WEIGHT

_AGREEMENT_ROWS = 2_000


def unit_of(requests: pl.DataFrame) -> pl.Series:
    return requests["unit"].fill_null(requests["request_id"])


def label_rows(
    known: pl.DataFrame, features: pl.DataFrame, rollout: Rollout, catalogue: Catalogue
) -> pl.DataFrame:
    """The impressions of one revision, from what `scored_rows` gives for the picks of a join."""
    # A request for one row says nothing of where the client put it.
    placed = pl.when(pl.col("position") >= 0, pl.col("rows") > 1).then("position")
    about = {
        LABEL: known["clicked"].cast(pl.Int8),
        WEIGHT: (1 / known["probability"]).cast(pl.Float32),
        UNIT: known["unit"],
        TIME: known["time"],
        POSITION: known.select(placed).to_series(),
        REQUEST: known["request_id"],
        ROW: known["row"].cast(pl.Int32),
        UNIT_HASH: hash_units(unit_of(known)),
        REVISION: known["revision"].cast(pl.Int32),
        ASSIGNED: known["assigned"],
        ANSWERED: known["version"],
        LATENCY: known["latency"].cast(pl.Float32),
    }
    scores = {
        version: _scores(version, rollout.refresh_of(version), arms, known, features, catalogue)
        for version, arms in _arms_by_scorer(known, rollout, catalogue).items()
    }
    for arm in rollout.shares:
        scores |= _yardsticks(
            arm, rollout, scores[arm], (known["assigned"] == arm).to_numpy(), features, catalogue
        )
    columns = {score_column(name): pl.Series(values, nan_to_null=True) for name, values in scores.items()}
    return features.with_columns(**about, **columns)


def compared_on(arm: str, rollout: Rollout, catalogue: Catalogue) -> list[str]:
    """The versions that score an arm's rows, its own first. Only those with its refresh are a fair match."""
    others = rollout.rivals if arm == rollout.incumbent else (rollout.incumbent,)
    versions = dict.fromkeys((arm, catalogue.dense_version(arm), *others))
    return [version for version in versions if rollout.refresh_of(version) == rollout.refresh_of(arm)]


def _arms_by_scorer(known: pl.DataFrame, rollout: Rollout, catalogue: Catalogue) -> dict[str, list[str]]:
    arms: dict[str, list[str]] = {}
    # The rows have other arms than the rollout only if that stands in for a lost revision.
    for arm in dict.fromkeys([*rollout.shares, *known["assigned"].unique().sort()]):
        for scorer in compared_on(arm, rollout, catalogue):
            arms.setdefault(scorer, []).append(arm)
    return arms


def _scores(
    version: str,
    refresh: int,
    arms: list[str],
    known: pl.DataFrame,
    features: pl.DataFrame,
    catalogue: Catalogue,
) -> np.ndarray:
    """What the version answered where it did, and what it would have answered on the arms' other rows."""
    answered = (known["version"] == version).to_numpy()
    scores = np.where(answered, known["score"].to_numpy(), np.float32("nan"))
    missing = known["assigned"].is_in(arms).to_numpy() & ~answered
    if (
        missing.any()
        and (computed := catalogue.score(version, features.filter(missing), refresh)) is not None
    ):
        scores[missing] = computed
    return scores


def _yardsticks(
    arm: str,
    rollout: Rollout,
    served: np.ndarray,
    in_arm: np.ndarray,
    features: pl.DataFrame,
    catalogue: Catalogue,
) -> dict[str, np.ndarray]:
    """On the arm's rows: its version's scores without the refresh, and with all that is learnt by now."""
    rows, found = features.filter(in_arm), {}
    own = catalogue.score(arm, rows) if rollout.refresh_of(arm) and rows.height else served[in_arm]
    if own is None or not rows.height or np.isnan(own).any():
        return {}
    if rollout.refresh_of(arm):
        found[unrefreshed(arm)] = own
    if pupil := catalogue.learners.get(arm):
        found[up_to_date(arm)] = pupil.learner.up_to_date(conform(rows, catalogue.schema(arm).columns), own)
    spread = {name: np.full(len(in_arm), np.nan, np.float32) for name in found}
    for name, scores in found.items():
        spread[name][in_arm] = scores
    return spread


def top_k_agreement(
    requests: pl.DataFrame,
    version: str,
    rollout: Rollout,
    catalogue: Catalogue,
    values_of: ValuesOf,
) -> float | None:
    """Of the k rows that the version ranked highest, the share that its parent also would have.

    k is the request's `impressions`. Every row of a request has to be scored for this, so it takes a sample.
    """
    chosen = requests.filter(
        pl.col("version") == version, pl.col("impressions").is_between(1, pl.col("rows") - 1)
    )
    chosen = chosen.filter(pl.col("rows").cum_sum() - pl.col("rows") < _AGREEMENT_ROWS)
    if chosen.is_empty():
        return None
    known, features = scored_rows(chosen, every_row(chosen), catalogue.schema(version).columns, values_of)
    parent = catalogue.dense_version(version)
    dense = catalogue.score(parent, features, rollout.refresh_of(parent))
    if dense is None:
        return None
    ours, theirs = (
        pl.col(name).rank("ordinal", descending=True).over("request") <= pl.col("impressions")
        for name in ("score", "dense")
    )
    return float(known.with_columns(dense=dense).select((ours & theirs).sum() / ours.sum()).item())
