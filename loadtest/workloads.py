"""The benchmark's model, and request bodies drawn from its log."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from secateur_core.home.manifest import Manifest
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.home.store import Store

RESULTS = Path(__file__).resolve().parent / "results"


@dataclass(frozen=True)
class Workload:
    name: str
    path: str
    bodies: list[bytes]
    first_rows: list[dict[str, object]]
    """What the first body asks to have scored."""
    common_rate: float
    """Requests a second that every server can take, at which their latencies are compared."""


def criteo_home(data: Path, home: Path) -> tuple[Registry, Manifest]:
    """A home with a dense DeepFM and a compressed version that keeps all 39 fields. It is built once."""
    registry = Registry(Store(home))
    if not any(manifest.parent for manifest in registry.manifests()):
        log = data / "criteo" / "train.txt.gz"
        options = ["--label", "column_1", "--budget", "0.5%", "--keep", "*", "--home", home]
        subprocess.run([sys.executable, "-m", "secateur", "compress", log, *options], check=True)
    compressed = [manifest for manifest in registry.manifests() if manifest.parent][-1]
    assert len({field.column for field in registry.schema(compressed).fields}) == 39
    return registry, compressed


def copy_home(registry: Registry, folder: Path, version: str) -> Registry:
    """The same versions in a home with an empty journal, where `version` has all traffic."""
    versions = f"{registry.prefix}/versions"
    shutil.copytree(Path(registry.store.home, versions), folder / versions)
    copy = Registry(Store(folder))
    RolloutLog(copy).change(lambda current: split(current, {version: 100}, "A load test."))
    return copy


def raw_rows(registry: Registry, manifest: Manifest) -> list[dict[str, object]]:
    """Held-out rows as a client sends them: counts as integers, ids as text, and null for an empty cell."""
    splits = registry.splits(manifest)
    return (
        pl.concat([splits.valid, splits.test])
        .select(
            pl.col(column.name).cast(pl.Int64)
            if column.kind == "quantity"
            else pl.col(column.name).replace("", None)
            for column in splits.columns
        )
        .collect()
        .to_dicts()
    )


def workloads(rows: list[dict[str, object]]) -> list[Workload]:
    random, names = np.random.default_rng(0), list(rows[0])

    def draw(count: int) -> list[dict[str, object]]:
        return [rows[index] for index in random.integers(len(rows), size=count)]

    def encode(bodies: list[dict[str, object]]) -> list[bytes]:
        return [msgspec.json.encode({"unit": f"u{number}"} | body) for number, body in enumerate(bodies)]

    def ranking(candidates: list[dict[str, object]]) -> dict[str, object]:
        context = {name: candidates[0][name] for name in names[:26]}
        items = {name: [row[name] for row in candidates] for name in names[26:]}
        return {"context": context, "items": items, "top_k": 10}

    singles, lists = draw(5000), [draw(100) for _ in range(300)]
    ranked = [row | {name: lists[0][0][name] for name in names[:26]} for row in lists[0]]
    return [
        Workload("1 row", "/v1/predict", encode([{"rows": [row]} for row in singles]), singles[:1], 500),
        Workload("rank 100", "/v1/rank", encode(list(map(ranking, lists))), ranked, 200),
        Workload("100 rows", "/v1/predict", encode([{"rows": some} for some in lists]), lists[0], 150),
    ]
