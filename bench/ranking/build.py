"""Make every model of one case and seed. What is finished is kept, so an interrupted run goes on."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from bench.processes import command
from bench.ranking import peers
from bench.ranking.cases import Case
from bench.ranking.peers import Arena, Entry
from secateur_core.home.manifest import MODEL
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.settings import load_settings

PARENT, OURS, ALONE = "Dense parent", "Secateur", "Control: taught by the parent alone"
PEERS = ("onnxruntime int8", "Torch-Pruning", "Torch-Pruning + int8")

Result = TypeVar("Result")


class Model(msgspec.Struct):
    folder: str
    setting: str
    passed: bool
    auc: float
    log_loss: float
    upper_bound: float
    seconds: float


class Built(msgspec.Struct):
    models: dict[str, Model]
    logistic_auc: float | None = None


def build(case: Case, seed: int, data: Path, workdir: Path, with_peers: bool) -> Built:
    """Delete a record in `workdir` to make its models again."""
    workdir.mkdir(parents=True, exist_ok=True)
    home = workdir / "home"
    variables = {
        "SECATEUR_HOME": str(home),
        "SECATEUR_TRAIN__SEED": str(seed),
        "SECATEUR_COMPRESS__BUDGET": str(case.budget),
    }
    settings = load_settings(train={"arch": case.arch, "seed": seed}, compress={"budget": case.budget})
    registry = Registry(Store(home))

    def compressed(*words: object, **more: str) -> Model:
        start = time.perf_counter()
        child = registry.manifest(command("compress", *words, variables=variables | more)["version"])
        return _model(Entry(registry.file(child, MODEL).parent, child.gate, time.perf_counter() - start))

    def whole_command() -> Model:
        shutil.rmtree(home, ignore_errors=True)
        held_out = (
            ("--valid", data / case.valid, "--test", data / case.test) if case.valid and case.test else ()
        )
        return compressed(data / case.data, "--label", case.label, "--arch", case.arch, *held_out)

    ours = _kept(workdir / "ours.json", Model, whole_command)
    parent = registry.manifest("v1")
    arena = Arena(registry.file(parent, MODEL).parent, registry.splits(parent), settings, workdir)
    dense = Entry(arena.parent, arena.judge(arena.parent), 0)
    if not with_peers:
        return Built({PARENT: _model(dense), OURS: ours})

    def controls() -> dict[str, Model]:
        return {
            "Control: our shape, on labels alone": _model(peers.from_scratch(arena, Path(ours.folder))),
            ALONE: compressed("--parent", "v1", SECATEUR_COMPRESS__TEACHERS="0"),
        }

    def theirs() -> Built:
        entries = peers.int8(arena, dense), *peers.torch_pruning_boldest(arena)
        return Built(
            dict(zip(PEERS, map(_model, entries), strict=True)), peers.logistic_regression_auc(arena)
        )

    own, rivals = (
        _kept(workdir / "controls.json", dict[str, Model], controls),
        _kept(workdir / "peers.json", Built, theirs),
    )
    return Built({PARENT: _model(dense), **rivals.models, **own, OURS: ours}, rivals.logistic_auc)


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
