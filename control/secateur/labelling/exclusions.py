"""Periods that are kept out of statistics and training: the operator's, and those of a broken feed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from secateur_core.home.formats import load
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry

if TYPE_CHECKING:
    import polars as pl

FORMAT = 1


class Exclusion(msgspec.Struct, frozen=True):
    start: float
    end: float
    undo: bool = False
    """Brings the period back, whether an operator or the controller had excluded it."""
    format: int = FORMAT


def _folder(registry: Registry) -> str:
    return f"{registry.prefix}/exclusions"


def add_exclusion(registry: Registry, exclusion: Exclusion) -> None:
    number = len(registry.store.sizes(_folder(registry))) + 1
    while not registry.store.create(f"{_folder(registry)}/{number:08d}.json", msgspec.json.encode(exclusion)):
        number += 1


def list_exclusions(registry: Registry) -> list[Exclusion]:
    found = (load(registry, key, Exclusion, FORMAT) for key in registry.store.sizes(_folder(registry)))
    return [exclusion for exclusion in found if exclusion]


def excluded_spans(outages: Sequence[Span], exclusions: Sequence[Exclusion]) -> list[Span]:
    """What is left out once the operator's entries have been applied, in their order, to the outages."""
    spans = list(outages)
    for entry in exclusions:
        if entry.undo:
            before = [(start, min(end, entry.start)) for start, end in spans]
            after = [(max(start, entry.end), end) for start, end in spans]
            spans = [(start, end) for start, end in before + after if start < end]
        else:
            spans.append((entry.start, entry.end))
    return sorted(spans)


def clipped(spans: Sequence[Span], until: float) -> tuple[Span, ...]:
    return tuple(sorted((start, min(end, until)) for start, end in spans if start < until))


def without(rows: "pl.DataFrame", spans: Sequence[Span]) -> "pl.DataFrame":
    import polars as pl

    from secateur_core.logs.splits import TIME

    inside = [pl.col(TIME).is_between(start, end, closed="left") for start, end in spans]
    return rows.filter(~pl.any_horizontal(inside)) if inside else rows
