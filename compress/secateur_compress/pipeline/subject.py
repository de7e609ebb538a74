"""What the pipeline needs from a model in order to compress it, and what it reports back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from secateur_core.home.manifest import Figures, Point, Recipe, Record, Target, Verdict
from secateur_core.settings.compression import CompressSettings

SCAN_RATES = (0.1, 0.3, 0.5, 0.7, 0.9)


class Layer(Record):
    """Something that can be cut at a rate of its own."""

    name: str
    max_rate: float
    """0 for a layer that is protected or cannot be cut."""
    scan_rates: tuple[float, ...] = SCAN_RATES
    stepped: bool = False
    """True if only the scanned rates exist, and none between them."""
    note: str = ""


class Recovery(Record):
    """What came of one trial."""

    valid: Verdict
    """The exported file against the parent on the validation rows."""
    chance: float
    """That the gate will pass it, foreseen from those rows with the noise of both splits."""
    parameter_rate: float
    """Removed parameters over all parameters."""
    notes: tuple[str, ...] = ()


class Subject(Protocol):
    """A parent with its data and a recipe. It is pickled to reach Dask workers, and no method changes it.

    A trial's folder holds all that a version needs: model.onnx, weights.safetensors, sample.npz and, for a
    ranker, schema.json.
    """

    recipe: Recipe
    compress: CompressSettings
    threads: int
    """How many trials this process runs at once."""
    has_lossless: bool
    """Whether the parent's own graph can be served."""

    @property
    def fingerprint(self) -> str:
        """Differs when the parent, its data or the recipe differs, so that only a like search is resumed."""

    @property
    def parent_folder(self) -> Path:
        """The parent's plain export and its sample.npz, which speed and size are compared with."""

    def layers(self) -> list[Layer]: ...

    def probe(self, layer: str, rate: float) -> float:
        """The loss on validation rows when this layer alone is cut, with little or no recovery."""

    def cost(self, rates: Mapping[str, float]) -> float:
        """What is left of the parent at these rates, from 1 down towards 0. The global rate is 1 − cost."""

    def trial(self, rates: Mapping[str, float], start: Path | None, folder: Path, final: bool) -> Recovery:
        """Prune, recover and export into `folder`. No rates at all mean the parent's graph, without loss.

        `start` is the folder of an earlier trial whose rates were no higher, to go on from. A `final` trial
        has the rates of its start, and spends longer on recovery.
        """

    def judge(self, folder: Path) -> Verdict:
        """The gate: the exported file against the parent, on the test rows."""

    def explained(self, outcome: "Outcome") -> "Outcome":
        """With whatever only the recipe knows about the chosen point."""


class Trial(Record):
    name: str
    """Its folder's name."""
    rate: float
    rates: dict[str, float]
    recovery: Recovery
    figures: Figures


@dataclass(frozen=True)
class Outcome:
    """A finished search. `folder` holds the chosen point's files, and every point's under `points/`."""

    folder: Path
    recipe: Recipe
    target: Target
    parent: Figures
    layers: tuple[Layer, ...]
    sensitivity: dict[str, dict[float, float]]
    trials: tuple[Trial, ...]
    """Everything tried, by rising rate."""
    frontier: tuple[Point, ...]
    """The finalists, from the safest to the boldest."""
    chosen: int
    rates: dict[str, float]
    """The chosen point's rate for each layer."""
    notes: tuple[str, ...]

    @property
    def point(self) -> Point:
        return self.frontier[self.chosen]

    def refused(self, reason: str) -> "Outcome":
        """With no point certified, whatever the gate found."""
        failure = {"passed": False, "reason": reason}
        frontier = tuple(
            point.model_copy(update={"gate": point.gate and point.gate.model_copy(update=failure)})
            for point in self.frontier
        )
        return replace(self, frontier=frontier, notes=())
