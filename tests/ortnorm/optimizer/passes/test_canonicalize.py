"""Canonicalization exposes the ops between Convs to fusion."""

import numpy as np
import pytest

from tests.ortnorm.optimizer.passes.conv_models import (
    CONV_1D,
    count_compute_ops,
    create_audio_model,
    create_image_model,
    optimize_audio_model,
    optimize_image_model,
)
from tests.support.models import count_ops, create_conv_weights

BRANCHES = "".join(f"c{index} = {CONV_1D} (x, w{index})  r{index} = Add (c{index}, x)  " for index in range(3))
UNSQUEEZES = "".join(f"u{index} = Unsqueeze (r{index}, zero)  " for index in range(3))
STACK = f"{UNSQUEEZES} s = Concat <axis = 0> (u0, u1, u2)"


@pytest.mark.parametrize(
    "reduction",
    [
        "p = Add (r0, r1)  s = Add (p, r2)  m = Div (s, three)",
        "s = Sum (r0, r1, r2)  m = Div (s, three)",
        "m = Mean (r0, r1, r2)",
        f"{STACK}  m = ReduceMean <keepdims = 0> (s, zero)",
        f"{STACK}  m = ReduceSum <keepdims = 0> (s, zero)",
    ],
)
@pytest.mark.parametrize("activation", ["t = LeakyRelu (m)", "g = Sigmoid (m)  t = Mul (g, m)"])
def test_a_mean_of_parallel_branches_is_fused(reduction, activation):
    body = f"{BRANCHES} {reduction}  {activation}  y = ConvTranspose <strides = [10], pads = [5, 5]> (t, up)"
    model = create_audio_model(body, three=3.0, zero=np.array([0]), up=create_conv_weights(64, 32, 20))
    assert count_compute_ops(optimize_audio_model(model)) == {"NormConv": 2, "ExtendedConv": 2}


def test_a_mean_along_another_axis_is_kept():
    body = f"{BRANCHES} {STACK}  m = ReduceMean <keepdims = 0> (s, one)  y = {CONV_1D} (m, w)"
    model = create_audio_model(body, zero=np.array([0]), one=np.array([1]))
    assert "ReduceMean" in count_ops(optimize_audio_model(model))


@pytest.mark.parametrize(("gate_op", "is_fused"), [("HardSigmoid", True), ("Tanh", False)])
def test_a_gate_with_a_residual_is_fused_only_if_it_is_nonnegative(gate_op, is_fused):
    body = f"m = GlobalAveragePool (c)  e = Conv (m, pointwise)  g = {gate_op} (e)  p = Mul (c, g)  t = Add (c, p)"
    model = create_image_model(body, pointwise=create_conv_weights(64, 64, 1, 1))
    assert ("Mul" not in count_ops(optimize_image_model(model))) == is_fused


def test_an_identity_does_not_block_residual_fusion():
    model = create_image_model("i = Identity (c)  a = Add (i, x)  j = Identity (a)  t = Relu (j)")
    assert count_ops(optimize_image_model(model)) == {"NormConv": 2, "Reformat": 2}


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape (e)  t = Reshape (e, s)",
        "s = Shape <start = 2> (e)  t = Slice (e, zero, s, two)",
        """s = Shape <start = 2> (e)  f = Cast <to = 1> (s)  c = Ceil (f)  i = Cast <to = 7> (c)  d = Sub (i, s)
        p = Concat <axis = 0> (leading_pads, d)  t = Pad <mode = "reflect"> (e, p)""",
    ],
)
def test_no_ops_and_constant_pads_computed_from_shapes_do_not_block_fusion(nodes):
    constants = {"zero": np.array([0]), "two": np.array([2]), "leading_pads": np.array([0, 0, 6, 0, 0])}
    model = create_audio_model(f"e = Elu (x)  {nodes}  y = Conv (t, w)", **constants)
    assert count_compute_ops(optimize_audio_model(model)) == {"NormConv": 1}
