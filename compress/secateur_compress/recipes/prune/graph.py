"""Rewrites of an exported graph, in operators that stock onnxruntime runs."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from secateur_compress.learning.weights import pack

Constants = dict[str, np.ndarray]
Steps = list[tuple[str, str, str, dict]]
"""Each is an operator, the parts that it reads, the part that it gives, and its attributes."""

_MOST_POSITIONS = 4


def optimise(path: Path) -> None:
    model = onnx.load(path)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }
    nodes = [new for node in graph.node for new in _as_product(node, shapes, constants) or [node]]
    used = {*_inputs(nodes), *(output.name for output in graph.output)}
    constants = {name: values for name, values in constants.items() if name in used}
    nodes = [node for name in list(constants) for node in _unpacking(name, constants)] + nodes
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
    onnx.save(model, path)


def _inputs(nodes: list[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(list(attribute.g.node))


def _as_product(node: NodeProto, shapes: dict[str, list[int]], constants: Constants) -> list[NodeProto]:
    """A convolution on a map no larger than its kernel, as one matrix product for the whole batch.

    onnxruntime convolves image by image, so on such a map it reads all the weights again for each row. The
    file keeps each tap that is used once, and the matrix is put together from them as it loads.
    """
    if node.op_type != "Conv" or not all(name in constants for name in node.input[1:]):
        return []
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    weight, name = constants[node.input[1]], node.output[0]
    before, after = shapes.get(node.input[0], [])[2:], shapes.get(name, [])[2:]
    plain = options.get("group", 1) == 1 and set(options.get("dilations", [1])) == {1}
    if not (plain and before and after and {"pads", "strides"} <= options.keys()):
        return []
    if not (0 < math.prod(before) <= weight[0, 0].size and 0 < math.prod(after) <= _MOST_POSITIONS):
        return []
    taps = _taps(before, after, weight.shape[2:], options["strides"], options["pads"][: len(before)])
    used, places = np.unique(taps, return_inverse=True)
    parts = {
        "taps": weight.reshape(*weight.shape[:2], -1)[:, :, used] * (used >= 0),
        "places": places.reshape(taps.shape),
        "rows": np.array([len(weight) * len(taps), -1]),
        "bias": (constants[node.input[2]] if node.input[2:] else np.zeros(len(weight), weight.dtype)).repeat(
            len(taps)
        ),
        "shape": np.array([-1, len(weight), *after]),
    }
    constants.update({f"{name}:{part}": values for part, values in parts.items()})
    steps: Steps = [
        ("Gather", "taps places", "spread", {"axis": 2}),
        ("Transpose", "spread", "turned", {"perm": [0, 2, 1, 3]}),
        ("Reshape", "turned rows", "matrix", {}),
        ("Gemm", "flat matrix bias", "elements", {"transB": 1}),
    ]
    return [helper.make_node("Flatten", node.input[:1], [f"{name}:flat"]), *_nodes(name, steps)]


def _taps(
    before: list[int], after: list[int], kernel: tuple[int, ...], strides: list[int], pads: list[int]
) -> np.ndarray:
    """For each output position and each input position, the tap that joins them, or −1."""
    outputs, inputs = (np.array(list(np.ndindex(*sizes))) for sizes in (after, before))
    offsets = inputs + pads - (outputs * strides)[:, None]
    within = ((offsets >= 0) & (offsets < kernel)).all(-1)
    return np.where(within, np.ravel_multi_index(tuple(np.moveaxis(offsets, -1, 0)), kernel, mode="clip"), -1)


def _nodes(name: str, steps: Steps) -> list[NodeProto]:
    """The steps on parts of `name`, and then its part "elements" in its part "shape" as `name` itself."""
    nodes = [
        helper.make_node(kind, [f"{name}:{part}" for part in reads.split()], [f"{name}:{gives}"], **options)
        for kind, reads, gives, options in steps
    ]
    return [*nodes, helper.make_node("Reshape", [f"{name}:elements", f"{name}:shape"], [name])]


def _unpacking(name: str, constants: Constants) -> list[NodeProto]:
    """Swap a mostly-zero constant for its bitmask and values. onnxruntime folds these nodes as it loads.

    ONNX's own sparse tensors spend 8 bytes on each index, and this spends a bit on each element.
    """
    if (packed := pack(constants[name])) is None:
        return []
    dense = constants.pop(name)
    parts = {
        "mask": packed[0][:, None],
        "values": np.append(np.float32(0), packed[1]),
        "bits": np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8),
        "all": np.array([-1]),
        "start": np.array([0]),
        "end": np.array([dense.size]),
        "axis": np.array(0),
        "shape": np.array(dense.shape),
    }
    constants.update({f"{name}:{part}": values for part, values in parts.items()})
    steps: Steps = [
        ("BitwiseAnd", "mask bits", "picked", {}),
        ("Cast", "picked", "flags", {"to": TensorProto.BOOL}),
        ("Cast", "flags", "ones", {"to": TensorProto.INT32}),
        ("Reshape", "ones all", "line", {}),
        ("Slice", "line start end", "present", {}),
        ("CumSum", "present axis", "counts", {}),
        ("Mul", "counts present", "places", {}),
        ("Gather", "values places", "elements", {}),
    ]
    return _nodes(name, steps)
