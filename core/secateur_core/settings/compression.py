"""Settings for training a parent and for searching its compressed forms."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from secateur_core.home.manifest import Target
from secateur_core.settings.section import Section, Share

Architecture = Literal["deepfm", "dcnv2", "dlrm"]
Goal = Literal["speed", "size", "balanced"]

LOG_LOSS_LIMIT = 0.01
"""The relative rise in log loss that the gate and a rollout allow, whatever the budget for AUC."""


def metric_named(text: object) -> str:
    if not re.fullmatch(r"auc|gauc|ndcg@[1-9][0-9]{0,3}", name := str(text).strip().lower()):
        raise ValueError("the metric is auc, gauc or ndcg@K, such as ndcg@10")
    return name


class TrainSettings(Section):
    arch: Architecture = "deepfm"
    seed: NonNegativeInt = 0
    device: str = "auto"
    dimension: PositiveInt = 10
    hidden: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (400, 400, 400)
    max_epochs: PositiveInt = 40


class CompressSettings(Section):
    budget: Annotated[Share, Field(gt=0, lt=0.5)] | None = None
    """The relative loss that the gate allows. Unset, it is 0.1% for a ranker or AUC, and otherwise 1%."""
    metric: Annotated[str, BeforeValidator(metric_named)] | None = None
    """What a ranker is judged by. Unset, it is AUC, and in a re-prune the incumbent's metric."""
    slice: tuple[str, ...] = ()
    """Columns in each of whose values a ranker is judged too."""
    recipe: Literal["compact", "prune"] | None = None
    """Unset, a ranker gets `compact`, unless a method, a criterion or a pattern asks for `prune`."""
    teachers: Annotated[int, Field(ge=0, le=8)] = 2
    """How many built-in rankers are trained to teach a ranker's child beside its parent."""
    goal: Goal = "balanced"
    rate: Annotated[Share, Field(lt=1)] | None = None
    """A fixed rate, in place of the search."""
    latency_ms: PositiveFloat | None = None
    """Take the mildest model that is this fast, in place of the boldest that the budget allows."""
    keep: tuple[str, ...] = ()
    """Columns that the compact recipe never drops; `*` for all."""
    trials: PositiveInt = 6
    effort: PositiveFloat = 1.0
    """Scales the time spent on recovery."""
    cluster: str | None = None

    @property
    def target(self) -> Target:
        return Target(metric=self.metric or "auc", slices=self.slice)

    def budget_for(self, metric: str) -> float:
        return self.budget or (0.001 if metric == "auc" else 0.01)
