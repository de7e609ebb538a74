"""Small hand-built ONNX models, registered without torch."""

import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from secateur_core.features.schema import IDS, NUMBERS, SCORE, Column, Field, Schema
from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, Description, Figures, TrainedOn

SHOP = Schema(
    columns=(Column("user", "id"), Column("item", "id"), Column("price", "quantity")),
    fields=(
        Field("user", "id", tuple(f"u{number}" for number in range(50))),
        Field("item", "id", tuple(map(str, range(100)))),
        Field("price", "bucket", edges=(1.0, 5.0, 20.0)),
    ),
)


def _serialise(nodes, inputs, outputs, weights):
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, constants)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9
    ).SerializeToString()


def linear_ranker(schema, table):
    """sigmoid(the sum of `table` at a row's ids + a tenth of the sum of its numbers), as ONNX bytes."""
    slots = sum(field.width for field in schema.fields if field.kind != "number")
    numbers = sum(field.kind == "number" for field in schema.fields)
    weights = {"axis": np.array([1])}
    inputs, nodes, terms = [], [], []
    if slots:
        weights["table"] = np.asarray(table, np.float32)
        inputs.append(helper.make_tensor_value_info(IDS, TensorProto.INT32, ["rows", slots]))
        nodes.append(helper.make_node("Gather", ["table", IDS], ["looked_up"]))
        terms.append("looked_up")
    if numbers:
        weights["tenth"] = np.array(0.1, np.float32)
        inputs.append(helper.make_tensor_value_info(NUMBERS, TensorProto.FLOAT, ["rows", numbers]))
        nodes.append(helper.make_node("Mul", [NUMBERS, "tenth"], ["scaled"]))
        terms.append("scaled")
    nodes += [
        helper.make_node("Concat", terms, ["terms"], axis=1),
        helper.make_node("ReduceSum", ["terms", "axis"], ["logit"], keepdims=0),
        helper.make_node("Sigmoid", ["logit"], [SCORE]),
    ]
    outputs = [helper.make_tensor_value_info(SCORE, TensorProto.FLOAT, ["rows"])]
    return _serialise(nodes, inputs, outputs, weights)


def register_files(registry, kind, files, **description):
    """Register `files`, a mapping of names to bytes. `description` overrides fields of the manifest."""
    fields = {
        "architecture": "linear",
        "trained_on": TrainedOn(rows=0),
        "seed": 0,
        "test": {},
        "figures": Figures(onnx_bytes=len(files[MODEL]), latency_ms=0.01, cpu="test"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return registry.register(Description(kind=kind, **fields | description), Path(folder))


def register_ranker(registry, schema=SHOP, *, seed=0, table=None, **description):
    """Register a linear ranker. `table` has a logit for each row of the schema's table, by default random.

    A NaN in it makes the model fail on that id alone. Known answers use each field's first 8 ids.
    """
    if table is None:
        table = np.random.default_rng(seed).normal(0, 0.5, schema.offsets[-1])
    files = {MODEL: linear_ranker(schema, table), SCHEMA: schema.to_json()}
    return register_files(registry, "ranker", files, seed=seed, **description)


def register_tensor_model(registry, weight, **description):
    """Register `logits = image @ weight`."""
    weight = np.asarray(weight, np.float32)
    model = _serialise(
        [helper.make_node("MatMul", ["image", "weight"], ["logits"])],
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["rows", weight.shape[0]])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["rows", weight.shape[1]])],
        {"weight": weight},
    )
    with tempfile.TemporaryFile() as sample:
        np.savez(sample, image=np.random.default_rng(0).normal(size=(16, len(weight))).astype(np.float32))
        sample.seek(0)
        return register_files(registry, "tensor", {MODEL: model, SAMPLE: sample.read()}, **description)
