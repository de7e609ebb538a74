"""Scoring a table of raw rows into a file."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import polars as pl

from secateur.scoring.unseen import UnseenIds
from secateur_core.errors import InputError, SecateurError
from secateur_core.features.scorer import Scorer
from secateur_core.files import replacing
from secateur_core.logs.files.finding import find_files
from secateur_core.logs.log import read_batches
from secateur_core.settings.data import DataSettings

_SLICE_ROWS = 65_536


def score_table(scorer: Scorer, data: str, out: Path, settings: DataSettings, unseen: UnseenIds) -> int:
    """Write a CSV file with a `score` for each row, and count them. A failure leaves `out` as it was."""
    if out.exists() and any(out.samefile(file.stored_at) for file in find_files(data)[0] if file.stored_at):
        raise InputError(f"--out would overwrite {out}, which is being scored.")
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out has to be a file in a folder that exists, and {out} is not.")
    # A pipe or a device is written to, never replaced.
    streaming, rows = out.exists() and not out.is_file(), 0
    with nullcontext(out) if streaming else replacing(out.resolve()) as path, path.open("wb") as file:
        file.write(b"score\n")
        batches = map(unseen.watch, read_batches(data, scorer.schema.columns, settings))
        for scores in _score_in_order(scorer, batches):
            if not np.isfinite(scores).all():
                row = rows + int(np.argmin(np.isfinite(scores))) + 1
                raise SecateurError(f"The model gave no finite score for row {row:,} of {data}.")
            file.write(pl.DataFrame({"score": scores}).write_csv(include_header=False).encode())
            rows += len(scores)
        if not rows:
            raise InputError(f"{data} has no rows.")
    return rows


def _score_in_order(scorer: Scorer, batches: Iterable[pl.DataFrame]) -> Iterator[np.ndarray]:
    """Slices are scored on all cores while the next batch is read."""
    threads = pl.thread_pool_size()
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            for rows in batch.iter_slices(_SLICE_ROWS):
                pending.append(pool.submit(scorer.score_frame, rows))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        for future in pending:
            yield future.result()
