"""Every convolution algorithm, through a layer that selects it."""

import numpy as np
import pytest

from ortnorm.planning.algorithms import ALGORITHM_COUNT
from ortnorm.planning.arithmetic import to_triple
from ortnorm.planning.conv_plan import select_plan
from ortnorm.planning.tuning import TUNINGS, Isa
from ortnorm.schemas.norm_conv import NormConv
from tests.support.layers import LAYERS, create_conv_node, create_descriptor
from tests.support.native import evaluate_reference, run_op_per_isa


@pytest.mark.parametrize("isa", Isa)
def test_the_layers_select_every_algorithm(isa):
    selected = set()
    for layer in LAYERS:
        descriptor = create_descriptor(layer.channels, layer.channels, layer.kernel_shape)
        descriptor = descriptor._replace(is_upsampled_2x=layer.is_upsampled_2x)
        plan = select_plan(descriptor, 1, to_triple(layer.output_shape), TUNINGS[isa], direct_axes=0)
        selected |= {tiling.algorithm for tiling in plan.axes}
    assert selected == set(range(ALGORITHM_COUNT))


@pytest.mark.architecture
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_layer_matches_the_reference(layer):
    node = create_conv_node(layer)
    [expected] = evaluate_reference(NormConv, node)
    for isa, [actual] in run_op_per_isa(NormConv, node).items():
        assert actual.shape[1:-1] == layer.output_shape
        assert np.abs(actual - expected).max() < 1e-5 * np.abs(expected).max(), isa
