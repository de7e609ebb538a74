"""CIFAR-10 as batches, decoded once."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image

VALID_ROWS = 5000
_MEAN = torch.tensor([0.485, 0.456, 0.406]) * 255
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]) * 255


@dataclass(frozen=True)
class Images:
    """Batches of (images, labels). For training they are shuffled, shifted by up to 2 pixels and mirrored."""

    pixels: torch.Tensor
    labels: torch.Tensor
    training: bool
    batch: int = 250

    def __len__(self) -> int:
        return len(self.labels) // self.batch

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        order = (torch.randperm if self.training else torch.arange)(len(self.labels))
        for rows in order.split(self.batch):
            pixels = _augmented(self.pixels, rows) if self.training else self.pixels[rows]
            yield ((pixels - _MEAN) / _DEVIATION).permute(0, 3, 1, 2), self.labels[rows]


def _augmented(pixels: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    y, x = (torch.arange(32) + torch.randint(-2, 3, (2, len(rows), 1))).clamp(0, 31)
    x = torch.where(torch.rand(len(rows), 1) < 0.5, x.flip(1), x)
    return pixels[rows[:, None, None], y[:, :, None], x[:, None, :]]


def _decoded(source: Path, cache: Path) -> tuple[torch.Tensor, torch.Tensor]:
    if not cache.exists():
        table = pl.read_parquet(source).sample(fraction=1.0, shuffle=True, seed=0)
        pixels = np.stack([np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB")) for jpeg in table["jpeg"]])
        np.savez(cache, pixels=pixels, labels=table["label"].rank("dense").cast(pl.Int64).to_numpy() - 1)
    stored = np.load(cache)
    return torch.from_numpy(stored["pixels"]), torch.from_numpy(stored["labels"])


def splits(data: Path, cache: Path) -> tuple[Images, Images, Images]:
    """45,000 images to train on, 5,000 to validate on, and the 10,000 test images."""
    pixels, labels = _decoded(data / "cifar10" / "train.parquet", cache / "cifar-train.npz")
    return (
        Images(pixels[VALID_ROWS:], labels[VALID_ROWS:], training=True),
        Images(pixels[:VALID_ROWS], labels[:VALID_ROWS], training=False),
        Images(*_decoded(data / "cifar10" / "test.parquet", cache / "cifar-test.npz"), training=False),
    )
