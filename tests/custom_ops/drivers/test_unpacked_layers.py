"""The blocks and the convolutions that read their input in place, at the shapes that select each of their paths."""

import numpy as np
import pytest

from ortnorm.schemas.axis_softmax import AxisSoftmax
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.inverted_residual import InvertedResidual
from tests.support.native import compute_relative_error, evaluate_reference, is_bitwise_equal, run_op, run_op_per_isa
from tests.support.nodes import create_normal, create_random_node
from tests.support.seeds import repeat_with_seeds


def assert_matches_reference(op, node):
    """Assert that for every instruction set, and that the thread count changes no bit."""
    [expected] = evaluate_reference(op, node)
    other_outputs = run_op_per_isa(op, node, planned_thread_count=11)
    for isa, outputs in run_op_per_isa(op, node).items():
        assert compute_relative_error(outputs[0], expected) < 2e-5, isa
        assert is_bitwise_equal(outputs, other_outputs[isa]), isa


def create_weight(rng, *shape):
    return create_normal(rng, *shape) / np.float32(np.sqrt(np.prod(shape[1:])))


@pytest.mark.architecture
@pytest.mark.parametrize("op", [InvertedResidual, AxisSoftmax])
@repeat_with_seeds
def test_random_node_matches_the_reference(op, seed):
    assert_matches_reference(op, create_random_node(op, seed))


@pytest.mark.parametrize(
    ("shape", "output_channels", "group_count", "kernel_size", "stride", "dilation"),
    [
        pytest.param((1, 40, 40, 80), 40, 1, 3, 1, 36, id="dilation near the image size"),
        pytest.param((1, 33, 33, 33, 16), 1, 1, 5, 4, 16, id="sparse volume"),
        pytest.param((90, 2, 3, 600), 24, 1, 3, 1, 1, id="tiny images"),
        pytest.param((2, 9, 150, 104), 104, 13, 3, 1, 1, id="groups of 8"),
        pytest.param((2, 14, 14, 64), 64, 4, 3, 2, 1, id="groups of 16"),
        pytest.param((2, 20, 30, 512), 512, 512, 3, 1, 1, id="aliased depthwise"),
        pytest.param((1, 27, 70, 256), 256, 256, 5, 1, 3, id="aliased depthwise with phases"),
        pytest.param((1, 90, 200, 20), 20, 20, 7, 2, 1, id="prefetched depthwise"),
        pytest.param((2, 12, 31, 19), 57, 19, 3, 1, 2, id="channel multiplier"),
        pytest.param((3, 200, 1, 24), 24, 24, 5, 1, 1, id="single column"),
        pytest.param((1, 19, 19, 1100), 41, 1, 1, 1, 1, id="pointwise with several chunks"),
    ],
)
def test_convolution_matches_the_reference(shape, output_channels, group_count, kernel_size, stride, dilation):
    rng = np.random.default_rng(0)
    rank = len(shape) - 2
    node = {
        "x": create_normal(rng, *shape),
        "weight": create_weight(rng, output_channels, shape[-1] // group_count, *[kernel_size] * rank),
        "bias": create_normal(rng, output_channels),
        "pads": np.full(2 * rank, kernel_size // 2 * dilation),
        "filter_groups": group_count,
        "stride": stride,
        "dilation": dilation,
        "output_activation": "Swish",
    }
    assert_matches_reference(ExtendedConv, node)


def create_block_node(shape, pad, stride=1, dilation=1):
    rng = np.random.default_rng(0)
    return {
        "x": create_normal(rng, *shape),
        "expand_weight": create_weight(rng, 200, shape[-1], 1, 1),
        "expand_bias": create_normal(rng, 200),
        "depthwise_weight": create_weight(rng, 200, 1, 3, 3),
        "depthwise_bias": create_normal(rng, 200),
        "weight": create_weight(rng, 20, 200, 1, 1),
        "pads": np.full(4, pad),
        "stride": stride,
        "dilation": dilation,
    }


@pytest.mark.parametrize(
    ("shape", "pad", "stride", "dilation"),
    [
        pytest.param((2, 31, 33, 8), 4, 1, 4, id="row phases"),
        pytest.param((1, 9, 330, 8), 1, 2, 1, id="segments"),
        pytest.param((40, 4, 4, 8), 0, 3, 1, id="bands across samples"),
        pytest.param((9, 2, 3, 8), 7, 2, 1, id="rows of padding alone"),
        pytest.param((2, 0, 5, 8), 2, 1, 1, id="no input rows"),
        pytest.param((2, 5, 0, 8), 2, 1, 1, id="no input columns"),
    ],
)
def test_block_matches_the_reference(shape, pad, stride, dilation):
    assert_matches_reference(InvertedResidual, create_block_node(shape, pad, stride, dilation))


def test_nan_in_a_block_reaches_only_the_outputs_whose_windows_hold_it():
    node = create_block_node((2, 20, 20, 8), pad=2, dilation=2)
    node["x"][1, 7, 0, 3] = np.nan
    [y] = run_op(InvertedResidual, node)
    assert np.argwhere(np.isnan(y).any(-1)).tolist() == [[1, row, column] for row in (5, 7, 9) for column in (0, 2)]
