"""Rewrites of an exported graph, in operators that stock onnxruntime runs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from secateur_compress.modules.storage import pack

Constants = dict[str, np.ndarray]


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
    """A convolution whose one output position sees the whole map, as a matrix product.

    onnxruntime convolves image by image, so on such a map it reads all the weights again for each row.
    """
    if node.op_type != "Conv" or node.input[1] not in constants:
        return []
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    sizes, weight = shapes.get(node.input[0], [])[2:], constants[node.input[1]]
    window = tuple(slice(pad, pad + size) for pad, size in zip(options.get("pads", []), sizes, strict=False))
    seen = weight[:, :, *window]
    plain = options.get("group", 1) == 1 and set(options.get("dilations", [1])) == {1}
    if not (
        plain and window and list(seen.shape[2:]) == sizes and set(shapes.get(node.output[0], [])[2:]) == {1}
    ):
        return []
    name = node.output[0]
    constants[f"{name}:matrix"] = seen.reshape(len(seen), -1)
    constants[f"{name}:axes"] = np.arange(2, weight.ndim)
    return [
        helper.make_node("Flatten", node.input[:1], [f"{name}:flat"]),
        helper.make_node(
            "Gemm", [f"{name}:flat", f"{name}:matrix", *node.input[2:]], [f"{name}:sum"], transB=1
        ),
        helper.make_node("Unsqueeze", [f"{name}:sum", f"{name}:axes"], [name]),
    ]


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
    steps: list[tuple[str, str, str, dict]] = [
        ("BitwiseAnd", "mask bits", "picked", {}),
        ("Cast", "picked", "flags", {"to": TensorProto.BOOL}),
        ("Cast", "flags", "ones", {"to": TensorProto.INT32}),
        ("Reshape", "ones all", "line", {}),
        ("Slice", "line start end", "present", {}),
        ("CumSum", "present axis", "counts", {}),
        ("Mul", "counts present", "places", {}),
        ("Gather", "values places", "elements", {}),
    ]
    return [
        *(
            helper.make_node(
                kind, [f"{name}:{part}" for part in reads.split()], [f"{name}:{gives}"], **options
            )
            for kind, reads, gives, options in steps
        ),
        helper.make_node("Reshape", [f"{name}:elements", f"{name}:shape"], [name]),
    ]


def rescaled(model: onnx.ModelProto, slope: float, shift: float) -> onnx.ModelProto:
    """A ranker's graph, with a line applied to the logits that its last Sigmoid reads."""
    graph = model.graph
    place = next(at for at, node in enumerate(graph.node) if graph.output[0].name in node.output)
    logits = graph.node[place].input[0]
    graph.node[place].input[0] = f"{logits}:moved"
    for name, value in (("slope", slope), ("shift", shift)):
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), f"{logits}:{name}"))
    graph.node.insert(
        place, helper.make_node("Add", [f"{logits}:scaled", f"{logits}:shift"], [f"{logits}:moved"])
    )
    graph.node.insert(place, helper.make_node("Mul", [logits, f"{logits}:slope"], [f"{logits}:scaled"]))
    return model
