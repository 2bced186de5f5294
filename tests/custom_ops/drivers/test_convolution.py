"""Compares the convolution ops with their float64 references, and checks the per-window error bound."""

import numpy as np
import pytest

from ortnorm.schemas.extended_conv import CONCAT_INPUTS, ExtendedConv
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.quantized_conv import QuantizedConv
from tests.support.native import (
    create_op_model,
    create_session,
    evaluate_reference,
    run_op,
    run_op_per_isa,
    select_finite_elements,
)
from tests.support.nodes import create_normal, create_random_node, get_attribute_choices
from tests.support.seeds import repeat_with_seeds

REGION_SCALES = [0, 1e-9]
OUTLIERS = [1e4, -1e9, 1e37, np.inf, np.nan]

# Each is (kernel_size, stride, dilation, transposed).
DILATED_1D_GEOMETRIES = [(size, 1, dilation, 0) for size in (3, 4, 5, 7, 9, 11, 13, 31) for dilation in (1, 5)]
STRIDED_1D_GEOMETRIES = [(2 * stride, stride, 1, transposed) for stride in (2, 5, 8, 10) for transposed in (0, 1)]
parametrize_1d_geometry = pytest.mark.parametrize(
    ("kernel_size", "stride", "dilation", "transposed"), DILATED_1D_GEOMETRIES + STRIDED_1D_GEOMETRIES
)


def assert_matches_reference(node, tolerance):
    """`tolerance` is relative to the largest output."""
    [expected] = evaluate_reference(NormConv, node)
    for isa, [actual] in run_op_per_isa(NormConv, node).items():
        assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max(), isa


@pytest.mark.architecture
@pytest.mark.parametrize("op", [NormConv, ExtendedConv, QuantizedConv])
@repeat_with_seeds
def test_random_node_matches_the_reference(op, seed):
    """The reference has NaN if the node normalizes a single element with `correction` 1."""
    node = create_random_node(op, seed)
    fed_inputs = op.INPUTS if seed % 2 else ("x",)
    [expected] = evaluate_reference(op, node)
    for isa, [actual] in run_op_per_isa(op, node, fed_inputs).items():
        finite_actual, finite_expected = select_finite_elements(actual, expected)
        tolerance = 2e-5 * np.abs(finite_expected).max(initial=1)
        assert (np.abs(finite_actual - finite_expected) < tolerance).all(), isa


def strip_fusions(node):
    """Return the convolution of `node` with no norm, activation, bias or addition, and with one input in NHWC."""
    suffixes = ("weight", "stride", "dilation", "transposed", "upsample", "pads", "pad_mode", "filter_groups")
    x = np.concatenate([node[name] for name in ("x", *CONCAT_INPUTS) if name in node], axis=-1)
    if "planar_input" in node:
        x = np.moveaxis(x, 1, -1).copy()
    return {"x": x} | {name: value for name, value in node.items() if name.endswith(suffixes)}


def widen_dynamic_range(rng, x, value):
    """Multiply a random region of `x` by `value` if it is in REGION_SCALES. Otherwise set three elements to `value`."""
    length_limit = 12 if x.ndim > 3 else 200
    region = []
    for dim in x.shape[1:-1]:
        start = rng.integers(dim)
        region.append(slice(start, start + rng.integers(3, length_limit)))
    if value in REGION_SCALES:
        x[:, *region] *= value
    else:
        x.flat[rng.integers(x.size, size=3)] = value


def compute_window_magnitudes(op, node, output_channels):
    """Return, for each output element, the sum of |x| over its window times the maximum of |weight|."""
    group_count = node.get("filter_groups", 1)
    batch_size, *spatial_shape, _ = node["x"].shape
    # The sum is the same for all output channels of a group, so convolve each group as a single-channel sample.
    group_sums = np.abs(node["x"]).reshape(batch_size, *spatial_shape, group_count, -1).sum(axis=-1, dtype=np.float64)
    single_channel_node = node | {
        "x": np.moveaxis(group_sums, -1, 1).reshape(-1, *spatial_shape, 1),
        "weight": np.full((1, 1, *node["weight"].shape[2:]), np.abs(node["weight"]).max()),
    }
    single_channel_node.pop("filter_groups", None)
    [magnitudes] = evaluate_reference(op, single_channel_node)
    magnitudes = magnitudes.reshape(batch_size, group_count, *magnitudes.shape[1:-1])
    return np.moveaxis(magnitudes, 1, -1).repeat(output_channels // group_count, axis=-1)


@pytest.mark.architecture
@pytest.mark.parametrize("op", [NormConv, ExtendedConv])
@repeat_with_seeds
def test_error_of_an_output_depends_only_on_its_window(op, seed):
    """The error bound is that of a direct sum, so a window of zeros must give exactly zero."""
    node = strip_fusions(create_random_node(op, seed))
    extreme_values = REGION_SCALES + OUTLIERS
    widen_dynamic_range(np.random.default_rng(seed), node["x"], extreme_values[seed % len(extreme_values)])
    [expected] = evaluate_reference(op, node)
    is_finite = np.isfinite(expected)
    tolerances = 2e-5 * compute_window_magnitudes(op, node, expected.shape[-1])[is_finite]
    many_thread_outputs = run_op_per_isa(op, node, planned_thread_count=23)
    for isa, [actual] in run_op_per_isa(op, node).items():
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite], isa)
        assert (np.abs(actual[is_finite] - expected[is_finite]) <= tolerances).all(), isa
        np.testing.assert_array_equal(actual, many_thread_outputs[isa][0], isa)


@pytest.mark.parametrize("shape", [(1, 50, 150, 16), (2, 9, 21, 22, 150)])
def test_region_of_zeros_gives_exactly_the_bias_plus_the_residual(isa, shape):
    rng = np.random.default_rng(0)
    rank = len(shape) - 2
    x = create_normal(rng, *shape)
    x[..., 5:14, 6:-3, :] = 0
    bias = create_normal(rng, 40)
    residual = create_normal(rng, *shape[:-1], 40)
    weight = create_normal(rng, 40, shape[-1], *[3] * rank)
    node = {"x": x, "weight": weight, "bias": bias, "residual": residual, "pads": np.ones(2 * rank, np.int64)}
    [actual] = run_op(NormConv, node)
    np.testing.assert_array_equal(actual[..., 6:13, 7:-4, :], (bias + residual)[..., 6:13, 7:-4, :])


@pytest.mark.parametrize("geometry", [{"pads": np.full(4, 2)}, {"transposed": 1}])
def test_input_with_an_empty_axis_gives_the_bias(geometry):
    rng = np.random.default_rng(0)
    node = {
        "x": create_normal(rng, 2, 0, 5, 16),
        "weight": create_normal(rng, 16, 16, 3, 3),
        "bias": create_normal(rng, 16),
        "statistics": "instance",
    }
    [actual] = run_op(NormConv, node | geometry)
    np.testing.assert_array_equal(actual, np.broadcast_to(node["bias"], (2, 2, 7, 16)))


@pytest.mark.parametrize(
    ("shape", "output_channels"), [((1, 30, 41, 272), 200), ((2, 7, 9, 10, 80), 96), ((1, 60, 6, 6, 16), 16)]
)
def test_large_weights_or_many_depth_slices_match_the_reference(shape, output_channels):
    rng = np.random.default_rng(0)
    rank = len(shape) - 2
    x = create_normal(rng, *shape) + 3
    weight = create_normal(rng, output_channels, shape[-1], *[3] * rank)
    assert_matches_reference({"x": x, "weight": weight}, tolerance=5e-6)


@pytest.mark.parametrize("pad_mode", get_attribute_choices(NormConv, "pad_mode"))
@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (2, 5, 8, 70), (1, 12, 7, 300), (1, 3, 4, 5, 20), (1, 1, 41, 16)])
def test_2x_upsampling_matches_the_reference(pad_mode, shape):
    rng = np.random.default_rng(0)
    rank = len(shape) - 2
    x = create_normal(rng, *shape) + 3
    weight = create_normal(rng, 90, shape[-1], *[3] * rank)
    node = {"x": x, "weight": weight, "upsample": 2, "pads": np.ones(2 * rank, np.int64), "pad_mode": pad_mode}
    assert_matches_reference(node, tolerance=1e-5)


@pytest.mark.exhaustive
@parametrize_1d_geometry
@pytest.mark.parametrize(("length", "channels"), [(3000, 32), (700, 128), (200, 400)])
def test_1d_convolution_is_within_2e_6(kernel_size, stride, dilation, transposed, length, channels):
    rng = np.random.default_rng(kernel_size)
    x = np.maximum(create_normal(rng, 1, length, channels), 0)
    weight = create_normal(rng, channels, channels, kernel_size)
    geometry = {"stride": stride, "dilation": dilation, "transposed": transposed, "pads": np.array([1, 2])}
    assert_matches_reference({"x": x, "weight": weight} | geometry, tolerance=2e-6)


@pytest.mark.exhaustive
@parametrize_1d_geometry
def test_1d_window_of_zeros_gives_exactly_the_bias(kernel_size, stride, dilation, transposed):
    rng = np.random.default_rng(kernel_size)
    x = create_normal(rng, 2, 3000, 48)
    x[0, 1001:1333] = 0
    x[1, :177] = 0
    x[1, 2500:] = 0
    bias = create_normal(rng, 48)
    geometry = {"stride": stride, "dilation": dilation, "transposed": transposed, "pads": np.array([2, 1])}
    node = {"x": x, "weight": create_normal(rng, 48, 48, kernel_size)} | geometry
    [expected_without_bias] = evaluate_reference(NormConv, node)
    has_zero_window = (expected_without_bias == 0).all(axis=-1)
    assert has_zero_window.any()
    tolerance = 2e-6 * np.abs(expected_without_bias).max()
    for isa, [actual] in run_op_per_isa(NormConv, node | {"bias": bias}).items():
        assert (actual[has_zero_window] == bias).all(), isa
        assert np.abs(actual - bias - expected_without_bias).max() < tolerance, isa


def test_input_shape_may_change_between_runs_of_a_session():
    rng = np.random.default_rng(0)
    node = {"x": create_normal(rng, 1, 3, 3, 32), "weight": create_normal(rng, 32, 32, 3, 3)}
    session = create_session(create_op_model(NormConv, node))
    for shape in (1, 30, 20), (1, 30, 20), (1, 20, 30), (2, 20, 30), (1, 3, 3), (1, 30, 20):
        x = create_normal(rng, *shape, 32)
        np.testing.assert_array_equal(session.run(None, {"x": x}), run_op(NormConv, node | {"x": x}))
