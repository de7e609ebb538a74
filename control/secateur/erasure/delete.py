"""Removing a model with all that is stored about it."""

import shutil

import msgspec

from secateur.erasure.exclusive import exclusively, wait_for_writers
from secateur_core.errors import InputError
from secateur_core.home.registry import Registry, model_names
from secateur_core.journal.spool import spools_folder
from secateur_core.settings.loop import LoopSettings

FORMAT = 1


def require_model(registry: Registry) -> None:
    if registry.name not in (names := model_names(registry.store)):
        raise InputError(
            f"{registry.store.home} has no model {registry.name!r}. Its models: {', '.join(names) or 'none'}."
        )


def delete_model(registry: Registry, settings: LoopSettings) -> int:
    """Returns the bytes deleted. If it is interrupted, a later run finishes the work."""
    store = registry.store
    require_model(registry)
    with exclusively(registry, settings):
        store.put(registry.tombstone, msgspec.json.encode({"format": FORMAT, "time": registry.clock()}))
        # The oldest first, or workers would go back through them.
        size = _delete_below(registry, "/rollout")
        # Each worker withdraws its watermark once it has stopped serving the model.
        wait_for_writers(registry, settings, lambda _: False, store.listing_seconds)
        shutil.rmtree(spools_folder(registry), ignore_errors=True)
        size += _delete_below(registry, "", sparing=f"{registry.prefix}/loop/leases/")
        store.sweep(older_than=0)
    return size + _delete_below(registry, "")


def _delete_below(registry: Registry, folder: str, sparing: str | None = None) -> int:
    sizes = registry.store.sizes(registry.prefix + folder)
    doomed = [key for key in sizes if not (sparing and key.startswith(sparing))]
    for key in doomed:
        registry.store.delete(key)
    return sum(sizes[key] for key in doomed)
