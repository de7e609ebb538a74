"""The form that every pruned ranker takes, whichever architecture its parent had.

    logit = MLP(x) + Σ curve·s² + Σ slope·s, where x is the fields' vectors side by side, and s = xP + b

A factorisation machine is exactly such a sum of squares, and so is one cross layer. Everything reads x
through a linear layer, so each field's vectors can be rotated, shortened and rescaled for free.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from secateur_compress.ranking.network import Affine, Network, Shape

# The table's columns have unit variance. Rare large values are clipped, so that common ones get finer steps.
STEPS = {8: 1 / 16, 4: 0.4}


class Compact(Network):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        inputs = len(shape.widths) * shape.dimension
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([inputs, *shape.hidden, 1]))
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
    def limits(self) -> tuple[float, float]:
        """The range of a quantised table's values."""
        half, step = 2 ** (self.shape.bits - 1), STEPS[self.shape.bits]
        return -half * step, (half - 1) * step

    def codes(self, vectors: Tensor) -> Tensor:
        return vectors.detach().clamp(*self.limits).div_(STEPS[self.shape.bits]).round_()

    def inputs(self, slots: Tensor) -> Tensor:
        if self.shape.bits in STEPS:
            # The gradient passes straight through the rounding.
            slots = slots + self.codes(slots).mul_(STEPS[self.shape.bits]).sub_(slots.detach())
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
