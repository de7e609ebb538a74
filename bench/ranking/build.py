"""Make every model of one case and seed. What is finished is kept, so an interrupted run goes on."""

import time
from pathlib import Path

import msgspec
from bench.ranking import peers
from bench.ranking.cases import Case
from bench.ranking.peers import Arena, Entry

from secateur_compress.ranking.jobs import compress_parent, train_parent
from secateur_core.manifest import MODEL
from secateur_core.registry import Registry
from secateur_core.settings import load_settings
from secateur_core.store import Store
from secateur_core.tables import load_splits

PARENT, OURS = "Dense parent", "Secateur"
PEERS = ("onnxruntime int8", "Torch-Pruning", "Torch-Pruning + int8")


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
    record = workdir / "built.json"
    if not record.exists():
        workdir.mkdir(parents=True, exist_ok=True)
        record.write_bytes(msgspec.json.encode(_build(case, seed, data, workdir)))
    return msgspec.json.decode(record.read_bytes(), type=Built)


def _build(case: Case, seed: int, data: Path, workdir: Path) -> Built:
    settings = load_settings(
        data={"label": case.label}, train={"arch": case.arch, "seed": seed}, compress={"budget": case.budget}
    )
    registry = Registry(Store(workdir / "home"))
    valid, test = (data / name if name else None for name in (case.valid, case.test))

    start = time.process_time()
    splits = load_splits(data / case.data, settings.data, workdir, valid=valid, test=test, seed=seed)
    parent = train_parent(registry, splits, settings)
    trained = time.process_time()
    child = compress_parent(registry, parent, settings)
    compressed = time.process_time()

    dense_folder, our_folder = (registry.file(manifest, MODEL).parent for manifest in (parent, child))
    arena = Arena(dense_folder, splits, settings, workdir)
    dense = Entry(dense_folder, arena.judge(dense_folder), trained - start)
    plain, quantised = peers.torch_pruning_boldest(arena)
    lowered = our_folder / "points" / "0"
    entries = {
        PARENT: dense,
        PEERS[0]: peers.int8(arena, Entry(dense_folder, dense.gate, 0)),
        PEERS[1]: plain,
        PEERS[2]: quantised,
        "Control: lowered, not pruned": Entry(lowered, arena.judge(lowered), 0),
        "Control: our shape from scratch": peers.from_scratch(arena, our_folder),
        OURS: Entry(our_folder, arena.judge(our_folder), compressed - trained),
    }
    return Built(
        {name: _model(entry) for name, entry in entries.items()}, peers.logistic_regression_auc(arena)
    )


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
