"""`precision="int16"`: which layers take it, and how `verify` judges the result."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from tests.support.measuring import run_cli
from tests.support.models import create_conv_weights, create_seeded_inputs, parse_model, run_model

_LINEAR = "(float[N,S,128] x) => (float[] y) {{ m = MatMul (x, w)  p = Add (m, b)  {} }}"


def create_linear_model(epilogue="y = Relu (p)", weights=None):
    return parse_model(
        _LINEAR.format(epilogue), b=(128,), w=create_conv_weights(128, 128) if weights is None else weights
    )


def list_int16_ops(model):
    return [node.op_type for node in model.graph.node if any(field.s == b"int16" for field in node.attribute)]


def optimize_for_int16(model):
    """Return the result, after asserting that its relative L2 error is below 2e-3."""
    result = ortnorm.optimize(model, precision="int16")
    feeds = create_seeded_inputs(model)
    expected = run_model(model, feeds)["y"]
    assert np.linalg.norm(run_model(result.model, feeds)["y"] - expected) <= 2e-3 * np.linalg.norm(expected)
    return result


def test_the_default_is_float32():
    model = create_linear_model()
    assert list_int16_ops(ortnorm.optimize(model).model) == []
    assert list_int16_ops(optimize_for_int16(model).model) == ["Linear"]


def test_an_attention_takes_it():
    text = """(float[1,2,90,64] query, float[1,2,64,90] key, float[1,2,90,64] value) => (float[] y) {
        s = MatMul (query, key)  t = Mul (s, scale)  p = Softmax (t)  y = MatMul (p, value) }"""
    model = parse_model(text, scale=0.125)
    assert list_int16_ops(optimize_for_int16(model).model) == ["FusedAttention"]


def test_a_pointwise_conv_takes_it_with_its_residual():
    body = """a = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu (a)  c = Conv (r, pointwise, b)  s = Add (c, r)
        t = Relu (s)  y = Conv <pads = [1, 1, 1, 1]> (t, w)"""
    weights = {"w": create_conv_weights(128, 128, 3, 3), "pointwise": create_conv_weights(128, 128, 1, 1)}
    model = parse_model(f"(float[N,128,H,W] x) => (float[] y) {{ {body} }}", b=(128,), **weights)
    assert list_int16_ops(optimize_for_int16(model).model) == ["Linear"]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(create_linear_model("y = Floor (p)"), id="a discontinuity follows"),
        pytest.param(create_linear_model(weights=np.tri(128, dtype=np.float32)), id="a cumulative sum"),
    ],
)
def test_a_sensitive_layer_stays_float32(model):
    result = optimize_for_int16(model)
    assert list_int16_ops(result.model) == []
    assert "no layer that gains from int16" in result.report.explain()


def test_an_unknown_precision_is_an_error():
    with pytest.raises(ortnorm.OrtnormError, match="precision"):
        ortnorm.optimize(create_linear_model(), precision="int4")


def test_sessions_of_both_precisions_do_not_share_a_cache_entry(tmp_path):
    onnx.save(create_linear_model(), path := tmp_path / "model.onnx")
    for precision in "int16", "float32", "int16":
        assert ("int16" in ortnorm.InferenceSession(path, precision=precision).report.counts()) == (
            precision == "int16"
        )
    with ortnorm.patch(precision="int16"):
        assert "int16" in ort.InferenceSession(path).report.counts()


def test_verify_applies_the_tolerance_of_float16(tmp_path):
    path, output_path = tmp_path / "model.onnx", tmp_path / "int16.onnx"
    onnx.save(create_linear_model(), path)
    assert run_cli("optimize", path, output_path, "--precision", "int16").returncode == 0
    result = run_cli("verify", path, output_path)
    assert result.returncode == 0
    assert "tolerance of float16" in " ".join(result.stdout.split())
    onnx.save(create_linear_model(weights=create_conv_weights(128, 128) * 1.05), path)
    assert run_cli("verify", path, output_path).returncode == 1
