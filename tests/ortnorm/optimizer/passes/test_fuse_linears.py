"""A MatMul or a Gemm with constant weights becomes a Linear, with the nodes around it."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support.models import (
    count_ops,
    create_conv_weights,
    force_linear_fusion,
    get_attributes,
    optimize_and_compare,
    parse_model,
)

WEIGHTS = create_conv_weights(24, 24)
CONSTANTS = {"w": WEIGHTS, "w2": WEIGHTS.T.copy(), "b": (24,), "g": (24,)}


@pytest.fixture(autouse=True)
def fuse_small_products():
    with force_linear_fusion():
        yield


def optimize_linear_model(body, shape="N,S,24", outputs="float[] y", inputs="", skip=(), **constants):
    model = parse_model(f"(float[{shape}] x {inputs}) => ({outputs}) {{ {body} }}", 23, **CONSTANTS | constants)
    return optimize_and_compare(model, skip=skip)


def count_weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.UINT8)


@pytest.mark.parametrize("shape", ["24", "N,24", "N,S,24", "N,2,H,W,24", "N,S,C"])
def test_a_product_of_any_rank_is_fused(shape):
    model = parse_model(f"(float[{shape}] x) => (float[] y) {{ p = MatMul (x, w)  y = Add (b, p) }}", **CONSTANTS)
    assert count_ops(optimize_and_compare(model, dim_values={"C": 24}).model) == {"Linear": 1}


@pytest.mark.parametrize(
    ("body", "description"),
    [
        ("y = Gemm <alpha = 0.5, beta = 2.0, transB = 1> (x, w, b)", "Linear"),
        ("t = Transpose (w)  p = MatMul (x, t)  y = BatchNormalization (p, g, b, b, g)", "Linear"),
        ("p = Gemm (x, w, b)  a = Gelu (p)  y = Add (a, x)", "Linear (Gelu, residual)"),
        ("n = RMSNormalization (x, g)  p = MatMul (n, w)  y = Add (x, p)", "Linear (rms norm before, residual)"),
        ("p = MatMul (x, w)  s = Add (p, x)  y = LayerNormalization (s, g, b)", "Linear (residual, layer norm after)"),
        ("p = MatMul (x, w)  y = Mul (x, p)", "Linear (gate)"),
    ],
)
def test_the_nodes_around_a_product_are_fused(body, description):
    result = optimize_linear_model(body, "N,24")
    assert count_ops(result.model) == {"Linear": 1}
    assert {entry.outcome for entry in result.report.fused} == {description}


def test_a_flattened_gemm_takes_the_rank_of_its_source():
    body = """flat = Reshape (x, flat_shape)  p = Gemm (flat, w, b)  shape = Shape (x)  r = Reshape (p, shape)
        y = Add (r, x)"""
    assert count_ops(optimize_linear_model(body, flat_shape=np.array([-1, 24])).model) == {"Linear": 1}


@pytest.mark.parametrize("residual_shape", [(1, 5), (3, 1), (1, 1)])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_residual_may_broadcast_either_way_at_run_time(residual_shape, is_swapped):
    model = parse_model(
        "(float[A,B,24] x, float[C,D,24] r) => (float[] y) { p = MatMul (x, w)  y = Add (p, r) }", w=WEIGHTS
    )
    dims = (*residual_shape, 3, 5) if is_swapped else (3, 5, *residual_shape)
    assert count_ops(optimize_and_compare(model, dim_values=dict(zip("ABCD", dims, strict=True))).model) == {
        "Linear": 1
    }


def test_projections_of_one_norm_are_joined():
    body = "n = LayerNormalization (x, g, b)  q = MatMul (n, w)  k = MatMul (n, w2)  p = MatMul (n, w)  v = Add (p, b)"
    model = optimize_linear_model(body, outputs="float[] q, float[] k, float[] v").model
    assert count_ops(model) == {"Linear": 1}
    assert count_weight_bytes(model) == 2 * 24 * 32 * 4, "a shared weight is packed once"


def test_a_norm_that_another_node_reads_stays():
    model = optimize_linear_model("n = LayerNormalization (x, g, b)  p = MatMul (n, w)  y = Add (p, n)").model
    assert count_ops(model) == {"LayerNormAffine": 1, "Linear": 1}


def test_a_joint_projection_is_split_in_its_weights():
    body = """p = MatMul (x, wide)  r = Reshape (p, heads)  t = Transpose <perm = [2, 0, 3, 1, 4]> (r)
        q = Gather (t, first)  v = Gather (t, last)"""
    constants = {"wide": create_conv_weights(24, 96), "heads": np.array([0, 0, 3, 4, 8]), "first": 0, "last": -1}
    model = optimize_linear_model(body, outputs="float[] q, float[] v", **constants).model
    assert "Gather" not in count_ops(model)
    assert count_weight_bytes(model) == 24 * 64 * 4


@pytest.mark.parametrize(("dtype", "weight_format"), [(np.float16, "float16"), (ml_dtypes.bfloat16, "bfloat16")])
def test_weights_are_narrowed_only_if_every_value_survives(dtype, weight_format):
    weights = (WEIGHTS * (1 if dtype == np.float16 else 2**-30)).astype(dtype).astype(np.float32)
    body = "p = MatMul (x, w)  y = Mul (p, scale)"
    scale = 0.3 if dtype == np.float16 else 0.3 * 2**30
    model = optimize_linear_model(body, w=weights, scale=scale).model
    assert get_attributes(model, "Linear")["weight_format"] == weight_format
    assert count_weight_bytes(model) == 24 * 32 * 2

    weights[-1, -1] = np.nextafter(weights[-1, -1], np.float32(1))
    assert (
        get_attributes(optimize_linear_model(body, w=weights, scale=scale).model, "Linear")["weight_format"]
        == "float32"
    )


def test_a_float16_model_keeps_its_weights_in_float16():
    text = "(float16[N,24] x) => (float16[] y) { p = MatMul (x, w)  y = Add (p, b) }"
    model = optimize_and_compare(parse_model(text, w=WEIGHTS.astype(np.float16), b=(24,)), tolerance=2e-3).model
    assert get_attributes(model, "Linear")["weight_format"] == "float16"


def test_both_branches_of_an_if_share_one_packed_weight():
    body = """y = If (flag) <then_branch = a () => (float[] p) { p = MatMul (x, w) },
        else_branch = c () => (float[] r) { q = MatMul (x, w)  r = Relu (q) }>"""
    model = optimize_linear_model(body, inputs=", bool flag").model
    assert count_ops(model) == {"If": 1, "Linear": 2}
    assert count_weight_bytes(model) == 24 * 32 * 4


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("p = MatMul (x, w)  y = ArgMax (p)", "int64[] y", "its last digit may matter to the ArgMax"),
        ("y = Gemm <transA = 1> (x, w)", "float[] y", "it transposes its input"),
        ("y = Gemm (x, w, x)", "float[] y", "its bias is not one constant for each column"),
    ],
)
def test_the_report_says_why_a_product_stays(body, outputs, reason):
    result = optimize_linear_model(body, "24,24", outputs)
    assert "Linear" not in count_ops(result.model)
    assert reason in result.report.explain()


def test_linear_layers_can_be_skipped():
    assert count_ops(optimize_linear_model("y = MatMul (x, w)", skip=["linear"]).model) == {"MatMul": 1}
