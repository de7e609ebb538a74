"""Structured pruning of image classifiers: Secateur, and Torch-Pruning's own recipe."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
import torch_pruning
from torch import nn

from bench.models import parents
from bench.models.rows import Bench, Row, pair, summary
from secateur_compress.pipeline.latency import measure
from secateur_compress.recipes.prune import graph, subject
from secateur_core.home.manifest import MODEL

SPEEDUP, RATE, EPOCHS = 3, 0.62, 16
PEER_RATIOS = (0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6)
_TAYLOR_BATCHES = 6


def ours(bench: Bench) -> Row:
    """At a fixed share of the arithmetic, since a search would spread the training over its trials."""
    seconds, train = [], subject.train

    def timed(*arguments: object) -> None:
        started = time.process_time()
        train(*arguments)
        seconds.append(time.process_time() - started)

    with mock.patch.object(subject, "train", timed):
        result = bench.compress(bench.resnet(), rate=RATE, goal="speed", epochs=EPOCHS)
    plain = pair(bench.exported(result.model, "child"), result.outcome.folder.with_name("parent"))
    more = {"without_rewrite": plain, "training_seconds": round(sum(seconds))}
    return bench.accuracy(bench.resnet(), result.model) | summary(result) | more


def _rewritten(bench: Bench, model: nn.Module, name: str) -> Path:
    folder = bench.exported(model, name)
    graph.optimise(folder / MODEL)
    return folder


def _cut_by_peer(bench: Bench, parent: Path, with_rewrite: bool, taylor: bool) -> tuple[nn.Module, float]:
    """The recipe of Torch-Pruning's README, at the mildest ratio that is fast enough."""
    for ratio in PEER_RATIOS:
        model = bench.resnet()
        importance = torch_pruning.importance
        pruner = torch_pruning.pruner.BasePruner(
            model,
            torch.randn(1, 3, 32, 32),
            importance=importance.GroupTaylorImportance()
            if taylor
            else importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            ignored_layers=[model.fc],
            round_to=16,
        )
        for images, labels in islice(bench.images[0], _TAYLOR_BATCHES * taylor):
            nn.functional.cross_entropy(model(images), labels).backward()
        pruner.step()
        folder = _rewritten(bench, model, "peer-cut") if with_rewrite else bench.exported(model, "peer-cut")
        if measure(folder, parent).speedup >= SPEEDUP:
            break
    return model, ratio


def peer(name: str, with_rewrite: bool, taylor: bool, bench: Bench) -> Row:
    """Finetuned with the parent's own optimiser, for at least as much CPU time as Secateur trained."""
    parent, train = bench.exported(bench.resnet(), "plain"), bench.images[0]
    model, ratio = _cut_by_peer(bench, parent, with_rewrite, taylor)
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 0, weight_decay=0.05, fused=True)
    allowed, started, epochs = bench.row("ours-structured", ours)["training_seconds"], time.process_time(), 0

    def spent() -> float:
        return min((time.process_time() - started) / allowed, 1)

    def set_rate() -> None:
        optimiser.param_groups[0]["lr"] = 1e-3 * min(spent() / 0.05, 1) * (1 + math.cos(math.pi * spent()))

    while spent() < 1:
        parents.epoch(model, train, optimiser, set_rate)
        epochs += 1
    return bench.accuracy(bench.resnet(), model) | {
        "plain": pair(bench.exported(model, name), parent),
        "with_our_rewrite": pair(_rewritten(bench, model, f"{name}-rewritten"), parent),
        "ratio": ratio,
        "epochs": epochs,
    }


def rewrite(bench: Bench) -> Row:
    """What the lossless rewrite of the graph gains with no pruning."""
    model = bench.resnet()
    return {"rewritten": pair(_rewritten(bench, model, "rewritten"), bench.exported(model, "plain"))}


def vit(bench: Bench) -> Row:
    result = bench.compress(bench.vit(), budget=0.01, goal="speed", trials=3)
    return bench.accuracy(bench.vit(), result.model) | summary(result)


ROWS: dict[str, Callable[[Bench], Row]] = {
    "vit": vit,
    "ours-structured": ours,
    "rewrite": rewrite,
    "torch-pruning": partial(peer, "peer", False, False),
    "torch-pruning-milder": partial(peer, "milder", True, False),
    "torch-pruning-taylor": partial(peer, "taylor", True, True),
}
