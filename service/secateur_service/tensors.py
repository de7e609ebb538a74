"""Tensors as the Open Inference Protocol sends them: in JSON, or as bytes after it."""

import math
import struct
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from secateur_core.errors import InputError
from secateur_service import wire
from secateur_service.limits import MAX_DIMENSIONS, MAX_NAME_LENGTH, Refusal

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64",
    "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"
]  # fmt: skip
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES: dict[np.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "u": {int},
    "i": {int},
    "f": {int, float, type(None)},
    "O": {str, type(None)},
}
_LENGTH = struct.Struct("<I")


class TensorOptions(Struct, omit_defaults=True):
    binary_data_size: wire.Index | None = None
    binary_data: bool | None = None


class Tensor(Struct, omit_defaults=True):
    name: str
    shape: Annotated[list[wire.Index], Meta(max_length=MAX_DIMENSIONS)]
    datatype: Datatype
    parameters: TensorOptions | None = None
    data: Annotated[list[Any] | None, Meta(description="In row-major order, flat or nested.")] = None


class WantedOutput(Struct):
    name: str
    parameters: TensorOptions | None = None


class InferOptions(Struct):
    unit: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] | int | float | None = None
    binary_data_output: bool = False


class InferRequest(Struct):
    inputs: list[Tensor]
    id: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] | None = None
    parameters: InferOptions | None = None
    outputs: list[WantedOutput] | None = None


class InferResponse(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    id: str
    outputs: list[Tensor]
    parameters: dict[str, int] | None = None


_decode_request = msgspec.json.Decoder(InferRequest).decode


def read_request(body: bytes, json_length: bytes | None) -> tuple[InferRequest, dict[str, np.ndarray]]:
    """`json_length` is the header that says where binary tensors start."""
    end = len(body)
    if json_length is not None:
        if not (json_length.isdigit() and len(json_length) < 12 and int(json_length) <= end):
            raise Refusal(400, f"Inference-Header-Content-Length has to be a number from 0 to {end}.")
        end = int(json_length) or end
    request, rest = wire.parse(_decode_request, memoryview(body)[:end]), memoryview(body)[end:]
    arrays = {}
    for tensor in request.inputs:
        try:
            if tensor.name in arrays:
                raise ValueError("it is given twice")
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            if size is None:
                flat = _from_json(tensor)
            elif size > len(rest):
                raise ValueError(f"it claims {size} bytes, and {len(rest)} are left")
            else:
                flat, rest = _from_bytes(tensor, rest[:size]), rest[size:]
            if flat.size != math.prod(tensor.shape):
                raise ValueError(f"it has {flat.size} values, which do not fill the shape {tensor.shape}")
            arrays[tensor.name] = flat.reshape(tensor.shape)
        except (ValueError, OverflowError, FloatingPointError) as error:
            raise InputError(f"The input {tensor.name[:80]!r} cannot be read: {error}.") from None
    if len(rest):
        raise InputError(f"The last {len(rest)} bytes of the body belong to no input.")
    return request, arrays


def _from_json(tensor: Tensor) -> np.ndarray:
    if (values := tensor.data) is None:
        raise ValueError("it has neither `data` nor `binary_data_size`")
    types = set(map(type, values))
    for _ in tensor.shape[1:]:
        if types == {list}:
            values = list(chain.from_iterable(values))
            types = set(map(type, values))
    dtype = DTYPES[tensor.datatype]
    if not types <= _JSON_TYPES[dtype.kind]:
        raise ValueError(f"not all of its values are {tensor.datatype}")
    with np.errstate(over="raise"):
        return np.array(values, dtype)


def _from_bytes(tensor: Tensor, data: memoryview) -> np.ndarray:
    if tensor.datatype == "BOOL":
        return np.frombuffer(data, np.uint8) != 0
    if tensor.datatype != "BYTES":
        # The copy is aligned, which a slice of the body need not be.
        return np.frombuffer(data, DTYPES[tensor.datatype]).copy()
    texts: list[str] = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise ValueError(f"its value {len(texts)} runs past its end")
        texts.append(str(data[start:end], "utf-8"))
    return np.array(texts, object)


def write_tensor(name: str, array: np.ndarray, binary: bool) -> tuple[Tensor, bytes]:
    """A numeric tensor's entry in the JSON, and the bytes that follow the JSON."""
    shape, datatype = list(array.shape), DATATYPES[array.dtype]
    if binary:
        return Tensor(name, shape, datatype, TensorOptions(array.nbytes)), array.tobytes()
    return Tensor(name, shape, datatype, data=array.ravel().tolist()), b""
