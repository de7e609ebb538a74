"""Parents that cannot be stored: a column of logged scores, and a Python function.

The version keeps the parent's score for each of its rows, and a stand-in: a built-in ranker that was trained
on those scores. The stand-in answers wherever the parent cannot be asked, such as on live traffic.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secateur_compress.gate.exams import HeldOut
from secateur_compress.parents.built_in.parent import BuiltInParent, write_dense
from secateur_compress.parents.built_in.training import Regimen
from secateur_compress.parents.parent import MADE_UP_ID
from secateur_compress.parents.reading import LogFiles, as_probabilities
from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.log import write_parts
from secateur_core.logs.raw import raw_columns, raw_name
from secateur_core.logs.splits import LABEL, LOGGED, POSITION, SPLIT_NAMES, Splits
from secateur_core.settings import Settings

Function = Callable[[pl.DataFrame], Any]

# Scores carry none of the noise of clicks, so a rare id may be trusted far more.
_IMITATION = Regimen(
    prior_precision=30.0, hidden_uses=0.3, averaging_epochs=1.0, patience=2, most_slots=30_000_000
)
_CALL_ROWS = 65_536


class ScoredParent(BuiltInParent):
    servable = False
    function: Function | None = None
    """Only in the command or the call that named it."""

    def scores(self, rows: pl.DataFrame) -> np.ndarray:
        scores = np.full(len(rows), np.nan, np.float32)
        if LOGGED in rows.columns:
            scores[:] = rows[LOGGED].to_numpy()
        if self.function and MADE_UP_ID in rows.columns:
            asked = np.isnan(scores) & ~rows[MADE_UP_ID].to_numpy()
            if asked.any():
                advice = (
                    " Those rows mix values of different rows. If it cannot take such rows, log its scores"
                )
                scores[asked] = _ask(self.function, rows.filter(asked), advice + " and use --parent-column.")
        if (unknown := np.isnan(scores)).any():
            scores[unknown] = super().scores(rows.filter(unknown))
        return scores

    def known_features(self) -> None:
        return None

    def problem(self) -> None:
        return None

    def caveats(self, pruned: bool) -> tuple[str, ...]:
        what = f"the {self.description.origin} {self.description.source!r}"
        judged = (
            f"The gate compares with {what} itself"
            if LOGGED in self.splits.test.collect_schema()
            else f"These rows have no scores from {what}, so the gate compares with its stand-in"
        )
        return (
            f"Speed and size compare with the stand-in, a dense {self.network.shape.architecture}. {judged}.",
            *super().caveats(pruned),
        )


def column_parent(log: LogFiles, column: str, folder: Path) -> ScoredParent:
    name = log.table.find(column)
    if name in log.roles():
        raise InputError(
            f"The parent's scores cannot be in {name!r}, which is the label, time, unit or weight."
        )

    def logged(rows: pl.DataFrame) -> np.ndarray:
        scores = conform_series(rows[raw_name(name)].alias(name), Column(name, "quantity"))
        return as_probabilities(scores.to_numpy(), len(rows), f"The column {name!r} holds")

    splits = _with_scores(log.splits(dropped=[name], carried=log.types([name])), logged, log.workdir)
    return _with_stand_in(splits, log.settings, folder, "column", name)


def function_parent(log: LogFiles, function: Function, name: str, folder: Path) -> ScoredParent:
    label = log.table.find(log.settings.data.label or "")
    splits = log.splits(carried=log.types(each for each in log.table.names if each != label))
    splits = _with_scores(splits, lambda rows: _ask(function, rows), log.workdir)
    parent = _with_stand_in(splits, log.settings, folder, "function", name)
    parent.function = function
    return parent


def _ask(function: Function, rows: pl.DataFrame, advice: str = "") -> np.ndarray:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for a command's result.
            answer = function(raw_columns(rows))
    except (Exception, SystemExit) as error:
        cause = next(iter(str(error).strip().splitlines()), "")[:300].rstrip(".")
        raise InputError(
            f"The parent function failed on {len(rows):,} rows with {type(error).__name__}: {cause}.{advice}"
        ) from error
    return as_probabilities(answer, len(rows), "The parent function returned", advice)


def _with_scores(splits: Splits, score: Callable[[pl.DataFrame], np.ndarray], workdir: Path) -> Splits:
    frames = {}
    for name in SPLIT_NAMES:
        batches = getattr(splits, name).collect_batches(chunk_size=_CALL_ROWS)
        scored = (rows.with_columns(pl.Series(LOGGED, score(rows))) for rows in batches)
        frames[name] = pl.scan_parquet(write_parts(scored, workdir, f"The {name} split"), glob=False)
    return Splits(splits.columns, splits.roles, **frames)


def _with_stand_in(
    splits: Splits, settings: Settings, folder: Path, origin: str, source: str
) -> ScoredParent:
    if splits.valid.select(pl.col(LOGGED).n_unique()).collect().item() < 2:
        raise InputError(f"The parent {origin} {source!r} gives every validation row the same score.")
    say(f"A stand-in learns the scores of the {origin} {source!r}, to answer where that cannot be asked.")
    write_dense(
        splits.changed(
            lambda rows: rows.with_columns(pl.col(LOGGED).alias(LABEL)).drop(POSITION, strict=False)
        ),
        settings.train,
        _IMITATION,
        folder,
    )
    parent, test = ScoredParent(folder, splits), HeldOut.collect(splits.test, "test", splits.roles)
    reached = test.outcomes.estimate(parent.scorer.score_frame(test.frame)).value
    parent.describe(
        origin=origin,
        source=source,
        architecture=origin,
        seed=settings.train.seed,
        notes=(f"Its stand-in is a dense {settings.train.arch}, with a test AUC of {reached:.4f}.",),
    )
    return parent
