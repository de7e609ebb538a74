"""How many of the labelled rows are in excluded periods."""

from collections.abc import Sequence
from contextlib import suppress

from secateur.labelling.exclusions import clipped, without
from secateur.labelling.labelled import list_labelled, read_rows
from secateur_core.errors import DamagedFile
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import TIME


class ExcludedRows:
    """Counts the labelled rows within spans. Only the files at a span's edges are read, and those once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._spans: tuple[Span, ...] = ()
        self._counts: dict[tuple[str, tuple[Span, ...]], int] = {}

    def count(self, excluded: Sequence[Span], until: float) -> int:
        if (spans := clipped(excluded, until)) != self._spans:
            counts = {}
            for file in list_labelled(self._registry, until=until) if spans else ():
                own = tuple(
                    (max(a, file.start), min(b, file.end))
                    for a, b in spans
                    if a < file.end and b > file.start
                )
                if own:
                    known = file.rows if (file.start, file.end) in own else self._counts.get((file.key, own))
                    counts[file.key, own] = self._read(file.key, own) if known is None else known
            self._spans, self._counts = spans, counts
        return sum(self._counts.values())

    def _read(self, key: str, spans: Sequence[Span]) -> int:
        with suppress(DamagedFile):  # Monitoring reports it.
            if (rows := read_rows(self._registry, key, [TIME])) is not None:
                return rows.height - without(rows, spans).height
        return 0
