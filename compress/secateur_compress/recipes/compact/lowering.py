"""A ranker as the ONNX graph that onnxruntime runs fastest: one gather, then matrix products.

Reductions, normalisation, scales and calibration are all folded into those products. Quantised values are
widened to float32 before any arithmetic, so a score depends neither on its batch nor on the instruction set.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from secateur_compress.learning.network import Affine, Network
from secateur_compress.parents.built_in.models import DLRM, DCNv2, DeepFM
from secateur_compress.recipes.compact.conversion import exact_form
from secateur_compress.recipes.compact.form import Compact, quantise_columns
from secateur_core.features.schema import IDS, SCORE

_OPSET, _IR_VERSION = 21, 10
# Up to this size a table is widened once, at load. Past it, rows are widened after the gather.
_WIDE_TABLE_BYTES = 4 << 20


class _Graph:
    def __init__(self, quantised: bool) -> None:
        self.quantised = quantised
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.steps: dict[str, str] = {}
        """For values that are still whole codes, each column's step, which their readers' weights take on."""

    def constant(self, values: Tensor | np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, operation: str, *inputs: str, **attributes: int) -> str:
        self.nodes.append(helper.make_node(operation, inputs, [f"n{len(self.nodes)}"], **attributes))  # type: ignore[arg-type]
        return self.nodes[-1].output[0]

    def reshape(self, values: str, *shape: int) -> str:
        return self.add("Reshape", values, self.constant(np.array(shape, np.int64)))

    def matrix(self, weight: Tensor) -> str:
        if not self.quantised or weight.shape[1] == 1:
            return self.constant(weight)
        codes, scales = quantise_columns(weight)
        widened = self.add("Cast", self.constant(codes.to(torch.int8)), to=TensorProto.FLOAT)
        return self.add("Mul", widened, self.constant(scales))

    def affine(self, values: str, layer: Affine) -> str:
        weight = self.matrix(layer.weight)
        if values in self.steps:
            weight = self.add("Mul", weight, self.steps[values])
        return self.add("Gemm", values, weight, self.constant(layer.bias))

    def mlp(self, values: str, layers: Sequence[Affine], calibration: Tensor) -> str:
        for layer in layers[:-1]:
            values = self.add("Relu", self.affine(values, layer))
        scale, shift = calibration
        return self.affine(values, Affine(layers[-1].weight * scale, layers[-1].bias * scale + shift))

    def plus(self, logits: str, values: str, weight: Tensor) -> str:
        return self.add("Gemm", values, self.constant(weight.reshape(-1, 1)), logits)


@torch.no_grad()
def lower(network: Network) -> onnx.ModelProto:
    if isinstance(network, DeepFM):
        network = exact_form(network)
    graph = _Graph(isinstance(network, Compact) and network.quantised)
    if isinstance(network, Compact):
        logits = _compact(graph, network)
    elif isinstance(network, DCNv2):
        logits = _dcnv2(graph, network)
    else:
        assert isinstance(network, DLRM)
        logits = _dlrm(graph, network)
    graph.add("Sigmoid", graph.reshape(logits, -1))
    graph.nodes[-1].output[0] = SCORE
    inputs = [helper.make_tensor_value_info(IDS, TensorProto.INT32, ["batch", sum(network.shape.widths)])]
    outputs = [helper.make_tensor_value_info(SCORE, TensorProto.FLOAT, ["batch"])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "ranker", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="secateur",
    )


def _slots(graph: _Graph, network: Network) -> str:
    table = network.table.weight.detach()
    if not graph.quantised:
        return graph.add("Gather", graph.constant(table), IDS)
    assert isinstance(network, Compact)
    fine, codes = network.shape.fine_columns, network.codes(table).to(torch.int8).numpy()
    stored = helper.tensor_dtype_to_np_dtype({8: TensorProto.INT8, 4: TensorProto.INT4}[network.shape.bits])
    loaded = graph.add("Cast", graph.constant(codes[:, fine:].astype(stored)), to=TensorProto.INT8)
    if fine:
        loaded = graph.add("Concat", graph.constant(codes[:, :fine]), loaded, axis=1)
    if table.nbytes <= _WIDE_TABLE_BYTES:
        return graph.add("Gather", graph.add("Cast", loaded, to=TensorProto.FLOAT), IDS)
    return graph.add("Cast", graph.add("Gather", loaded, IDS), to=TensorProto.FLOAT)


def _compact(graph: _Graph, network: Compact) -> str:
    shape = network.shape
    inputs = graph.reshape(_slots(graph, network), -1, sum(shape.widths) * shape.dimension)
    if network.quantised:
        repeats = graph.constant(np.array([sum(shape.widths), 1], np.int64))
        graph.steps[inputs] = graph.add("Tile", graph.constant(network.steps[:, None]), repeats)

    def on_slots(layer: Affine) -> Affine:
        """Repeating a list's weights for each of its slots adds the slots up."""
        weight = layer.weight.reshape(len(shape.widths), shape.dimension, -1)
        return Affine(weight.repeat_interleave(torch.tensor(shape.widths), 0).flatten(0, 1), layer.bias)

    first, *rest = map(Affine.of, network.layers)
    logits = graph.mlp(inputs, [on_slots(first), *rest], network.calibration)
    if shape.squares:
        sums = graph.affine(inputs, on_slots(Affine.of(network.projection)))
        logits = graph.plus(logits, sums, network.slope * network.calibration[0])
        logits = graph.plus(logits, graph.add("Mul", sums, sums), network.curve * network.calibration[0])
    return logits


def _fields(graph: _Graph, network: Network) -> str:
    """[batch, fields, dimension]"""
    slots, widths = _slots(graph, network), network.shape.widths
    if max(widths) == 1:
        return slots
    return graph.add(
        "MatMul", graph.constant(torch.eye(len(widths)).repeat_interleave(torch.tensor(widths), 1)), slots
    )


def _dcnv2(graph: _Graph, network: DCNv2) -> str:
    crossed = inputs = graph.reshape(_fields(graph, network), -1, network.cross_head.in_features)
    for cross in network.crosses:
        crossed = graph.add("Add", graph.add("Mul", inputs, graph.affine(crossed, Affine.of(cross))), crossed)
    logits = graph.mlp(inputs, network.mlp.folded(), network.calibration)
    return graph.plus(logits, crossed, network.cross_head.weight * network.calibration[0])


def _dlrm(graph: _Graph, network: DLRM) -> str:
    fields, vectors = len(network.shape.widths), _fields(graph, network)
    graph.add("Transpose", vectors, perm=(0, 2, 1))  # type: ignore[arg-type]
    dots = graph.reshape(graph.add("MatMul", vectors, graph.nodes[-1].output[0]), -1, fields * fields)
    pairs = graph.add("Gather", dots, graph.constant(network.pairs), axis=1)
    inputs = graph.add("Concat", graph.reshape(vectors, -1, fields * network.shape.dimension), pairs, axis=1)
    return graph.mlp(inputs, network.mlp.folded(), network.calibration)
