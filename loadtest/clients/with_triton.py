"""Calls the service at argv[1] with tritonclient, for the cases on standard input."""

import json
import sys

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import triton_to_np_dtype

client = triton.InferenceServerClient(sys.argv[1].removeprefix("http://"))
assert client.is_server_live() and client.is_server_ready()
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
for case in json.load(sys.stdin):
    assert client.is_model_ready(case["model"]) and not client.is_model_ready("absent")
    for binary in (True, False):
        inputs = []
        for port in client.get_model_metadata(case["model"])["inputs"]:
            array = np.array(case["inputs"][port["name"]], triton_to_np_dtype(port["datatype"]))
            inputs.append(triton.InferInput(port["name"], array.shape, port["datatype"]))
            inputs[-1].set_data_from_numpy(array, binary_data=binary)
        wanted = [triton.InferRequestedOutput(case["output"], binary_data=binary)]
        for options in ({"parameters": {"unit": "u17"}}, {"outputs": wanted, "model_version": "1"}):
            result = client.infer(case["model"], inputs, **options)
            np.testing.assert_allclose(result.as_numpy(case["output"]), case["expected"], atol=1e-5)
print("tritonclient: correct outputs, in JSON and in binary")
