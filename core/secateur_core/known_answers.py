"""Outputs recorded when a version is registered, and checked again before it serves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from secateur_core.errors import SecateurError
from secateur_core.manifest import MODEL, SAMPLE, SCHEMA, KnownAnswers
from secateur_core.runtime import open_session
from secateur_core.scorer import Scorer

_ROWS = 8
_MOST_OUTPUTS = 256


def record_answers(folder: Path) -> KnownAnswers:
    rows: Sequence[Mapping[str, object]] = ()
    if (folder / SCHEMA).exists():
        scorer = Scorer.from_folder(folder)
        rows = scorer.schema.example_rows(_ROWS)
        outputs = scorer.score_rows(rows)
    else:
        with np.load(folder / SAMPLE) as sample:
            inputs = {name: sample[name][:_ROWS] for name in sample.files}
        outputs = open_session(folder / MODEL).run(None, inputs)[0]
    if not np.isfinite(outputs).all():
        raise SecateurError("The model's outputs are not finite, so it was not registered.")
    return KnownAnswers(rows=tuple(map(dict, rows)), outputs=outputs.ravel()[:_MOST_OUTPUTS].tolist())
