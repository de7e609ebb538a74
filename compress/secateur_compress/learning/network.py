"""What every ranker shares: one table for all fields, and a calibrated logit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from secateur_compress.learning.calibration import followed_by
from secateur_core.features.schema import FALLBACK, PADDING, Schema

_BATCH = 4096


@dataclass(frozen=True)
class Shape:
    architecture: str
    widths: tuple[int, ...]
    """Each field's slots: one, or a list's width."""
    rows: int
    dimension: int
    hidden: tuple[int, ...]
    squares: int = 0
    bits: int = 32
    fine_columns: int = 0
    """How many of a 4-bit table's first columns have 8 bits all the same."""


@dataclass(frozen=True)
class Layout:
    """Where a schema's fields lie in the table and among a row's slots."""

    field_of_row: Tensor
    field_of_slot: Tensor
    fallback_rows: Tensor
    """One for each field."""
    padding_rows: Tensor
    """One for each list. They stay zero, so that a list is the sum of its values."""

    @staticmethod
    def of(schema: Schema) -> "Layout":
        fields, starts = schema.fields, torch.tensor(schema.offsets[:-1])
        return Layout(
            field_of_row=torch.repeat_interleave(torch.tensor([field.rows for field in fields])),
            field_of_slot=torch.repeat_interleave(torch.tensor([field.width for field in fields])),
            fallback_rows=starts + FALLBACK,
            padding_rows=starts[torch.tensor([field.kind == "list" for field in fields])] + PADDING,
        )


@dataclass(frozen=True)
class Affine:
    """A linear layer as plain data: `inputs @ weight + bias`."""

    weight: Tensor
    bias: Tensor

    @staticmethod
    def of(layer: nn.Module) -> "Affine":
        assert isinstance(layer, nn.Linear)
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach().clone()
        return Affine(layer.weight.detach().T.clone(), bias)

    @staticmethod
    def fit(inputs: Tensor, targets: Tensor) -> "Affine":
        """Least squares. The bias takes over whatever a removed unit added on average."""
        mean, target_mean = inputs.mean(0), targets.mean(0)
        centred = inputs - mean
        gram = (centred.T @ centred).double()
        ridge = torch.diag(1e-4 * gram.diag() + 1e-6 * gram.diag().mean() + 1e-12)
        weight = torch.linalg.solve(gram + ridge, (centred.T @ (targets - target_mean)).double()).float()
        return Affine(weight, target_mean - mean @ weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.bias, inputs, self.weight)

    def outputs(self, kept: Tensor) -> "Affine":
        return Affine(self.weight[:, kept], self.bias[kept])


class Network(nn.Module):
    extra_columns = 0
    calibration: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.table = nn.Embedding.from_pretrained(
            torch.zeros(shape.rows, shape.dimension + self.extra_columns), freeze=False
        )
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def logits(self, slots: Tensor) -> Tensor:
        raise NotImplementedError

    def calibrated(self, slots: Tensor) -> Tensor:
        return self.logits(slots) * self.calibration[0] + self.calibration[1]

    def recalibrate(self, slope: float, shift: float) -> None:
        """Pass the logits, as they now come out, through one more line."""
        self.calibration = followed_by(self.calibration, slope, shift)

    def forward(self, ids: Tensor) -> Tensor:
        return self.calibrated(self.table(ids))

    def pool(self, slots: Tensor) -> Tensor:
        """A vector for each field: a list's slots are added up."""
        if max(self.shape.widths) == 1:
            return slots
        parts = slots.split(list(self.shape.widths), 1)
        return torch.cat([part if part.shape[1] == 1 else part.sum(1, keepdim=True) for part in parts], 1)

    @torch.no_grad()
    def predict(self, ids: np.ndarray) -> np.ndarray:
        """Logits for any number of rows."""
        self.eval()
        device = self.calibration.device
        batches = (
            torch.tensor(ids[start : start + _BATCH], device=device) for start in range(0, len(ids), _BATCH)
        )
        return torch.cat([self(batch).float() for batch in batches]).cpu().numpy()


class Encoded(NamedTuple):
    """A network, with the schema that turns raw rows into its ids."""

    schema: Schema
    network: Network


class Scores(nn.Module):
    """A ranker as it is served: probabilities."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.sigmoid(self.network(*inputs))
