"""Tying a graph's inputs to a log's columns, and the graph as a parent."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx
import polars as pl

from secateur_compress.learning.schemas import fit_schema
from secateur_compress.parents.onnx_file.graph import (
    GraphInput,
    graph_failure,
    graph_inputs,
    keep_score,
    read_graph,
)
from secateur_compress.parents.parent import MADE_UP_ID, Parent
from secateur_compress.parents.reading import LogFiles, as_probabilities
from secateur_compress.pipeline.export import SAMPLE_ROWS, write_sample
from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.features.ports import feed_ports
from secateur_core.features.schema import ColumnKind, Port
from secateur_core.home.manifest import MODEL, SCHEMA
from secateur_core.logs.names import folded, is_named_as_id, listed
from secateur_core.logs.raw import raw_name, without_raw
from secateur_core.logs.splits import Splits

_CHECKED_ROWS = 20_000


class OnnxParent(Parent):
    def scores(self, rows: pl.DataFrame) -> np.ndarray:
        """The graph has no opinion on an invented value, for which it may have no rule."""
        real = ~rows[MADE_UP_ID].to_numpy() if MADE_UP_ID in rows.columns else np.ones(len(rows), bool)
        scores = np.full(len(rows), np.nan, np.float32)
        if real.any():
            try:
                answer = super().scores(rows.filter(real))
            except Exception as error:  # onnxruntime's errors have no base class of their own.
                raise graph_failure(error) from None
            scores[real] = as_probabilities(answer, int(real.sum()), "The parent's graph returned")
        return scores

    def known_features(self) -> None:
        return None


def onnx_parent(log: LogFiles, path: Path, folder: Path) -> OnnxParent:
    model = read_graph(path)
    inputs = graph_inputs(model)
    by_name = len(inputs) > 1 or (
        folded(inputs[0].name) in map(folded, log.table.names)
        and (inputs[0].width == 1 or len(log.table.names) < (inputs[0].width or 0))
    )
    splits, ports = _by_name(log, inputs) if by_name else _as_matrix(log, inputs[0])
    rows = splits.valid.head(_CHECKED_ROWS).collect()
    feed = feed_ports(ports, splits.columns, lambda name: rows[name].to_numpy())
    _require_unchanged(ports, feed, rows)
    sample = {name: values[:SAMPLE_ROWS] for name, values in feed.items()}
    keep_score(model, sample)

    onnx.save(model, folder / MODEL)
    write_sample(sample, folder)
    schema = msgspec.structs.replace(fit_schema(splits.train, splits.columns), ports=ports)
    (folder / SCHEMA).write_bytes(schema.to_json())
    parent = OnnxParent(folder, splits.changed(without_raw))
    parent.describe(origin="onnx", source=path.name, architecture="onnx", seed=log.settings.train.seed)
    return parent


def _by_name(log: LogFiles, inputs: Sequence[GraphInput]) -> tuple[Splits, tuple[Port, ...]]:
    ports = []
    for each in inputs:
        wide = each.width not in (1, None)
        if wide and folded(each.name) not in map(folded, log.table.names):
            raise _too_wide(each)
        try:
            ports.append(Port(each.name, (log.table.find(each.name),), each.dtype.name, each.flat or wide))
        except InputError as error:
            raise InputError(f"The graph has an input {each.name!r}, and {error}") from None
    names = [port.columns[0] for port in ports]
    types = log.types(names)
    # The graph is to get such a column's text, and not the number that it may look like.
    texts = [port.columns[0] for port in ports if port.dtype == "object"]
    kinds: dict[str, ColumnKind] = {name: "id" for name in texts if types[name].is_numeric()}
    carried = dict(types) | {name: pl.String() for name in texts if not types[name].is_nested()}
    splits = log.splits(needed=names, kinds=kinds, carried=carried)
    if lacking := set(names) - {column.name for column in splits.columns}:
        raise InputError(
            f"The graph reads {listed(sorted(lacking))}, which is dropped, or is the label or weight."
        )
    widths = {column.name: column.width for column in splits.columns}
    for each, name in zip(inputs, names, strict=True):
        if widths[name] != (each.width or 1):
            raise _too_wide(each)
    return splits, tuple(ports)


def _too_wide(given: GraphInput) -> InputError:
    return InputError(
        f"The graph's input {given.name!r} takes {given.width or 1} values a row, and the log has no such "
        "column. A graph needs an input for each column, or one matrix alone. For any other form, use "
        "--parent-function."
    )


def _as_matrix(log: LogFiles, matrix: GraphInput) -> tuple[Splits, tuple[Port, ...]]:
    """The quantity columns. The matrix's width may also call for flags and codes, which are ids to us."""
    data = log.settings.data
    no_features = {log.table.find(name) for name in (data.label, data.weight, *data.drop) if name}
    types = log.types(name for name in log.table.names if name not in no_features)
    numeric = {name: dtype for name, dtype in types.items() if dtype.is_numeric() or dtype == pl.Boolean}
    unnamed = [name for name in numeric if not is_named_as_id(name) and name not in log.roles()]
    wider = next((list(names) for names in (unnamed, numeric) if len(names) == matrix.width), [])
    splits = log.splits(needed=wider, carried=numeric)
    names = [column.name for column in splits.columns if column.kind == "quantity"]
    if not names or matrix.width not in (len(names), None):
        if not wider or matrix.dtype.kind == "O":
            raise InputError(
                f"The graph's input {matrix.name!r} takes {matrix.width or 'some'} values a row, and the "
                f"log has {len(names)} quantity columns: {listed(names) or 'none'}. Make exactly the "
                "graph's columns quantities, with data.columns and --drop, or use --parent-function."
            )
        names = wider
    say(f"  the graph's input {matrix.name!r}: {listed(names, most=len(names))}")
    return splits, (Port(matrix.name, tuple(names), matrix.dtype.name, matrix.flat),)


def _require_unchanged(ports: Sequence[Port], feed: dict[str, np.ndarray], rows: pl.DataFrame) -> None:
    """Requests are read by Secateur's rules, so those rules must not change what the graph was trained on."""
    for port in (port for port in ports if rows[port.columns[0]].dtype != pl.Array):
        for name, given in zip(port.columns, feed[port.name].reshape(len(rows), -1).T, strict=True):
            if raw_name(name) not in rows.columns:
                continue
            raw = rows[raw_name(name)]
            if port.dtype == "object" and raw.dtype == pl.String:
                differs = raw.fill_null("").to_numpy() != given
            elif port.dtype != "object" and (raw.dtype.is_numeric() or raw.dtype == pl.Boolean):
                written = raw.cast(pl.Float64).to_numpy()
                differs = np.isfinite(written) & ~np.isclose(
                    written, given.astype(float), rtol=1e-3, atol=1e-6
                )
            elif raw.null_count() < len(raw):
                raise InputError(
                    f"The graph's input {port.name!r} is of type {port.dtype}, and the column {name!r} "
                    f"holds {raw.dtype}."
                )
            else:
                continue
            if differs.any():
                row = int(differs.argmax())
                raise InputError(
                    f"In the column {name!r}, Secateur would give the graph {given[row]} where the log has "
                    f"{raw[row]}. Set the column's kind in data.columns, or use --parent-function."
                )
