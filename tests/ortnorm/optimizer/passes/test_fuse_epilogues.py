"""A norm absorbs the activation, residual Add, Pad and modulation (as in adaLN or SPADE) that follow it."""

import numpy as np
import pytest

from tests.support.models import assert_outputs_preserved, count_ops, get_attributes, optimize_and_compare, parse_model

SCALARS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "fifth": 0.2,
    "root2": 2**0.5, "inverse_root2": 0.5**0.5, "cubic": 0.044715, "root2pi": (2 / np.pi) ** 0.5, "quick": 1.702,
}  # fmt: skip

ACTIVATION_DECOMPOSITIONS = [
    ("Relu", "y = Relu (n)"),
    ("Relu", "y = Max (zero, n)"),
    ("Relu", "y = Clip (n, zero)"),
    ("Clip", "y = Clip (n, zero, six)"),
    ("Clip", 'y = Clip (n, "", half)'),
    ("Clip", "r = Relu (n)  y = Min (r, one)"),
    ("PRelu", "y = LeakyRelu <alpha = 0.3> (n)"),
    ("PRelu", "y = PRelu (n, a)"),
    ("PRelu", "m = Mul (n, fifth)  y = Max (m, n)"),
    ("PRelu", "p = Relu (n)  m = Neg (n)  q = Relu (m)  s = Mul (q, a)  y = Sub (p, s)"),
    ("PRelu", "p = Max (n, zero)  q = Min (n, zero)  s = Mul (a, q)  y = Add (p, s)"),
    ("PRelu", "c = Greater (n, zero)  m = Mul (n, a)  y = Where (c, n, m)"),
    ("PRelu", "c = Less (n, zero)  m = Mul (n, fifth)  y = Where (c, m, n)"),
    ("Swish", "s = Sigmoid (n)  y = Mul (s, n)"),
    ("Swish", "s = Sigmoid (n)  y = Mul (n, s)"),
    ("Swish", "m = Mul (n, quick)  s = Sigmoid (m)  y = Mul (n, s)"),
    ("Swish", "m = Neg (n)  e = Exp (m)  d = Add (one, e)  y = Div (n, d)"),
    ("HardSwish", "y = HardSwish (n)"),
    ("HardSwish", "h = HardSigmoid <alpha = 0.16666667> (n)  y = Mul (n, h)"),
    ("HardSwish", "s = Add (n, three)  c = Clip (s, zero, six)  m = Mul (n, c)  y = Div (m, six)"),
    ("HardSwish", "s = Add (n, three)  r = Relu (s)  c = Min (r, six)  m = Mul (c, sixth)  y = Mul (n, m)"),
    ("Gelu", "y = Gelu (n)"),
    ("Gelu", "d = Div (n, root2)  e = Erf (d)  s = Add (e, one)  m = Mul (n, s)  y = Mul (m, half)"),
    (
        "Gelu",
        "g = Neg (n)  d = Mul (g, inverse_root2)  e = Erf (d)  s = Sub (one, e)  h = Mul (half, n)  y = Mul (h, s)",
    ),
    ("GeluTanh", 'y = Gelu <approximate = "tanh"> (n)'),
    (
        "GeluTanh",
        "p = Pow (n, three)  c = Mul (p, cubic)  s = Add (n, c)  u = Mul (s, root2pi)  t = Tanh (u)"
        "  o = Add (t, one)  h = Mul (o, half)  y = Mul (n, h)",
    ),
    ("Mish", "y = Mish (n)"),
    ("Mish", "s = Softplus (n)  t = Tanh (s)  y = Mul (n, t)"),
    ("Mish", "e = Exp (n)  o = Add (e, one)  s = Log (o)  t = Tanh (s)  y = Mul (n, t)"),
    ("Snake", "m = Mul (a, n)  s = Sin (m)  p = Pow (s, two)  d = Div (p, a)  y = Add (n, d)"),
    ("Snake", "m = Mul (n, a)  s = Sin (m)  p = Mul (s, s)  i = Reciprocal (a)  d = Mul (i, p)  y = Add (d, n)"),
    ("Snake", "s = Sin (n)  p = Mul (s, s)  y = Add (n, p)"),
]

MODULATION_DECOMPOSITIONS = [
    "a = Add (s, one)  m = Mul (n, a)  z = Add (m, t)",
    "m = Mul (s, n)  z = Add (t, m)",
    "m = Mul (n, s)  a = Add (n, m)  z = Add (a, t)",
    "m = Mul (n, s)  a = Add (m, t)  z = Add (a, n)",
    "z = Mul (n, s)",
]
LAYER_NORM = "n = LayerNormalization (x, g, g)"
INSTANCE_NORM = "n = InstanceNormalization (x, g, g)"
BATCH_NORM = "n = BatchNormalization (x, g, g, g, g)"


def create_epilogue_model(body, extra_inputs="", extra_outputs="", **constants):
    """Return a model in which `body` computes `y` from `n`, the output of an instance norm."""
    signature = f"(float[N,4,H,4] x {extra_inputs}) => (float[] y {extra_outputs})"
    text = f"{signature} {{ n = InstanceNormalization (x, gamma, beta) {body} }}"
    return parse_model(text, 20, gamma=(4,), beta=(4,), a=(4, 1, 1), **SCALARS, **constants)


def create_modulation_model(norm, x_shape, operand_shape, body=MODULATION_DECOMPOSITIONS[0]):
    """Return a model in which `body` modulates `norm` with the inputs `s` and `t`, which have `operand_shape`."""
    inputs = f"float[{x_shape}] x, float[{operand_shape}] s, float[{operand_shape}] t"
    return parse_model(f"({inputs}) => (float[] y) {{ {norm}  {body}  y = Relu (z) }}", g=(8,), one=1.0)


@pytest.mark.parametrize(("activation", "body"), ACTIVATION_DECOMPOSITIONS)
def test_an_activation_is_fused(activation, body):
    optimized = optimize_and_compare(create_epilogue_model(body)).model
    assert count_ops(optimized) == {"InstanceNormAffine": 1}
    assert get_attributes(optimized, "InstanceNormAffine")["activation"] == activation


@pytest.mark.parametrize(
    "body",
    [
        "y = PRelu (n, along_width)",
        "s = Sigmoid (n)  y = Mul (x, s)",
        "h = HardSigmoid (n)  y = Mul (n, h)",
        "d = Div (n, two)  e = Erf (d)  s = Add (e, one)  m = Mul (n, s)  y = Mul (m, half)",
        "m = Mul (n, two)  y = Max (m, n)",
        "y = Clip (n, one, zero)",
        "s = Sin (n)  y = Add (n, s)",
        "c = Greater (n, half)  m = Mul (n, a)  y = Where (c, n, m)",
        "c = Greater (n, zero)  y = Where (c, n, zero)",
    ],
)
def test_a_near_match_of_an_activation_is_not_fused(body):
    optimized = optimize_and_compare(create_epilogue_model(body, along_width=(4,))).model
    assert get_attributes(optimized, "InstanceNormAffine")["activation"] == "None"


@pytest.mark.parametrize("output", ["n", "s"])
def test_an_activation_is_kept_if_an_intermediate_value_is_a_graph_output(output):
    model = create_epilogue_model("s = Sigmoid (n)  y = Mul (n, s)", extra_outputs=f", float[] {output}")
    assert "Sigmoid" in count_ops(optimize_and_compare(model).model)


@pytest.mark.parametrize(
    ("body", "position"), [("s = Add (z, n)  y = Relu (s)", "before"), ("r = Relu (n)  y = Add (r, z)", "after")]
)
def test_a_residual_is_fused(body, position):
    optimized = optimize_and_compare(create_epilogue_model(f"z = Tanh (x)  {body}")).model
    assert count_ops(optimized) == {"InstanceNormAffine": 1, "Tanh": 1}
    assert get_attributes(optimized, "InstanceNormAffine")["add_residual"] == position


def test_an_add_that_may_broadcast_is_not_fused_as_a_residual():
    model = create_epilogue_model("r = Relu (n)  y = Add (r, z)", extra_inputs=", float[N,4,K,4] z")
    assert count_ops(optimize_and_compare(model, dim_values={"K": 1}).model)["Add"] == 1


@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
def test_a_pad_is_fused(mode):
    body = f'r = Relu (n)  s = Add (r, x)  y = Pad <mode = "{mode}"> (s, pads, half, axes)'
    model = create_epilogue_model(body, pads=np.array([1, 2, 3, 0]), axes=np.array([-1, 2]))
    assert count_ops(optimize_and_compare(model).model) == {"InstanceNormAffine": 1}


@pytest.mark.parametrize(
    ("mode", "pads"),
    [("wrap", [0, 0, 1, 1] * 2), ("constant", [0, 1, 0, 0] * 2), ("constant", [0, 0, -1, 2] * 2)],
    ids=["wrap", "channels", "crop"],
)
def test_an_unsupported_pad_is_kept(mode, pads):
    model = create_epilogue_model(f'y = Pad <mode = "{mode}"> (n, pads)', pads=np.array(pads))
    assert "Pad" in count_ops(optimize_and_compare(model).model)


@pytest.mark.parametrize(
    ("rewrite", "expected_op"),
    [("activation", "Relu"), ("residual", "Add"), ("pad", "Pad"), ("norm", "InstanceNormalization")],
)
def test_each_fusion_can_be_skipped(rewrite, expected_op):
    model = create_epilogue_model("r = Relu (n)  s = Add (r, x)  y = Pad (s, pads)", pads=np.array([0, 0, 1, 1] * 2))
    assert expected_op in count_ops(optimize_and_compare(model, skip=[rewrite]).model)


@pytest.mark.parametrize("body", MODULATION_DECOMPOSITIONS)
@pytest.mark.parametrize(
    ("norm", "x_shape", "operand_shape"),
    [
        (LAYER_NORM, "N,T,8", "N,1,8"),
        (LAYER_NORM, "N,T,8", "N,T,8"),
        (INSTANCE_NORM, "N,8,H,W", "N,8,1,1"),
        (INSTANCE_NORM, "N,8,H,W", "N,8,H,W"),
        (BATCH_NORM, "N,8,H,W", "N,8,H,W"),
    ],
)
def test_a_modulation_and_its_activation_are_fused(norm, x_shape, operand_shape, body):
    optimized = optimize_and_compare(create_modulation_model(norm, x_shape, operand_shape, body)).model
    assert count_ops(optimized) == {"ModulatedNorm": 1}
    assert get_attributes(optimized, "ModulatedNorm")["activation"] == "Relu"


@pytest.mark.parametrize(
    ("x_shape", "operand_shape"),
    [((1, 8, 3, 4), (2, 8, 3, 4)), ((2, 8, 3, 1), (1, 8, 1, 5)), ((0, 8, 3, 4), (1, 8, 3, 4))],
)
def test_a_fused_modulation_broadcasts_symbolic_dims_at_run_time(x_shape, operand_shape):
    rng = np.random.default_rng(0)
    shapes = {"x": x_shape, "s": operand_shape, "t": operand_shape}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    model = create_modulation_model(INSTANCE_NORM, "N,8,H,W", "M,8,P,Q")
    assert count_ops(assert_outputs_preserved(model, feeds).model) == {"ModulatedNorm": 1}


def test_a_modulation_with_a_single_channel_is_not_fused():
    model = create_modulation_model(INSTANCE_NORM, "N,8,H,W", "N,1,H,W")
    assert "Mul" in count_ops(optimize_and_compare(model).model)


def test_modulation_fusion_can_be_skipped():
    model = create_modulation_model(LAYER_NORM, "N,T,8", "N,1,8")
    assert "Mul" in count_ops(optimize_and_compare(model, skip=["modulation"]).model)


def test_a_dead_consumer_does_not_duplicate_the_norm():
    body = "n = InstanceNormalization (x, g, g)  unused = Relu (n)  s = Sigmoid (n)  y = Mul (n, s)"
    model = parse_model(f"(float[2,8,3,4] x) => (float[2,8,3,4] y) {{ {body} }}", g=(8,))
    assert count_ops(optimize_and_compare(model).model)["InstanceNormAffine"] == 1
