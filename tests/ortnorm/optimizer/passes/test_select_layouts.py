"""Fusions match across Transposes, and each layout region gets its cheapest axis order."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from tests.ortnorm.optimizer.passes.conv_models import (
    CONV_1D,
    CONV_2D,
    create_audio_model,
    create_image_model,
    optimize_audio_model,
    optimize_image_model,
)
from tests.support.models import (
    count_ops,
    create_conv_weights,
    create_seeded_inputs,
    force_conv_fusion,
    get_attributes,
    optimize_and_compare,
    parse_model,
    run_model,
)
from tests.support.native import compute_relative_error, create_session
from tests.support.subprocesses import run_in_subprocess

TO_NCHW = "Transpose <perm = [0, 3, 1, 2]>"
TO_NHWC = "Transpose <perm = [0, 2, 3, 1]>"


def create_model(body, shape="1,12,10,16"):
    constants = {"w": create_conv_weights(16, 16, 3, 3), "g": (16,), "pads": np.array([0, 1, 2, 0, 0, 2, 1, 0])}
    return parse_model(f"(float[{shape}] x) => (float[] y) {{ {body} }}", **constants)


def test_an_epilogue_is_fused_across_a_transpose():
    model = create_model(f"t = {TO_NCHW} (x)  c = {CONV_2D} (t, w)  u = {TO_NHWC} (c)  s = Add (u, x)  y = Relu (s)")
    with force_conv_fusion():
        assert count_ops(optimize_and_compare(model).model) == {"NormConv": 1}


def test_a_prologue_is_fused_across_a_transpose():
    body = f"""m = Mul (x, g)  a = Add (m, g)  r = Relu (a)  p = Pad <mode = "reflect"> (r, pads)
        t = {TO_NCHW} (p)  c = Conv (t, w)  y = {TO_NHWC} (c)"""
    with force_conv_fusion():
        assert count_ops(optimize_and_compare(create_model(body)).model) == {"NormConv": 1}


def test_a_scale_shift_chain_is_merged_across_a_transpose():
    body = f"m = Mul (x, g)  t = {TO_NCHW} (m)  n = BatchNormalization (t, g, g, g, g)  y = {TO_NHWC} (n)"
    optimized = optimize_and_compare(create_model(body)).model
    assert count_ops(optimized) == {"FusedBatchNorm": 1}
    assert get_attributes(optimized, "FusedBatchNorm")["data_format"] == "NHWC"


def test_a_region_that_already_has_its_cheapest_layout_is_unchanged():
    body = f"""a = Softmax (x)  b = LogSoftmax (x)  c = Softsign (x)  n = InstanceNormalization (a, g, g)
        s = Mul (n, b)  m = Mul (s, c)  t = {TO_NHWC} (m)  d = Sin (t)  e = Cos (t)  f = Softmax (d)  h = Softmax (e)
        y = MatMul (f, h)"""
    assert count_ops(optimize_and_compare(create_model(body, "1,16,16,16")).model)["Transpose"] == 1


def test_a_tensor_that_is_multiplied_by_its_own_transpose_keeps_the_transpose():
    body = "n = InstanceNormalization (x, g, g)  t = Transpose <perm = [0, 2, 1]> (n)  y = Mul (n, t)"
    optimized = optimize_and_compare(create_model(body, "2,16,16")).model
    assert count_ops(optimized) == {"InstanceNormAffine": 1, "Transpose": 1, "Mul": 1}


@pytest.mark.parametrize(("skip", "expected_copy_count"), [((), 2), (["layout"], 4)])
def test_without_layout_selection_every_conv_keeps_two_transposes(skip, expected_copy_count):
    model = create_model(f"c = {CONV_2D} (x, w)  t = Tanh (c)  y = {CONV_2D} (t, w)", "1,16,9,9")
    with force_conv_fusion():
        op_counts = count_ops(optimize_and_compare(model, skip=skip).model)
    assert op_counts["Transpose"] + op_counts["Reformat"] == expected_copy_count
    assert op_counts["NormConv"] == 2


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Slice (c, two, minus_one, two)",
        "t = Slice (c, minus_one, two, minus_one, minus_one)",
        "l, r = Split <axis = 1, num_outputs = 2> (c)  t = Concat <axis = 1> (r, l)",
        "s = Shape <start = 2> (x)  d = Mod (s, seven)  p = Concat <axis = 0> (leading_pads, d)  t = Pad (c, p)",
    ],
)
def test_the_layout_propagates_through_slice_split_concat_and_pad(nodes):
    constants = {
        "leading_pads": np.array([0, 0, 6, 0, 0]),
        "two": np.array([2]),
        "minus_one": np.array([-1]),
        "seven": np.array([7]),
    }
    model = create_audio_model(f"c = {CONV_1D} (x, w)  {nodes}  y = Conv (t, w1)", **constants)
    assert count_ops(optimize_audio_model(model))["Reformat"] == 2


@pytest.mark.parametrize(
    ("node", "expected_op"),
    [
        ("MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)", "Pool"),
        ('MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (c)', "Pool"),
        ("AveragePool <kernel_shape = [3, 2], pads = [1, 0, 2, 1]> (c)", "Pool"),
        ("AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (c)", "Pool"),
        ("MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (c)", "MaxPool"),
        ("MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (c)", "MaxPool"),
        ('Resize (c, "", scales)', "Enlarge"),
        *(
            (f'Resize <mode = "linear", coordinate_transformation_mode = "{mode}"> (c, "", scales)', "Enlarge")
            for mode in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        ),
        ('Resize <mode = "cubic"> (c, "", scales)', "Resize"),
        ('Resize <nearest_mode = "ceil"> (c, "", scales)', "Resize"),
    ],
)
def test_supported_pools_and_resizes_run_channels_last(node, expected_op):
    op_counts = count_ops(optimize_image_model(create_image_model(f"t = {node}", scales=np.float32([1, 1, 3, 2]))))
    assert op_counts[expected_op] == 1
    assert (op_counts["Reformat"] + op_counts["Transpose"] == 2) == (expected_op in ("Pool", "Enlarge"))


@pytest.mark.parametrize(
    ("body", "t_channel_count"),
    [
        ("t = DepthToSpace <blocksize = 2> (c)", 16),
        ('t = DepthToSpace <blocksize = 2, mode = "CRD"> (c)', 16),
        ('d = DepthToSpace <blocksize = 2, mode = "CRD"> (c)  t = SpaceToDepth <blocksize = 2> (d)', 64),
    ],
)
def test_pixel_shuffles_run_channels_last(body, t_channel_count):
    optimized = optimize_image_model(create_image_model(body, t_channel_count))
    assert count_ops(optimized) == {"NormConv": 2, "Shuffle": body.count("blocksize"), "Reformat": 2}


@pytest.mark.parametrize("options", [{"target": "onnx"}, {"skip": ["conv"]}, {"skip": ["layout"]}])
def test_a_pool_is_kept_if_the_channels_last_layout_is_disabled(options):
    model = create_image_model("t = MaxPool <kernel_shape = [2, 2]> (c)")
    assert "MaxPool" in count_ops(optimize_image_model(model, **options))


@pytest.mark.parametrize(
    "mean",
    [
        "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)",
        "Conv <group = 64, pads = [1, 1, 1, 1]> (c, ninths)",
        'Resize <mode = "linear"> (c, "", scales)',
    ],
)
def test_a_mean_with_a_rounding_sensitive_consumer_is_kept(mean):
    constants = {"ninths": np.full((64, 1, 3, 3), 1 / 9, np.float32), "scales": np.float32([1, 1, 3, 3])}
    model = create_image_model(f"m = {mean}  s = Sqrt (m)  t = Add (s, m)", **constants)
    assert {"Pool", "Enlarge", "ExtendedConv"}.isdisjoint(count_ops(ortnorm.optimize(model, check=False).model))


def assert_backends_agree():
    body = """p = MaxPool <kernel_shape = [2, 2]> (c)  r = Resize <mode = "linear"> (p, "", scales)
        d = Conv <group = 64, pads = [1, 1, 1, 1]> (r, depthwise)  t = Concat <axis = 1> (r, d)"""
    model = create_image_model(body, 128, scales=np.float32([1, 1, 2, 2]), depthwise=create_conv_weights(64, 1, 3, 3))
    optimized = optimize_image_model(model)
    assert {"Pool", "Enlarge", "ExtendedConv"} <= count_ops(optimized).keys()
    feeds = create_seeded_inputs(model, N=1, H=5, W=6)
    actual = run_model(optimized, feeds, backend="python")["y"]
    expected = run_model(optimized, feeds)["y"]
    assert compute_relative_error(actual, expected) < 2e-5


@pytest.mark.python_backend
def test_the_python_backend_runs_the_channels_last_ops():
    run_in_subprocess(assert_backends_agree)


def test_per_channel_quantization_stays_channels_first(tmp_path):
    """ONNX Runtime would otherwise move it to the last axis, where it is six times slower."""
    body = "q = QuantizeLinear (c, scales, zeros)  t = DequantizeLinear (q, scales, zeros)"
    optimized = ortnorm.optimize(create_image_model(body, scales=(64,), zeros=np.zeros(64, np.int8))).model
    assert "NormConv" in count_ops(optimized)

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    create_session(optimized.SerializeToString(), options=options)
    nodes = [node for node in onnx.load(tmp_path / "loaded.onnx").graph.node if "quantize" in node.op_type.lower()]
    assert nodes
    assert {attribute.i for node in nodes for attribute in node.attribute if attribute.name == "axis"} <= {1}
