"""Consecutive 1x1 Convs, depthwise Convs and gates become InvertedResidual nodes."""

import numpy as np
import pytest

import ortnorm
from ortnorm.schemas.inverted_residual import InvertedResidual
from tests.ortnorm.optimizer.passes.conv_models import count_compute_ops
from tests.support.models import (
    count_ops,
    create_conv_weights,
    force_conv_fusion,
    get_attributes,
    optimize_and_compare,
    parse_model,
)

EXPAND = "e = Conv (x, expand, bias)  a = Clip (e, zero, six)"
DEPTHWISE = "c = Conv <pads = [1, 1, 1, 1], group = 96> (a, depthwise, bias)  d = HardSwish (c)"
SQUEEZE = "s = Conv (m, squeeze)  r = Relu (s)  z = Conv (r, excite, bias)"
MEAN = "m = GlobalAveragePool (d)"


def create_block_model(body, outputs="float[] y", shape="N,24,H,W", **constants):
    weights = {
        "expand": create_conv_weights(96, 24, 1, 1),
        "depthwise": create_conv_weights(96, 1, 3, 3),
        "squeeze": create_conv_weights(10, 96, 1, 1),
        "excite": create_conv_weights(96, 10, 1, 1) * 4,
        "project": create_conv_weights(24, 96, 1, 1),
    }
    scalars = {"zero": 0.0, "one": 1.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "bias": (96,)}
    return parse_model(f"(float[{shape}] x) => ({outputs}) {{ {body} }}", **weights | scalars | constants)


def optimize_block_model(model):
    with force_conv_fusion():
        return optimize_and_compare(model, dim_values={"N": 3, "H": 9, "W": 13}).model


def test_the_cost_model_selects_a_whole_block_and_the_report_describes_it():
    gate = f"{MEAN}  {SQUEEZE}  g = Sigmoid (z)  t = Mul (d, g)"
    result = ortnorm.optimize(
        create_block_model(f"{EXPAND}  {DEPTHWISE}  {gate}  p = Conv (t, project)  y = Add (p, x)")
    )
    assert count_compute_ops(result.model) == {"InvertedResidual": 1}
    description = "(1x1 Conv, Clip, 3x3 depthwise Conv, HardSwish, squeeze-and-excite, 1x1 Conv, residual)"
    assert sum(description in entry.outcome for entry in result.report.fused) == 5


@pytest.mark.parametrize("mean", [MEAN, "m = ReduceMean (d, axes)"])
@pytest.mark.parametrize(
    ("gate", "function", "offset"),
    [
        ("g = Sigmoid (z)  t = Mul (g, d)", "Sigmoid", 0),
        ("g = HardSigmoid <alpha = 0.25, beta = 0.4> (z)  t = Mul (d, g)", "HardSigmoid", 0),
        ("g = HardSigmoid (z)  u = Mul (d, g)  t = Add (d, u)", "HardSigmoid", 1),
        ("u = Add (z, three)  v = Clip (u, zero, six)  g = Div (v, six)  t = Mul (d, g)", "HardSigmoid", 0),
        ("u = Add (z, three)  v = Clip (u, zero, six)  g = Mul (sixth, v)  t = Mul (d, g)", "HardSigmoid", 0),
    ],
)
def test_each_spelling_of_a_gate_is_fused(mean, gate, function, offset):
    body = f"{EXPAND}  {DEPTHWISE}  {mean}  {SQUEEZE}  {gate}  y = Conv (t, project)"
    optimized = optimize_block_model(create_block_model(body, axes=np.array([2, 3])))
    assert count_compute_ops(optimized) == {"InvertedResidual": 1}
    attributes = get_attributes(optimized, "InvertedResidual")
    assert (attributes["gate"], attributes["gate_offset"]) == (function, offset)


@pytest.mark.parametrize(
    "gate",
    [
        f"{MEAN}  {SQUEEZE}  g = Tanh (z)",
        f"{MEAN}  {SQUEEZE}  u = Sigmoid (z)  g = Mul (u, three)",
        f"{MEAN}  {SQUEEZE}  u = Sigmoid (z)  v = Add (u, one)  g = Div (one, v)",
        f"{MEAN}  {SQUEEZE}  u = Sigmoid (z)  g = Mul (u, u)",
        f"{MEAN}  {SQUEEZE}  u = Sigmoid (z)  g = Add (u, m)",
        f"{MEAN}  {SQUEEZE}  u = Sigmoid (z)  g = Transpose <perm = [3, 1, 2, 0]> (u)",
        f"m = GlobalMaxPool (d)  {SQUEEZE}  g = Sigmoid (z)",
        f"m = GlobalAveragePool (a)  {SQUEEZE}  g = Sigmoid (z)",
    ],
)
def test_another_function_of_the_input_is_not_taken_for_a_gate(gate):
    body = f"{EXPAND}  {DEPTHWISE}  {gate}  t = Mul (d, g)  y = Conv (t, project)"
    optimized = optimize_block_model(create_block_model(body, shape="4,24,5,4"))
    sizes = {initializer.name: np.prod(initializer.dims) for initializer in optimized.graph.initializer}
    squeeze_index = InvertedResidual.INPUTS.index("squeeze_weight")
    blocks = [node for node in optimized.graph.node if node.op_type == "InvertedResidual"]
    assert not any(sizes[node.input[squeeze_index]] for node in blocks)


@pytest.mark.parametrize("intermediate", ["a", "d", "m", "z", "g", "t"])
def test_an_intermediate_that_is_an_output_is_kept(intermediate):
    body = f"{EXPAND}  {DEPTHWISE}  {MEAN}  {SQUEEZE}  g = Sigmoid (z)  t = Mul (d, g)  y = Conv (t, project)"
    optimized = optimize_block_model(create_block_model(body, outputs=f"float[] y, float[] {intermediate}"))
    assert count_ops(optimized)["InvertedResidual"] >= 1


@pytest.mark.parametrize(
    ("body", "expected_counts"),
    [
        (f"{EXPAND}  y = Conv (a, project)", {"InvertedResidual": 1}),
        (f"{EXPAND}  {DEPTHWISE}  y = Identity (d)", {"InvertedResidual": 1}),
        (f"{EXPAND}  {DEPTHWISE}  t = Add (d, a)  y = Conv (t, project)", {"NormConv": 2, "ExtendedConv": 1}),
        (
            f"{EXPAND}  p = Conv (a, project)  q = Add (p, x)  f = Conv (q, expand)  y = Conv (f, project)",
            {"InvertedResidual": 2},
        ),
        (
            f"""{EXPAND}  c = Conv <strides = [2, 1], dilations = [1, 3], group = 96> (a, depthwise)
                y = Conv (c, project)""",
            {"InvertedResidual": 1},
        ),
    ],
)
def test_a_block_has_the_layers_that_only_feed_each_other(body, expected_counts):
    assert count_compute_ops(optimize_block_model(create_block_model(body))) == expected_counts


@pytest.mark.parametrize(("channels", "block_count"), [(3, 0), (8, 1)])
def test_1x1_convs_with_very_few_channels_are_not_joined(channels, block_count):
    body = "e = Conv (x, thin)  a = Elu (e)  y = Conv (a, thin)"
    model = create_block_model(body, shape=f"N,{channels},H,W", thin=create_conv_weights(channels, channels, 1, 1))
    assert count_ops(optimize_block_model(model))["InvertedResidual"] == block_count
