"""The Open Inference Protocol over the engine. A ranker takes a tensor for each raw column."""

import time
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from msgspec import Struct

from secateur_core.errors import InputError
from secateur_core.features.schema import SCORE, Column
from secateur_core.features.values import LARGEST
from secateur_service import tensors, wire
from secateur_service.deployment import Deployment
from secateur_service.engine import Engine, answering_version, new_job
from secateur_service.limits import Refusal
from secateur_service.loaded import Loaded, Port, TensorModel
from secateur_service.replies import Headers, Reply, json_reply
from secateur_service.scoring import Job

JSON_LENGTH = b"inference-header-content-length"


class PortMetadata(Struct):
    name: str
    datatype: tensors.Datatype
    shape: tuple[int, ...]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[PortMetadata]
    outputs: list[PortMetadata]


def served_version(deployment: Deployment, version: str | None) -> Loaded:
    """`2` names the same version as `v2`, since some clients allow only numbers."""
    if version is None:
        return deployment.incumbent
    if (loaded := deployment.versions.get("v" + version.removeprefix("v"))) is None:
        known = ", ".join(deployment.versions)
        raise Refusal(
            404, f"No version {version[:80]!r} of {deployment.name} is being served. These are: {known}."
        )
    return loaded


def _ports(deployment: Deployment, loaded: Loaded) -> tuple[Sequence[Port], Sequence[Port]]:
    if isinstance(loaded, TensorModel):
        return loaded.inputs, loaded.outputs
    inputs = {column.name: _port_of(column) for column in deployment.reader.columns}
    return list(inputs.values()), [Port(SCORE, np.dtype(np.float32), (-1,))]


def _port_of(column: Column) -> Port:
    if column.kind == "vector":
        return Port(column.name, np.dtype(np.float32), (-1, column.width))
    return Port(column.name, np.dtype(float if column.kind == "quantity" else object), (-1,))


def model_metadata(deployment: Deployment, version: str | None = None) -> ModelMetadata:
    inputs, outputs = (
        [PortMetadata(port.name, tensors.DATATYPES[port.dtype], port.shape) for port in ports]
        for ports in _ports(deployment, served_version(deployment, version))
    )
    return ModelMetadata(deployment.name, list(deployment.versions), "onnxruntime_onnx", inputs, outputs)


class Inference:
    """One call of `infer`."""

    def __init__(self, engine: Engine, headers: Headers, model: str | None, version: str | None) -> None:
        self._deployment = engine.deployment(model)
        self._loaded = served_version(self._deployment, version)
        self._pinned = version is not None
        self._json_length = headers.get(JSON_LENGTH)
        self._max_rows = engine.settings.max_rows
        self._binary: dict[str, bool] = {}
        """The wanted outputs, and whether each is wanted as bytes."""

    def admit(self, body: bytes) -> Job:
        started, deployment = time.perf_counter(), self._deployment
        request, arrays = tensors.read_request(body, self._json_length)
        options = request.parameters or tensors.InferOptions()
        self._choose_outputs(request.outputs, options.binary_data_output)
        routed = wire.Routed(unit=options.unit, request_id=request.id)
        size = max((len(array) for array in arrays.values() if array.ndim), default=1)
        if size > self._max_rows:
            raise Refusal(413, f"The request has {size} rows, and the limit is {self._max_rows}.")
        if isinstance(self._loaded, TensorModel):
            _check_inputs(self._loaded.inputs, arrays)
            job = new_job(deployment, routed, "infer", "tensors", arrays, size, (), b"", started)
        else:
            kept = _as_rank_body(arrays, size, deployment.reader.columns)
            _, batch, raw = deployment.reader.read_rank(kept)
            job = new_job(deployment, routed, "infer", "items", batch, batch.size, raw, kept, started)
        if self._pinned:
            job.assigned, job.pinned = self._loaded.version, True
        return job

    def _choose_outputs(self, wanted: Sequence[tensors.WantedOutput] | None, binary: bool) -> None:
        loaded = self._loaded
        names = [port.name for port in loaded.outputs] if isinstance(loaded, TensorModel) else [SCORE]
        for output in wanted or map(tensors.WantedOutput, names):
            if output.name not in names:
                raise InputError(f"The model has no output {output.name[:80]!r}. It has: {', '.join(names)}.")
            asked = output.parameters.binary_data if output.parameters else None
            self._binary[output.name] = binary if asked is None else asked

    def render(self, job: Job) -> Reply:
        version = answering_version(job)
        results = job.result if job.layout == "tensors" else {SCORE: job.result}
        written = [tensors.write_tensor(name, results[name], binary) for name, binary in self._binary.items()]
        outputs = [tensor for tensor, _ in written]
        about = {"refresh": refresh} if (refresh := job.deployment.versions[version].refresh) else None
        reply = json_reply(
            tensors.InferResponse(job.deployment.name, version, job.request_id, outputs, about)
        )
        if not any(self._binary.values()):
            return reply
        headers = (b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % len(reply.body))
        return Reply(b"".join([reply.body, *(data for _, data in written)]), 200, headers)


def _check_inputs(ports: Sequence[Port], arrays: Mapping[str, np.ndarray]) -> None:
    if arrays.keys() != {port.name for port in ports}:
        raise InputError(f"The model takes exactly these inputs: {', '.join(port.name for port in ports)}.")
    for port in ports:
        array = arrays[port.name]
        sizes = zip(port.shape, array.shape, strict=False)
        fits = array.ndim == len(port.shape) and all(wanted in (-1, size) for wanted, size in sizes)
        if array.dtype != port.dtype or not fits or not array.size:
            raise InputError(
                f"The input {port.name!r} has to be {tensors.DATATYPES[port.dtype]} {list(port.shape)}, "
                f"and is {tensors.DATATYPES[array.dtype]} {list(array.shape)}."
            )
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"The input {port.name!r} holds a value that is not finite.")


def _as_rank_body(arrays: Mapping[str, np.ndarray], size: int, columns: Sequence[Column]) -> bytes:
    """The columns as /v1/rank takes them, so that one reader checks them and the journal has one form."""
    context, items = {}, {}
    widths = {column.name: column.width for column in columns if column.kind == "vector"}
    for name, array in arrays.items():
        rows = len(array) if array.ndim else 1
        if array.size != rows * widths.get(name, 1):
            shapes = f"[rows, {widths[name]}]" if name in widths else "[rows] or [rows, 1]"
            raise InputError(f"The input {name[:80]!r} has to have the shape {shapes}.")
        if array.dtype.kind == "f":
            # JSON has no infinity. NaN becomes null.
            with np.errstate(invalid="ignore"):
                array = np.nan_to_num(array.astype(float), nan=np.nan, posinf=LARGEST, neginf=-LARGEST)
        values = array.reshape((rows, widths[name]) if name in widths else rows).tolist()
        if rows == 1 < size:
            context[name] = values[0]
        else:
            items[name] = values
    if not items:
        raise InputError("The request has no inputs.")
    return msgspec.json.encode({"context": context, "items": items})
