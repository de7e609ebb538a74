"""Training a table at a cost that follows the batch, not the table."""

import torch
from torch import Tensor

_MEMORY = 0.99


class RowOptimiser:
    """RMSProp with one second moment for each row, which touches only the rows that a batch used."""

    def __init__(self, table: Tensor, frozen_rows: Tensor) -> None:
        self.table = table.detach()
        self._frozen_rows = frozen_rows.to(table.device)
        self._moments = torch.zeros(len(table), device=table.device)
        self._weights = torch.zeros(len(table), device=table.device)
        self._places = torch.zeros(len(table), dtype=torch.int64, device=table.device)

    def gather(self, ids: Tensor) -> Tensor:
        """The rows for `ids`, as a leaf whose gradient `step` takes."""
        return self.table.index_select(0, ids.flatten()).view(*ids.shape, -1).requires_grad_()

    def step(
        self, ids: Tensor, gradient: Tensor, rate: float, limits: tuple[Tensor, Tensor] | None = None
    ) -> None:
        ids = ids.flatten().long()
        # Each distinct row is summed at the place of one of its uses, which needs no sort.
        positions = torch.arange(len(ids), device=ids.device)
        places = self._places.scatter_(0, ids, positions).gather(0, ids)
        used = (places == positions).nonzero()[:, 0]
        rows = ids.gather(0, used)
        places = self._places.scatter_(0, rows, positions[: len(rows)]).gather(0, ids)
        gradient = gradient.reshape(len(ids), -1)
        sums = gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, places, gradient)

        moments = self._moments.gather(0, rows).lerp_(sums.square().mean(1), 1 - _MEMORY)
        weights = self._weights.gather(0, rows).mul_(_MEMORY).add_(1 - _MEMORY)
        self._moments.scatter_(0, rows, moments)
        self._weights.scatter_(0, rows, weights)
        steps = sums.mul_((weights / (moments + 1e-20)).sqrt_()[:, None])
        moved = self.table.index_select(0, rows).sub_(steps, alpha=rate)
        self.table.index_copy_(0, rows, moved.clamp_(*limits) if limits else moved)
        self.table.index_fill_(0, self._frozen_rows, 0)
