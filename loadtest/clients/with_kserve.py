"""Calls the service at argv[1] with kserve, for the cases on standard input."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url, cases):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    for case in cases:
        assert await client.is_model_ready(url, case["model"])
        for binary in (True, False):
            inputs = []
            for name, values in case["inputs"].items():
                text = isinstance(values[0], str)
                array = np.array(values, object if text else np.float32)
                inputs.append(InferInput(name, list(array.shape), "BYTES" if text else "FP32"))
                inputs[-1].set_data_from_numpy(array, binary_data=binary)
            request = InferRequest(case["model"], inputs, parameters={"binary_data_output": binary})
            response = await client.infer(url, request, model_name=case["model"])
            found = response.get_output_by_name(case["output"]).as_numpy()
            np.testing.assert_allclose(found, case["expected"], atol=1e-5)
    await client.close()
    print("kserve: correct outputs, in JSON and in binary")


asyncio.run(main(sys.argv[1], json.load(sys.stdin)))
