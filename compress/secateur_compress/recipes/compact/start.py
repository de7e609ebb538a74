"""The untrained student. Its layers are random, and its table sums up those of its teachers."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secateur_compress.learning.network import Encoded, Layout, Shape
from secateur_compress.learning.precision import seeded
from secateur_compress.recipes.compact.cutting import field_curvatures, matrix_roots
from secateur_compress.recipes.compact.form import Compact
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import FALLBACK, IDS, Field, Schema

_NOISE = 0.05
_LEAST_SHARE = 0.05


@torch.no_grad()
def new_student(
    shape: Shape,
    schema: Schema,
    uses: Tensor,
    sources: Sequence[tuple[Encoded, float]],
    rows: pl.DataFrame,
    seed: int,
) -> Compact:
    """Each source comes with its share in the teaching, and `rows` show which of its directions matter."""
    with seeded(seed):
        student = Compact(shape)
        table = student.table.weight.normal_(0, _NOISE)
    known = [(_weighed_tables(source, rows), max(share, _LEAST_SHARE)) for source, share in sources]
    for field, start in zip(schema.fields, schema.offsets, strict=False):
        parts = [
            share * tables[field.name][1][_matching_rows(field, tables[field.name][0])]
            for tables, share in known
            if field.name in tables
        ]
        if parts:
            own = slice(start, start + field.rows)
            main = _main_directions(torch.cat(parts, 1), uses[own], field.kind != "list", shape.dimension)
            table[own, : main.shape[1]] += main
    table.clamp_(student.lowest, student.highest).index_fill_(0, Layout.of(schema).padding_rows, 0)
    return student.eval()


def _weighed_tables(source: Encoded, rows: pl.DataFrame) -> dict[str, tuple[Field, Tensor]]:
    """Each field's vectors, stretched so that a distance between them is a change in the score."""
    schema, network = source
    ids = torch.from_numpy(Encoder(schema).encode_frame(rows)[IDS])
    curvatures = field_curvatures(network, Layout.of(schema), ids)
    vectors = network.table.weight.detach().split([field.rows for field in schema.fields])
    return {
        field.name: (field, own @ matrix_roots(curvature)[0])
        for field, own, curvature in zip(schema.fields, vectors, curvatures, strict=True)
    }


def _matching_rows(field: Field, source: Field) -> Tensor:
    """For each row of a field, the row that the same value has in another model's."""
    if field.kind == "bucket":
        found = source.first_row + np.searchsorted(source.edges, [-np.inf, *field.edges], side="right")
    elif field.kind in ("id", "list"):
        rows = {text: row for row, text in enumerate(source.vocabulary, source.first_row)}
        found = np.array([rows.get(text, FALLBACK) for text in field.vocabulary], np.int64)
    else:
        found = np.arange(field.first_row, field.rows)
    return torch.cat([torch.arange(field.first_row), torch.from_numpy(found)])


def _main_directions(vectors: Tensor, uses: Tensor, centred: bool, most: int) -> Tensor:
    """Principal components of unit variance. A list is a sum whose padding stays zero, and is not centred."""
    shares = (uses + 0.5) * (centred | vectors.any(1))
    shares = shares / shares.sum().clamp(min=1e-9)
    vectors = vectors - centred * (shares @ vectors)
    variances, axes = (
        each.flip(-1)[..., :most] for each in torch.linalg.eigh(((vectors.T * shares) @ vectors).double())
    )
    return vectors @ (axes / (variances.clamp(min=0) + 1e-4 * variances[0] + 1e-30).sqrt()).float()
