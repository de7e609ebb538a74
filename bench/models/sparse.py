"""ResNet-18 with sparse weights: the textbook recipe, and Secateur."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import prune

from bench.models import parents
from bench.models.rows import Bench, Row
from secateur_compress.recipes.prune import subject
from secateur_core.home.manifest import WEIGHTS

EPOCHS = 5


def dense(bench: Bench) -> Row:
    return bench.accuracy(bench.resnet(), bench.resnet())


def textbook(rate: float, epochs: int, sensitivity: bool, bench: Bench) -> Row:
    """Cut each layer by magnitude, then SGD at 0.001 with momentum 0.9. The scan, if any, is Secateur's."""
    model = bench.resnet()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)}
    rates = dict.fromkeys(layers, rate)
    if sensitivity:
        rates = bench.compress(
            model, method="unstructured", criterion="magnitude", rate=rate, epochs=0
        ).outcome.rates
    model.to(memory_format=torch.contiguous_format)  # The only layout that PyTorch's pruning takes.
    for name, layer in layers.items():
        prune.l1_unstructured(layer, "weight", rates[name])
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, fused=True)
    for _ in range(epochs):
        parents.epoch(model, bench.images[0], optimiser, lambda: None)
    for layer in layers.values():
        prune.remove(layer, "weight")
    return bench.accuracy(bench.resnet(), model)


def ours(bench: Bench, **options: Any) -> Row:
    parent = bench.resnet()
    result = bench.compress(parent, method="unstructured", **options)
    folder = result.outcome.folder
    dense_bytes, sparse_bytes = (
        (each / WEIGHTS).stat().st_size for each in (folder.with_name("parent"), folder)
    )
    return bench.accuracy(parent, result.model) | {
        "weights_smaller": f"{dense_bytes / sparse_bytes:.2f}×",
        "onnx_smaller": f"{result.size_ratio:.2f}×",
        "report": str(result.report_path),
    }


def distilled(bench: Bench) -> Row:
    """The recovery of `ours-90`, at its learning rate, with almost no cut: what training alone gains."""
    with mock.patch.object(subject, "train", wraps=subject.train) as train:
        bench.compress(bench.resnet(), method="unstructured", rate=0.9, epochs=0.01)
    rate = train.call_args.args[2].learning_rate
    return ours(bench, rate=1e-4, allocation="global", epochs=EPOCHS, learning_rate=rate)


ROWS: dict[str, Callable[[Bench], Row]] = {
    "dense": dense,
    "dense-longer": partial(textbook, 0.0, EPOCHS, False),
    "dense-distilled": distilled,
    "textbook-50-cut": partial(textbook, 0.5, 0, False),
    "textbook-50": partial(textbook, 0.5, EPOCHS, False),
    "textbook-50-sensitivity": partial(textbook, 0.5, EPOCHS, True),
    "textbook-90": partial(textbook, 0.9, EPOCHS, False),
    "ours-50-cut": partial(ours, rate=0.5, epochs=0),
    "ours-90-cut": partial(ours, rate=0.9, epochs=0, allocation="global"),
    "ours-50-equal": partial(ours, rate=0.5, epochs=EPOCHS, allocation="equal"),
    "ours-50": partial(ours, rate=0.5, epochs=EPOCHS),
    "ours-90": partial(ours, rate=0.9, epochs=EPOCHS),
}
