"""The journal as one table, with a row for each scored row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

import polars as pl

from secateur_core.features.schema import Column
from secateur_core.files import scratch_folder
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.journal import segments
from secateur_core.journal.reader import read_bytes, scored_rows

_LEADING = ("request_id", "row", "unit", "version", "score", "shown", "clicked")
_TRAILING = ("served_at", "assigned", "revision", "refresh", "probability")


def _contents(registry: Registry) -> Iterator[bytes]:
    """Every segment, those that workers on this machine still have open included."""
    # The open ones are listed first, so that one that is sealed meanwhile is in one list or in both.
    unsealed = {path.name: path for path in segments.open_folder(registry).glob(f"*/*{segments.SUFFIX}")}
    sealed = {segment.key.rpartition("/")[2] for segment in segments.list_segments(registry)}
    for name in sorted(sealed | unsealed.keys()):
        data = None
        if name in unsealed:
            with suppress(FileNotFoundError):
                data = unsealed[name].read_bytes()
        yield data or registry.store.get(segments.segment_key(registry, name)) or b""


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


def export_journal(registry: Registry, out: Path) -> int:
    """Write Parquet, and return the number of damaged bytes that were passed over."""
    columns, damaged, revision = served_columns(registry), 0, cache(RolloutLog(registry).revision)
    with scratch_folder(out.parent) as scratch:
        rows, feedback = [], []
        # An empty segment comes first, so that an empty journal gives a table with all its columns.
        for part, data in enumerate(chain([b""], _contents(registry))):
            records = read_bytes(data)
            damaged += records.damaged_bytes
            known, features = scored_rows(records.requests, columns)
            features.columns = [f"feature {index}" for index in range(len(columns))]
            rows.append(scratch / f"rows-{part}")
            known.with_columns(*features, refresh=_refreshes(known, revision), part=part).write_parquet(
                rows[-1], compression="lz4"
            )
            feedback.append(scratch / f"feedback-{part}")
            records.feedback.write_parquet(feedback[-1], compression="lz4")
        table = _join(pl.scan_parquet(rows, glob=False), pl.scan_parquet(feedback, glob=False))
        named = (pl.col(f"feature {index}").alias(name) for index, name in enumerate(_feature_names(columns)))
        table.select(*_LEADING, *_TRAILING, *named).sink_parquet(scratch / "table")
        (scratch / "table").replace(out)
    return damaged


def _refreshes(known: pl.DataFrame, revision: Callable[[int], Rollout | None]) -> pl.Expr:
    """The refresh whose weights gave each score, as its revision has it."""
    numbers = pl.lit(None, pl.Int32)
    for number in known["revision"].unique():
        if rollout := revision(number):
            live = rollout.refreshes.live
            found = (pl.col("version").is_in(live.versions) * live.number).cast(pl.Int32)
            numbers = pl.when(revision=number).then(found).otherwise(numbers)
    return numbers


def _join(rows: pl.LazyFrame, feedback: pl.LazyFrame) -> pl.LazyFrame:
    firsts = rows.filter(row=0).group_by("request_id").agg(pl.col("part").min())
    labels = feedback.group_by("request_id", "row").agg(pl.col("clicked").any())
    return (
        rows.join(firsts, on=["request_id", "part"], how="semi", maintain_order="left")
        .join(labels, on=["request_id", "row"], how="left", maintain_order="left")
        .with_columns(
            shown=pl.col("clicked").is_not_null(),
            clicked=pl.col("clicked").fill_null(False),
            served_at=(pl.col("time") * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC")),
        )
    )
