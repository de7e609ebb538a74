"""A PyTorch module as one ONNX file that is known to agree with it."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch

from secateur_core.errors import InputError, SecateurError
from secateur_core.home.manifest import SAMPLE
from secateur_core.runtime import open_session

SAMPLE_ROWS = 256
_CHECKED_BATCHES = (1, 7, 64)


def export_onnx(
    module: torch.nn.Module, inputs: Mapping[str, np.ndarray], path: Path, output: str = "output"
) -> None:
    """Export a module, on the CPU, that takes `inputs` in their order and returns one tensor."""
    example = _tensors(inputs, 2)
    batch = torch.export.Dim("batch")
    shapes = torch.export.ShapesCollection()
    for tensor in example:
        shapes[tensor] = {0: batch}
    try:
        with _quiet():
            program = torch.onnx.export(
                module.eval(),
                example,
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=shapes.dynamic_shapes(module, example),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"The model cannot be exported to ONNX: {_cause(error)}") from error
    assert program is not None
    model = program.model_proto
    # The exporter's notes hold stack traces with this machine's paths.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    onnx.save(model, path)
    check_export(module, inputs, path)


def check_export(
    module: torch.nn.Module, inputs: Mapping[str, np.ndarray], path: Path, tolerance: float = 1e-4
) -> None:
    session = open_session(path)
    for rows in _CHECKED_BATCHES:
        batch = _tensors(inputs, rows)
        with torch.no_grad():
            expected = module.eval()(*batch).numpy()
        feed = dict(zip(inputs, (tensor.numpy() for tensor in batch), strict=True))
        found = session.run(None, {used.name: feed[used.name] for used in session.get_inputs()})[0]
        allowed = tolerance * max(1.0, float(np.abs(expected).max()))
        if found.shape != expected.shape or not np.abs(found - expected).max() <= allowed:
            raise SecateurError(f"The exported model disagrees with PyTorch on a batch of {rows} rows.")


def write_sample(inputs: Mapping[str, np.ndarray], folder: Path, rows: int = SAMPLE_ROWS) -> None:
    sample = {name: np.resize(values, (rows, *values.shape[1:])) for name, values in inputs.items()}
    sample = {
        name: values.astype(str) if values.dtype == object else values for name, values in sample.items()
    }
    np.savez_compressed(folder / SAMPLE, allow_pickle=False, **sample)


def _tensors(inputs: Mapping[str, np.ndarray], rows: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(np.resize(values, (rows, *values.shape[1:]))) for values in inputs.values())


def _cause(error: BaseException) -> str:
    """The innermost message, which names the operation, and the user's line where torch gives it."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    frames = re.findall(r'File "[^"]+", line \d+, in \S+\n\s+(.+)', str(error))
    return lines[0][:400] + (f" At: {frames[-1]}" if frames else "")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)
