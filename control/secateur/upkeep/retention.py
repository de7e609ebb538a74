"""Deleting what is old, and never a version that a rollout or a rollback needs."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from secateur_core.home.manifest import MANIFEST, MODEL, SCHEMA, Manifest
from secateur_core.home.refreshes import RefreshLog
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Refreshes, Rollout, RolloutLog
from secateur_core.home.store import CLAIM
from secateur_core.journal.trimming import expired, load_usage
from secateur_core.settings import Settings
from secateur_core.settings.data import DataSettings
from secateur_core.settings.loop import DAY
from secateur_core.settings.serving import ServeSettings

KEPT_REFRESHES = 20
"""With one a day, enough for each record that the journal holds."""


@dataclass(frozen=True)
class Removed:
    versions: tuple[str, ...]
    labelled_files: int
    journal_segments: int
    size: int


def versions_to_keep(
    manifests: Sequence[Manifest], in_use: Iterable[str], settings: DataSettings, now: float
) -> set[str]:
    """`manifests` are oldest first."""
    kept = set(in_use)
    kept.update(manifest.version for manifest in manifests[-settings.keep_versions :])
    kept.update(m.version for m in manifests if m.created > now - settings.keep_version_days * DAY)
    kept.update([manifest.version for manifest in manifests if manifest.parent is None][-1:])
    return kept | {manifest.dense_version for manifest in manifests if manifest.version in kept}


def clean(registry: Registry, settings: Settings, *, dry_run: bool = False) -> Removed:
    """Apply the policy to one model. If it is interrupted, a later run finishes the work."""
    store = registry.store
    leftovers = _leftovers(registry)
    versions = _expired_versions(registry, settings.data)
    sizes = store.sizes(f"{registry.prefix}/versions")
    if not dry_run:
        versions = _withdraw(registry, versions, settings.data)
    doomed = _expired_labelled(registry, settings.loop.history)
    labelled_files = len(doomed)
    doomed |= expired(registry, _journal_age(registry, settings.serve))
    journal_segments = len(doomed) - labelled_files
    folders = tuple(registry.key(version, "") for version in (*versions, *leftovers))
    # A version's claim outlives it, so that its number is never given to another model.
    doomed |= {
        key: size for key, size in sizes.items() if key.startswith(folders) and not key.endswith(f"/{CLAIM}")
    }
    if not dry_run:
        for key in doomed:
            store.delete(key)
        store.sweep()
    return Removed(tuple(versions), labelled_files, journal_segments, sum(doomed.values()))


def _journal_age(registry: Registry, settings: ServeSettings) -> float:
    """The default must not cut short a journal that the service has been told to keep for longer."""
    served = None if "journal_days" in settings.model_fields_set else load_usage(registry).max_age
    return served or settings.journal_days * DAY


def _named(rollout: Rollout) -> set[str]:
    return {rollout.incumbent, *rollout.shares, *rollout.rivals, *rollout.previous}


def _in_use(registry: Registry, settings: DataSettings) -> set[str]:
    """The versions of every revision that was in force within the period: the journal refers to them."""
    log = RolloutLog(registry)
    # Unlike the history, this refuses a damaged revision.
    latest = log.latest()
    in_use = _named(latest) if latest else set()
    for rollout in log.history():
        in_use |= _named(rollout)
        if rollout.time < registry.clock() - settings.keep_version_days * DAY:
            break
    return in_use


def _expired_versions(registry: Registry, settings: DataSettings) -> list[str]:
    manifests, problems = registry.survey()
    # A version that cannot be read could be the child of any other.
    if problems:
        return []
    kept = versions_to_keep(manifests, _in_use(registry, settings), settings, registry.clock())
    return [manifest.version for manifest in manifests if manifest.version not in kept]


def _withdraw(registry: Registry, versions: list[str], settings: DataSettings) -> list[str]:
    """Delete the manifests, children first, and put them back if a version came into use meanwhile."""
    if not versions:
        return []
    keys = [registry.key(version, MANIFEST) for version in reversed(versions)]
    documents = {key: registry.store.get(key) for key in keys}
    for key in keys:
        registry.store.delete(key)
    needed = _in_use(registry, settings) | {manifest.dense_version for manifest in registry.manifests()}
    if needed.isdisjoint(versions):
        return versions
    for key, document in documents.items():
        if document is not None:
            registry.store.put(key, document)
    return []


def _leftovers(registry: Registry) -> list[str]:
    """Versions without a manifest that nobody has written to for a day: their maker was killed."""
    prefix = f"{registry.prefix}/versions"
    written = registry.store.written_at(prefix)
    newest: dict[str, float] = {}
    for key, moment in written.items():
        version = key.removeprefix(f"{prefix}/").partition("/")[0]
        newest[version] = max(moment, newest.get(version, 0))
    latest = RolloutLog(registry).latest()
    # The store's times are real ones, whatever clock the registry has been given.
    horizon = time.time() - DAY
    return [
        version
        for version, moment in newest.items()
        if moment < horizon
        and registry.key(version, MANIFEST) not in written
        and not (latest and version in _named(latest))
    ]


def _expired_labelled(registry: Registry, history: float) -> dict[str, int]:
    sizes = registry.store.sizes(f"{registry.prefix}/labelled")
    ends = {
        key: int(match[1]) / 1e6 for key in sizes if (match := re.search(r"/\d+-(\d+)-\d+\.parquet$", key))
    }
    # Counted back from the newest rows, so that a model whose traffic has stopped keeps its last months.
    horizon = min(registry.clock(), max(ends.values(), default=0)) - history
    return {key: sizes[key] for key, end in ends.items() if end < horizon}


def retire_refreshes(log: RefreshLog, refreshes: Refreshes) -> None:
    """Delete the weights of all but the newest refreshes. Their records stay, with each file's checksum."""
    store, needed = log.registry.store, (refreshes.live.number, refreshes.replaced.number)
    for number in reversed([each for each in log.numbers()[:-KEPT_REFRESHES] if each not in needed]):
        if not (keys := [key for key in store.sizes(log.key(number)) if key.endswith((MODEL, SCHEMA))]):
            return
        for key in keys:
            store.delete(key)
