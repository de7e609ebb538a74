"""The fields that a refresh reads: a version's own with further ids, and then those that it had dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import polars as pl
from msgspec.structs import replace

from secateur_core.features.encoder import Encoder, kept_ids
from secateur_core.features.schema import FALLBACK, IDS, PADDING, UNKNOWN_ID, Field, Schema

MOST_ADDED_IDS = 2_000_000
"""Shared evenly among the fields. Past it, the commonest new ids get in, and the longest silent go."""
_USUAL_FIELDS = 8
"""With more fields than this, each one's prior is narrower, so that their sum's is not wider."""


@dataclass(frozen=True)
class Vocabulary:
    """Each field of `own` has the same place in `schema`, and the same first rows."""

    own: Schema
    schema: Schema

    @staticmethod
    def of(own: Schema, parent: Schema) -> "Vocabulary":
        names = {field.name for field in own.fields if field.rows}
        dropped = [
            replace(field, vocabulary=()) for field in parent.fields if field.rows and field.name not in names
        ]
        if not own.offsets[-1]:
            # A model of numbers alone still has a base rate to follow.
            dropped.append(replace(own.fields[0], kind="bucket"))
        return Vocabulary(own, replace(own, fields=(*own.fields, *dropped)))

    def encode(self, rows: pl.DataFrame) -> np.ndarray:
        return self._encoder.encode_frame(rows)[IDS]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.schema)

    @cached_property
    def field_of_slot(self) -> np.ndarray:
        return np.repeat(
            np.arange(len(self.schema.fields)),
            [field.width * bool(field.rows) for field in self.schema.fields],
        )

    @cached_property
    def field_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.schema.fields)), np.diff(self.schema.offsets))

    @cached_property
    def _local_rows(self) -> np.ndarray:
        return np.arange(self.schema.offsets[-1]) - np.take(self.schema.offsets, self.field_of_row)

    @cached_property
    def is_own(self) -> np.ndarray:
        """For each table row, whether the version has one for the same value."""
        sizes = np.zeros(len(self.schema.fields), int)
        sizes[: len(self.own.fields)] = np.diff(self.own.offsets)
        return self._local_rows < sizes[self.field_of_row]

    @cached_property
    def is_added_id(self) -> np.ndarray:
        firsts = [
            field.first_row if field.kind in ("id", "list") else field.rows for field in self.schema.fields
        ]
        return ~self.is_own & (self._local_rows >= np.take(firsts, self.field_of_row))

    def own_rows(self) -> np.ndarray:
        """For each table row of the version's own fields, the row that the version itself looks up."""
        count = self.schema.offsets[len(self.own.fields)]
        local = np.where(self.is_own, self._local_rows, FALLBACK)[:count]
        return (local + np.take(self.own.offsets, self.field_of_row[:count])).astype(np.int32)

    def scales(self) -> np.ndarray:
        """Each table row's share of a prior. The ids of one list share theirs, and its filler has none."""
        fields = self.schema.fields
        widths, lists = np.array([(field.width, field.kind == "list") for field in fields])[
            self.field_of_row
        ].T
        return min(1, _USUAL_FIELDS / len(fields)) / widths * ~((self._local_rows == PADDING) & (lists == 1))

    @property
    def room_in_a_field(self) -> int:
        return MOST_ADDED_IDS // max(sum(field.kind in ("id", "list") for field in self.schema.fields), 1)

    def grown(self, rows: pl.DataFrame) -> tuple["Vocabulary", np.ndarray]:
        """With the new ids of `rows`. Also returns each table row's earlier place, or −1 for a new one."""
        fields, sources = [], []
        for field, offset, added in zip(
            self.schema.fields, self.schema.offsets, self._new_ids(rows), strict=False
        ):
            fields.append(replace(field, vocabulary=(*field.vocabulary, *added)))
            sources += [np.arange(offset, offset + field.rows), np.full(len(added), -1)]
        return self._with(fields), np.concatenate(sources)

    def _new_ids(self, rows: pl.DataFrame) -> Iterator[list[str]]:
        columns = {column.name: column for column in self.schema.columns}
        for field in self.schema.fields:
            if field.kind not in ("id", "list"):
                yield []
                continue
            ids = rows[field.column].alias("id")
            if field.kind == "list":
                ids = kept_ids(ids, columns[field.column], field.width).explode(empty_as_null=False)
                ids = ids.filter(ids != "")
            known = pl.Series([*field.vocabulary, UNKNOWN_ID], dtype=pl.String)
            counts = ids.filter(~ids.is_in(known.implode())).value_counts()
            yield (
                counts.sort("count", "id", descending=[True, False])["id"]
                .head(self.room_in_a_field)
                .to_list()
            )

    def without(self, unwanted: np.ndarray, fields: Sequence[int] = ()) -> tuple["Vocabulary", np.ndarray]:
        """Less the added ids among the table rows marked `unwanted`, and less some of the dropped fields."""
        stays = ~(unwanted & self.is_added_id) & ~np.isin(self.field_of_row, fields)
        kept = []
        for index, (field, offset) in enumerate(zip(self.schema.fields, self.schema.offsets, strict=False)):
            if index not in fields:
                mask = stays[offset + field.first_row :][: len(field.vocabulary)]
                kept.append(
                    field
                    if mask.all()
                    else replace(field, vocabulary=tuple(compress(field.vocabulary, mask.tolist())))
                )
        return self._with(kept), np.flatnonzero(stays)

    def _with(self, fields: Sequence[Field]) -> "Vocabulary":
        same = tuple(fields) == self.schema.fields
        return self if same else Vocabulary(self.own, replace(self.schema, fields=tuple(fields)))
