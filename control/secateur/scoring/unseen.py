"""Columns in which a table has far more unseen ids than its model is used to: a sign of another spelling."""

import unicodedata
from collections.abc import Iterator

import numpy as np
import polars as pl

from secateur_core.features.encoder import Encoder, cut_lists, kept_ids
from secateur_core.features.schema import Schema
from secateur_core.logs.sample import copy_of_rows

_SAMPLE_ROWS, _ROWS_OF_A_BATCH = 50_000, 5_000
_LEAST_EXCESS, _ERRORS = 0.1, 3


class UnseenIds:
    def __init__(self, schema: Schema, usual: pl.LazyFrame | None) -> None:
        """`usual` are rows that the model was tested on."""
        self._encoder, self._usual = Encoder(schema), usual
        self._parts: list[pl.DataFrame] = []
        self._stride = 1

    def watch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Keep an even sample of conformed rows, and pass them on."""
        part = batch.gather_every(self._stride * (1 + len(batch) // _ROWS_OF_A_BATCH))
        self._parts.append(copy_of_rows(part, np.ones(len(part), bool)))
        if sum(map(len, self._parts)) > _SAMPLE_ROWS:
            self._parts, self._stride = [each.gather_every(2) for each in self._parts], 2 * self._stride
        return batch

    def warnings(self) -> dict[str, str]:
        """By column."""
        rows = pl.concat(self._parts)
        cuts = {
            name: f"{share:.1%} of the lists in {name!r} are too long, and lose their oldest ids."
            for name, share in cut_lists(self._encoder.schema, rows).items()
        }
        return cuts | dict(self._unseen(rows))

    def _unseen(self, rows: pl.DataFrame) -> Iterator[tuple[str, str]]:
        usual = (
            {} if self._usual is None else self._encoder.unseen_rows(self._usual.head(_SAMPLE_ROWS).collect())
        )
        for name, unseen in self._encoder.unseen_rows(rows).items():
            if not unseen.any():
                continue
            share, before = unseen.mean(), usual[name].mean() if name in usual else 0.0
            example, twin = self._example(name, rows[name].filter(unseen))
            noise = (before * (1 - before) / len(rows)) ** 0.5
            if twin or share - before > max(_LEAST_EXCESS, _ERRORS * noise):
                spelling = f" The model knows it as {twin[:60]!a}." if twin else ""
                yield (
                    name,
                    f"In {name!r}, {share:.0%} of the rows have an unseen id, such as {example[:60]!a}, "
                    f"against {before:.0%} of the model's test rows.{spelling}",
                )

    def _example(self, name: str, cells: pl.Series) -> tuple[str, str | None]:
        """A common unseen id. If many only differ from known ones in spelling, one of those, and its twin."""
        schema = self._encoder.schema
        field = next(each for each in schema.fields if each.column == name and each.kind in ("id", "list"))
        if field.kind == "list":
            column = next(each for each in schema.columns if each.name == name)
            cells = kept_ids(cells, column, field.width).explode(empty_as_null=False)
        cells = cells.filter(~cells.is_in(pl.Series(field.vocabulary, dtype=pl.String).implode()))
        counts = cells.alias("id").value_counts().sort("count", "id", descending=True).head(100).rows()
        known = {_plain(text): text for text in field.vocabulary[:_SAMPLE_ROWS]}
        twins = [(text, count) for text, count in counts if text and _plain(text) in known]
        if sum(count for _, count in twins) > len(cells) / 5:
            return twins[0][0], known[_plain(twins[0][0])]
        return counts[0][0], None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip(" \t'\"").lstrip("0")
