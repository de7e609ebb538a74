"""A simulated log, and the models that a team might have for it."""

import numpy as np
import onnx
import polars as pl
from onnx import TensorProto, helper, numpy_helper
from scipy.special import expit

USERS, COLOURS = 40, ["red", "green", "blue"]
USER_EFFECTS = np.random.default_rng(0).normal(0, 1, USERS).astype(np.float32)
COLOUR_EFFECTS = [-0.8, 0.0, 0.9]


def scores(rows):
    """Reads the columns as `pl.read_csv` gives them, the constant one included."""
    assert (rows["user"].dtype, rows["price"].dtype, rows["day"].dtype) == (pl.Int64, pl.Float64, pl.String)
    colour = rows["colour"].replace_strict(COLOURS, COLOUR_EFFECTS).to_numpy()
    price = rows["price"].fill_null(0).to_numpy()
    return expit(USER_EFFECTS[rows["user"].to_numpy()] + colour - rows["shop"].to_numpy() * price)


def log(rows=8000, seed=1):
    random = np.random.default_rng(seed)
    frame = pl.DataFrame(
        {
            "user": random.integers(USERS, size=rows),
            "colour": random.choice(COLOURS, rows),
            "price": pl.Series(
                np.where(random.random(rows) < 0.05, np.nan, random.random(rows).round(3)), nan_to_null=True
            ),
            "shop": np.full(rows, 2),
            "day": random.choice(["mon", "tue"], rows),
        }
    )
    return frame.with_columns(click=(random.random(rows) < scores(frame)).astype(int))


def served_today(rows):
    assert "click" not in rows.columns
    return scores(rows)


def fails_on_mixed_rows(rows):
    if len(rows) > 8000:
        raise KeyError("no such pair")
    return scores(rows)


def _save(path, nodes, inputs, outputs, constants):
    stored = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "theirs", inputs, outputs, stored), opset_imports=opsets, ir_version=8
        ),
        path,
    )
    return path


def graph_by_columns(path, last="Sigmoid"):
    """`scores` again, with an input for each column."""
    node, value = helper.make_node, helper.make_tensor_value_info
    nodes = [
        node("Gather", ["effects", "user"], ["of_user"]),
        node(
            "LabelEncoder",
            ["Colour"],
            ["of_colour"],
            domain="ai.onnx.ml",
            keys_strings=COLOURS,
            values_floats=COLOUR_EFFECTS,
        ),
        node("IsNaN", ["price"], ["missing"]),
        node("Where", ["missing", "zero", "price"], ["known"]),
        node("Mul", ["known", "shop"], ["cost"]),
        node("Add", ["of_user", "of_colour"], ["sum"]),
        node("Sub", ["sum", "cost"], ["logit"]),
        node(last, ["logit"], ["score"]),
    ]
    kinds = {
        "user": TensorProto.INT64,
        "Colour": TensorProto.STRING,
        "price": TensorProto.FLOAT,
        "shop": TensorProto.FLOAT,
    }
    inputs = [value(name, kind, [1, 1]) for name, kind in kinds.items()]
    constants = {"effects": USER_EFFECTS, "zero": np.float32(0)}
    return _save(path, nodes, inputs, [value("score", TensorProto.FLOAT, [1, 1])], constants)


def classifier_of_a_matrix(path, weights):
    """As converters write one: a label, and a dict of probabilities for each row."""
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node(
            "LinearClassifier",
            ["X"],
            ["label", "both"],
            **ml,
            coefficients=[*(-each for each in weights), *weights],
            intercepts=[0.0, 0.0],
            classlabels_ints=[0, 1],
            post_transform="LOGISTIC",
        ),
        helper.make_node("ZipMap", ["both"], ["output_probability"], **ml, classlabels_int64s=[0, 1]),
    ]
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    )
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, [1]),
        helper.make_value_info("output_probability", maps),
    ]
    return _save(
        path,
        nodes,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, len(weights)])],
        outputs,
        {},
    )
