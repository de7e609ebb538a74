"""Each Python call, and the commands that take a task, on an MLP that imitates a random network."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import secateur
from bench.processes import COMMAND, timed


def task(rows: int) -> "secateur.Task":
    torch.manual_seed(8)
    inputs = torch.randn(rows, 32)
    with torch.no_grad():
        targets = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 4))(inputs).argmax(1)
    batches = list(zip(inputs.split(250), targets.split(250), strict=True))
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))
    optimiser, tenth = torch.optim.Adam(model.parameters()), len(batches) // 10
    for step in range(500):
        batch, target = batches[2 * tenth + step % (8 * tenth)]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch), target).backward()
        optimiser.step()
    return secateur.Task(model, batches[2 * tenth :], batches[:tenth], batches[tenth : 2 * tenth], "accuracy")


def small() -> "secateur.Task":
    return task(20_000)


def large() -> "secateur.Task":
    return task(500_000)


def measure(folder: Path, is_large: bool) -> Iterator[tuple[str, str]]:
    make = large if is_large else small
    made, results = make(), []
    calls: dict[str, Callable[[], object]] = {
        "compress": lambda: secateur.compress(made, out=folder),
        "compare": lambda: secateur.compare(made),
        "result.save": lambda: results[0].save(folder / "pruned.safetensors"),
        "load": lambda: secateur.load(made.model, folder / "pruned.safetensors"),
        "result.register": lambda: results[0].register(folder / "registered"),
    }
    for name, call in calls.items():
        started = time.perf_counter()
        results.append(call())
        yield f"`{name}()`", f"{time.perf_counter() - started:.3g} s"
    for command in ("register", "compress"):
        seconds, _ = timed(
            COMMAND, command, "--task", f"{__name__}:{make.__name__}", "--home", folder / "home"
        )
        yield f"`{command} --task`", f"{seconds:.3g} s"
