"""Values that are sensitive to rounding keep the arithmetic of the original model."""

import numpy as np
import pytest

import ortnorm
from tests.support.models import (
    assert_outputs_preserved,
    count_custom_convs,
    count_ops,
    create_conv_weights,
    force_conv_fusion,
    parse_model,
)

PIXEL_INPUTS = {"x": np.resize(np.arange(256, dtype=np.float32), (1, 16, 8, 8))}
CONSTANTS = {
    "zero": 0.0,
    "one": 1.0,
    "gamma": 2.2,
    "mask_value": -1e9,
    "rounding_shift": 1.5 * 2**23,
    "bin_width": 41.0,
    "max_pixel": np.full((16, 1, 1), 255, np.float32),
}
INVERT_PIXELS = "d = Div (x, max_pixel)  v = Sub (one, d)"
SAME_PADDING = "<pads = [1, 1, 1, 1]>"
ELSE_BRANCH = "else_branch = b () => (float[] q) { q = Neg (v) }"
parametrize_targets = pytest.mark.parametrize("target", ["ortnorm", "onnx"])


def create_pixel_model(body, **constants):
    model = parse_model(f"(float[N,16,H,W] x) => (float[] y) {{ {body} }}", **CONSTANTS | constants)
    model.graph.output[0].ClearField("type")
    return model


@parametrize_targets
@pytest.mark.parametrize(
    "consumer",
    [
        "y = Pow (v, gamma)",
        "y = Sqrt (v)",
        "y = Log (v)",
        "y = Div (one, v)",
        "s = Sub (one, v)  t = Identity (s)  y = Acos (t)",
        "y = Sign (v)",
        "e = Equal (v, zero)  y = Where (e, one, zero)",
        "r = Relu (v)  t = Transpose (r)  y = Ceil (t)",
        "m = Mul (v, max_pixel)  c = Cast <to = 2> (m)  y = Cast <to = 1> (c)",
        "m = Mul (v, max_pixel)  y = Floor (m)",
        "y = Mul (v, mask_value)",
        "f = Flatten (v)  y = Mul (f, mask_value)",
        "m = Mul (v, x)  p = ReduceMin (m)  y = Sqrt (p)",
        "c = Conv (v, ones)  y = Sign (c)",
        "s = SequenceConstruct (v)  t = ConcatFromSequence <axis = 0> (s)  y = Sqrt (t)",
        f"y = If <then_branch = a () => (float[] p) {{ p = Sqrt (v) }}, {ELSE_BRANCH}> (condition)",
        f"t = If <then_branch = a () => (float[] p) {{ p = Abs (v) }}, {ELSE_BRANCH}> (condition)  y = Sign (t)",
    ],
)
def test_a_scale_and_shift_before_a_discontinuity_is_kept(consumer, target):
    ones = np.ones((1, 16, 1, 1), np.float32)
    model = create_pixel_model(f"{INVERT_PIXELS}  {consumer}", ones=ones, condition=np.array(True))
    result = assert_outputs_preserved(model, PIXEL_INPUTS, tolerance=1e-6, target=target)
    assert not result.report.fused
    assert "arithmetic stays" in result.report.explain()


@pytest.mark.parametrize("consumer", ["y = Tanh (v)", "y = Pow (v, two)", "c = Conv (v, w, b)  y = Sqrt (c)"])
def test_a_scale_and_shift_before_a_continuous_op_is_merged(consumer):
    constants = {"two": 2.0, "w": create_conv_weights(16, 16, 1, 1), "b": np.full(16, 9, np.float32)}
    model = create_pixel_model(f"{INVERT_PIXELS}  {consumer}", **constants)
    assert "Div" not in count_ops(assert_outputs_preserved(model, PIXEL_INPUTS).model)


@parametrize_targets
@pytest.mark.parametrize(
    "producer",
    ["s = Div (x, bin_width)", "n = InstanceNormalization (x, g, g)  s = Mul (n, bin_width)", "s = Conv (x, w)"],
)
def test_a_large_shift_that_rounds_is_kept(producer, target):
    body = f"{producer}  up = Add (s, rounding_shift)  down = Sub (up, rounding_shift)  y = Relu (down)"
    model = create_pixel_model(body, g=(16,), w=create_conv_weights(16, 16, 1, 1))
    assert_outputs_preserved(model, PIXEL_INPUTS, tolerance=0, target=target)


@parametrize_targets
def test_a_scale_is_not_folded_into_a_conv_whose_output_is_rounded(target):
    weights = np.eye(16, dtype=np.float32).reshape(16, 16, 1, 1)
    model = create_pixel_model("c = Conv (x, w)  d = Div (c, bin_width)  y = Floor (d)", w=weights)
    assert count_ops(ortnorm.optimize(model, target).model) == count_ops(model)


def test_a_batch_normalization_before_a_round_is_kept():
    result = ortnorm.optimize(create_pixel_model("n = BatchNormalization (x, g, g, g, g)  y = Round (n)", g=(16,)))
    assert "BatchNormalization" in count_ops(result.model)


def test_an_l2_norm_before_acos_is_kept():
    model = create_pixel_model("n = ReduceL2 (x, axes)  u = Div (x, n)  y = Acos (u)", axes=np.array([1]))
    scaled_one_hot = np.eye(16, dtype=np.float32)[:, :, None, None] * np.arange(1, 201, dtype=np.float32)
    assert not assert_outputs_preserved(model, {"x": scaled_one_hot}, tolerance=0).report.fused


def create_weights(pattern):
    weights = create_conv_weights(16, 16, 3, 3)
    match pattern:
        case "zero tap in one filter":
            weights[3, :, 2, 2] = 0
        case "zero tap in one channel":
            weights[:, 3, 2, 2] = 0
        case "diagonal":
            weights *= np.eye(16, dtype=np.float32)[:, :, None, None]
        case "ones":
            weights = np.ones_like(weights)
        case "sixteenths":
            weights = np.sign(weights) / 16
        case "positive":
            weights = weights**4
        case "one infinite weight":
            weights[1, 2, 0, 0] = np.inf
        case "pruned":
            weights[np.abs(weights) < np.median(np.abs(weights))] = 0
        case "one zero filter":
            weights[3] = 0
    return weights


STRUCTURED_ZERO_PATTERNS = ["zero tap in one filter", "zero tap in one channel", "diagonal"]


@pytest.mark.parametrize(
    "pattern", [*STRUCTURED_ZERO_PATTERNS, "ones", "sixteenths", "positive", "one infinite weight"]
)
@pytest.mark.parametrize("weight_producer", ["Identity (stored)", "Mul (stored, one)"])
def test_a_conv_with_handcrafted_weights_is_not_fused(pattern, weight_producer):
    model = create_pixel_model(f"w = {weight_producer}  y = Conv {SAME_PADDING} (x, w)", stored=create_weights(pattern))
    with force_conv_fusion():
        result = ortnorm.optimize(model, check=False)
    assert not count_custom_convs(result.model)
    assert "may have to be exact" in result.report.explain()


@pytest.mark.parametrize("pattern", ["learned", "pruned", "one zero filter"])
def test_a_conv_with_learned_weights_is_fused(pattern):
    model = create_pixel_model(f"y = Conv {SAME_PADDING} (x, w)", w=create_weights(pattern))
    with force_conv_fusion():
        assert count_custom_convs(ortnorm.optimize(model).model)


@pytest.mark.parametrize(
    ("consumer", "is_fused"),
    [
        ("y = Greater (c, zero)", False),
        ("r = Relu (c)  y = Sqrt (r)", False),
        ("y = ArgMax <axis = 1> (c)", False),
        ("g = Greater (c, zero)  m = Mul (c, gamma)  y = Where (g, c, m)", True),
        ("m = GlobalAveragePool (c)  y = Sqrt (m)", True),
    ],
)
def test_a_conv_directly_before_a_discontinuity_is_not_fused(consumer, is_fused):
    model = create_pixel_model(f"c = Conv {SAME_PADDING} (x, w)  {consumer}", w=create_weights("learned"))
    with force_conv_fusion():
        result = ortnorm.optimize(model)
    assert count_custom_convs(result.model) == is_fused
