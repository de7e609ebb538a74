"""A compact child that takes the inputs of the user's module, and answers in its form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor, nn

from secateur_compress.learning.network import Network
from secateur_compress.learning.weights import Header, Weights
from secateur_compress.parents.module.batches import Signature
from secateur_core.features.schema import FALLBACK, PADDING, Field, Schema


class Place(msgspec.Struct, frozen=True):
    """Where a column lies among the module's inputs, each flattened to one row of values."""

    input: int
    start: int
    padding: int | None
    """The user's index that fills up a list."""
    direction: tuple[float, ...] = ()
    """A field reads the product of the vector that starts here with this."""


class Answer(msgspec.Struct, frozen=True):
    """The form of the module's output."""

    probabilities: bool
    row_shape: tuple[int, ...]
    container: Literal["tensor", "tuple", "dict"]
    key: str = ""


class Wiring(msgspec.Struct, frozen=True):
    signature: Signature
    answer: Answer
    places: tuple[Place, ...]
    """One for each of the network's fields."""
    first_buckets: tuple[int | None, ...]
    """The row of a number's lowest bucket. None for a field of ids."""


@dataclass(frozen=True)
class Interface:
    """What a child has to know of a module to be called in its place. It holds no code of the user's."""

    signature: Signature
    answer: Answer
    places: Mapping[str, Place]
    indices: Mapping[str, Mapping[str, int]]
    """Both by column."""

    def student(self, network: Network, schema: Schema) -> "Student":
        lookups, first_buckets = [], []
        for field, start in zip(schema.fields, schema.offsets, strict=False):
            first, padding = start + field.first_row, self.places[field.column].padding
            first_buckets.append(first if field.kind == "bucket" else None)
            if field.kind == "bucket":
                lookups.append(torch.tensor(field.edges, dtype=torch.float64))
                continue
            indices = self.indices[field.column]
            # The last entry stands for every index past the highest.
            rows = torch.full((max(*indices.values(), padding or 0, 0) + 2,), start + FALLBACK)
            known = [
                (indices[text], row) for row, text in enumerate(field.vocabulary, first) if text in indices
            ]
            for index, row in [*known, *([] if padding is None else [(padding, start + PADDING)])]:
                rows.numpy()[index] = row
            lookups.append(rows)
        places = tuple(map(self._place_of, schema.fields))
        return Student(network, Wiring(self.signature, self.answer, places, tuple(first_buckets)), lookups)

    def _place_of(self, field: Field) -> Place:
        place, within = self.places[field.column], 0 if field.direction else field.part or 0
        return Place(place.input, place.start + within, place.padding, field.direction)


class Student(nn.Module):
    def __init__(self, network: Network, wiring: Wiring, lookups: Sequence[Tensor]) -> None:
        """`lookups` has for each field its row for every index of the user's, or the edges of its buckets."""
        super().__init__()
        self.network, self.wiring = network, wiring
        for field, lookup in enumerate(lookups):
            self.register_buffer(f"lookup_{field}", lookup)

    @staticmethod
    def of(network: Network, stored: Weights) -> "Student":
        lookups = [stored.extras[f"lookup_{field}"] for field in range(len(network.shape.widths))]
        return Student(network, msgspec.convert(stored.header.wiring, Wiring), lookups).eval()

    def weights(self) -> Weights:
        header = Header(shape=self.network.shape, wiring=msgspec.to_builtins(self.wiring))
        return Weights(header, self.network.state_dict(), dict(self.named_buffers(recurse=False)))

    def forward(self, *arguments: Any, **named: Tensor) -> Any:
        wiring, answer = self.wiring, self.wiring.answer
        inputs = [each.reshape(len(each), -1) for each in wiring.signature.received(arguments, named)]
        slots = []
        for place, first_bucket, width, lookup in zip(
            wiring.places, wiring.first_buckets, self.network.shape.widths, self.buffers(False), strict=True
        ):
            values = inputs[place.input][:, place.start : place.start + (len(place.direction) or width)]
            if place.direction:
                values = values.double() @ lookup.new_tensor(place.direction)[:, None]
            if first_bucket is None:
                slots.append(lookup[values.long().clamp(-1, len(lookup) - 1)])
            else:
                slots.append(first_bucket + torch.bucketize(values.double().contiguous(), lookup, right=True))
        logits = self.network(torch.cat(slots, 1))
        output = (logits.sigmoid() if answer.probabilities else logits).reshape(-1, *answer.row_shape)
        return {"tensor": output, "tuple": (output,), "dict": {answer.key: output}}[answer.container]
