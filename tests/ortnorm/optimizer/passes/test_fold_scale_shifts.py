"""Chains of constant scales and shifts are folded into weights, merged, or kept."""

import numpy as np
import onnx
import pytest

import ortnorm
from tests.support.models import count_ops, optimize_and_compare, parse_model, run_model

CHAIN = "m = Mul (s, h)  a = Sub (t, m)  d = Div (a, s)  y = Add (d, t)"


def create_chain_model(producer, x_shape, y_shape, scale_shape, **constants):
    """Return a model in which CHAIN, with constants of `scale_shape`, follows the node `producer`."""
    text = f"(float[{x_shape}] x) => (float[{y_shape}] y) {{ h = {producer}  {CHAIN} }}"
    return parse_model(text, s=scale_shape, t=scale_shape, **constants)


@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
@pytest.mark.parametrize(
    ("producer", "x_shape", "y_shape", "scale_shape", "constants"),
    [
        ("Conv (x, w)", "1,4,5,5", "1,6,3,3", (6, 1, 1), {"w": (6, 4, 3, 3)}),
        ("Conv <group = 2> (x, w, b)", "1,4,5", "1,6,3", (1, 6, 1), {"w": (6, 2, 3), "b": (6,)}),
        ("Conv (x, w, b)", "1,4,5", "1,6,3", (), {"w": (6, 4, 3), "b": (6,)}),
        ("ConvTranspose <group = 2> (x, w, b)", "1,4,2,2", "1,6,3,3", (6, 1, 1), {"w": (4, 3, 2, 2), "b": (6,)}),
        ("Gemm <alpha = 0.5, beta = 3.0, transA = 1> (x, w, c)", "4,3", "3,6", (6,), {"w": (4, 6), "c": (3, 1)}),
        ("Gemm <transB = 1> (x, w)", "3,4", "3,4", (4,), {"w": (4, 4)}),
        ("InstanceNormalization (x, g, b)", "2,4,5", "2,4,5", (4, 1), {"g": (4,), "b": (4,)}),
        ("LayerNormalization (x, g)", "2,4,5", "2,4,5", (5,), {"g": (5,)}),
    ],
)
def test_a_chain_is_folded_into_its_producer(producer, x_shape, y_shape, scale_shape, constants, target):
    model = create_chain_model(producer, x_shape, y_shape, scale_shape, **constants)
    assert len(optimize_and_compare(model, target=target).model.graph.node) == 1


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "expected_ops"), [("3,4", "3,6", {"Gemm": 1}), ("2,3,4", "2,3,6", {"MatMul": 1, "Add": 1})]
)
def test_matmul_becomes_gemm_at_rank_2_only(x_shape, y_shape, expected_ops):
    model = create_chain_model("MatMul (x, w)", x_shape, y_shape, (6,), w=(4, 6))
    assert count_ops(optimize_and_compare(model).model) == expected_ops


def test_folding_a_bias_into_a_conv_does_not_change_its_weight():
    text = "(float[1,4,5] x) => (float[1,6,3] y) { h = Conv (x, w)  y = Add (h, b) }"
    [conv] = optimize_and_compare(parse_model(text, w=(6, 4, 3), b=(6, 1))).model.graph.node
    assert conv.input[1] == "w"


def test_a_changed_weight_gets_a_new_name():
    model = create_chain_model("Conv (x, w, b)", "1,4,5", "1,6,3", (6, 1), w=(6, 4, 3), b=(6,))
    initializers = optimize_and_compare(model).model.graph.initializer
    assert {"w", "b"}.isdisjoint(tensor.name for tensor in initializers)


def test_a_chain_is_folded_across_a_transpose():
    body = f"c = Conv (x, w)  h = Transpose <perm = [0, 2, 3, 1]> (c)  {CHAIN}"
    model = parse_model(f"(float[1,4,8,8] x) => (float[1,6,6,6] y) {{ {body} }}", w=(6, 4, 3, 3), s=(6,), t=(6,))
    assert count_ops(optimize_and_compare(model).model) == {"Conv": 1, "Transpose": 1}


@pytest.mark.parametrize("scale_shape", [(3, 1), (2, 3, 3), (1, 1, 1, 3)], ids=["rows", "two axes", "higher rank"])
def test_constants_that_are_not_per_channel_are_not_folded(scale_shape):
    model = create_chain_model("MatMul (x, w)", "2,3,3", "", scale_shape, w=(3, 3))
    assert optimize_and_compare(model).model.graph.node[0].input[1] == "w"


@pytest.mark.parametrize(("ir_version", "expected_ops"), [(3, {"Conv": 1}), (4, {"Conv": 1, "Mul": 1})])
def test_an_initializer_that_is_an_input_is_constant_below_ir_version_4(ir_version, expected_ops):
    inputs = "float[1,4,5] x, float[6,4,3] w, float[6,1] s"
    text = f"({inputs}) => (float[1,6,3] y) {{ h = Conv (x, w)  y = Mul (h, s) }}"
    optimized = optimize_and_compare(parse_model(text, 8, ir_version, w=(6, 4, 3), s=(6, 1))).model
    assert count_ops(optimized) == expected_ops
    onnx.checker.check_model(optimized)


def test_folding_into_a_weight_that_is_cast_from_float16_does_not_enlarge_the_model():
    body = f"w = Cast <to = 1> (w16)  h = Conv (x, w)  {CHAIN}"
    text = f"(float[1,64,5] x) => (float[1,64,3] y) {{ {body} }}"
    model = parse_model(text, w16=np.ones((64, 64, 3), np.float16), s=(64, 1), t=())
    assert optimize_and_compare(model).model.ByteSize() < 1.1 * model.ByteSize()


@pytest.mark.parametrize("scale", [6e4, 1e-7])
def test_a_scale_is_not_folded_if_float16_weights_would_overflow_or_underflow(scale):
    text = "(float16[1,4,5] x) => (float16[1,6,3] y) { h = Conv (x, w)  y = Mul (h, s) }"
    result = ortnorm.optimize(parse_model(text, w=(6, 4, 3), s=scale), "onnx", check=False)
    assert count_ops(result.model) == {"Conv": 1, "Mul": 1}
    assert "float16" in result.report.refused[0].outcome


@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
def test_a_large_constant_is_subtracted_first_to_preserve_precision(target):
    body = "d = Sub (x, c)  m = Mul (d, s)  n = Mul (m, s)  y = Add (n, s)"
    model = parse_model(f"(float[4,8] x) => (float[4,8] y) {{ {body} }}", c=1e6, s=(8,))
    feeds = {"x": np.arange(32, dtype=np.float32).reshape(4, 8) / 8 + 1e6}
    actual = run_model(ortnorm.optimize(model, target).model, feeds)["y"]
    expected = run_model(model, feeds)["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_a_division_by_zero_is_kept():
    text = "(float[2,3] x) => (float[2,3] y) { h = Div (x, z)  y = Add (h, s) }"
    model = parse_model(text, z=np.float32([1, 0, 2]), s=(3,))
    assert count_ops(optimize_and_compare(model, tolerance=0).model) == {"Div": 1, "Add": 1}


def test_integer_arithmetic_is_kept():
    model = parse_model("(int64[2,3] x) => (int64[2,3] y) { h = Div (x, two)  y = Mul (h, two) }", two=np.array(2))
    assert count_ops(optimize_and_compare(model, tolerance=0).model) == {"Div": 1, "Mul": 1}


def test_a_chain_between_convs_in_the_blocked_layout_becomes_a_batch_normalization():
    body = "c = Conv (x, w)  r = Relu (c)  m = Mul (r, s)  a = Add (m, s)  h = Relu (a)  y = Conv (h, w)"
    model = parse_model(f"(float[1,16,4,4] x) => (float[1,16,4,4] y) {{ {body} }}", w=(16, 16, 1, 1), s=(16, 1, 1))
    assert count_ops(optimize_and_compare(model).model) == {"Conv": 2, "Relu": 2, "BatchNormalization": 1}


def test_a_batch_normalization_whose_optional_outputs_are_used_is_kept():
    node = "y, m, v = BatchNormalization <training_mode = 1> (x, g, b, c, d)"
    text = f"(float[2,4,5] x) => (float[2,4,5] y, float[4] m) {{ {node} }}"
    result = optimize_and_compare(parse_model(text, 15, g=(4,), b=(4,), c=(4,), d=(4,)))
    assert count_ops(result.model) == {"BatchNormalization": 1}
    assert "other outputs" in result.report.refused[0].outcome


def test_optional_outputs_select_batch_statistics_before_opset_14():
    text = "(float[2,4,5] x) => (float[2,4,5] y) { y, m, v, sm, sv = BatchNormalization (x, g, b, c, d) }"
    result = optimize_and_compare(parse_model(text, 9, g=(4,), b=(4,), c=(4,), d=(4,)))
    assert result.report.counts() == {"batch-statistics norm": 1}
