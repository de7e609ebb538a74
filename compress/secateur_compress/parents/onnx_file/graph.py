"""Opening a team's ONNX file, and leaving it with one output: a score for each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from secateur_core.errors import InputError
from secateur_core.features.schema import SCORE
from secateur_core.runtime import open_session

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


@dataclass(frozen=True)
class GraphInput:
    name: str
    dtype: np.dtype
    width: int | None
    """None where the graph leaves it open."""
    flat: bool


def read_graph(path: Path) -> onnx.ModelProto:
    """With any number of rows allowed, and probabilities as a tensor where they were a dict for each row."""
    if not path.is_file():
        raise InputError(f"The ONNX file {path} does not exist.")
    try:
        model = onnx.load(path, format="protobuf")
        open_session(model.SerializeToString())
    except Exception as error:  # Neither protobuf's errors nor onnxruntime's have a base class of their own.
        raise InputError(f"{path} is not an ONNX model that onnxruntime can load: {_brief(error)}") from None
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    for value in [value for value in graph.input if value.name in constants and model.ir_version >= 4]:
        graph.input.remove(value)
    for value in graph.input:
        for dimension in value.type.tensor_type.shape.dim[: value.name not in constants]:
            dimension.dim_param = "rows"
    del graph.value_info[:]
    makers = {name: node for node in graph.node for name in node.output}
    for output in graph.output:
        node = makers.get(output.name)
        while node and node.op_type == "Identity":
            node = makers.get(node.input[0])
        if node and node.op_type == "ZipMap":
            output.CopyFrom(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
        elif output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model


def graph_inputs(model: onnx.ModelProto) -> list[GraphInput]:
    found, constants = [], {tensor.name for tensor in model.graph.initializer}
    for value in (value for value in model.graph.input if value.name not in constants):
        tensor, shape = value.type.tensor_type, value.type.tensor_type.shape.dim
        if not tensor.elem_type or len(shape) > 2:
            raise InputError(
                f"The graph's input {value.name!r} has to be a tensor of shape [rows] or [rows, columns]."
            )
        width = 1 if len(shape) == 1 else (shape[1].dim_value or None) if shape else None
        found.append(
            GraphInput(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), width, len(shape) == 1)
        )
    return found


def run_graph(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    try:
        return open_session(model.SerializeToString()).run(None, dict(feed))[0]
    except Exception as error:
        raise graph_failure(error) from None


def graph_failure(error: Exception) -> InputError:
    return InputError(f"The parent's graph fails on the log's rows: {_brief(error)}")


def keep_score(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> None:
    """Of a classifier's label and probabilities, leave the probability of the second class."""
    graph = model.graph
    floats = [output.name for output in graph.output if output.type.tensor_type.elem_type in _FLOATS]
    named = [name for name in floats if "prob" in name.lower() or name.lower() in ("score", "scores")]
    if len(chosen := floats if len(floats) == 1 else named) != 1:
        outputs = ", ".join(repr(output.name) for output in graph.output)
        raise InputError(
            f"The graph's outputs are {outputs}. One of them has to be the score: name it `score`."
        )
    kept = next(output for output in graph.output if output.name == chosen[0])
    needed, nodes = {kept.name}, list[onnx.NodeProto]()
    for node in reversed(graph.node):
        # A branch or a loop may read any value by name, without listing it.
        if needed & set(node.output) or any(each.g.node for later in nodes for each in later.attribute):
            nodes.append(node)
            needed.update(node.input)
    graph.CopyFrom(helper.make_graph(nodes[::-1], graph.name, graph.input, [kept], graph.initializer))

    rows, shape = len(next(iter(feed.values()))), run_graph(model, feed).shape
    if shape not in ((rows,), (rows, 1), (rows, 2)):
        raise InputError(
            f"For {rows} rows the graph's output {chosen[0]!r} has the shape {shape}, and not one score "
            "for each."
        )
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    name, last = f"secateur:{SCORE}" if SCORE in taken else SCORE, chosen[0]
    if len(shape) == 2:
        graph.initializer.append(numpy_helper.from_array(np.array(shape[1] - 1), "secateur:class"))
        graph.node.append(
            helper.make_node("Gather", [last, "secateur:class"], [last := "secateur:column"], axis=1)
        )
    graph.node.append(helper.make_node("Cast", [last], [name], to=TensorProto.FLOAT))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows"]))
    # Before version 4 every constant has to be an input too. A graph of trees may lack the plain operators.
    model.ir_version = max(model.ir_version, 4)
    if not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
