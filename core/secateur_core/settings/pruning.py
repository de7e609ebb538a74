"""Settings for pruning any PyTorch model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from secateur_core.settings.section import Section, Share

Criterion = Literal["magnitude", "gradient", "l1", "l2", "entropy", "combined"]
Method = Literal["structured", "unstructured", "rigl", "sr-ste"]

CRITERIA_FOR: dict[Method, tuple[Criterion, ...]] = {
    "structured": ("gradient", "magnitude", "l1", "l2", "entropy", "combined"),
    "unstructured": ("gradient", "magnitude", "combined"),
    "rigl": ("gradient", "magnitude", "combined"),
    "sr-ste": ("magnitude",),
}
"""The criteria that each method can use, with its default first."""


class PruneSettings(Section):
    method: Method | None = None
    criterion: Criterion | None = None
    pattern: Annotated[str, Field(pattern=r"^[1-9]\d?:[1-9]\d?$")] | None = None
    """N:M keeps N of every M neighbouring weights."""
    allocation: Literal["sensitivity", "equal", "global"] = "sensitivity"
    protect: tuple[str, ...] = ()
    limits: dict[str, Share] = Field(default_factory=dict)
    """The highest rate, by the name or pattern of a layer."""
    round_to: PositiveInt | None = None
    schedule: Literal["gradual", "one-shot"] = "gradual"
    recovery: Literal["distil", "finetune"] = "distil"
    epochs: NonNegativeFloat | None = None
    learning_rate: PositiveFloat | None = None
    checkpoint_seconds: NonNegativeFloat = 60

    @property
    def names_a_method(self) -> bool:
        """Whether these settings ask for the prune recipe. The others only say how it works."""
        return bool(self.method or self.criterion or self.pattern)

    @property
    def chosen_method(self) -> Method:
        return self.method or ("unstructured" if self.pattern else "structured")

    @property
    def chosen_criterion(self) -> Criterion:
        return self.criterion or CRITERIA_FOR[self.chosen_method][0]

    @property
    def block(self) -> tuple[int, int] | None:
        """N and M."""
        pattern = self.pattern or ("2:4" if self.method == "sr-ste" else None)
        if pattern is None:
            return None
        kept, size = map(int, pattern.split(":"))
        return kept, size

    @model_validator(mode="after")
    def _refuse_senseless_pairs(self) -> Self:
        method, criterion = self.chosen_method, self.chosen_criterion
        if criterion not in CRITERIA_FOR[method]:
            why = "ranks weights anew at each step" if method == "sr-ste" else "cuts weights, not whole units"
            raise ValueError(
                f"criterion {criterion!r} does not go with method {method!r}, which {why}. "
                f"Use {' or '.join(CRITERIA_FOR[method])}"
            )
        if self.pattern and method in ("structured", "rigl"):
            raise ValueError(
                f"pattern {self.pattern!r} does not go with method {method!r}. Use unstructured or sr-ste"
            )
        if self.block and self.block[0] >= self.block[1]:
            raise ValueError(f"pattern {self.pattern!r} cuts nothing: N:M keeps N weights of M, as in 2:4")
        if self.allocation == "global" and (method == "structured" or self.block):
            what = "an N:M pattern" if self.block else "method 'structured'"
            raise ValueError(
                f"allocation 'global' is one threshold over weights, and does not go with {what}"
            )
        if self.epochs == 0 and method in ("rigl", "sr-ste"):
            raise ValueError(f"method {method!r} moves its mask in training, and does not go with 0 epochs")
        return self
