"""What a recipe may ask of any parent. Each kind of parent answers in its own way."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import polars as pl

from secateur_compress.gate.exams import HeldOut
from secateur_compress.gate.verdicts import chance_fault, figures_of
from secateur_compress.learning.cores import by_slices
from secateur_compress.learning.network import Encoded
from secateur_compress.pipeline.latency import measure
from secateur_core.features.schema import Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, Description, Target, TrainedOn
from secateur_core.logs.raw import without_raw
from secateur_core.logs.splits import TIME, Splits
from secateur_core.quality.outcomes import Outcomes

if TYPE_CHECKING:
    from secateur_compress.parents.module.problem import Problem
    from secateur_compress.parents.module.student import Interface

MADE_UP_ID = "__made_up_id__"
"""True in the mixed rows that hold an invented unseen value, which no row of the log ever had."""


class Parent:
    """A dense version's files in `folder`, with the rows that it is to be compressed on.

    Only a model that takes tensors has no `splits`.
    """

    description: Description
    servable = True
    """Whether its own graph can be served, and so be the safest point of a search."""

    def __init__(self, folder: Path, splits: Splits | None) -> None:
        self.folder, self._splits = folder, splits

    @property
    def is_ranker(self) -> bool:
        return self._splits is not None

    @property
    def splits(self) -> Splits:
        assert self._splits is not None
        return self._splits

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.from_folder(self.folder)

    def scores(self, rows: pl.DataFrame) -> np.ndarray:
        """A probability for each row, or NaN for a made-up one on which the parent has no opinion."""
        return by_slices(self.scorer.score_frame, rows)

    @cached_property
    def _held_out(self) -> dict[str, tuple[HeldOut, np.ndarray]]:
        named = {"validation": self.splits.valid, "test": self.splits.test}
        held = {name: HeldOut.collect(rows, name, self.splits.roles) for name, rows in named.items()}
        return {name: (each, self.scores(each.frame)) for name, each in held.items()}

    def exams(self, target: Target) -> list[tuple[HeldOut, np.ndarray]]:
        """The validation and the test rows as the gate takes them, each with the parent's scores."""
        return [
            (held.for_the_gate(self.splits, target, self.scorer.encoder), scores)
            for held, scores in self._held_out.values()
        ]

    @cached_property
    def chance_fault(self) -> str | None:
        """Why a ranker is not worth serving, if it is not."""
        if not self.is_ranker:
            return None
        held, scores = zip(*self._held_out.values(), strict=True)
        rows = pl.concat(each.frame for each in held)
        return chance_fault(Outcomes.of(rows, self.splits.roles), np.concatenate(scores))

    def known_features(self) -> Schema | None:
        """The ids and buckets that the parent tells apart, if it says."""
        return self.scorer.schema

    def embeddings(self) -> Encoded | None:
        """A network whose table a child may start from."""
        return None

    def parameters(self) -> int:
        graph = onnx.load(self.folder / MODEL).graph
        stored = sum(int(np.prod(tensor.dims)) for tensor in graph.initializer)
        return max(stored + sum(len(each.floats) for node in graph.node for each in node.attribute), 1)

    def problem(self) -> "Problem | None":
        """The parent as a PyTorch module that can be cut in place, if it is one."""
        return None

    def interface(self) -> "Interface | None":
        """How the user's own code calls the parent, so that it can call a child in the same way."""
        return None

    def caveats(self, pruned: bool) -> tuple[str, ...]:
        """What a reader of a search's figures has to know. `pruned` says whether it certified a child."""
        if pruned or self.description.origin in ("built-in", "module"):
            return ()
        return (
            "No child can match a parent on rows that the parent trained on. If it has seen the validation "
            "and test rows, give rows that it has not, with --valid and --test.",
        )

    def describe(self, **facts: object) -> None:
        """Measure a new ranker, and store its rows with it. `facts` are the rest of its description."""
        self.splits.changed(without_raw).write(self.folder)
        test, scores = self._held_out["test"]
        figures = figures_of(test.outcomes, scores)
        del figures["mean_score"]
        measured = {
            "kind": "ranker",
            "roles": self.splits.roles,
            "trained_on": trained_on(self.splits),
            "test": figures,
            "figures": measure(self.folder),
        }
        self.description = Description.model_validate(measured | facts)
        if self.chance_fault:
            self.description = self.description.model_copy(
                update={"notes": (self.chance_fault, *self.description.notes)}
            )


def trained_on(splits: Splits, ancestor: Description | None = None) -> TrainedOn:
    rows, until = splits.train.select(pl.len(), pl.col(TIME).max()).collect(engine="streaming").row(0)
    times = until, ancestor.trained_on.until if ancestor else None
    return TrainedOn(rows=rows, until=max((time for time in times if time is not None), default=None))
