"""A Softmax is replaced where that avoids ONNX Runtime's Transposes."""

import numpy as np
import pytest

from tests.support.models import assert_outputs_preserved, count_ops, optimize_and_compare, parse_model


def create_softmax_model(shape, opset=18):
    return parse_model(f"(float[{shape}] x) => (float[] y) {{ y = Softmax <axis = 1> (x) }}", opset)


@pytest.mark.parametrize(
    ("shape", "opset", "op_type"),
    [
        ("2,16,4,2000", 13, "AxisSoftmax"),
        ("N,16,H,W", 18, "AxisSoftmax"),
        ("2,16,4,2000", 12, "Softmax"),
        ("2,16,40", 18, "Softmax"),
        ("1,100,5000", 18, "Softmax"),
    ],
)
def test_only_a_softmax_along_a_short_axis_with_a_large_inner_size_is_replaced(shape, opset, op_type):
    assert count_ops(optimize_and_compare(create_softmax_model(shape, opset), tolerance=1e-6).model) == {op_type: 1}


@pytest.mark.parametrize("spatial_shape", [(1, 1), (3, 2), (9, 7)])
def test_masks_nan_and_infinity_give_the_results_of_onnx_runtime(spatial_shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 3, *spatial_shape), np.float32)
    for value in -np.inf, -np.inf, -3e38, np.inf, np.nan:
        x[rng.random(x.shape) < 0.1] = value
    x[0] = -np.inf
    assert count_ops(assert_outputs_preserved(create_softmax_model("N,3,H,W"), {"x": x}).model) == {"AxisSoftmax": 1}
