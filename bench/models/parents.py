"""Trains the dense image classifiers that the benchmark starts from."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.models.cifar import Images
from secateur_compress.recipes.prune.padding import skipping_padding

PATIENCE = 2


def _logits(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    output = model(images)
    return getattr(output, "logits", output).float()


@torch.no_grad()
def hits(model: nn.Module, images: Images) -> torch.Tensor:
    """For each image, whether the model is right."""
    model.eval()
    with skipping_padding(model), sdpa_kernel(SDPBackend.MATH):
        return torch.cat([_logits(model, x).argmax(1) == y for x, y in images])


def epoch(model: nn.Module, images: Images, optimiser: torch.optim.Optimizer, after_step: Callable) -> None:
    model.train()
    with skipping_padding(model), sdpa_kernel(SDPBackend.MATH):
        for x, y in images:
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(_logits(model, x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            after_step()


def trained(model: nn.Module, train: Images, valid: Images, epochs: int, path: Path) -> nn.Module:
    """One cycle of `epochs`, then a low learning rate until validation accuracy stops rising."""
    model = model.to(memory_format=torch.channels_last)
    if not path.exists():
        torch.manual_seed(0)
        started = time.process_time()
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, 2e-3, total_steps=epochs * len(train) + 1, pct_start=0.15, cycle_momentum=False
        )
        history: list[float] = []
        best = {}
        while len(history) < epochs or max(history[-PATIENCE:]) > max(history[:-PATIENCE]):
            if len(history) == epochs:
                optimiser.param_groups[0]["lr"] = 2e-5
            epoch(model, train, optimiser, cycle.step if len(history) < epochs else lambda: None)
            history.append(hits(model, valid).float().mean().item())
            print(f"{path.stem} epoch {len(history)}: validation accuracy {history[-1]:.4f}", flush=True)
            if history[-1] == max(history):
                best = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
        facts = {"validation": history, "cpu_seconds": time.process_time() - started}
        path.with_suffix(".json").write_text(json.dumps(facts))
        save_file(best, path)
    model.load_state_dict(load_file(path))
    return model.eval()
