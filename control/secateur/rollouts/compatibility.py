"""Whether versions can answer the same requests."""

from collections.abc import Sequence

from secateur_core.errors import InputError
from secateur_core.home.manifest import SAMPLE, Manifest
from secateur_core.home.registry import Registry


def _inputs(registry: Registry, manifest: Manifest) -> dict[str, str]:
    """What a request has to carry, each in words."""
    if manifest.kind == "ranker":
        return {
            column.name: f"kind {column.kind}" + f" of {column.width}" * (column.kind == "vector")
            for column in registry.schema(manifest).columns
        }
    import numpy as np

    with np.load(registry.file(manifest, SAMPLE)) as sample:
        return {name: f"{sample[name].dtype} of rank {sample[name].ndim}" for name in sample.files}


def require_compatible(registry: Registry, versions: Sequence[str]) -> None:
    """A request must be valid whichever arm answers, and each arm's rows must be scorable by the others."""
    first, *others = (registry.manifest(version) for version in dict.fromkeys(versions))
    for other in others:
        refusal = f"{first.version} and {other.version} cannot answer the same requests"
        if first.kind != other.kind:
            raise InputError(f"{refusal}: one takes raw rows and the other tensors.")
        ours, theirs = _inputs(registry, first), _inputs(registry, other)
        differences = [
            f"{name!r} has {ours[name]} in {first.version} and {theirs[name]} in {other.version}"
            if name in ours and name in theirs
            else f"only {first.version if name in ours else other.version} needs {name!r}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
        if differences:
            raise InputError(
                f"{refusal}: {'; '.join(differences[:5])}. Serve it under another --name, or switch to it "
                "at once with `rollout promote --force` when the clients are ready."
            )
