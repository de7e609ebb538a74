"""The form that the compact recipe gives to any ranker.

    logit = MLP(x) + Σ curve·s² + Σ slope·s, where x is the fields' vectors side by side, and s = xP + b

A factorisation machine is exactly such a sum of squares, and so is one cross layer. Everything reads x
through a linear layer, so each field's vectors can be rotated, shortened and rescaled for free.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from secateur_compress.learning.network import Affine, Network, Shape

# The table's columns have unit variance. Rare large values are clipped, so that common ones get finer steps.
STEPS = {8: 1 / 16, 4: 0.4}


def fine_columns(dimension: int, bits: int) -> int:
    """The first column matters far more than the rest, and would bear half of the loss at 4 bits."""
    return int(bits == 4 and dimension > 2)


class Compact(Network):
    steps: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        inputs = len(shape.widths) * shape.dimension
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([inputs, *shape.hidden, 1]))
        bits = [8] * shape.fine_columns + [shape.bits] * (shape.dimension - shape.fine_columns)
        steps, half = torch.tensor([STEPS.get(each, 1.0) for each in bits]), 2.0 ** (torch.tensor(bits) - 1)
        for name, values in {"steps": steps, "lowest": -half * steps, "highest": (half - 1) * steps}.items():
            self.register_buffer(name, values, persistent=False)
        if shape.squares:
            self.projection = nn.Linear(inputs, shape.squares)
            self.curve = nn.Parameter(torch.zeros(shape.squares))
            self.slope = nn.Parameter(torch.zeros(shape.squares))

    @staticmethod
    @torch.no_grad()
    def assemble(
        shape: Shape, table: Tensor, layers: Sequence[Affine], squares: tuple[Affine, Tensor, Tensor] | None
    ) -> "Compact":
        """`shape` gives the widths and the bits, and the tensors give the rest."""
        compact = Compact(
            replace(
                shape,
                architecture="compact",
                rows=len(table),
                dimension=table.shape[1],
                fine_columns=fine_columns(table.shape[1], shape.bits),
                hidden=tuple(len(layer.bias) for layer in layers[:-1]),
                squares=len(squares[1]) if squares else 0,
            )
        )
        compact.table.weight.copy_(table)
        pairs = list(zip(compact.layers, layers, strict=True))
        if squares:
            pairs.append((compact.projection, squares[0]))
            compact.curve.copy_(squares[1])
            compact.slope.copy_(squares[2])
        for linear, affine in pairs:
            linear.load_state_dict({"weight": affine.weight.T, "bias": affine.bias})
        return compact.eval()

    @property
    def quantised(self) -> bool:
        return self.shape.bits in STEPS

    def codes(self, vectors: Tensor) -> Tensor:
        return vectors.detach().clamp(self.lowest, self.highest).div_(self.steps).round_()

    def inputs(self, slots: Tensor) -> Tensor:
        if self.quantised:
            # The gradient passes straight through the rounding.
            slots = slots + self.codes(slots).mul_(self.steps).sub_(slots.detach())
        return self.pool(slots).flatten(1)

    def logits(self, slots: Tensor) -> Tensor:
        values = inputs = self.inputs(slots)
        for layer in self.layers[:-1]:
            values = layer(values).relu()
        logits = self.layers[-1](values)[:, 0].float()
        if self.shape.squares:
            sums = self.projection(inputs)
            logits = logits + sums.square() @ self.curve + sums @ self.slope
        return logits

    @torch.no_grad()
    def round_weights(self) -> None:
        """Put the dense weights on the 8-bit grid in which they are stored."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                codes, scales = quantise_columns(module.weight.T)
                module.weight.copy_((codes * scales).T)


def quantise_columns(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(0).clamp(min=1e-20) / 127
    return (weight / scales).round(), scales
