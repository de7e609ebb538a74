import json
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from secateur_core.errors import InputError
from secateur_service.inference_protocol import _as_rank_body
from secateur_service.limits import Refusal
from secateur_service.tensors import DTYPES, read_request, write_tensor

NUMERIC = [dtype for name, dtype in DTYPES.items() if name != "BYTES"]


def read(inputs, data=b""):
    head = json.dumps({"inputs": inputs}).encode()
    return read_request(head + data, b"%d" % len(head))[1]


def entry(datatype, shape, size):
    return {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}


@given(arrays.arrays(st.sampled_from(NUMERIC), arrays.array_shapes(min_dims=0, max_side=3)))
def test_a_tensor_survives_as_bytes_and_as_nested_json(array):
    tensor, data = write_tensor("x", array, binary=True)
    found = read([entry(tensor.datatype, tensor.shape, len(data))], data)["x"]
    np.testing.assert_array_equal(found, array, strict=True)
    if array.ndim and np.isfinite(array).all():
        nested = {"name": "x", "datatype": tensor.datatype, "shape": tensor.shape, "data": array.tolist()}
        np.testing.assert_array_equal(read([nested])["x"], array, strict=True)


@given(st.lists(st.text(max_size=5), max_size=4))
def test_texts_survive_as_bytes(texts):
    data = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)
    assert read([entry("BYTES", [len(texts)], len(data))], data)["x"].tolist() == texts


SIZES = st.integers(0, 3) | st.sampled_from([-1, 2**31 - 1, 2**64])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=1),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=300)
@given(
    st.sampled_from(list(DTYPES)),
    st.lists(SIZES, max_size=3),
    st.lists(st.sampled_from([b"\0", b"\1\0\0\0", b"\xff", b"a"]), max_size=8).map(b"".join),
    st.none() | st.lists(VALUES, max_size=3),
    st.sampled_from([0, 0, 0, -1, 1]),
)
def test_any_tensor_is_read_in_its_shape_or_refused(datatype, shape, data, values, slip):
    tensor = entry(datatype, shape, len(data) + slip)
    if values is not None:
        tensor, data = tensor | {"parameters": None, "data": values}, b""
    with suppress(InputError, Refusal):
        found = read([tensor], data)
        assert (list(found["x"].shape), found["x"].dtype) == (shape, DTYPES[datatype])
        assert values is not None or slip == 0
        json.loads(_as_rank_body(found, 1, ()))


@pytest.mark.parametrize("length", [b"-1", b"x", b"", b"999", b"9" * 5000])
def test_a_wrong_json_length_is_refused(length):
    with pytest.raises(Refusal, match="Inference-Header-Content-Length"):
        read_request(b'{"inputs": []}', length)
