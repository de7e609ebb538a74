"""A compact ranker as the ONNX graph that onnxruntime runs fastest: one gather, then matrix products.

Reductions, scales and calibration are all folded into those products. Quantised values are
widened to float32 before any arithmetic, so a score depends neither on its batch nor on the instruction set.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from secateur_compress.learning.network import Affine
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
def lower(network: Compact) -> onnx.ModelProto:
    graph = _Graph(network.quantised)
    logits = _compact(graph, network)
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


def _slots(graph: _Graph, network: Compact) -> str:
    table = network.table.weight.detach()
    if not graph.quantised:
        return graph.add("Gather", graph.constant(table), IDS)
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
