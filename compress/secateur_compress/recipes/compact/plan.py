"""What can be cut from a ranker, and what a set of rates leaves of its time and bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise

from secateur_compress.learning.network import Shape
from secateur_compress.pipeline.subject import Layer
from secateur_compress.recipes.compact.form import fine_columns
from secateur_core.features.schema import Schema
from secateur_core.settings.compression import TrainSettings

ROWS, DIMENSIONS, BITS, SQUARES = "embedding rows", "embedding dimensions", "embedding bits", "interactions"

# onnxruntime multiplies 16 columns at a time, so a width between these costs as much as the next one up.
_WIDTHS = (256, 192, 128, 96, 64, 48, 32, 16)
_DIMENSIONS = (16, 14, 12, 10, 9, 8, 7, 6, 5, 4, 3, 2)
_ROW_RATES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.97)

# The share of a cut's immediate loss that distillation does not win back. A lost id or field is lost
# information, while what is left of a layer soon learns to do the work of the rest.
_LASTING = {ROWS: 1.0, DIMENSIONS: 0.4, BITS: 0.05, SQUARES: 0.1}
_LASTING_FIELD, _LASTING_WIDTH, _LASTING_DEPTH = 0.5, 0.03, 0.3

# Time for one row, in multiply-adds, fitted to onnxruntime's profile of lowered graphs at 256 rows.
_CALL_TIME, _SLOT_TIME, _UNIT_TIME, _LAYER_TIME = 800, 200, 6, 150
_GRAPH_BYTES = 1000
_TIME_SHARES = {"speed": 0.9, "balanced": 0.5, "size": 0.1}


# Dimension, hidden widths and squares, from the usual student to those that a low fixed rate may call for.
_ROOMY = ((12, (64, 32), 16), (20, (192, 64), 32), (20, (512, 256), 32))


def roomy_shapes(schema: Schema, least_parameters: float) -> list[Shape]:
    """The students worth trying before any cut, the smallest first."""
    widths, rows = tuple(field.width for field in schema.fields), schema.offsets[-1]
    shapes = [
        Shape("compact", widths, rows, dimension, hidden, squares, 8) for dimension, hidden, squares in _ROOMY
    ]
    if not least_parameters:
        return shapes[:2]
    large = (
        each
        for each in shapes
        if _parameters(rows, len(widths), each.dimension, each.hidden, each.squares) >= least_parameters
    )
    return [next(large, shapes[-1])]


def _parameters(rows: int, fields: int, dimension: int, hidden: Iterable[int], squares: int) -> int:
    layers = sum((a + 1) * b for a, b in pairwise([fields * dimension, *filter(None, hidden), 1]))
    return rows * dimension + layers + (fields * dimension + 3) * squares


def hidden_layer(index: int) -> str:
    return f"hidden layer {index + 1}"


@dataclass(frozen=True)
class Plan:
    fields: tuple[bool, ...]
    row_rate: float
    dimension: int
    bits: int
    hidden: tuple[int, ...]
    """A width for each of the roomy student's layers: 0 for one that is removed."""
    squares: int


@dataclass(frozen=True)
class Planner:
    schema: Schema
    full: Shape
    protected: frozenset[str]
    """Columns that are never dropped."""
    goal: str | None
    """None counts parameters, for a rate that the user fixed."""

    @cached_property
    def field_layers(self) -> list[str]:
        return [f"field {field.name}" for field in self.schema.fields]

    def layers(self) -> list[Layer]:
        def stepped(name: str, whole: int, sizes: list[int]) -> Layer:
            rates = tuple(1 - size / whole for size in sizes if size < whole)
            return Layer(name=name, max_rate=max(rates, default=0), scan_rates=rates, stepped=True)

        full = self.full
        has_ids = any(field.vocabulary for field in self.schema.fields)
        return [
            Layer(name=ROWS, max_rate=0.995 if has_ids else 0, scan_rates=_ROW_RATES),
            stepped(DIMENSIONS, full.dimension, [*_DIMENSIONS]),
            stepped(BITS, 8, [4] if self.goal else []),
            stepped(SQUARES, full.squares, [32, 16, 0]),
            *(
                stepped(hidden_layer(index), width, [*_WIDTHS, 0] if index else [*_WIDTHS])
                for index, width in enumerate(full.hidden)
            ),
            *(
                stepped(name, 1, [] if field.column in self.protected else [0])
                for name, field in zip(self.field_layers, self.schema.fields, strict=True)
            ),
        ]

    def probe(self, layer: str, rate: float) -> tuple[Plan, float]:
        """The cut that shows what a rate costs a layer, and the share of its loss that outlasts recovery."""
        hidden = [hidden_layer(index) for index in range(len(self.full.hidden))]
        if layer not in hidden:
            return self.plan({layer: rate}), _LASTING.get(layer, _LASTING_FIELD)
        if rate < 1:
            return self.plan({layer: rate}), _LASTING_WIDTH
        # Any one layer is easily spared while a later one is there to stand in for it.
        return self.plan(dict.fromkeys(hidden[hidden.index(layer) :], 1.0)), _LASTING_DEPTH

    def plan(self, rates: Mapping[str, float]) -> Plan:
        def left(name: str, whole: int) -> int:
            return round(whole * (1 - rates.get(name, 0)))

        return Plan(
            fields=tuple([rates.get(name, 0) < 0.5 for name in self.field_layers]),
            row_rate=rates.get(ROWS, 0),
            dimension=left(DIMENSIONS, self.full.dimension),
            bits=left(BITS, 8),
            hidden=tuple(left(hidden_layer(index), width) for index, width in enumerate(self.full.hidden)),
            squares=left(SQUARES, self.full.squares),
        )

    def dense_plan(self, settings: TrainSettings) -> Plan:
        """What the built-in DeepFM of these settings would be in this form."""
        return Plan((True,) * len(self.schema.fields), 0, settings.dimension + 1, 8, settings.hidden, 64)

    def cost(self, plan: Plan, rows: int, id_bytes: int) -> float:
        """Time and bytes, weighed by the goal, in units that only compare plans with each other."""
        slots = sum(compress(self.full.widths, plan.fields))
        widths = [slots * plan.dimension, *filter(None, plan.hidden)]
        weights = sum(a * b for a, b in pairwise([*widths, 1])) + widths[0] * plan.squares
        if self.goal is None:
            return _parameters(rows, sum(plan.fields), plan.dimension, plan.hidden, plan.squares)
        units = sum(widths) + 4 * plan.squares
        layers = len(widths) + 3 * bool(plan.squares)
        time = _CALL_TIME + _SLOT_TIME * slots + weights + _UNIT_TIME * units + _LAYER_TIME * layers
        row_bits = plan.dimension * plan.bits + 4 * fine_columns(plan.dimension, plan.bits)
        size = _GRAPH_BYTES + rows * row_bits / 8 + weights + 8 * units + id_bytes
        return float(time ** _TIME_SHARES[self.goal] * size ** (1 - _TIME_SHARES[self.goal]))
