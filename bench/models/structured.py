"""Structured pruning of image classifiers: Secateur, and Torch-Pruning's own recipe."""

import math
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch_pruning
from bench.models import parents
from bench.models.rows import Bench, Row, summary

from secateur_compress.latency import measure
from secateur_compress.modules import graph, subject
from secateur_core.manifest import MODEL

PEER_RATIO = 0.5


def ours(bench: Bench) -> Row:
    """The whole search. `training_seconds` is the CPU time of all its recovery, failed trials included."""
    seconds, train = [], subject.train

    def timed(*arguments: object) -> None:
        started = time.process_time()
        train(*arguments)
        seconds.append(time.process_time() - started)

    with mock.patch.object(subject, "train", timed):
        result = bench.compress(bench.resnet(), budget=0.01, goal="speed", trials=3)
    return (
        bench.accuracy(bench.resnet(), result.model)
        | summary(result)
        | {"training_seconds": round(sum(seconds))}
    )


def peer(bench: Bench) -> Row:
    """The recipe of its README, then the parent's own optimiser for as much CPU time as Secateur trained."""
    model, train = bench.resnet(), bench.images[0]
    torch_pruning.pruner.BasePruner(
        model,
        torch.randn(1, 3, 32, 32),
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=PEER_RATIO,
        ignored_layers=[model.fc],
        round_to=8,
    ).step()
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
    parent, folder = bench.exported(bench.resnet(), "plain"), bench.exported(model, "peer")
    figures = measure(folder, parent)
    graph.optimise(folder / MODEL)
    return bench.accuracy(bench.resnet(), model) | {
        "faster": f"{figures.speedup:.2f}×",
        "smaller": f"{figures.size_ratio:.2f}×",
        "faster_with_our_rewrite": f"{measure(folder, parent).speedup:.2f}×",
        "epochs": epochs,
    }


def vit(bench: Bench) -> Row:
    result = bench.compress(bench.vit(), budget=0.01, goal="speed", trials=3)
    return bench.accuracy(bench.vit(), result.model) | summary(result)


ROWS: dict[str, Callable[[Bench], Row]] = {"vit": vit, "ours-structured": ours, "torch-pruning": peer}
