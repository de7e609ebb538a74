"""`secateur.Scorer`: an exported ranker in a user's own program, without torch."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secateur_core.errors import DamagedFile, InputError
from secateur_core.features import scorer
from secateur_core.features.conform import as_polars, conform, is_frame
from secateur_core.home.manifest import MODEL, SCHEMA


class Scorer:
    """Scores raw rows as the service does, with the version that `secateur export` wrote into `folder`.

    Several threads may share one.
    """

    def __init__(self, folder: str | Path, threads: int = 1) -> None:
        folder = Path(folder).expanduser()
        if not (folder / MODEL).is_file():
            raise InputError(f"{folder} has no {MODEL}. Write a version there with `secateur export`.")
        if not (folder / SCHEMA).is_file():
            raise InputError(f"{folder} has no {SCHEMA}, so its model takes tensors, not raw rows.")
        try:
            self._scorer = scorer.Scorer.from_folder(folder, threads)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise DamagedFile(f"The model in {folder} cannot be loaded: {error}") from error
        self.columns = tuple(column.name for column in self._scorer.schema.columns)
        """Every row has to have these. Any others are ignored."""

    def score(self, rows: Iterable[Mapping[str, Any]] | pl.DataFrame) -> np.ndarray:
        """A probability for each row. Rows are dicts, as in a request, or a polars or pandas DataFrame."""
        if is_frame(rows):
            return self._scorer.score_frame(conform(as_polars(rows), self._scorer.schema.columns))
        listed: list[Any] = list(rows)
        if not all(issubclass(kind, Mapping) for kind in set(map(type, listed))):
            raise InputError("Give a DataFrame, or a list with a dict for each row.")
        return self._scorer.score_rows(listed)
