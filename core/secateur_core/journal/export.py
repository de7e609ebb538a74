"""The journal as one table, with a row for each scored row."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from secateur_core.features.schema import Column
from secateur_core.files import scratch_folder
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.journal import segments
from secateur_core.journal.reader import every_row, feedback_of, listed_rows, requests_of, scored_rows
from secateur_core.journal.sealed import Contents, Index
from secateur_core.journal.spool import unsealed

_EMPTY = Contents(Index(), b"")
_LEADING = ("request_id", "row", "unit", "version", "score", "shown", "clicked")
_TRAILING = ("served_at", "assigned", "revision", "refresh", "probability")


def _contents(registry: Registry) -> Iterator[tuple[float, Contents, int]]:
    """Each segment's start, contents and damaged bytes, those that wait on this machine included."""
    # Those come first, so that one that is sealed meanwhile is in one list or in both.
    seen = set()
    for segment, contents, damaged in unsealed(registry):
        if (segment.writer, segment.number) not in seen:
            seen.add((segment.writer, segment.number))
            yield segment.start, contents, damaged
    for segment, size in segments.list_segments(registry).items():
        if (segment.writer, segment.number) not in seen:
            try:
                yield segment.start, *segments.fetch(registry, segment)
            except segments.Unreadable as error:
                yield segment.start, _EMPTY, size * (error.reason == "damaged")


def served_columns(registry: Registry) -> list[Column]:
    """The raw columns of all versions. Where versions disagree on one, the newest decides."""
    rankers = (manifest for manifest in registry.manifests() if manifest.kind == "ranker")
    parents = {manifest.dense_version: manifest for manifest in rankers}.values()
    return list(
        {column.name: column for each in parents for column in registry.schema(each).columns}.values()
    )


def _feature_names(columns: Sequence[Column]) -> list[str]:
    """A feature that has the name of one of the table's own columns gets a prefix."""
    taken = {*_LEADING, *_TRAILING, *(column.name for column in columns)}
    names = []
    for column in columns:
        name = column.name
        if name in _LEADING + _TRAILING:
            while name in taken:
                name = f"feature_{name}"
            taken.add(name)
        names.append(name)
    return names


def export_journal(registry: Registry, out: Path, listed: Sequence[str] = ()) -> int:
    """Write Parquet, and return the number of damaged bytes that were passed over.

    `listed` are keys that are journaled although no model reads them.
    """
    columns, damaged, revision = served_columns(registry), 0, cache(RolloutLog(registry).readable)
    columns += [Column(name, "id") for name in dict.fromkeys(listed) if name not in {c.name for c in columns}]
    with scratch_folder(out.parent) as scratch:
        parts = []
        # An empty segment comes first, so that an empty journal gives a table with all its columns.
        for part, (start, contents, lost) in enumerate(chain([(0.0, _EMPTY, 0)], _contents(registry))):
            damaged += lost
            for name, frame in _frames(part, contents, columns, revision).items():
                frame.write_parquet(scratch / f"{name}-{part}", compression="lz4")
            parts.append((start, part))
        table = _join(
            *(
                pl.scan_parquet([scratch / f"{name}-{part}" for _, part in sorted(parts)], glob=False)
                for name in ("requests", "rows", "feedback")
            )
        )
        named = (pl.col(f"feature {index}").alias(name) for index, name in enumerate(_feature_names(columns)))
        table.select(*_LEADING, *_TRAILING, *named).sink_parquet(scratch / "table")
        (scratch / "table").replace(out)
    return damaged


def _frames(
    part: int, contents: Contents, columns: Sequence[Column], revision: Callable[[int], Rollout | None]
) -> dict[str, pl.DataFrame]:
    requests, feedback = requests_of({part: contents.head}), feedback_of({part: contents.head})
    known, features = scored_rows(requests, every_row(requests), columns, lambda _: contents.values)
    features.columns = [f"feature {index}" for index in range(len(columns))]
    owners, entries = listed_rows(feedback)
    listed = {"row": (entries // 2).astype(np.int64), "clicked": entries % 2 == 1}
    answered = requests.with_row_index("request").filter(pl.col("rows") > 0)
    return {
        "requests": answered.select("request_id", "fingerprint", "size", "segment", "request"),
        "rows": known.with_columns(*features, refresh=_refreshes(known, revision)),
        "feedback": pl.DataFrame({"request_id": feedback["request_id"].gather(owners), **listed}),
    }


def _refreshes(known: pl.DataFrame, revision: Callable[[int], Rollout | None]) -> pl.Expr:
    """The refresh whose weights gave each score, as its revision has it."""
    numbers = pl.lit(None, pl.Int32)
    for number in known["revision"].unique():
        if rollout := revision(number):
            live = rollout.refreshes.live
            found = (pl.col("version").is_in(live.versions) * live.number).cast(pl.Int32)
            numbers = pl.when(revision=number).then(found).otherwise(numbers)
    return numbers


def _join(requests: pl.LazyFrame, rows: pl.LazyFrame, feedback: pl.LazyFrame) -> pl.LazyFrame:
    """A retry is left out. Where different requests have one id, nobody can tell whose its feedback is."""
    firsts = (
        requests.with_columns(clear=pl.col("fingerprint").n_unique().over("request_id") == 1)
        .filter(pl.col("size") > 0)
        .unique(["request_id", "fingerprint"], keep="first")
        .select("segment", "request", "clear")
    )
    labels = feedback.group_by("request_id", "row").agg(pl.col("clicked").any())
    return (
        rows.join(firsts, on=["segment", "request"], maintain_order="left")
        .join(labels, on=["request_id", "row"], how="left", maintain_order="left")
        .with_columns(
            shown=pl.when("clear").then(pl.col("clicked").is_not_null()),
            clicked=pl.when("clear").then(pl.col("clicked").fill_null(False)),
            served_at=(pl.col("time") * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC")),
        )
    )
