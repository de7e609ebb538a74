"""A compact ranker learns its lessons."""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from secateur_compress.learning.network import Layout
from secateur_compress.parents.module.objective import TEMPERATURE
from secateur_compress.recipes.compact.descent import Examples, Model, Moments, descend
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.teaching.lessons import Lessons
from secateur_core.console import progress

BATCH = 256
DENSE_RATE, TABLE_RATE = 8e-3, 3e-2
TABLE_SHARE = 0.85
"""A value near a rounding boundary flips for as long as it trains, so the layers get to settle last."""

_WARM_UP = 0.03
_STEPS_IN_A_CALL = 200


def examples_of(lessons: Lessons, ids: np.ndarray) -> Examples:
    """`ids` are the lessons' rows as one student reads them."""
    targets = expit(lessons.logits / TEMPERATURE).astype(np.float32)
    return Examples(
        np.ascontiguousarray(ids, np.int32), targets, lessons.weights, TEMPERATURE, min(BATCH, len(ids))
    )


def distil(
    student: Compact, layout: Layout, examples: Examples, rows: float, random: np.random.Generator
) -> None:
    """Train on this many rows in all."""
    steps = max(10, round(rows / examples.batch))
    done = np.arange(steps) / steps
    pace = np.minimum((done + 1 / steps) / (_WARM_UP + 1 / steps), 1 - done)
    dense_rate = DENSE_RATE * min(1.0, (32 / max(student.shape.hidden)) ** 0.5)
    rates = np.stack([dense_rate * pace, TABLE_RATE * np.minimum(pace, 1 - done / TABLE_SHARE)], 1)
    starts = random.integers(len(examples.ids) - examples.batch + 1, size=steps)
    model = flattened(student, layout)
    moments = Moments(
        np.zeros_like(model.dense), np.zeros_like(model.dense), np.zeros((len(model.table), 2), np.float32)
    )
    with progress("Distilling", steps) as advance:
        for first in range(0, steps, _STEPS_IN_A_CALL):
            some = slice(first, first + _STEPS_IN_A_CALL)
            descend(model, moments, examples, starts[some], rates[some], first)
            advance(len(starts[some]))
    weights = dense_weights(student)
    for weight, values in zip(
        weights, torch.from_numpy(model.dense).split([each.numel() for each in weights]), strict=True
    ):
        weight.data.copy_(values.view_as(weight))


def dense_weights(student: Compact) -> list[Tensor]:
    """In the order of `Model.dense`."""
    first, *rest = student.layers
    groups = [[first, student.projection] if student.shape.squares else [first], *([layer] for layer in rest)]
    weights = [
        layer.get_parameter(name) for group in groups for name in ("weight", "bias") for layer in group
    ]
    return [*weights, student.curve, student.slope] if student.shape.squares else [*weights]


def flattened(student: Compact, layout: Layout) -> Model:
    """It shares the student's table, and has a copy of the rest."""
    shape, table = student.shape, student.table.weight.detach()
    return Model(
        table=table.numpy(),
        rounded=(student.codes(table) * student.steps).numpy(),
        grid=torch.stack([student.steps, student.lowest, student.highest]).numpy(),
        padding=np.isin(np.arange(len(table)), layout.padding_rows),
        field_of_slot=layout.field_of_slot.numpy(),
        dense=torch.cat([weight.detach().flatten() for weight in dense_weights(student)]).numpy(),
        widths=np.array([len(shape.widths) * shape.dimension, *shape.hidden, 1]),
        squares=shape.squares,
    )
