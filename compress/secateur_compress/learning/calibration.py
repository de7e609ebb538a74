"""Platt scaling: fitting a line to logits, and applying it to weights or to a graph."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit
from torch import Tensor

from secateur_compress.pipeline.gate import Outcomes

# Without a floor, noise could turn a model with little signal upside down.
_SLOPES = (0.01, 100.0)
_CLIP = 1e-7
_SLOPE, _SHIFT = "calibration:slope", "calibration:shift"


def logits_of(scores: np.ndarray) -> np.ndarray:
    return logit(scores.astype(np.float64).clip(_CLIP, 1 - _CLIP))


def fit_calibration(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, float]:
    """The slope and shift of the logits that minimise log loss. Targets are labels or probabilities."""
    logits = logits.astype(np.float64)
    shares = np.full(len(logits), 1 / len(logits)) if weights is None else weights / weights.sum(dtype=float)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        moved = line[0] * logits + line[1]
        errors = shares * (expit(moved) - targets)
        return shares @ (np.logaddexp(0, moved) - targets * moved), np.array([errors @ logits, errors.sum()])

    fit = minimize(loss, (1.0, 0.0), jac=True, bounds=(_SLOPES, (None, None)), tol=1e-12)
    return float(fit.x[0]), float(fit.x[1])


def imitate(logits: np.ndarray, outcomes: Outcomes, parent_scores: np.ndarray) -> tuple[float, float]:
    """A child's calibration: the slope that the labels ask for, at its parent's mean score."""
    slope = fit_calibration(logits, outcomes.labels, outcomes.weights)[0]

    def excess(shift: float) -> float:
        return float(np.average(expit(slope * logits + shift) - parent_scores, weights=outcomes.weights))

    reach = 50 + slope * float(np.abs(logits).max())
    return slope, brentq(excess, -reach, reach, xtol=1e-7)


def followed_by(line: Tensor, slope: float, shift: float) -> Tensor:
    """The slope and shift that do the work of `line` and then of one more."""
    return line * slope + line.new_tensor([0, shift])


def recalibrated_graph(model: onnx.ModelProto, slope: float, shift: float) -> onnx.ModelProto:
    """Any ranker's graph with a line applied to its logits. Doing it again adds no further nodes."""
    graph = model.graph
    if not any(tensor.name == _SLOPE for tensor in graph.initializer):
        _add_line(graph)
    for tensor in graph.initializer:
        if tensor.name in (_SLOPE, _SHIFT):
            moved = numpy_helper.to_array(tensor) * slope + shift * (tensor.name == _SHIFT)
            tensor.CopyFrom(numpy_helper.from_array(np.array(moved, np.float32), tensor.name))
    return model


def _add_line(graph: onnx.GraphProto) -> None:
    def constant(name: str, value: float) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def add(operation: str, *inputs: str) -> str:
        graph.node.append(helper.make_node(operation, inputs, [f"calibration:{len(graph.node)}"]))
        return graph.node[-1].output[0]

    score = graph.output[0].name
    last = next(node for node in graph.node if score in node.output)
    if last.op_type == "Sigmoid":
        logits = last.input[0]
        graph.node.remove(last)
    else:
        last.output[0] = chance = "calibration:before"
        tiny, rest = constant("calibration:tiny", _CLIP), add("Sub", constant("calibration:one", 1), chance)
        logits = add("Log", add("Div", add("Add", chance, tiny), add("Add", rest, tiny)))
    add("Sigmoid", add("Add", add("Mul", logits, constant(_SLOPE, 1)), constant(_SHIFT, 0)))
    graph.node[-1].output[0] = score
