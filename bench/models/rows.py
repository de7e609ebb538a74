"""What all rows of the benchmark share: the parents, and a cache in which nothing is run twice."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

import secateur
from bench.models import cifar, parents, resnet, vit
from secateur_compress.gate.verdicts import judge
from secateur_compress.pipeline.export import export_onnx, write_sample
from secateur_compress.pipeline.latency import measure
from secateur_core.home.manifest import MODEL
from secateur_core.quality.metrics import mean_estimate

Row = dict[str, Any]
"""Figures by name. A list is a `pair`, which is timed only when the row is shown."""


@dataclass(frozen=True)
class Bench:
    data: Path
    cache: Path

    def row(self, name: str, run: Callable[["Bench"], Row]) -> Row:
        path = self.cache / f"row-{name}.json"
        if not path.exists():
            torch.manual_seed(0)
            started = time.process_time()
            path.write_text(json.dumps(run(self) | {"cpu_seconds": round(time.process_time() - started)}))
        return json.loads(path.read_text())

    @cached_property
    def images(self) -> tuple[cifar.Images, cifar.Images, cifar.Images]:
        return cifar.splits(self.data, self.cache)

    def resnet(self) -> nn.Module:
        path = self.cache / "resnet18.safetensors"
        model = resnet.ResNet18() if path.exists() else resnet.pretrained()
        return parents.trained(model, *self.images[:2], 15, path)

    def vit(self) -> nn.Module:
        return parents.trained(vit.untrained(), *self.images[:2], 6, self.cache / "vit.safetensors")

    def compress(self, parent: nn.Module, **options: Any) -> "secateur.Result":
        return secateur.compress(parent, *self.images, out=self.cache / "results", **options)

    def accuracy(self, parent: nn.Module, child: nn.Module) -> Row:
        """On the test images. The change is in points, with its paired 95% interval."""
        before, after = (parents.hits(model, self.images[2]).double() for model in (parent, child))
        change, margin = (after - before).mean(), 1.96 * (after - before).std() / len(after) ** 0.5
        verdict = judge(mean_estimate(before.numpy()), mean_estimate(after.numpy()), 0.01, "accuracy")
        return {
            "accuracy": f"{after.mean():.2%}",
            "change": f"{100 * change:+.2f} ± {100 * margin:.2f}",
            "loss_bound": f"{verdict.upper_bound:.2%}",
        }

    def exported(self, model: nn.Module, name: str) -> Path:
        """A folder with the model's plain export."""
        folder = self.cache / name
        folder.mkdir(exist_ok=True)
        inputs = {"input": next(iter(self.images[1]))[0].contiguous().numpy()}
        export_onnx(model, inputs, folder / MODEL)
        write_sample(inputs, folder)
        return folder


def pair(child: Path, parent: Path) -> list[str]:
    return [str(child), str(parent)]


def shown(value: object) -> object:
    if not isinstance(value, list):
        return value
    figures = measure(*map(Path, value))
    low, high = figures.speedup_interval
    return f"{figures.speedup:.2f}× faster ({low:.2f} to {high:.2f}), {figures.size_ratio:.2f}× smaller"


def summary(result: "secateur.Result") -> Row:
    gate = result.gate
    standing = "passed" if gate.passed else "failed"
    return {
        "parent": f"{gate.parent[gate.metric]:.4f}",
        "gate": f"{standing}, loss {gate.loss:.3%}, at most {gate.upper_bound:.3%}",
        "shipped": pair(result.outcome.folder, result.outcome.folder.with_name("parent")),
        "parameters_removed": f"{result.outcome.point.parameter_rate:.1%}",
        "report": str(result.report_path),
    }
