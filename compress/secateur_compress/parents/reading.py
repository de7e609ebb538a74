"""Reading a log, and checking scores, for a parent that Secateur did not train."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from secateur_core.errors import InputError
from secateur_core.features.schema import ColumnKind
from secateur_core.logs.files.table import Source, Table
from secateur_core.logs.log import open_labelled
from secateur_core.logs.raw import RawTypes, raw_types
from secateur_core.logs.splits import Splits
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import Settings

_ROUNDING = 1e-6


@dataclass(frozen=True)
class LogFiles:
    """A log that has not been read yet, since what is read from it depends on the parent."""

    data: Source
    valid: Source | None
    test: Source | None
    settings: Settings
    workdir: Path

    @cached_property
    def table(self) -> Table:
        return open_labelled(self.data, self.settings.data)

    def roles(self) -> set[str]:
        """The columns that the settings name as the label, time, unit or weight."""
        data = self.settings.data
        return {self.table.find(name) for name in (data.label, data.time, data.unit, data.weight) if name}

    def types(self, names: Iterable[str]) -> RawTypes:
        return raw_types(self.table, names, self.settings.data.decimal)

    def splits(
        self,
        dropped: Collection[str] = (),
        needed: Collection[str] = (),
        kinds: dict[str, ColumnKind] | None = None,
        carried: RawTypes | None = None,
    ) -> Splits:
        data = self.settings.data
        data = data.model_copy(
            update={"drop": (*data.drop, *dropped), "columns": (kinds or {}) | data.columns}
        )
        return load_splits(
            self.data,
            data,
            self.workdir,
            valid=self.valid,
            test=self.test,
            seed=self.settings.train.seed,
            needed=needed,
            carried=carried,
            slices=self.settings.compress.slice,
        )


def as_probabilities(answer: Any, rows: int, what: str, advice: str = "") -> np.ndarray:
    """`what` begins the sentence of a refusal, as in "The parent function returned"."""
    try:
        scores = np.asarray(answer.detach().cpu() if hasattr(answer, "detach") else answer, np.float64)
    except (TypeError, ValueError):
        scores = np.empty(())
    if scores.ndim == 0:
        raise InputError(
            f"{what} a {type(answer).__name__}, and has to give a probability for each row.{advice}"
        )
    if scores.shape not in ((rows,), (rows, 1)):
        found = f"{len(scores):,} scores" if scores.ndim == 1 else f"scores of shape {scores.shape}"
        column = " Of two classes, give the second column alone." * (scores.shape == (rows, 2))
        raise InputError(f"{what} {found} for {rows:,} rows, and has to give one for each.{column}{advice}")
    if missing := int(np.isnan(scores).sum()):
        raise InputError(
            f"{what} NaN or no value for {missing:,} of {rows:,} rows. Each needs a probability.{advice}"
        )
    if scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING:
        raise InputError(
            f"{what} values from {scores.min():.4g} to {scores.max():.4g}, and has to give probabilities "
            f"from 0 to 1. If these are logits, apply the sigmoid.{advice}"
        )
    return scores.ravel().clip(0, 1).astype(np.float32)
