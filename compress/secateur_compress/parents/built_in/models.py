"""The dense parents. Each maps the table's rows for a batch, [rows, slots, dimension], to logits."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from secateur_compress.learning.network import Network, Shape

DROPOUT = 0.2
CROSS_LAYERS = 3


class Dropout(nn.Module):
    """`nn.Dropout` draws a double for each value, which is slow on a CPU. This draws a byte."""

    generator: torch.Generator | None = None
    """Its own, so that a network trains the same whatever is trained beside it."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        words = torch.empty(values.numel() // 8 + 1, dtype=torch.int64, device=values.device)
        noise = (
            words.random_(-(2**63), None, generator=self.generator)
            .view(torch.uint8)[: values.numel()]
            .view_as(values)
        )
        dropped = round(256 * DROPOUT)
        return values * noise.ge_(dropped).to(values.dtype).mul_(256 / (256 - dropped))


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([inputs, *hidden]))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in hidden)
        self.dropout = Dropout()
        self.head = nn.Linear(hidden[-1], 1)

    def forward(self, values: Tensor) -> Tensor:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            values = self.dropout(norm(linear(values)).relu())
        return self.head(values)[:, 0].float()


class Dense(Network):
    mlp: MLP


class DeepFM(Dense):
    """Guo et al., 2017. The table's last column is the first-order weight."""

    extra_columns = 1

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.mlp = MLP(len(shape.widths) * shape.dimension, shape.hidden)

    def logits(self, slots: Tensor) -> Tensor:
        vectors, first_order = slots[..., :-1], slots[..., -1]
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return first_order.sum(1) + pairs + self.mlp(self.pool(vectors).flatten(1))


class DCNv2(Dense):
    """Wang et al., 2021, in its parallel form."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        inputs = len(shape.widths) * shape.dimension
        self.crosses = nn.ModuleList(nn.Linear(inputs, inputs) for _ in range(CROSS_LAYERS))
        self.cross_head = nn.Linear(inputs, 1, bias=False)
        self.mlp = MLP(inputs, shape.hidden)

    def logits(self, slots: Tensor) -> Tensor:
        crossed = inputs = self.pool(slots).flatten(1)
        for cross in self.crosses:
            crossed = inputs * cross(crossed) + crossed
        return self.cross_head(crossed)[:, 0].float() + self.mlp(inputs)


class DLRM(Dense):
    """Naumov et al., 2019. Quantities come as buckets, so the fields' vectors stand in for the bottom MLP."""

    pairs: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        fields = len(shape.widths)
        first, second = torch.triu_indices(fields, fields, 1)
        self.register_buffer("pairs", first * fields + second, persistent=False)
        self.mlp = MLP(fields * shape.dimension + len(self.pairs), shape.hidden)

    def logits(self, slots: Tensor) -> Tensor:
        return self.mlp(self.mlp_inputs(slots))

    def mlp_inputs(self, slots: Tensor) -> Tensor:
        vectors = self.pool(slots)
        with torch.autocast(slots.device.type, enabled=False):
            dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.cat([vectors.flatten(1), dots], 1)


ARCHITECTURES: dict[str, type[Dense]] = {"deepfm": DeepFM, "dcnv2": DCNv2, "dlrm": DLRM}
