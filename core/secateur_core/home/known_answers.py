"""Outputs recorded when a version is registered, and checked again before it serves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from secateur_core.errors import SecateurError
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, KnownAnswers
from secateur_core.runtime import open_session

_ROWS = 8
_MOST_OUTPUTS = 256
_TOLERANCE = 1e-3
"""Of the largest output. Other CPUs round differently; a saturating kernel or a wrong file is far off."""


def sample_inputs(path: Path) -> dict[str, np.ndarray]:
    """The inputs that a tensor model's known answers belong to."""
    with np.load(path) as sample:
        return {name: sample[name][:_ROWS].copy() for name in sample.files}


def record_answers(folder: Path) -> KnownAnswers:
    if (folder / SCHEMA).exists():
        return answers_of(Scorer.from_folder(folder))
    return _known((), open_session(folder / MODEL).run(None, sample_inputs(folder / SAMPLE))[0])


def answers_of(scorer: Scorer, rows: Sequence[Mapping[str, object]] = ()) -> KnownAnswers:
    rows = rows or scorer.schema.example_rows(_ROWS)
    return _known(rows, scorer.score_rows(rows))


def _known(rows: Sequence[Mapping[str, object]], outputs: np.ndarray) -> KnownAnswers:
    if not np.isfinite(outputs).all():
        raise SecateurError("The model's outputs are not finite, so it was not registered.")
    return KnownAnswers(rows=tuple(map(dict, rows)), outputs=outputs.ravel()[:_MOST_OUTPUTS].tolist())


def check_answers(known: KnownAnswers, outputs: np.ndarray) -> None:
    found, expected = outputs.ravel()[:_MOST_OUTPUTS], np.array(known.outputs)
    allowed = _TOLERANCE * np.abs(expected).max(initial=0) + 1e-6
    if found.shape != expected.shape or not np.allclose(found, expected, rtol=0, atol=allowed):
        raise SecateurError("Its outputs on this machine differ from those recorded when it was registered.")
