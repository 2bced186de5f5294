"""A float16 model gets the same fusions as the equivalent float32 model."""

import numpy as np
import onnx
import pytest

import ortnorm
from benchmarks.float16_conversion import convert_to_float16
from ortnorm.error_metrics import compute_error
from tests.support.graphs import create_random_network
from tests.support.models import (
    CASES,
    count_ops,
    create_conv_weights,
    create_seeded_inputs,
    force_conv_fusion,
    load_case_data,
    parse_model,
    run_model,
)
from tests.support.seeds import repeat_with_seeds

NORM = "n = InstanceNormalization (x, g, g)"
FLOAT32_EXPORTS = [
    path
    for path in CASES
    if path.parent.name == "exporters" and ("conv" in path.stem or "gn" in path.stem) and "fp" not in path.stem
]


def cast_feeds(feeds, source_dtype, target_dtype):
    return {name: array.astype(target_dtype) if array.dtype == source_dtype else array for name, array in feeds.items()}


def count_fusions(result):
    """Return the count of each kind of fusion in `result`, except the promotion itself."""
    return {kind: count for kind, count in result.report.counts().items() if kind != "float16"}


def optimize_in_float16(float32_model, float32_feeds):
    """Optimize a float16 copy of `float32_model`, assert that its signature and accuracy hold, and return it."""
    model = convert_to_float16(float32_model)
    result = ortnorm.optimize(model)
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    assert ortnorm.optimize(result.model, check=False).model == result.model

    feeds = cast_feeds(float32_feeds, np.float32, np.float16)
    expected_outputs = run_model(float32_model, cast_feeds(feeds, np.float16, np.float32))
    baseline_outputs = run_model(model, feeds)
    actual_outputs = run_model(result.model, feeds, uses_runtime_optimizer=True)
    for name, expected in expected_outputs.items():
        actual_error = compute_error(actual_outputs[name].astype(np.float32), expected).rms
        baseline_error = compute_error(baseline_outputs[name].astype(np.float32), expected).rms
        assert actual_error <= 1.5 * baseline_error + 1e-4
    return result


def create_float16_model(body, inputs="float16[1,16,9,9] x", output_dtype="float16", opset=18, **constants):
    defaults = {"g": np.full(16, 0.7, np.float16), "w": create_conv_weights(16, 16, 3, 3).astype(np.float16)}
    return parse_model(f"({inputs}) => ({output_dtype}[] y) {{ {body} }}", opset, **defaults | constants)


@pytest.mark.parametrize("path", FLOAT32_EXPORTS, ids=lambda path: path.stem)
def test_an_exported_model_gets_the_same_fusions_in_float16(path):
    model = onnx.load(path)
    feeds, _ = load_case_data(path)
    actual = count_fusions(optimize_in_float16(model, feeds))
    expected = count_fusions(ortnorm.optimize(model, check=False))
    assert actual == expected


@repeat_with_seeds
def test_a_random_network_gets_the_same_fusions_in_float16_or_none(seed):
    model = create_random_network(seed)
    with force_conv_fusion():
        actual = count_fusions(optimize_in_float16(model, create_seeded_inputs(model)))
        expected = count_fusions(ortnorm.optimize(model, check=False))
    assert actual == expected or not actual


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_the_weights_stay_float16(opset):
    with force_conv_fusion():
        optimized = ortnorm.optimize(create_float16_model(f"{NORM}  y = Conv (n, w)", opset=opset)).model
    assert count_ops(optimized) == {"Cast": 3, "Reformat": 2, "NormConv": 1}
    [weight] = (tensor for tensor in optimized.graph.initializer if tensor.name == "w")
    assert weight.data_type == onnx.TensorProto.FLOAT16


def test_the_casts_around_a_norm_are_removed_and_a_gelu_with_float16_constants_is_fused():
    body = """u = Cast <to = 1> (x)  v = InstanceNormalization (u, f, f)  n = Cast <to = 10> (v)  d = Div (n, root)
        e = Erf (d)  s = Add (e, one)  m = Mul (n, s)  y = Mul (m, half)"""
    model = create_float16_model(body, f=np.ones(16, np.float32), root=2**0.5, one=1.0, half=0.5)
    assert count_ops(ortnorm.optimize(model).model) == {"InstanceNormAffine": 1}


def test_a_round_trip_through_float16_is_kept():
    body = """h = Cast <to = 10> (z)  r = Cast <to = 1> (h)  d = Sub (z, r)  n = InstanceNormalization (x, g, g)
        u = Cast <to = 1> (n)  k = Mul (u, zero)  y = Add (d, k)"""
    model = create_float16_model(body, "float16[1,16,9,9] x, float[1,16,9,9] z", "float", zero=np.float32(0))
    feeds = create_seeded_inputs(model)
    actual = run_model(ortnorm.optimize(model).model, feeds)["y"]
    np.testing.assert_array_equal(actual, feeds["z"] - feeds["z"].astype(np.float16))


def test_a_comparison_receives_float16_values():
    body = f"{NORM}  m = Mul (x, g0)  e = Equal (m, z)  y = Where (e, n, x)"
    model = create_float16_model(body, "float16[1,16,9,9] x, float16[1,16,9,9] z", g0=0.7)
    x = create_seeded_inputs(model)["x"]
    feeds = {"x": x, "z": x * np.float16(0.7)}
    actual = run_model(ortnorm.optimize(model).model, feeds)["y"]
    expected = run_model(model, feeds)["y"]
    np.testing.assert_array_equal(actual == x, expected == x)


def test_a_norm_in_a_subgraph_can_consume_outer_scope_values():
    then_branch = "b () => (float16[] o) { o = InstanceNormalization (t, g, g) }"
    else_branch = "e () => (float16[] p) { p = Neg (t) }"
    body = f"t = Tanh (x)  y = If <then_branch = {then_branch}, else_branch = {else_branch}> (c)"
    model = create_float16_model(body, c=np.array(True))
    optimized = ortnorm.optimize(model).model
    assert "InstanceNormAffine" in count_ops(optimized)
    feeds = create_seeded_inputs(model)
    np.testing.assert_allclose(run_model(optimized, feeds)["y"], run_model(model, feeds)["y"], atol=3e-3)


@pytest.mark.parametrize("options", [{"target": "onnx"}, {"skip": ["float16"]}])
def test_promotion_can_be_disabled(options):
    optimized = ortnorm.optimize(create_float16_model(f"{NORM}  y = Conv (n, w)"), **options).model
    assert count_ops(optimized) == {"InstanceNormalization": 1, "Conv": 1}


def test_a_session_on_arm_keeps_the_runtimes_float16_convs(monkeypatch):
    monkeypatch.setattr("ortnorm.session.settings.has_float16_convs", lambda: True)
    model = create_float16_model("c = Conv (x, w)  n = InstanceNormalization (c, g, g)  r = Relu (n)  y = Conv (r, w)")
    with force_conv_fusion():
        session = ortnorm.InferenceSession(model.SerializeToString())
    assert session.report.counts() == {"float16": 1, "instance norm": 1}
    assert session.report.nodes_after == 3
    feeds = create_seeded_inputs(model)
    np.testing.assert_allclose(session.run(None, feeds)[0], run_model(model, feeds)["y"], atol=1e-2)


def test_a_model_with_only_a_batch_norm_is_promoted():
    model = create_float16_model("n = BatchNormalization (x, g, g, g, g)  y = Relu (n)")
    assert count_ops(ortnorm.optimize(model).model) == {"FusedBatchNorm": 1}


def test_a_norm_is_fused_if_a_converter_left_one_of_its_ops_in_float32():
    body = """m = ReduceMean (x, axes)  d = Sub (x, m)  s = Mul (d, d)  v = ReduceMean (s, axes)  u = Cast <to = 1> (v)
        c = Max (u, zero)  h = Cast <to = 10> (c)  e = Add (h, eps)  r = Sqrt (e)  y = Div (d, r)"""
    model = create_float16_model(body, axes=np.array([2, 3]), zero=np.float32(0), eps=1e-3)
    assert count_ops(ortnorm.optimize(model).model) == {"InstanceNormAffine": 1}
