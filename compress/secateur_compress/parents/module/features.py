"""Between a user's vocabularies and Secateur's schema, in both directions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secateur_compress.parents.module.batches import Rows, Signature
from secateur_compress.parents.module.student import Place
from secateur_compress.parents.module.task import Feature
from secateur_compress.parents.module.wrappers import Wire
from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import UNKNOWN_ID, Column, Field, Schema
from secateur_core.features.values import read_id
from secateur_core.logs.splits import LABEL, TIME, UNIT, WEIGHT

Vocabularies = Mapping[str, Mapping[str, int]]
"""By column, each id's index."""


def column_of(feature: Feature) -> Column:
    if feature.vocabulary is None:
        return Column(feature.column, "vector" if feature.width > 1 else "quantity", width=feature.width)
    return (
        Column(feature.column, "list", newest=feature.newest)
        if feature.width > 1
        else Column(feature.column, "id")
    )


def read_vocabularies(features: Sequence[Feature]) -> dict[str, dict[str, int]]:
    """With ids as text, as a request's are read."""
    if not features or not all(isinstance(feature, Feature) for feature in features):
        raise InputError("The schema has to be a list of secateur.Feature, one for each raw column.")
    names = [feature.column for feature in features]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The schema names the column {repeated[0]!r} twice.")
    vocabularies: dict[str, dict[str, int]] = {}
    for feature in features:
        if (given := feature.vocabulary) is None:
            continue
        pairs = given.items() if isinstance(given, Mapping) else ((raw, at) for at, raw in enumerate(given))
        column, vocabulary = column_of(feature), vocabularies.setdefault(feature.column, {})
        for raw, index in pairs:
            text = read_id(column, raw.item() if isinstance(raw, np.generic) else raw)
            if vocabulary.setdefault(text, int(index)) != index:
                raise InputError(f"The vocabulary of {feature.column!r} gives the id {text!r} two indices.")
        if feature.unknown is None and 0 in vocabulary.values():
            raise InputError(
                f"An id of {feature.column!r} has the index 0. Say which index an unseen id gets: "
                f"Feature({feature.column!r}, …, unknown=…)."
            )
    return vocabularies


def _reserved(feature: Feature) -> list[int]:
    """The user's indices for the rows that open a field."""
    return [feature.unknown or 0, feature.padding][: 2 if feature.width > 1 else 1]


def schema_for(features: Sequence[Feature], vocabularies: Vocabularies) -> tuple[Schema, Tensor]:
    """The schema, and the user's index for each row of its table."""
    fields, indices = list[Field](), []
    for feature in features:
        if (vocabulary := vocabularies.get(feature.column)) is None:
            parts = range(feature.width) if feature.width > 1 else [None]
            fields += [Field(feature.column, "number", part=part) for part in parts]
        else:
            kind = "list" if feature.width > 1 else "id"
            fields.append(Field(feature.column, kind, tuple(vocabulary), width=feature.width))  # type: ignore[arg-type]
            indices += [*_reserved(feature), *vocabulary.values()]
    return Schema(tuple(map(column_of, features)), tuple(fields)), torch.tensor(indices, dtype=torch.int64)


def vocabularies_in(schema: Schema, indices: Tensor) -> dict[str, dict[str, int]]:
    return {
        field.column: dict(zip(field.vocabulary, indices[start + field.first_row :].tolist(), strict=False))
        for field, start in zip(schema.fields, schema.offsets, strict=False)
        if field.kind != "number"
    }


def _by_input(features: Sequence[Feature], signature: Signature) -> list[list[Feature]]:
    carried = defaultdict(list)
    for place, feature in enumerate(features):
        if signature.form == "dict":
            name = feature.column if feature.input is None else feature.input
        else:
            name = (
                "input"
                if signature.form == "tensor"
                else f"input_{place if feature.input is None else feature.input}"
            )
        if name not in signature.names:
            raise InputError(
                f"The column {feature.column!r} is tied to {name!r}, and the loaders' inputs are "
                f"{', '.join(signature.names)}. Set the feature's `input`."
            )
        carried[name].append(feature)
    return [carried[name] for name in signature.names]


def places_of(features: Sequence[Feature], signature: Signature) -> dict[str, Place]:
    return {
        feature.column: Place(index, start, feature.padding if column_of(feature).kind == "list" else None)
        for index, carried in enumerate(_by_input(features, signature))
        for feature, start in zip(
            carried, accumulate((each.width for each in carried), initial=0), strict=False
        )
    }


def wires_for(features: Sequence[Feature], signature: Signature, example: Sequence[Tensor]) -> list[Wire]:
    columns, start = {}, 0
    for feature in sorted(features, key=lambda feature: feature.vocabulary is None):
        columns[feature.column] = range(start, start := start + feature.width)
    wires = []
    for name, carried, tensor in zip(signature.names, _by_input(features, signature), example, strict=True):
        places = tuple(place for feature in carried for place in columns[feature.column])
        if len(places) != math.prod(tensor.shape[1:]):
            raise InputError(
                f"The input {name!r} has {math.prod(tensor.shape[1:])} values in a row, and the schema "
                f"accounts for {len(places)}."
            )
        wires.append(Wire(places, tuple(tensor.shape[1:]), tensor.dtype))
    return wires


def raw_rows(
    rows: Rows, features: Sequence[Feature], signature: Signature, ids: Vocabularies, unit: str | None = None
) -> pl.DataFrame:
    """A loader's rows as the labelled raw rows that they were encoded from. `unit` may name a column."""
    columns = {}
    for carried, tensor in zip(_by_input(features, signature), rows.inputs, strict=True):
        parts = tensor.reshape(len(rows), -1).split([feature.width for feature in carried], 1)
        for feature, part in zip(carried, parts, strict=True):
            if feature.vocabulary is not None:
                columns[feature.column] = _ids(feature, ids, part)
            else:
                columns[feature.column] = pl.Series(
                    (part.float() if feature.width > 1 else part[:, 0].double()).numpy()
                )
    frame = pl.DataFrame({feature.column: columns[feature.column] for feature in features})
    units = (
        frame[unit]
        if unit and unit in frame.columns
        else pl.Series(rows.units if rows.units is not None else [None] * len(rows))
    )
    return frame.with_columns(
        pl.Series(LABEL, rows.target.flatten().to(torch.int8).numpy()),
        pl.Series(WEIGHT, (torch.ones(len(rows)) if rows.weight is None else rows.weight).numpy()),
        # Rows whose unit the vocabulary does not know are not all of one unit.
        conform_series(units, Column(UNIT, "id")).replace(["", UNKNOWN_ID], None).alias(UNIT),
        pl.lit(None, pl.Float64).alias(TIME),
    )


def _ids(feature: Feature, vocabularies: Vocabularies, indices: Tensor) -> pl.Series:
    texts: dict[int, str | None] = {feature.unknown or 0: UNKNOWN_ID}
    texts |= {index: text for text, index in vocabularies[feature.column].items()}
    if feature.width > 1:
        texts[feature.padding] = None
    if strangers := set(indices.long().unique().tolist()) - texts.keys():
        raise InputError(f"A loader gives {feature.column!r} the index {min(strangers)}, which no id has.")
    slots = pl.DataFrame(indices.long().numpy(), orient="row")
    known = pl.all().replace_strict(texts, return_dtype=pl.String)
    return slots.select(pl.concat_str(known, separator=column_of(feature).separator, ignore_nulls=True))[:, 0]
