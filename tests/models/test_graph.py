import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from secateur_compress.recipes.prune.graph import optimise
from secateur_core.runtime import open_session


@pytest.mark.parametrize("zeros", [0, 0.7])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "pad", "rewritten"),
    [
        ((1, 1), (3, 3), 1, 1, True),
        ((2, 2), (3, 3), 1, 1, True),
        ((3, 2), (3, 3), 2, 1, True),
        ((2, 2), (3, 2), 2, 1, True),
        ((4,), (5,), 1, 2, True),
        ((4, 4), (3, 3), 1, 1, False),
    ],
)
def test_the_rewritten_graph_gives_the_same_values(size, kernel, stride, pad, rewritten, zeros, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "model.onnx"
    weight = random.normal(size=(17, 19, *kernel)) * (random.random((17, 19, *kernel)) >= zeros)
    constants = {"weight": weight} | ({} if zeros else {"bias": random.normal(size=17)})
    conv = helper.make_node(
        "Conv", ["x", *constants], ["y"], strides=[stride] * len(size), pads=[pad] * 2 * len(size)
    )
    graph = helper.make_graph(
        [conv, helper.make_node("Neg", ["y"], ["output"])],
        "conv",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 19, *size])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    feed = {"x": random.normal(size=(3, 19, *size)).astype(np.float32)}
    expected = open_session(path).run(None, feed)[0]

    optimise(path)
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert ("Gemm" in kinds) == rewritten and ("CumSum" in kinds or not zeros)
    np.testing.assert_allclose(open_session(path).run(None, feed)[0], expected, atol=1e-4)
