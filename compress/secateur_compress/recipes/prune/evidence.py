"""What a few training batches reveal about a model. Each part is worked out when it is first asked for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from secateur_compress.parents.module.batches import Rows
from secateur_compress.parents.module.hooks import watching
from secateur_compress.parents.module.objective import Objective
from secateur_compress.parents.module.shapes import BATCH_NORMS, CONVOLUTIONS, TRANSPOSED, tensors_of
from secateur_compress.parents.module.wrappers import Wrapper

_FEWEST_BATCHES, _MOST_BATCHES, _ROWS = 4, 32, 1500
_SAMPLES = 8192
# Weights that these batches never reached, such as rare ids' rows, are still ordered by their size.
_GRADIENT_FLOOR = 0.01


def draw(batches: Iterator[Rows]) -> list[Rows]:
    drawn: list[Rows] = []
    while len(drawn) < _FEWEST_BATCHES or (sum(map(len, drawn)) < _ROWS and len(drawn) < _MOST_BATCHES):
        drawn.append(next(batches))
    return drawn


class Evidence:
    def __init__(self, wrapper: Wrapper, objective: Objective, batches: Sequence[Rows]) -> None:
        self.model = wrapper.model
        self.wrapper = wrapper
        self._objective = objective
        self._batches = batches

    def _outputs(self, batches: Sequence[Rows]) -> Iterable[tuple[Tensor, Rows]]:
        self.wrapper.eval()
        device = next(self.model.parameters()).device
        for rows in (rows.to(device) for rows in batches):
            yield self.wrapper(*rows.inputs), rows

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in tensors_of(self.model).items()}

    @cached_property
    def saliency(self) -> dict[str, Tensor]:
        """|w · ∂L/∂w|. Each batch's gradient is taken in size, since they cancel in a converged model."""
        named = {name: tensor for name, tensor in tensors_of(self.model).items() if tensor.requires_grad}
        totals = {name: torch.zeros_like(tensor) for name, tensor in named.items()}
        with torch.enable_grad():
            for output, rows in self._outputs(self._batches):
                loss = self._objective.loss(output, rows)
                gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
                for total, gradient in zip(totals.values(), gradients, strict=True):
                    total += gradient.abs()
        return {
            name: total.add_(_GRADIENT_FLOOR * total.mean()).mul_(self.weights[name].abs())
            for name, total in totals.items()
        }

    @cached_property
    @torch.no_grad()
    def activations(self) -> dict[str, Tensor]:
        """What each layer reads: a sample from all batches and positions, with a column for each input."""
        samples = defaultdict(list)

        def keep(name: str, module: nn.Module, given: Tensor, _: Tensor) -> None:
            given = given if isinstance(module, nn.Linear) else given.movedim(1, -1)
            given = given.reshape(-1, given.shape[-1])
            samples[name].append(given[torch.randperm(len(given))[: _SAMPLES // len(self._batches)]].float())

        with watching(self.model, (nn.Linear, *CONVOLUTIONS, *TRANSPOSED), keep):
            list(self._outputs(self._batches))
        return {name: torch.cat(parts) for name, parts in samples.items()}

    @cached_property
    @torch.no_grad()
    def gains(self) -> dict[str, Tensor]:
        """For each layer that a BatchNorm follows directly, how much that scales each of its outputs."""
        sources: list[tuple[str, Tensor]] = []
        gains = {}

        def note(name: str, module: nn.Module, given: Tensor, output: Tensor) -> None:
            if not isinstance(module, BATCH_NORMS):
                sources.append((name, output))
            elif module.running_var is not None:
                gain = (module.running_var + module.eps).rsqrt() * (
                    module.weight.abs() if module.affine else 1
                )
                gains.update({source: gain for source, made in sources if made is given})

        with watching(self.model, (nn.Linear, *CONVOLUTIONS, *TRANSPOSED, *BATCH_NORMS), note):
            list(self._outputs([self._batches[0][:2]]))
        return gains
