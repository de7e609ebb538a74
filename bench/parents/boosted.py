"""LightGBM on Criteo, as a function, as an ONNX file and as a column of scores."""

import os
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import polars as pl
from onnx import TensorProto, helper

from bench.parents import logs

_LEAST_USES = 10


def write_files(frames: logs.Frames, folder: Path) -> None:
    """The model, its ONNX file, and each split with and without its scores."""
    import lightgbm

    train, valid, _ = frames
    codes = {
        column.name: logs.vocabulary(column, 0, _LEAST_USES) for column in train.select(pl.col(pl.String))
    }
    names = train.drop("label").columns

    def rows(frame: pl.DataFrame) -> "lightgbm.Dataset":
        return lightgbm.Dataset(
            _matrix(frame, names, codes),
            frame["label"].to_numpy(),
            categorical_feature=list(map(names.index, codes)),
        )

    settings = {
        "objective": "binary",
        "learning_rate": 0.02,
        "colsample_bytree": 0.3,
        "cat_smooth": 100,
        "cat_l2": 100,
        "verbose": -1,
    }
    booster = lightgbm.train(
        settings, rows(train), 2000, [rows(valid)], callbacks=[lightgbm.early_stopping(100, verbose=False)]
    )
    (folder / "lightgbm.pickle").write_bytes(pickle.dumps((booster, names, codes)))
    trees = _trees(booster, len(names))
    onnx.save(trees, folder / "trees.onnx")
    np.save(folder / "matrix.npy", _matrix(valid[:256], names, codes))
    onnx.save(_with_columns(trees, names, codes), folder / "lightgbm.onnx")
    for name, frame in zip(("train", "valid", "test"), frames, strict=True):
        frame.write_csv(folder / f"{name}.csv")
        frame.with_columns(score=booster.predict(_matrix(frame, names, codes))).write_csv(
            folder / f"{name}-scored.csv"
        )


def scores(rows: pl.DataFrame) -> np.ndarray:
    """For `--parent-function`."""
    booster, names, codes = _model()
    return booster.predict(_matrix(rows, names, codes))


@cache
def _model() -> tuple:
    return pickle.loads(Path(os.environ["BENCH_CACHE"], "lightgbm.pickle").read_bytes())


def _matrix(rows: pl.DataFrame, names: list[str], codes: dict[str, dict]) -> np.ndarray:
    """A rare or missing id gets the code after the last."""
    coded = (pl.col(name).replace_strict(ids, default=len(ids)) for name, ids in codes.items())
    return rows.with_columns(coded).select(names).cast(pl.Float32).to_numpy()


def _trees(booster: object, width: int) -> onnx.ModelProto:
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    return convert_lightgbm(booster, initial_types=[("matrix", FloatTensorType([None, width]))], zipmap=False)


def _with_columns(trees: onnx.ModelProto, names: list[str], codes: dict[str, dict]) -> onnx.ModelProto:
    """The trees behind an input for each column, with the look-up of ids inside the graph."""
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.STRING if name in codes else TensorProto.FLOAT, [None, 1]
        )
        for name in names
    ]
    nodes = [
        helper.make_node(
            "LabelEncoder",
            [name],
            [f"{name}:code"],
            domain="ai.onnx.ml",
            keys_strings=list(ids),
            values_floats=list(map(float, ids.values())),
            default_float=float(len(ids)),
        )
        for name, ids in codes.items()
    ]
    nodes.append(
        helper.make_node(
            "Concat", [f"{name}:code" if name in codes else name for name in names], ["matrix"], axis=1
        )
    )
    graph = helper.make_graph(
        [*nodes, *trees.graph.node], "lightgbm", inputs, trees.graph.output, trees.graph.initializer
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 2)], ir_version=8
    )
