"""Make every model of one case and seed. What is finished is kept, so an interrupted run goes on."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from bench.ranking import peers
from bench.ranking.cases import Case
from bench.ranking.peers import Arena, Entry
from secateur_compress.parents.built_in.jobs import compress_parent, train_parent
from secateur_core.home.manifest import MODEL
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import load_settings

PARENT, OURS = "Dense parent", "Secateur"
PEERS = ("onnxruntime int8", "Torch-Pruning", "Torch-Pruning + int8")

Result = TypeVar("Result")


class Model(msgspec.Struct):
    folder: str
    setting: str
    passed: bool
    auc: float
    log_loss: float
    upper_bound: float
    cpu_seconds: float


class Built(msgspec.Struct):
    models: dict[str, Model]
    logistic_auc: float


def build(case: Case, seed: int, data: Path, workdir: Path) -> Built:
    """Delete `ours.json` to compress again without making the parent and its peers again."""
    workdir.mkdir(parents=True, exist_ok=True)
    settings = load_settings(
        data={"label": case.label}, train={"arch": case.arch, "seed": seed}, compress={"budget": case.budget}
    )
    registry = Registry(Store(workdir / "home"))

    def parent() -> Model:
        start = time.process_time()
        valid, test = (data / name if name else None for name in (case.valid, case.test))
        splits = load_splits(data / case.data, settings.data, workdir, valid=valid, test=test, seed=seed)
        folder = registry.file(train_parent(registry, splits, settings), MODEL).parent
        seconds = time.process_time() - start
        return _model(Entry(folder, Arena(folder, splits, settings, workdir).judge(folder), seconds))

    dense = _kept(workdir / "parent.json", Model, parent)
    manifest = registry.manifest(Path(dense.folder).name)
    arena = Arena(Path(dense.folder), registry.splits(manifest), settings, workdir)

    def ours() -> dict[str, Model]:
        start = time.process_time()
        folder = registry.file(compress_parent(registry, manifest, settings), MODEL).parent
        seconds, lowered = time.process_time() - start, folder / "points" / "0"
        return {
            "Control: lowered, not pruned": _model(Entry(lowered, arena.judge(lowered), 0)),
            "Control: our shape from scratch": _model(peers.from_scratch(arena, folder)),
            OURS: _model(Entry(folder, arena.judge(folder), seconds)),
        }

    def theirs() -> Built:
        quantised = peers.int8(arena, Entry(arena.parent, arena.judge(arena.parent), 0))
        models = dict(zip(PEERS, map(_model, (quantised, *peers.torch_pruning_boldest(arena))), strict=True))
        return Built(models, peers.logistic_regression_auc(arena))

    own = _kept(workdir / "ours.json", dict[str, Model], ours)
    rivals = _kept(workdir / "peers.json", Built, theirs)
    return Built({PARENT: dense, **rivals.models, **own}, rivals.logistic_auc)


def _kept(record: Path, kind: type[Result], make: Callable[[], Result]) -> Result:
    if not record.exists():
        record.write_bytes(msgspec.json.encode(make()))
    return msgspec.json.decode(record.read_bytes(), type=kind)


def _model(entry: Entry) -> Model:
    gate = entry.gate
    return Model(
        str(entry.folder),
        entry.setting,
        gate.passed,
        gate.candidate["auc"],
        gate.candidate["log_loss"],
        gate.upper_bound,
        entry.seconds,
    )
