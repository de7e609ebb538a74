"""Which ids keep a row of their own, and the schema that is left."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from torch import Tensor

from secateur_compress.learning.network import Layout
from secateur_core.features.schema import Schema

# A rare id turns up less often in new rows than it did in the rows that it was counted in.
_COUNT_DISCOUNT = 0.75


@dataclass(frozen=True)
class Selection:
    """Some of the roomy student's fields and rows."""

    schema: Schema
    fields: Tensor
    slots: Tensor
    rows: Tensor
    """Masks over the roomy student's fields, slots and rows."""
    new_rows: Tensor
    """Where each of its rows went. A removed id went to its field's fallback row."""

    def ids(self, all_ids: Tensor) -> Tensor:
        return self.new_rows[all_ids[:, self.slots]]


class Vocabulary:
    """A student's ids, in order of the loss that would follow if they shared their field's fallback row."""

    def __init__(self, schema: Schema, table: Tensor, uses: Tensor, curvatures: Tensor) -> None:
        self.schema, self.layout = schema, Layout.of(schema)
        self.uses = (uses - _COUNT_DISCOUNT).clamp(min=1 - _COUNT_DISCOUNT).float()
        importance = torch.full((len(table),), torch.inf)
        for field, start, curvature in zip(schema.fields, schema.offsets, curvatures, strict=False):
            if field.vocabulary:
                rows = slice(start + field.first_row, start + field.rows)
                importance[rows] = _importance(table[rows], self.uses[rows], curvature)
        self._order = importance.argsort(stable=True)[: int(importance.isfinite().sum())]
        self._ranks = [
            (self.layout.field_of_row[self._order] == index).nonzero()[:, 0].numpy()
            for index in range(len(schema.fields))
        ]
        self._id_bytes = [len(msgspec.json.encode(field.vocabulary)) for field in schema.fields]
        self._sizes: dict[float, np.ndarray] = {}

    @property
    def ids(self) -> int:
        return len(self._order)

    def size(self, fields: Sequence[bool], rate: float) -> tuple[int, int]:
        """The table's rows and about how many bytes of ids are left, without building either."""
        if rate not in self._sizes:
            removed = np.array([ranks.searchsorted(round(rate * self.ids)) for ranks in self._ranks])
            shares = 1 - removed / np.array([max(len(ranks), 1) for ranks in self._ranks])
            self._sizes[rate] = np.stack([np.diff(self.schema.offsets) - removed, shares * self._id_bytes])
        rows, id_bytes = self._sizes[rate] @ np.array(fields)
        return int(rows), int(id_bytes)

    def _kept_rows(self, rate: float) -> Tensor:
        removed = self._order[: round(rate * self.ids)]
        return torch.ones(len(self.uses), dtype=torch.bool).index_fill_(0, removed, False)

    def select(self, fields: Tensor, rate: float) -> Selection:
        layout = self.layout
        rows = self._kept_rows(rate) & fields[layout.field_of_row]
        places = (rows.cumsum(0) - 1).int()
        kept = []
        for field, start, keep in zip(self.schema.fields, self.schema.offsets, fields, strict=False):
            if keep:
                stays = rows[start + field.first_row :][: len(field.vocabulary)].nonzero()[:, 0].tolist()
                kept.append(
                    msgspec.structs.replace(field, vocabulary=tuple(field.vocabulary[i] for i in stays))
                )
        return Selection(
            schema=Schema(self.schema.columns, tuple(kept)),
            fields=fields,
            slots=fields[layout.field_of_slot],
            rows=rows,
            new_rows=places.where(rows, places[layout.fallback_rows][layout.field_of_row]),
        )

    def merge(self, table: Tensor, before: Selection, after: Selection) -> Tensor:
        """The table of `before` as that of `after`. Rows that now share one are averaged by their use."""
        live = after.fields[self.layout.field_of_row]
        targets, uses = after.new_rows[live], self.uses[live, None]
        vectors = torch.cat([table[before.new_rows[live]] * uses, uses], 1)
        sums = torch.zeros(after.schema.offsets[-1], vectors.shape[1]).index_add_(0, targets, vectors)
        return sums[:, :-1] / sums[:, -1:]


def _importance(vectors: Tensor, uses: Tensor, curvature: Tensor) -> Tensor:
    """Use times distance from the fallback row, which itself settles among the ids that matter least."""
    importance = uses
    for _ in range(3):
        shares = uses * (importance <= importance.median())
        offsets = vectors - shares @ vectors / shares.sum()
        importance = uses * ((offsets @ curvature) * offsets).sum(1)
    return importance
