"""The manifest: what a version is, where it came from and what was measured on it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT = 2

Origin = Literal["built-in", "module", "onnx", "function", "column"]
Recipe = Literal["compact", "prune"]

MODEL, SCHEMA, WEIGHTS, SAMPLE, REPORT, MANIFEST = (
    "model.onnx",
    "schema.json",
    "weights.safetensors",
    "sample.npz",
    "report.html",
    "manifest.json",
)
VERSION_FILES = (MODEL, SCHEMA, WEIGHTS, SAMPLE)
"""Those that make up the model itself."""


class Record(BaseModel):
    """A stored value."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Roles(Record):
    """The columns of the user's log that say something about a row, by their names there."""

    label: str
    time: str | None = None
    unit: str | None = None
    weight: str | None = None
    position: str | None = None
    group: str | None = None
    negative_rate: float | None = None
    """No column: the share of its non-clicks that the log kept."""

    @property
    def columns(self) -> dict[str, str]:
        """By role, those that it has."""
        return {role: name for role, name in self if isinstance(name, str)}


class Target(Record):
    """What a ranker is judged by, in the gate and in the loop."""

    metric: str = "auc"
    slices: tuple[str, ...] = ()


class SliceLoss(Record):
    name: str
    rows: int
    clicks: int
    loss: float | None
    lower_bound: float | None
    """It allows for the number of slices. None for one with too few clicks to be tested."""
    failed: bool


class TrainedOn(Record):
    rows: int
    until: float | None = None
    """The time of the newest row that this version or an ancestor trained on."""


class Verdict(Record):
    """A candidate against its parent on the same rows. Losses are relative: 1 − candidate / parent."""

    passed: bool
    loss: float
    upper_bound: float
    budget: float
    rows: int
    metric: str
    parent: dict[str, float]
    candidate: dict[str, float]
    reason: str
    events: int | None = None
    """How many clicks, or groups with one, the bound rests on, if they are too few to certify anything."""
    clustered_by: str | None = None
    """The column whose values were taken as the independent draws, if the gate had to find one."""
    slices: tuple[SliceLoss, ...] = ()
    top_pick_changes: float | None = None
    """The share of the groups in which the candidate puts another row first."""


class Figures(Record):
    """Measured on the exported file, interleaved with the parent's plain export."""

    onnx_bytes: int
    vocabulary_bytes: int = 0
    latency_ms: float
    latency_rows: int = 256
    speedup: float = 1.0
    speedup_interval: tuple[float, float] = (1.0, 1.0)
    size_ratio: float = 1.0
    cpu: str


class Point(Record):
    """One finalist of a search. Its files are kept under `points/<index>/`."""

    rate: float
    parameter_rate: float
    figures: Figures
    valid_loss: float
    gate: Verdict | None
    """None where the gate's sequence stopped before this point, which is then uncertified."""

    @property
    def certified(self) -> bool:
        return self.gate is not None and self.gate.passed


class Description(Record):
    """The part of a manifest that the maker of a version supplies."""

    kind: Literal["ranker", "tensor"]
    """A ranker has a schema and takes raw rows. Any other model takes tensors."""
    parent: str | None = None
    """The dense version that this was compressed from; None for a dense version."""
    origin: Origin = "built-in"
    """The kind of the dense parent."""
    source: str | None = None
    """The file, function or column that an outside parent came from. Only people read it."""
    recipe: Recipe | None = None
    """How it was compressed; None for a dense version, or where format 1 did not say."""
    architecture: str
    task: str | None = None
    """`module:function`, for a user's own model."""
    roles: Roles | None = None
    target: Target = Target()
    position_bias: tuple[float, ...] = ()
    """What training added to the logit at each position, the top one first."""
    trained_on: TrainedOn
    seed: int
    test: dict[str, float]
    figures: Figures
    rate: float = 0.0
    """The share of the parent's cost that the search removed: the scale on which it bisects."""
    gate: Verdict | None = None
    frontier: tuple[Point, ...] = ()
    """From the safest to the boldest."""
    notes: tuple[str, ...] = ()

    @property
    def has_stand_in(self) -> bool:
        """Whether the dense parent cannot be stored, so that its files are those of an imitation."""
        return self.origin in ("function", "column")


class StoredFile(Record):
    sha256: str
    size: int
    former: str | None = Field(None, exclude_if=lambda former: former is None)
    """While `forget` replaces the file: the checksum that it had, and may still have."""

    def matches(self, found: "StoredFile") -> bool:
        return found.sha256 in (self.sha256, self.former)


class KnownAnswers(Record):
    """What a correct load returns: for `rows` if it is a ranker, or else for the first rows of the sample."""

    rows: tuple[dict[str, object], ...] = ()
    outputs: tuple[float, ...]


class Manifest(Description):
    format: int = FORMAT
    version: str
    created: float
    files: dict[str, StoredFile]
    known_answers: KnownAnswers

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if not (isinstance(stored, dict) and stored.get("format") == 1):
            return stored
        module = stored.get("architecture") == "module"
        recipe = "prune" if module and stored.get("parent") else None
        return stored | {"origin": "module" if module else "built-in", "recipe": recipe}

    @property
    def dense_version(self) -> str:
        return self.parent or self.version
