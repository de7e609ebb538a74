"""A user's model behind the one calling convention of training and export: tensors in, one tensor out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateur_compress.learning.network import Scores
from secateur_compress.parents.module.batches import Signature, output_key
from secateur_compress.parents.module.student import Answer
from secateur_core.features.schema import IDS, NUMBERS

EPSILON = 1e-7


class Wrapper(nn.Module):
    output_name = "output"

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.input_names = signature.names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.signature.call(self.model, inputs)

    def served(self) -> nn.Module:
        """What is exported."""
        return self

    def extras(self) -> dict[str, Tensor]:
        """What has to be stored beside the model's weights."""
        return {}


@dataclass(frozen=True)
class Wire:
    """Where one input of a user's ranker comes from."""

    columns: tuple[int, ...]
    """Places in a row's slots, counted on through its numbers."""
    shape: tuple[int, ...]
    dtype: torch.dtype


class Ranker(Wrapper):
    """Takes the encoder's `ids` and `numbers`, and returns calibrated logits."""

    output_name = "score"
    indices: Tensor | None
    calibration: Tensor

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        wires: Sequence[Wire],
        indices: Tensor | None,
        slots: int,
    ) -> None:
        super().__init__(model, signature)
        self.wires = tuple(wires)
        self.slots = slots
        self.gives_probabilities = False
        # The size of each table in the user's own code. A re-prune may add rows after these.
        self.declared_rows = {
            name: table.num_embeddings
            for name, table in model.named_modules()
            if isinstance(table, nn.Embedding)
        }
        has_numbers = any(column >= slots for wire in wires for column in wire.columns)
        self.input_names = (IDS,) * (slots > 0) + (NUMBERS,) * has_numbers
        # The user's index for each row of the schema's table. A built-in model needs none.
        self.register_buffer("indices", indices)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, *inputs: Tensor) -> Tensor:
        output = super().forward(*self._own_inputs(inputs)).float().reshape(-1)
        if self.gives_probabilities:
            # Written out, since a margin on both sides would merge all the scores near 1.
            output = (output + EPSILON**2).log() - (1 - output).clamp(min=EPSILON / 4).log()
        return output * self.calibration[0] + self.calibration[1]

    def _own_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        ids = inputs[0]
        if self.slots and self.indices is not None:
            ids = nn.functional.embedding(ids, self.indices[:, None]).squeeze(2)
        return [self._wired(wire, ids, inputs[-1]) for wire in self.wires]

    @torch.no_grad()
    def answer(self, inputs: Sequence[Tensor]) -> Answer:
        """The form in which the user's model answers."""
        own = self.eval()._own_inputs(inputs)
        whole, row_shape = (
            self.signature.whole_output(self.model, own),
            self.signature.call(self.model, own).shape[1:],
        )
        if isinstance(whole, Mapping):
            return Answer(self.gives_probabilities, tuple(row_shape), "dict", output_key(whole))
        return Answer(
            self.gives_probabilities, tuple(row_shape), "tensor" if isinstance(whole, Tensor) else "tuple"
        )

    def _wired(self, wire: Wire, ids: Tensor, numbers: Tensor) -> Tensor:
        if wire.columns == tuple(range(self.slots)) and wire.shape:
            return ids.to(wire.dtype).reshape(-1, *wire.shape)
        parts = [
            (ids[:, column] if column < self.slots else numbers[:, column - self.slots]).to(wire.dtype)
            for column in wire.columns
        ]
        return torch.stack(parts, 1).reshape(-1, *wire.shape) if wire.shape else parts[0]

    def served(self) -> nn.Module:
        return Scores(self)

    def unwired(self) -> Wrapper:
        """The model on the inputs of its own loaders."""
        return Wrapper(self.model, self.signature)

    def extras(self) -> dict[str, Tensor]:
        flag = {"gives_probabilities": torch.tensor(self.gives_probabilities)}
        return dict(self.named_buffers(recurse=False)) | flag


@torch.no_grad()
def predict(module: nn.Module, inputs: Sequence[Tensor], batch: int) -> Tensor:
    """Outputs on the CPU, for any number of rows."""
    module.eval()
    device = next(module.parameters()).device
    batches = zip(*(tensor.split(batch) for tensor in inputs), strict=True)
    return torch.cat([module(*(tensor.to(device) for tensor in each)).float().cpu() for each in batches])
