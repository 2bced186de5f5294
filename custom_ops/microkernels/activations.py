"""The activations. Each keeps the sign, propagates NaN, and treats infinity as its usual ONNX decomposition does.

Swish and both forms of Gelu are accurate in absolute terms, like ONNX Runtime's. Their far tails lose digits.
"""

import math

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.vector import Vec, create_power_of_two, where
from ortnorm.schemas.activations import Activation

_ROUNDING_CONSTANT = 1.5 * 2**23  # Adding it rounds to an integer, which is then in the low bits of the mantissa.
_EXPONENT_BIAS = 127
_MIN_EXP_ARGUMENT = -88.0
_MAX_GELU_MAGNITUDE = 10.267
"""Where _LOG2_NORMAL_TAIL gives an exponent of -127, and so a probability of exactly 0."""
_LN2_HIGH = 0.693359375  # It has few bits, so that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)
_TANH_GELU_SCALE = -2 * math.sqrt(2 / math.pi) * _LOG2_E

# Minimax polynomials with an error under 1e-7. The highest power comes first.
_EXPM1_OVER_X = (0.00138888091, 0.00836907384, 0.0416671373, 0.166665062, 0.499999981, 1.0)
"""(exp(x) - 1) / x, for |x| up to ln(2) / 2."""
_SIN_PI_SQUARED = (-3.33620684, 13.0371091, -30.0985526, 42.7269274, -32.4696624, 9.86960426)
"""sin²(πx) / x², in x², for |x| up to 1/2."""
_EXP2M1_OVER_X = (0.0013264735, 0.00967151534, 0.0555073375, 0.24022242, 0.693146978)
"""(2ˣ - 1) / x, for |x| up to 1/2."""
_LOG2_NORMAL_TAIL = (
    *(-2.15603044e-06, 3.14582165e-05, -0.000149778787, -0.000221173281),
    *(0.00716727864, -0.0525623448, -0.459189024, -1.15110698),
)
"""log₂(2Φ(-x)) / x, for x up to _MAX_GELU_MAGNITUDE. It minimizes the absolute error of x · Φ(-x)."""


@always_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Vec) -> Vec:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def clip_vector(x: Vec, low: Vec | float, high: Vec | float) -> Vec:
    x = where(x < low, low, x)
    return where(x > high, high, x)


@always_inline
def _decompose_exp(x: Vec) -> tuple[Vec, Vec]:
    """Return `fraction` and `scale`, where exp(x) is `(1 + fraction) * scale`. At _MIN_EXP_ARGUMENT, `scale` is 0."""
    biased_exponent = x * _LOG2_E + (_ROUNDING_CONSTANT + _EXPONENT_BIAS)
    exponent = biased_exponent - (_ROUNDING_CONSTANT + _EXPONENT_BIAS)
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    return _evaluate_polynomial(_EXPM1_OVER_X, remainder) * remainder, create_power_of_two(biased_exponent)


@always_inline
def compute_exp(x: Vec) -> Vec:
    """`x` must not be above 88. The result keeps its relative accuracy until it underflows to 0."""
    fraction, scale = _decompose_exp(where(x < _MIN_EXP_ARGUMENT, _MIN_EXP_ARGUMENT, x))
    return (fraction + 1) * scale


@always_inline
def _compute_exp2(x: Vec, shift: int) -> Vec:
    """Return 2 ** (x + shift). That exponent must lie between -127, which gives 0, and 128, which gives infinity."""
    biased_exponent = x + (_ROUNDING_CONSTANT + _EXPONENT_BIAS + shift)
    remainder = x - (biased_exponent - (_ROUNDING_CONSTANT + _EXPONENT_BIAS + shift))
    return (_evaluate_polynomial(_EXP2M1_OVER_X, remainder) * remainder + 1) * create_power_of_two(biased_exponent)


@always_inline
def compute_softmax_exp(x: Vec) -> Vec:
    """`x` must not be above 0. The absolute error is under 2e-7, and the result is exactly 1 at 0, and 0 below -88."""
    exponent = x * _LOG2_E
    return _compute_exp2(where(exponent < -_EXPONENT_BIAS, -_EXPONENT_BIAS, exponent), 0)


@always_inline
def _compute_logistic_divisor(exponent: Vec) -> Vec:
    return 1 + _compute_exp2(clip_vector(exponent, -_EXPONENT_BIAS, _EXPONENT_BIAS + 1), 0)


@always_inline
def compute_sigmoid(x: Vec) -> Vec:
    return 1 / _compute_logistic_divisor(x * -_LOG2_E)


@always_inline
def _compute_elu(x: Vec, alpha: Vec) -> Vec:
    fraction, scale = _decompose_exp(clip_vector(x, _MIN_EXP_ARGUMENT, 0.0))
    return where(x < 0, alpha * (fraction * scale + (scale - 1)), x)


@always_inline
def _compute_gelu(x: Vec) -> Vec:
    magnitude = where(abs(x) < _MAX_GELU_MAGNITUDE, abs(x), _MAX_GELU_MAGNITUDE)
    tail_probability = _compute_exp2(magnitude * _evaluate_polynomial(_LOG2_NORMAL_TAIL, magnitude), -1)
    # Unlike a maximum, the product turns -inf into NaN.
    return x * where(x > 0, 1, 0) - magnitude * tail_probability


@always_inline
def _compute_tanh_gelu(x: Vec) -> Vec:
    """(1 + tanh(u)) / 2 is sigmoid(2u)."""
    return x / _compute_logistic_divisor(x * (x * x * (0.044715 * _TANH_GELU_SCALE) + _TANH_GELU_SCALE))


@always_inline
def _compute_mish(x: Vec) -> Vec:
    exp_x = compute_exp(where(x > 20, 20, x))
    product = exp_x * (exp_x + 2)
    return x * (product / (product + 2))


@always_inline
def _compute_sin_squared(angle: Vec) -> Vec:
    periods = angle * (1 / math.pi)
    nearest_integer = periods + _ROUNDING_CONSTANT - _ROUNDING_CONSTANT
    # From 2²² on, float32 holds no phase. Multiplying by zero turns infinity into NaN, as Sin does.
    phase = where(abs(periods) < 2.0**22, periods - nearest_integer, periods * 0)
    return phase * phase * _evaluate_polynomial(_SIN_PI_SQUARED, phase * phase)


@always_inline
def apply_activation(activation: Activation, x: Vec, a: Vec, b: Vec) -> Vec:
    if activation == Activation.Relu:
        return where(x < 0, 0, x)
    if activation == Activation.Clip:
        return clip_vector(x, a, b)
    if activation == Activation.PRelu:
        return where(x < 0, a * x, x)
    if activation == Activation.Swish:
        return x / _compute_logistic_divisor(x * (a * -_LOG2_E))
    if activation == Activation.HardSwish:
        return x * (clip_vector(x + 3, 0, 6) * (1 / 6))
    if activation == Activation.Gelu:
        return _compute_gelu(x)
    if activation == Activation.GeluTanh:
        return _compute_tanh_gelu(x)
    if activation == Activation.Mish:
        return _compute_mish(x)
    if activation == Activation.Snake:
        return x + b * _compute_sin_squared(a * x)
    if activation == Activation.Elu:
        return _compute_elu(x, a)
    return x


def is_piecewise_linear(activation: Activation) -> bool:
    return activation in (Activation.None_, Activation.Relu, Activation.Clip, Activation.PRelu)


def count_parameters(activation: Activation) -> int:
    """Return 1 if the activation reads `a`, and 2 if it reads `b` too."""
    if activation == Activation.Clip or activation == Activation.Snake:
        return 2
    return 1 if activation in (Activation.PRelu, Activation.Swish, Activation.Elu) else 0
