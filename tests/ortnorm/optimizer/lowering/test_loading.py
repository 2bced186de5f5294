"""A lowered model loads and runs with ONNX Runtime's optimizations enabled, at a cost linear in the model's size."""

import cProfile
from functools import partial

import numpy as np
import psutil
import pytest
from onnx import helper, numpy_helper

import ortnorm
from ortnorm.optimizer import pipeline
from ortnorm.optimizer.passes import optimize_transposes
from ortnorm.small_models import create_plain_session
from tests.support.models import (
    assert_outputs,
    count_custom_convs,
    count_ops,
    create_conv_weights,
    create_seeded_inputs,
    force_conv_fusion,
    optimize_and_compare,
    parse_model,
    run_model,
)
from tests.support.subprocesses import run_in_subprocess

SAME_PADS = "<pads = [1, 1, 1, 1]>"
BLOCKED_QUANTIZATION = "<axis = 1, block_size = 4>"
CONSTANTS = {
    "w": create_conv_weights(16, 16, 3, 3),
    "half_scales": np.float32([1, 1, 0.5, 0.5]),
    "rank2_scales": np.float32([[1, 1, 2, 2]]),
    "reversed_scales": np.float32([2, 1, 1, 1]),
    "spatial_sizes": np.array([5, 7]),
    "spatial_pads": np.array([1, 2, 2, 1]),
    "reversed_pads": np.array([1, 2, 0, 0, 2, 1, 0, 0]),
    "spatial_axes": np.array([2, 3]),
    "reversed_axes": np.array([3, 2, 1, 0]),
    "block_scales": np.full((1, 4, 8, 8), 2.0**-12, np.float32),
    "zero_points": np.zeros((1, 4, 8, 8), np.int16),
}
RESIZE_WITH_AXES = 'm = Resize <mode = "linear", axes = [2, 3]> (r, "", "", spatial_sizes)'


def surround_with_convs(nodes):
    """Return a model in which `nodes`, which compute `m` from `r`, lie between two Convs."""
    body = f"""c = Conv {SAME_PADS} (x, w)  a = Add (c, x)  r = Softmax <axis = 1> (a)
        {nodes}  y = Conv {SAME_PADS} (m, w)"""
    return parse_model(f"(float[1,16,8,8] x) => (float[] y) {{ {body} }}", 21, **CONSTANTS)


@pytest.mark.parametrize(
    "nodes",
    [
        'm = Resize <mode = "cubic"> (r, "", half_scales)',
        RESIZE_WITH_AXES,
        'm = Resize <axes = [3, 2, 1, 0]> (r, "", reversed_scales)',
        'm = Resize <mode = "linear"> (r, "", rank2_scales)',
        'm = Pad <mode = "wrap"> (r, spatial_pads, "", spatial_axes)',
        'm = Pad <mode = "wrap"> (r, reversed_pads, "", reversed_axes)',
        f"q = QuantizeLinear {BLOCKED_QUANTIZATION} (r, block_scales, zero_points)  "
        f"m = DequantizeLinear {BLOCKED_QUANTIZATION} (q, block_scales, zero_points)",
    ],
)
def test_no_transpose_is_pushed_through_an_op_that_does_not_support_it(nodes):
    with force_conv_fusion():
        assert count_custom_convs(optimize_and_compare(surround_with_convs(nodes), tolerance=2e-4).model) == 2


def test_rewrites_that_the_runtime_cannot_load_are_skipped(monkeypatch):
    monkeypatch.setattr(pipeline, "insert_transpose_barriers", lambda rewriter: None)
    monkeypatch.setattr(optimize_transposes, "_is_fused_by_runtime", lambda *_: True)
    model = surround_with_convs(RESIZE_WITH_AXES)
    with force_conv_fusion():
        result = ortnorm.optimize(model)
        with pytest.warns(RuntimeWarning, match="runs as it is"):
            session = ortnorm.InferenceSession(model.SerializeToString())
    assert "some are left out" in result.report.explain()
    feeds = create_seeded_inputs(model)
    expected_outputs = run_model(model, feeds)
    assert_outputs(result.model, feeds, expected_outputs, tolerance=2e-5)
    assert session.report is None
    np.testing.assert_allclose(session.run(None, feeds)[0], expected_outputs["y"], atol=1e-5)


def test_a_float16_gamma_and_beta_that_are_graph_inputs_are_cast():
    body = "y, m, v = BatchNormalization <training_mode = 1> (x, g, b, c, d)"
    text = f"(float[2,4,5] x, float16[4] g, float16[4] b) => (float[2,4,5] y) {{ {body} }}"
    model = parse_model(text, c=(4,), d=(4,))
    assert count_ops(optimize_and_compare(model, tolerance=2e-3).model) == {"Cast": 2, "FusedBatchNorm": 1}


@pytest.mark.parametrize(("activation", "model_opset", "fused_count"), [("Relu", 21, 2), ("Softplus", 22, 1)])
def test_a_function_with_an_older_opset_is_inlined_if_its_ops_are_unchanged(activation, model_opset, fused_count):
    """Softplus changed in opset 22, so the norm in that function is neither inlined nor fused."""
    function = f"""<domain: "local", opset_import: ["": 18]> Block (x, g) => (y) {{
        n = LayerNormalization (x, g)  y = {activation} (n) }}"""
    text = "(float[2,4] x) => (float[2,4] y) { h = LayerNormalization (x, g)  y = local.Block (h, g) }"
    result = ortnorm.optimize(parse_model(text, model_opset, functions=function, g=(4,)))
    assert count_ops(result.model)["LayerNormAffine"] == fused_count


def create_sparse_tensor(name, values, indices, shape):
    values_tensor = numpy_helper.from_array(np.float32(values), name)
    return helper.make_sparse_tensor(values_tensor, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("is_constant_node", [False, True])
def test_sparse_constants_become_dense(indices, is_constant_node):
    model = parse_model("(float[2,3] x) => (float[2,3] y) { y = Add (x, w) }")
    sparse_tensor = create_sparse_tensor("w", [7, 9], indices, shape=[2, 3])
    if is_constant_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse_tensor))
    else:
        model.graph.sparse_initializer.append(sparse_tensor)
    actual = run_model(ortnorm.optimize(model).model, {"x": np.zeros((2, 3), np.float32)})["y"]
    np.testing.assert_array_equal(actual, [[0, 7, 0], [0, 0, 9]])


def test_a_sparse_tensor_too_large_to_densify_is_rejected():
    model = parse_model("(float[1] x) => (float[] y) { y = Add (x, w) }")
    model.graph.sparse_initializer.append(create_sparse_tensor("w", [7], indices=[1], shape=[10**6, 10**6]))
    with pytest.raises(ortnorm.OrtnormError, match="over 2 GB"):
        ortnorm.optimize(model)


def count_optimizer_calls(model):
    """Count the function calls that optimizing `model` makes. Unlike time, this does not depend on the machine."""
    with cProfile.Profile() as profile:
        ortnorm.optimize(model, check=False)
    return sum(entry.callcount for entry in profile.getstats())


def create_feature_pyramid(stage_count):
    """Return a model with two resolutions, in which each stage feeds each resolution into the other."""
    downsample = "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
    body = f"a0 = Relu (x)  b0 = {downsample} (x)"
    for i in range(stage_count):
        body += f"""
            u{i} = Resize (b{i}, "", scales)  s{i} = Add (a{i}, u{i})  a{i + 1} = Conv {SAME_PADS} (s{i}, w)
            d{i} = {downsample} (a{i + 1})  t{i} = Add (b{i}, d{i})  b{i + 1} = Conv {SAME_PADS} (t{i}, w)"""
    text = f"(float[N,16,H,W] x) => (float[] b{stage_count}) {{ {body} }}"
    return parse_model(text, w=create_conv_weights(16, 16, 3, 3), scales=np.float32([1, 1, 2, 2]))


def create_scale_shift_chain(stage_count, last_shift):
    body = "".join(f"m{i} = Mul (x{i}, scale)  x{i + 1} = Add (m{i}, shift)  " for i in range(stage_count))
    text = f"(float[2,4] x0) => (float[] y) {{ {body} y = Add (x{stage_count}, last_shift) }}"
    return parse_model(text, scale=1.001, shift=0.001, last_shift=last_shift)


@pytest.mark.parametrize(
    ("create_model", "stage_count"),
    [
        pytest.param(create_feature_pyramid, 15, id="pyramid"),
        pytest.param(partial(create_scale_shift_chain, last_shift=-np.inf), 60, id="chain with an infinite shift"),
        pytest.param(partial(create_scale_shift_chain, last_shift=1e9), 60, id="chain with a large shift"),
    ],
)
def test_optimization_cost_is_linear_in_the_graph_size(create_model, stage_count):
    ortnorm.optimize(create_model(2))  # The first run imports modules and fills caches.
    small_call_count = count_optimizer_calls(create_model(stage_count))
    large_call_count = count_optimizer_calls(create_model(4 * stage_count))
    assert large_call_count < 6 * small_call_count


def create_shared_weight_model(op_type, layer_count, uses_identity=False):
    """Return a chain of scaled Convs or MatMuls that all consume one weight, directly or through Identity nodes."""
    if op_type == "Conv":
        input_shape = "1,512,16,16"
        weight_shape = (512, 512, 3, 3)
        scale_shape = (512, 1, 1)
        attributes = SAME_PADS
    else:
        input_shape = "4,2048"
        weight_shape = (2048, 2048)
        scale_shape = (2048,)
        attributes = ""
    body = ""
    for i in range(layer_count):
        if uses_identity:
            body += f"w{i} = Identity (w)  h{i} = {op_type} {attributes} (x{i}, w{i})  "
        else:
            body += f"w{i} = Shape (w)  h{i} = {op_type} {attributes} (x{i}, w)  "
        body += f"m{i} = Mul (h{i}, s{i})  x{i + 1} = Tanh (m{i})  "
    text = f"(float[{input_shape}] x0) => (float[] x{layer_count}) {{ {body} }}"
    scales = {f"s{i}": scale_shape for i in range(layer_count)}
    return parse_model(text, w=create_conv_weights(*weight_shape), **scales)


@pytest.mark.parametrize("op_type", ["Conv", "MatMul"])
@pytest.mark.parametrize("uses_identity", [False, True], ids=["directly", "through Identity"])
def test_a_shared_weight_is_not_copied_for_each_consumer(op_type, uses_identity):
    model = create_shared_weight_model(op_type, layer_count=12, uses_identity=uses_identity)
    assert ortnorm.optimize(model, check=False).model.ByteSize() < 1.1 * model.ByteSize()
    result = ortnorm.optimize(model, check=False, skip=["linear"])
    assert result.model.ByteSize() < 1.1 * model.ByteSize()
    assert "12 nodes share the weight" in result.report.explain()


def get_resident_bytes():
    return psutil.Process().memory_info().rss


def assert_prepacked_weight_is_shared():
    model = ortnorm.optimize(create_shared_weight_model("Conv", layer_count=48), check=False).model
    assert count_ops(model)["NormConv"] == 48
    initial_bytes = get_resident_bytes()
    session = create_plain_session(model)
    session.run(None, create_seeded_inputs(model))  # The first run prepacks the weights.
    assert get_resident_bytes() - initial_bytes < 8 * model.ByteSize()


def test_convs_that_share_a_weight_share_its_prepacked_copy():
    run_in_subprocess(assert_prepacked_weight_is_shared)
