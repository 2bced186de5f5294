"""Compares the norms, and all other ops except the convolutions, with their float64 references."""

import numpy as np
import pytest

from ortnorm.schemas.dtypes import FLOAT16_BINDING
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.norm_conv import NormConv
from tests.support.native import ALL_OPS, compute_relative_error, evaluate_reference, run_op, run_op_per_isa
from tests.support.nodes import create_normal, create_random_node
from tests.support.seeds import repeat_with_seeds

NORMS = (FusedBatchNorm, InstanceNormAffine, LayerNormAffine)


def create_input(layout, channels, *spatial_shape):
    shape = (1, channels, *spatial_shape) if layout == "NCHW" else (1, *spatial_shape, channels)
    return create_normal(np.random.default_rng(0), *shape)


def compute_norm_error(op, node):
    if op is FusedBatchNorm:
        node = node | {"is_training": 1}
    return compute_relative_error(run_op(op, node)[0], evaluate_reference(op, node)[0])


@pytest.mark.architecture
@pytest.mark.parametrize("op", [op for op in ALL_OPS if not issubclass(op, NormConv)])
@repeat_with_seeds
def test_random_node_matches_the_reference(op, seed):
    node = create_random_node(op, seed)
    fed_inputs = op.INPUTS if seed % 2 else ("x",)
    expected_outputs = evaluate_reference(op, node)
    for isa, actual_outputs in run_op_per_isa(op, node, fed_inputs).items():
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert compute_relative_error(actual, expected) < 1e-5, isa


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
class TestAccuracy:
    def test_large_volume_is_accurate(self, op, layout):
        x = create_input(layout, 3, 160, 160, 160) + 2
        assert compute_norm_error(op, {"x": x, "data_format": layout}) < 1e-5

    @pytest.mark.parametrize("position", [0, 1, 17, 0.25, 0.5, -1])
    @pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8])
    def test_outlier_at_any_index_is_accurate(self, op, layout, position, outlier):
        """`position` is a flat index, or a fraction of the element count."""
        x = create_input(layout, 40, 61, 67)
        index = int(position * x.size) if isinstance(position, float) else position
        x.flat[index] = outlier
        assert compute_norm_error(op, {"x": x, "data_format": layout}) < 1e-5

    def test_large_mean_is_accurate(self, isa, op, layout):
        x = create_input(layout, 40, 61, 67) + 1e4
        assert compute_norm_error(op, {"x": x, "data_format": layout}) < 1e-5

    def test_constant_input_gives_exactly_beta(self, op, layout):
        x = np.full_like(create_input(layout, 40, 9, 130), 1234.567)
        assert compute_norm_error(op, {"x": x, "beta": np.float32([0.3]), "data_format": layout}) == 0

    @pytest.mark.architecture
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    @pytest.mark.parametrize("centered", [0, 1])
    def test_nan_and_infinity_propagate_as_in_the_reference(self, op, layout, value, centered):
        x = create_input(layout, 20, 9, 7)
        x[0, 3, 4, 5] = value
        node = {"x": x, "data_format": layout, "centered": centered, "activation": "Relu"}
        assert compute_norm_error(op, node) < 1e-5

    @pytest.mark.parametrize("channels", [64, 133])
    def test_output_with_nontemporal_stores_is_accurate(self, op, layout, channels):
        x = create_input(layout, channels, 3, 149, 151)
        assert compute_norm_error(op, {"x": x, "data_format": layout}) < 1e-5


@pytest.mark.parametrize("shape", [(1, 100_003), (3, 40_000), (1, 2, 70_001)])
def test_layer_norm_of_a_few_long_rows_is_accurate(shape):
    rng = np.random.default_rng(0)
    node = {
        "x": create_normal(rng, *shape) + 5,
        "gamma": create_normal(rng, shape[-1]),
        "residual": create_normal(rng, *shape),
        "data_format": "NHWC",
        "activation": "Swish",
    }
    assert compute_norm_error(LayerNormAffine, node) < 1e-5


@pytest.mark.architecture
@pytest.mark.parametrize("op", [op for op in ALL_OPS if FLOAT16_BINDING in op.TYPE_BINDINGS])
@repeat_with_seeds
def test_float16_result_is_the_float32_result_rounded_once(isa, op, seed):
    node = create_random_node(op, seed)
    # Four consecutive seeds cover all combinations of these two choices.
    fed_inputs = op.INPUTS if seed % 2 else ("x",)
    float16_names = op.INPUTS if seed % 4 < 2 else op.LAYOUT_SENSITIVE_INPUTS
    float16_inputs = {name: node[name].astype(np.float16) for name in float16_names if name in node and name != "pads"}
    float32_inputs = {name: array.astype(np.float32) for name, array in float16_inputs.items()}
    [expected] = run_op(op, node | float32_inputs, fed_inputs)
    [actual] = run_op(op, node | float16_inputs, fed_inputs)
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, expected, rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_float16_with_nontemporal_stores_and_sums_beyond_its_range_is_accurate(op, layout):
    x = (create_input(layout, 67, 3, 149, 151) * 1000).astype(np.float16)
    assert compute_norm_error(op, {"x": x, "data_format": layout}) < 2**-11


def test_mean_propagates_infinity_and_nan():
    x = create_normal(np.random.default_rng(0), 1, 200, 300, 4)
    x[0, 0, 0, 0] = np.inf
    x[0, 150, 7, 1] = -np.inf
    x[0, 3, 3, 2] = np.nan
    means = run_op(Moments, {"x": x, "data_format": "NHWC"})[0].ravel()
    np.testing.assert_array_equal(means[:3], [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(("shape", "groups"), [((128, 70, 2, 2), 0), ((700, 3, 5), 0), ((90, 12, 3, 1), 4)])
def test_tiny_planes_match_the_reference(isa, shape, groups):
    rng = np.random.default_rng(0)
    batch_size, channels = shape[:2]
    node = {
        "x": create_normal(rng, *shape) + 100,
        "gamma": create_normal(rng, batch_size, channels),
        "beta": create_normal(rng, channels),
        "residual": create_normal(rng, *shape),
        "activation": "PRelu",
        "activation_a": create_normal(rng, channels),
        "groups": groups,
    }
    [expected] = evaluate_reference(InstanceNormAffine, node)
    assert compute_relative_error(run_op(InstanceNormAffine, node)[0], expected) < 1e-5
