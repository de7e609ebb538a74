"""Erasing units from labelled and ingested rows, and from what the controller has made of them."""

import msgspec
import polars as pl

from secateur.erasure.units import Units
from secateur.labelling.labelled import REQUEST, list_labelled, read_rows, write_rows
from secateur.monitoring.figures import load_snapshot, save_snapshot
from secateur.monitoring.periods import blank_periods
from secateur.upkeep.refresh.learners import learners_folder
from secateur.upkeep.training_rows import list_ingested
from secateur_core.errors import DamagedFile
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import TIME


def note_elsewhere(rows: pl.LazyFrame, units: Units) -> None:
    texts = pl.selectors.string() - pl.selectors.matches("^__.*__$")
    found = rows.select(texts.is_in(list(units.stand_ins)).any()).collect()
    units.elsewhere.update(each.name for each in found if each.any() and not units.in_column(each.name))


class StoredRows:
    def __init__(self, registry: Registry, units: Units) -> None:
        self._registry, self._units = registry, units
        self.request_ids: set[str] = set()
        self.damaged: list[str] = []
        self._keys: list[str] = []
        """Of the files that have any of the units."""
        self._spans: list[Span] = []
        for key in [*(file.key for file in list_labelled(registry)), *list_ingested(registry)]:
            try:
                rows = read_rows(registry, key)
            except DamagedFile:
                self.damaged.append(key)
                continue
            if rows is not None:
                theirs = units.rows(rows.columns)
                note_elsewhere(rows.lazy().filter(~theirs), units)
                if (own := rows.filter(theirs)).height:
                    self._keys.append(key)
                    self._spans.append(own.select(start=pl.min(TIME), end=pl.max(TIME)).row(0))
                    self.request_ids.update(own.get_column(REQUEST, default=[]))

    def erase(self) -> int:
        """Returns the number of rows. A file keeps its name, so ingesting the same log again adds nothing."""
        registry, erased = self._registry, 0
        self._erase_from_caches()
        for key in self._keys:
            if (rows := read_rows(registry, key)) is not None:
                kept = rows.filter(~self._units.rows(rows.columns))
                write_rows(registry, key, kept)
                erased += rows.height - kept.height
        return erased

    def _erase_from_caches(self) -> None:
        registry, units = self._registry, self._units.stand_ins
        blank_periods(registry, self._spans)
        quoted = list(map(msgspec.json.encode, units))
        for key in registry.store.sizes(learners_folder(registry)):
            # A learner's vocabulary is JSON, in an archive that is not compressed.
            if self._keys or any(map((registry.store.get(key) or b"").__contains__, quoted)):
                registry.store.delete(key)
        if (snapshot := load_snapshot(registry)) and units.keys() & snapshot.heavy_units:
            heavy = {unit: share for unit, share in snapshot.heavy_units.items() if unit not in units}
            save_snapshot(registry, msgspec.structs.replace(snapshot, heavy_units=heavy))
