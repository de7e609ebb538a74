"""A ranker's ONNX graph with a correction built in, to be served, exported and checked like any other."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from secateur.upkeep.refresh.learner import Correction
from secateur_core.features.schema import IDS, IDS_BESIDE_PORTS
from secateur_core.quality.metrics import SCORE_CLIP

_FIRST_OPSET_WITH_ELEMENTS = 11


class _Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.nodes: list[onnx.NodeProto] = []
        self._count = 0
        opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        # On single values it is several times faster.
        self._gather = "GatherElements" if opset >= _FIRST_OPSET_WITH_ELEMENTS else "Gather"

    def _name(self) -> str:
        self._count += 1
        return f"refresh:{self._count}"

    def constant(self, values: object, dtype: type = np.float32) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), self._name()))
        return self.graph.initializer[-1].name

    def add(self, operation: str, *inputs: str, **attributes: float) -> str:
        self.nodes.append(helper.make_node(operation, inputs, [self._name()], **attributes))  # type: ignore[arg-type]
        return self.nodes[-1].output[0]

    def reshape(self, values: str, *shape: int) -> str:
        return self.add("Reshape", values, self.constant(shape, np.int64))

    def look_up(self, table: str, ids: str, slots: int) -> str:
        return self.reshape(self.add(self._gather, table, self.reshape(ids, -1)), -1, slots)


def refreshed_graph(model: onnx.ModelProto, correction: Correction) -> onnx.ModelProto:
    """Changes `model`. Its ids are then those of the correction's schema."""
    editor, graph, vocabulary = _Editor(model), model.graph, correction.vocabulary
    ids, slots = IDS_BESIDE_PORTS if vocabulary.own.ports else IDS, len(vocabulary.field_of_slot)
    own_nodes = list(graph.node)
    if own_input := next((each for each in graph.input if each.name == ids), None):
        graph.input.remove(own_input)
        own_slots = int(np.count_nonzero(vocabulary.field_of_slot < len(vocabulary.own.fields)))
        first = ids
        if own_slots < slots:
            first = editor.add(
                "Slice", ids, *(editor.constant([each], np.int64) for each in (0, own_slots, 1))
            )
        own_ids = editor.look_up(editor.constant(vocabulary.own_rows(), np.int32), first, own_slots)
        _rewire(own_nodes, ids, own_ids)
    graph.input.append(helper.make_tensor_value_info(ids, TensorProto.INT32, [None, slots]))
    editor.nodes += own_nodes

    score = graph.output[0].name
    logits = editor.reshape(_logits(editor, score), -1, 1)
    added = editor.look_up(editor.constant(correction.table + correction.shift / slots), ids, slots)
    total = editor.add("Gemm", added, editor.constant(np.ones((slots, 1))), logits, beta=correction.slope)
    editor.nodes.append(helper.make_node("Sigmoid", [editor.reshape(total, -1)], [score]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(score, TensorProto.FLOAT, [None]))
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in editor.nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _rewire(nodes: Iterable[onnx.NodeProto], old: str, new: str) -> None:
    for node in nodes:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            _rewire(attribute.g.node, old, new)


def _logits(editor: _Editor, score: str) -> str:
    last = next(node for node in editor.nodes if score in node.output)
    if last.op_type == "Sigmoid":
        editor.nodes.remove(last)
        return last.input[0]
    last.output[0] = chance = "refresh:before"
    tiny, rest = editor.constant(SCORE_CLIP), editor.add("Sub", editor.constant(1), chance)
    return editor.add(
        "Log", editor.add("Div", editor.add("Add", chance, tiny), editor.add("Add", rest, tiny))
    )
