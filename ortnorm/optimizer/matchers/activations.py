"""Matches an activation algebraically, as a polynomial in x and in a few functions of x.

Relu, Clip, Max, Min and HardSigmoid of any linear function of x all evaluate to x clipped to an interval, so Keras's
`Relu(x) - a * Relu(-x)` and a PRelu are the same expression.
"""

import math
import operator
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_attribute, get_inputs, get_op_type, is_used
from ortnorm.optimizer.analysis.polynomial import (
    Expression,
    Monomial,
    Polynomial,
    collect_coefficients,
    create_atom,
    get_atoms,
    get_terms,
    substitute_atoms,
)
from ortnorm.optimizer.matchers.scale_shift import has_large_rounding_error, read_axis_constant
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import AffineOp
from ortnorm.schemas.norm_conv import NormConv

_MAX_NODE_COUNT = 16
_FLOAT32_TOLERANCE = 3e-7
_FLOAT16_TOLERANCE = 1.5e-3
_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_OPAQUE_FUNCTIONS = ("Sigmoid", "Erf", "Tanh", "Softplus", "Sin", "Exp")


@dataclass(frozen=True)
class ActivationMatch:
    """An activation with its parameters `a` and `b`, each of which has one value, or one value per channel."""

    kind: Activation
    output: ir.Value
    a: np.ndarray | None = None
    b: np.ndarray | None = None

    def attach_after_norm[OpType: AffineOp[Operand]](self, op: OpType) -> OpType:
        return replace(op, activation=self.kind, activation_a=self.a, activation_b=self.b)

    def attach_after_conv[OpType: NormConv[Operand]](self, op: OpType) -> OpType:
        return replace(op, output_activation=self.kind, output_a=self.a, output_b=self.b)


class InputActivationMatch(NamedTuple):
    x: ir.Value
    activation: ActivationMatch
    nodes: set[ir.Node]


@dataclass(frozen=True)
class _Clipped:
    """The atom for x clipped to [`low`, `high`]."""

    low: float
    high: float


@dataclass(frozen=True)
class _Call:
    """The atom for `function` applied to `argument`. The function "Max" stands for max(x, `argument`)."""

    function: str
    argument: Expression


@dataclass(frozen=True, eq=False)
class _PerChannel:
    """The atom for a constant that varies along the channel axis."""

    values: np.ndarray


@dataclass(frozen=True)
class _SignTest:
    """The atom for x > 0 if `is_positive`, and otherwise for x < 0."""

    is_positive: bool


_X = create_atom(_Clipped(-math.inf, math.inf))
_NEGATIVE_PART = create_atom(_Clipped(-math.inf, 0))
_POSITIVE_PART = create_atom(_Clipped(0, math.inf))


class _UnsupportedExpressionError(Exception):
    """The result of a node has no representation in this algebra."""


def _get_any_atom(expression: Expression) -> object:
    """Return an arbitrary atom of `expression`, or None if it is a number."""
    return next(iter(get_atoms(expression)), None)


def _is_constant(expression: Expression) -> bool:
    return all(isinstance(atom, _PerChannel) for atom in get_atoms(expression))


def _collect_constant_coefficients(expression: Expression) -> dict[Expression, Expression]:
    """Map each monomial of `expression` that depends on x to its scalar or per-channel coefficient."""
    return collect_coefficients(expression, lambda atom: not isinstance(atom, _PerChannel))


def _apply_function(function: str, argument: Expression) -> Expression:
    # Erf and Tanh are odd functions, so the canonical form has the sign outside the call.
    if function in ("Erf", "Tanh") and all(coefficient < 0 for coefficient in get_terms(argument).values()):
        return -create_atom(_Call(function, -argument))
    return create_atom(_Call(function, argument))


def _apply_clip(operand: Expression, low: Expression, high: Expression) -> Expression:
    """Clip `operand`, which must be scale · clip(x) + shift with scalar constants, to [`low`, `high`]."""
    coefficients = _collect_constant_coefficients(operand)
    atom = _get_any_atom(operand)
    shift = coefficients.pop(1, 0)
    scale = coefficients.pop(create_atom(atom), 0)
    has_scalar_constants = not any(isinstance(constant, Polynomial) for constant in (scale, shift, low, high))
    if coefficients or not isinstance(atom, _Clipped) or not has_scalar_constants:
        raise _UnsupportedExpressionError
    x_low, x_high = sorted([(low - shift) / scale, (high - shift) / scale])
    # Adding 0.0 converts -0.0 to 0.0.
    clipped = _Clipped(max(x_low, atom.low) + 0.0, min(x_high, atom.high) + 0.0)
    if not low < high or clipped.low >= clipped.high:
        raise _UnsupportedExpressionError
    return scale * create_atom(clipped) + shift


def _apply_relu(operand: Expression) -> Expression:
    return _apply_clip(operand, 0, math.inf)


def _apply_leaky_relu(operand: Expression, slope: Expression) -> Expression:
    return _apply_relu(operand) + slope * _apply_clip(operand, -math.inf, 0)


def _apply_elu(operand: Expression, alpha: float) -> Expression:
    return _apply_relu(operand) + alpha * _apply_function("Expm1", _apply_clip(operand, -math.inf, 0))


def _apply_hard_swish(operand: Expression) -> Expression:
    return operand * _apply_clip(operand * (1 / 6) + 0.5, 0, 1)


def _apply_mish(operand: Expression) -> Expression:
    return operand * _apply_function("Tanh", _apply_function("Softplus", operand))


def _apply_gelu(operand: Expression, approximate: str) -> Expression:
    if approximate == "tanh":
        erf = _apply_function("Tanh", (operand + 0.044715 * operand**3) * _GELU_TANH_SCALE)
    else:
        erf = _apply_function("Erf", operand * 0.5**0.5)
    return 0.5 * operand * (1 + erf)


def _apply_max(first: Expression, second: Expression) -> Expression:
    """Evaluate the maximum of an expression and a scalar, of x and a per-channel constant, or of x and slope · x."""
    # Order the operands so that x comes first and a scalar comes last.
    operand, bound = sorted([first, second], key=lambda item: (not isinstance(item, Polynomial), item != _X))
    if not isinstance(bound, Polynomial):
        return _apply_clip(operand, bound, math.inf)
    if operand != _X:
        raise _UnsupportedExpressionError
    if _is_constant(bound):
        return create_atom(_Call("Max", bound))
    slope = _collect_constant_coefficients(bound).get(_X)
    if not isinstance(slope, float) or bound != slope * _X or not 0 < slope < 1:
        raise _UnsupportedExpressionError
    return _apply_leaky_relu(operand, slope)


def _apply_greater(left: Expression, right: Expression) -> Expression:
    if {left, right} != {_X, 0}:
        raise _UnsupportedExpressionError
    return create_atom(_SignTest(is_positive=left == _X))


def _require_slope(expression: Expression) -> Expression:
    """Return the constant k for which `expression` is k · x."""
    coefficients = _collect_constant_coefficients(expression)
    if coefficients.keys() != {_X}:
        raise _UnsupportedExpressionError
    return coefficients[_X]


def _apply_where(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    """Both branches must be multiples of x. Otherwise the Where could drop a NaN that fails the comparison."""
    sign_test = _get_any_atom(condition)
    if not isinstance(sign_test, _SignTest):
        raise _UnsupportedExpressionError
    if_positive, if_negative = (if_true, if_false) if sign_test.is_positive else (if_false, if_true)
    return _require_slope(if_positive) * _POSITIVE_PART + _require_slope(if_negative) * _NEGATIVE_PART


def _require_one_plus_exp(expression: Expression) -> Expression:
    """Return the u for which `expression` is 1 + exp(u)."""
    atom = _get_any_atom(expression)
    if not isinstance(atom, _Call) or atom.function != "Exp" or expression != create_atom(atom) + 1:
        raise _UnsupportedExpressionError
    return atom.argument


def _apply_reciprocal(operand: Expression) -> Expression:
    if _is_constant(operand) and len(get_terms(operand)) == 1:
        return operand**-1
    return _apply_function("Sigmoid", -_require_one_plus_exp(operand))


def _apply_power(base: Expression, exponent: Expression) -> Expression:
    if exponent not in (2, 3):
        raise _UnsupportedExpressionError
    return base ** int(exponent)


def _create_rules(node: ir.Node) -> dict[str, Callable[..., Expression]]:
    """Map each supported op type to a function of its input expressions, which uses the attributes of `node`."""
    read_attribute = partial(get_attribute, node)

    def evaluate_clip(x: Expression, low: Expression = None, high: Expression = None) -> Expression:
        if low is None:
            low = read_attribute("min", -math.inf)
        if high is None:
            high = read_attribute("max", math.inf)
        return _apply_clip(x, low, high)

    return {
        **{function: partial(_apply_function, function) for function in _OPAQUE_FUNCTIONS},
        "Identity": lambda x: x,
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Div": lambda a, b: a * _apply_reciprocal(b),
        "Reciprocal": _apply_reciprocal,
        "Neg": operator.neg,
        "Pow": _apply_power,
        "Log": lambda x: _apply_function("Softplus", _require_one_plus_exp(x)),
        "Relu": _apply_relu,
        "Clip": evaluate_clip,
        "Max": _apply_max,
        "Min": lambda a, b: -_apply_max(-a, -b),
        "LeakyRelu": lambda x: _apply_leaky_relu(x, read_attribute("alpha", 0.01)),
        "PRelu": _apply_leaky_relu,
        "Elu": lambda x: _apply_elu(x, read_attribute("alpha", 1.0)),
        "Greater": _apply_greater,
        "GreaterOrEqual": _apply_greater,
        "Less": lambda a, b: _apply_greater(b, a),
        "LessOrEqual": lambda a, b: _apply_greater(b, a),
        "Where": _apply_where,
        "HardSigmoid": lambda x: _apply_clip(x * read_attribute("alpha", 0.2) + read_attribute("beta", 0.5), 0, 1),
        "HardSwish": _apply_hard_swish,
        "Swish": lambda x: x * _apply_function("Sigmoid", x * read_attribute("alpha", 1.0)),
        "Gelu": lambda x: _apply_gelu(x, read_attribute("approximate", "none")),
        "Mish": _apply_mish,
    }


def _is_close(left: Any, right: Any, tolerance: float) -> bool:
    """Return whether two expressions or atoms are equal, up to the relative `tolerance` in their constants."""
    if isinstance(left, _Clipped) and isinstance(right, _Clipped):
        return _is_close(left.low, right.low, tolerance) and _is_close(left.high, right.high, tolerance)
    if isinstance(left, _Call) and isinstance(right, _Call):
        return left.function == right.function and _is_close(left.argument, right.argument, tolerance)
    if isinstance(left, Polynomial) and isinstance(right, Polynomial):
        if len(left.terms) != len(right.terms):
            return False
        return all(_has_close_term(right, *term, tolerance) for term in left.terms.items())
    if isinstance(left, int | float) and isinstance(right, int | float):
        return math.isclose(left, right, rel_tol=tolerance)
    return False


def _has_close_term(polynomial: Polynomial, monomial: Monomial, coefficient: float, tolerance: float) -> bool:
    return any(
        _is_close_monomial(monomial, other_monomial, tolerance) and _is_close(coefficient, other_coefficient, tolerance)
        for other_monomial, other_coefficient in polynomial.terms.items()
    )


def _is_close_monomial(left: Monomial, right: Monomial, tolerance: float) -> bool:
    return len(left) == len(right) and all(
        any(power == other_power and _is_close(atom, other_atom, tolerance) for other_atom, other_power in right)
        for atom, power in left
    )


_ELU_NEGATIVE_PART = _apply_function("Expm1", _NEGATIVE_PART)
_PARAMETERLESS_ACTIVATIONS = {
    Activation.Relu: _POSITIVE_PART,
    Activation.HardSwish: _apply_hard_swish(_X),
    Activation.Gelu: _apply_gelu(_X, "none"),
    Activation.GeluTanh: _apply_gelu(_X, "tanh"),
    Activation.Mish: _apply_mish(_X),
}


def _identify_activation(expression: Expression, output: ir.Value, tolerance: float) -> ActivationMatch | None:
    """Return the activation whose normal form is `expression`, the expression of `output`."""

    def create_match(kind: Activation, *parameters: Expression) -> ActivationMatch:
        arrays = (np.ravel(substitute_atoms(parameter, lambda atom: atom.values)) for parameter in parameters)
        return ActivationMatch(kind, output, *arrays)

    for kind, normal_form in _PARAMETERLESS_ACTIVATIONS.items():
        if _is_close(expression, normal_form, tolerance):
            return create_match(kind)
    coefficients = _collect_constant_coefficients(expression)
    if coefficients.keys() == {_POSITIVE_PART, _NEGATIVE_PART} and coefficients[_POSITIVE_PART] == 1:
        return create_match(Activation.PRelu, coefficients[_NEGATIVE_PART])
    if coefficients.keys() == {_POSITIVE_PART, _ELU_NEGATIVE_PART} and coefficients[_POSITIVE_PART] == 1:
        return create_match(Activation.Elu, coefficients[_ELU_NEGATIVE_PART])
    for atom in get_atoms(expression):
        atom_expression = create_atom(atom)
        if isinstance(atom, _Clipped) and expression == atom_expression and expression != _X:
            return create_match(Activation.Clip, atom.low, atom.high)
        if not isinstance(atom, _Call):
            continue
        if atom.function == "Max" and expression == atom_expression:
            return create_match(Activation.Clip, atom.argument, math.inf)
        argument_coefficients = _collect_constant_coefficients(atom.argument)
        if argument_coefficients.keys() != {_X}:
            continue
        argument_scale = argument_coefficients[_X]
        if atom.function == "Sigmoid" and expression == _X * atom_expression:
            return create_match(Activation.Swish, argument_scale)
        if atom.function == "Sin" and coefficients.keys() == {_X, atom_expression**2} and coefficients[_X] == 1:
            return create_match(Activation.Snake, argument_scale, coefficients[atom_expression**2])
    return None


def find_activation(
    analysis: GraphAnalysis, x: ir.Value, channel_axis: int, allowed_nodes: Set[ir.Node] | None = None
) -> ActivationMatch | None:
    """Return the longest activation of `x` for which no other node uses `x` or an intermediate value.

    With `allowed_nodes`, the activation consists of those nodes, and other nodes may use its values.
    """
    expressions: dict[ir.Value, Expression] = {x: _X}
    tolerance = _FLOAT32_TOLERANCE

    def get_consumers(value: ir.Value) -> set[ir.Node]:
        return {node for node in value.consumers() if allowed_nodes is None or node in allowed_nodes}

    def read_operand(value: ir.Value | None, is_addend: bool) -> Expression:
        nonlocal tolerance
        if value is None:
            return None
        if value in expressions:
            return expressions[value]
        constant = read_axis_constant(analysis, value, analysis.get_shape(x))
        if constant is None or constant.axis not in (None, channel_axis):
            raise _UnsupportedExpressionError
        values = constant.values
        # The graph may rely on a large addend to round the values.
        if is_addend and has_large_rounding_error(np.abs(values).max(), analysis[x].dtype):
            raise _UnsupportedExpressionError
        if analysis.get_source_dtype(value) == ir.DataType.FLOAT16:
            tolerance = _FLOAT16_TOLERANCE
        return values.item(0) if (values == values[0]).all() else create_atom(_PerChannel(values))

    pending = get_consumers(x)
    longest_match = None
    output = x
    while pending and len(expressions) <= _MAX_NODE_COUNT and not output.is_graph_output():
        node = min(pending, key=analysis.node_order.__getitem__)
        op_type = get_op_type(node)
        if node.graph is not x.graph or (rule := _create_rules(node).get(op_type)) is None:
            break
        if op_type in ("Max", "Min") and len(get_inputs(node)) != 2:
            break
        output = node.outputs[0]
        try:
            operands = [read_operand(value, is_addend=op_type in ("Add", "Sub")) for value in node.inputs]
            expressions[output] = rule(*operands)
        except (_UnsupportedExpressionError, ArithmeticError):
            break
        pending.remove(node)
        if not pending:
            longest_match = _identify_activation(expressions[output], output, tolerance) or longest_match
        if not is_used(output):  # A dead branch would keep `x` alive, although it is no part of the activation.
            break
        pending |= get_consumers(output)
    return longest_match


def find_input_activation(analysis: GraphAnalysis, y: ir.Value, channel_axis: int) -> InputActivationMatch | None:
    """Return the longest activation whose output is `y`, by walking backward from `y`."""
    nodes = set[ir.Node]()
    frontier = {y}
    longest_match = None
    while len(nodes) < _MAX_NODE_COUNT:
        producers = [node for value in frontier if (node := value.producer()) and node.graph is y.graph]
        node = max(producers, key=analysis.node_order.__getitem__, default=None)
        if node is None or get_op_type(node) not in _create_rules(node):
            break
        nodes.add(node)
        frontier.discard(node.outputs[0])
        frontier.update(value for value in get_inputs(node) if not analysis[value].is_shape_derived)
        if len(frontier) != 1:
            continue
        [x] = frontier
        if analysis.get_shape(x) is None:
            continue
        activation = find_activation(analysis, x, channel_axis, allowed_nodes=nodes)
        if activation and activation.output is y:
            longest_match = InputActivationMatch(x, activation, set(nodes))
    return longest_match
