"""Compares Pool and Enlarge with ONNX Runtime's built-in ops, in cases that the ONNX specification leaves open."""

import numpy as np
import pytest

from ortnorm.schemas.enlarge import Enlarge
from ortnorm.schemas.pool import Pool
from tests.support.models import parse_model, run_model
from tests.support.native import compute_relative_error, evaluate_reference, run_op
from tests.support.nodes import choose_random, create_normal
from tests.support.seeds import repeat_with_seeds


def run_standard_op(expression, x, opset=18, **constants):
    """Evaluate `expression`, which is in ONNX's text syntax. `x` and the result are in NHWC."""
    x = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    dims = ",".join("?" * x.ndim)
    model = parse_model(f"(float[{dims}] x) => (float[] y) {{ y = {expression} }}", opset, **constants)
    return np.moveaxis(run_model(model, {"x": x})["y"], 1, -1)


def assert_matches_max_pool(x, window, strides, pads, opset=18):
    """Assert that both the kernel and the reference of Pool match the built-in MaxPool."""
    attributes = f"kernel_shape = {window.tolist()}, strides = {strides.tolist()}, pads = {pads.tolist()}"
    expected = run_standard_op(f"MaxPool <{attributes}> (x)", x, opset)
    node = {"x": x, "window": window, "strides": strides, "pads": pads}
    np.testing.assert_array_equal(run_op(Pool, node)[0], expected, strict=True)
    np.testing.assert_array_equal(evaluate_reference(Pool, node)[0], expected)


def draw_input_with_non_finite_values(rng, *shape):
    x = create_normal(rng, *shape)
    x[rng.random(shape) < choose_random(rng, [0, 0.3, 0.9])] = -np.inf
    x[rng.random(shape) < choose_random(rng, [0, 0.1, 0.5])] = np.nan
    return x


@pytest.mark.architecture
@repeat_with_seeds
def test_pool_handles_nan_and_infinity_as_max_pool_does(isa, seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    window = rng.integers(1, 5, rank)
    strides = rng.integers(1, 4, rank)
    pads = rng.integers(0, np.tile(window, 2)) * rng.integers(2)
    spatial_shape = np.maximum(window + rng.integers(1 - strides, 8), 1)
    if rng.random() < 0.2:  # Global pooling.
        spatial_shape = window
        strides = np.ones_like(strides)
        pads = np.zeros_like(pads)
    channels = choose_random(rng, [1, 3, 16, 21])
    x = draw_input_with_non_finite_values(rng, 2, *spatial_shape, channels)
    assert_matches_max_pool(x, window, strides, pads, opset=choose_random(rng, [7, 12, 22]))


@pytest.mark.parametrize(("width", "window_width"), [(2044, 2), (2045, 2), (40, 32), (40, 33)])
def test_pool_matches_max_pool_at_the_sizes_where_onnx_runtime_switches_kernels(width, window_width):
    x = create_normal(np.random.default_rng(0), 1, 3, width, 2)
    x[x > 0.5] = np.nan
    assert_matches_max_pool(x, np.array([2, window_width]), strides=np.array([1, 1]), pads=np.array([0, 1, 0, 0]))


@pytest.mark.architecture
@pytest.mark.parametrize("sampling", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(
    ("spatial_shape", "factors"), [([16_000], [3]), ([100_003], [5]), ([2, 16_000], [2, 1]), ([9000, 2], [7, 2])]
)
def test_enlarge_matches_linear_resize_on_a_long_axis(isa, sampling, spatial_shape, factors):
    x = create_normal(np.random.default_rng(0), 1, *spatial_shape, 2)
    resize = f'Resize <mode = "linear", coordinate_transformation_mode = "{sampling}"> (x, "", scales)'
    expected = run_standard_op(resize, x, scales=np.float32([1, 1, *factors]))
    node = {"x": x, "factors": np.array(factors), "sampling": sampling}
    assert compute_relative_error(run_op(Enlarge, node)[0], expected) < 1e-6
    assert compute_relative_error(evaluate_reference(Enlarge, node)[0], expected) < 1e-6


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_pool_of_an_input_shorter_than_its_window_has_length_one_or_zero(length):
    x = create_normal(np.random.default_rng(0), 2, length, 20)
    assert_matches_max_pool(x, window=np.array([6]), strides=np.array([3]), pads=np.array([0, 0]))
