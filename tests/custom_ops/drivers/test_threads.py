"""Results are bit-identical for every planned thread count. `test_scaling.py` checks that the partitions differ."""

import numpy as np
import pytest

from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.norm_conv import NormConv
from tests.support.layers import LAYERS, SHARED_TRANSFORM_LAYERS, create_conv_node
from tests.support.native import ALL_OPS, is_bitwise_equal, run_op_per_isa
from tests.support.nodes import create_normal, create_random_node


def assert_independent_of_thread_count(op, node):
    single_thread_outputs = run_op_per_isa(op, node, planned_thread_count=1)
    for thread_count in 2, 7, 16, 64:
        for isa, outputs in run_op_per_isa(op, node, planned_thread_count=thread_count).items():
            assert is_bitwise_equal(outputs, single_thread_outputs[isa]), f"{isa=}, {thread_count=}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", ALL_OPS)
def test_random_nodes_are_deterministic(op):
    for seed in range(40 if issubclass(op, NormConv) else 10):
        assert_independent_of_thread_count(op, create_random_node(op, seed))


def mark_for_emulation(layer):
    return pytest.param(layer, marks=pytest.mark.architecture)


# The shared-transform layers are large, so only one of them runs under QEMU.
@pytest.mark.parametrize(
    "layer", [*map(mark_for_emulation, LAYERS + SHARED_TRANSFORM_LAYERS[:1]), *SHARED_TRANSFORM_LAYERS[1:]], ids=str
)
def test_every_algorithm_is_deterministic_when_tiles_use_the_direct_fallback(layer):
    node = create_conv_node(layer)
    outlier_indices = np.random.default_rng(0).integers(node["x"].size, size=4)
    node["x"].flat[outlier_indices] = 1e6
    assert_independent_of_thread_count(NormConv, node)


@pytest.mark.parametrize("shape", [(1, 16, 200, 200), (2, 3, 500, 700)])
def test_norm_is_deterministic_whether_or_not_threads_split_a_reduction_group(shape):
    x = create_normal(np.random.default_rng(0), *shape)
    assert_independent_of_thread_count(InstanceNormAffine, {"x": x, "activation": "Swish"})
