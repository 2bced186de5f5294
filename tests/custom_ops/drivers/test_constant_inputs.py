"""An input that is constant along an axis gives bit-identical outputs along it, so a norm has no error to amplify."""

import numpy as np
import pytest

from ortnorm.schemas.extended_conv import CONCAT_INPUTS, ExtendedConv
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.norm_conv import NormConv
from tests.support.layers import LAYERS, create_conv_node
from tests.support.native import evaluate_reference, run_op, run_op_per_isa
from tests.support.nodes import create_normal, create_random_node
from tests.support.seeds import repeat_with_seeds


def omit_fields(node, *names):
    return {name: value for name, value in node.items() if name not in names}


def make_constant_along_axis(x, axis):
    x[...] = x.take([0], axis)


def assert_constant_along_axis(y, axis, message=""):
    slices = np.moveaxis(y, axis, 0)
    np.testing.assert_array_equal(slices[1:], slices[:-1], message)


def assert_pixels_are_equal(y):
    assert_constant_along_axis(y.reshape(-1, y.shape[-1]), 0)


@pytest.mark.parametrize("op", [NormConv, ExtendedConv])
@repeat_with_seeds
def test_random_convolution_keeps_one_sample_constant(op, seed):
    node = omit_fields(create_random_node(op, seed), "residual", "addend", "correction")
    if op is ExtendedConv:
        node["planar_output"] = 0
    rng = np.random.default_rng(seed)
    rank = node["x"].ndim - 2
    axis = rng.integers(rank)
    sample_index = rng.integers(len(node["x"]))
    if node["transposed"]:  # The output is constant only if the stride is 1, and only away from the borders.
        node |= {name: 1 for name in node if name.endswith("stride")}
        node["pads"] = np.zeros(2 * rank, np.int64)
        border_size = node["weight"].shape[2 + axis] - 1
    else:
        node["pad_mode"] = "edge"
        border_size = 0
    input_axis = axis + 1 if "planar_input" in node else axis
    for name in {"x", *CONCAT_INPUTS} & node.keys():
        make_constant_along_axis(node[name][sample_index], input_axis)

    [expected] = evaluate_reference(op, node)
    tolerance = 2e-5 * max(1, np.abs(expected).max())
    interior = range(border_size, expected.shape[1 + axis] - border_size)
    for isa, [actual] in run_op_per_isa(op, node).items():
        assert np.abs(actual - expected).max() < tolerance, isa
        assert_constant_along_axis(actual[sample_index].take(interior, axis), axis, isa)


@pytest.mark.architecture
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_every_algorithm_keeps_a_constant_image_constant(isa, layer):
    node = create_conv_node(layer) | {"pad_mode": "reflect"}
    node["x"][...] = create_normal(np.random.default_rng(0), layer.channels)
    [y] = run_op(NormConv, node)
    assert_pixels_are_equal(y)


@pytest.mark.parametrize("input_channels", [100, 128, 300])
@pytest.mark.parametrize("output_channels", [1, 3, 8])
def test_pixels_that_share_a_vector_are_equal(isa, input_channels, output_channels):
    rng = np.random.default_rng(0)
    x = np.tile(create_normal(rng, input_channels), (1, 9, 40, 1))
    [y] = run_op(NormConv, {"x": x, "weight": create_normal(rng, output_channels, input_channels, 3, 5)})
    assert_pixels_are_equal(y)


def test_one_constant_group_stays_constant():
    rng = np.random.default_rng(0)
    x = create_normal(rng, 1, 40, 40, 128)
    x[..., 64:] = create_normal(rng, 64)
    [y] = run_op(ExtendedConv, {"x": x, "weight": create_normal(rng, 128, 64, 3, 3), "filter_groups": 2})
    assert_pixels_are_equal(y[..., 64:])


def test_input_that_the_prologue_makes_constant_stays_constant():
    rng = np.random.default_rng(0)
    node = {
        "x": create_normal(rng, 1, 40, 40, 64),
        "weight": create_normal(rng, 64, 64, 3, 3),
        "statistics": "instance",
        "gamma": np.float32([0]),
        "beta": create_normal(rng, 64),
    }
    [y] = run_op(NormConv, node)
    assert_pixels_are_equal(y)


def test_one_differing_element_at_any_index_keeps_the_fast_algorithm():
    """Unlike the direct algorithm, the fast one rounds differently at each position of a tile."""
    rng = np.random.default_rng(0)
    constant_x = np.tile(create_normal(rng, 80), (1, 30, 50, 1))
    weight = create_normal(rng, 32, 80, 3, 3)
    for index in (0, 0, 0, 0), (0, 29, 49, 79), (0, 2, 30, 70):
        x = constant_x.copy()
        x[index] += 1
        [y] = run_op(NormConv, {"x": x, "weight": weight})
        assert len(np.unique(y[0, 8:20, 8:20], axis=0)) > 1


@pytest.mark.parametrize("op", [FusedBatchNorm, InstanceNormAffine, LayerNormAffine])
@repeat_with_seeds
def test_random_norm_keeps_a_constant_input_constant(isa, op, seed):
    node = omit_fields(create_random_node(op, seed), "residual", "pads")
    first_spatial_axis = 1 if node["data_format"] == "NHWC" else 2
    spatial_axes = range(first_spatial_axis, first_spatial_axis + node["x"].ndim - 2)
    for axis in spatial_axes:
        make_constant_along_axis(node["x"], axis)
    [y] = run_op(op, node)
    for axis in spatial_axes:
        assert_constant_along_axis(y, axis)
