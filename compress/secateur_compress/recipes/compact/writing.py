"""A trained student as the files of a version."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
import torch

from secateur_compress.learning.network import Scores
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module.student import Interface
from secateur_compress.pipeline.export import SAMPLE_ROWS, check_export, write_sample
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.lowering import lower
from secateur_core.features.schema import IDS, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, SCHEMA, WEIGHTS


def write_child(
    student: Compact, schema: Schema, ids: np.ndarray, interface: Interface | None, folder: Path
) -> np.ndarray:
    """Returns the exported file's scores for `ids`."""
    if interface:
        student, schema, new_rows = _with_aliases(student, schema, interface.indices)
        ids = new_rows[ids]
    onnx.save(lower(student), folder / MODEL)
    check_export(Scores(student), {IDS: ids}, folder / MODEL, tolerance=1e-5)
    (interface.student(student, schema).weights() if interface else Weights.of(student)).write(
        folder / WEIGHTS
    )
    write_sample({IDS: ids[:SAMPLE_ROWS]}, folder)
    (folder / SCHEMA).write_bytes(schema.to_json())
    return Scorer(schema, folder / MODEL).score_inputs({IDS: ids})


def _with_aliases(
    student: Compact, schema: Schema, indices: Mapping[str, Mapping[str, int]]
) -> tuple[Compact, Schema, np.ndarray]:
    """Give a row to each id that shares its index in the user's vocabulary with one that has a row.

    A loader shows only the index, so the student has met just one of those ids. Also returns where each of
    its rows went.
    """
    fields, sources, new_rows = [], list[int](), list[int]()
    for field, start in zip(schema.fields, schema.offsets, strict=False):
        known, own = indices.get(field.column, {}), set(field.vocabulary)
        others = defaultdict(list)
        for text, index in known.items():
            if text not in own:
                others[index].append(text)
        aliases = {
            alias: row
            for row, text in enumerate(field.vocabulary, start + field.first_row)
            for alias in others.get(known.get(text, -1), ())
        }
        new_rows += range(len(sources), len(sources) + field.rows)
        sources += [*range(start, start + field.rows), *aliases.values()]
        fields.append(msgspec.structs.replace(field, vocabulary=(*field.vocabulary, *aliases)))
    widened = Compact(replace(student.shape, rows=len(sources)))
    widened.load_state_dict(
        student.state_dict() | {"table.weight": student.table.weight[torch.tensor(sources)]}
    )
    return widened.eval(), Schema(schema.columns, tuple(fields)), np.array(new_rows, np.int32)
