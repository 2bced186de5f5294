"""Matches `y · (scale + offset) + shift` after a norm `y`, where `scale` and `shift` are computed at run time."""

import operator
from dataclasses import dataclass

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_inputs, get_op_type, get_sole_consumer
from ortnorm.optimizer.analysis.polynomial import Expression, Polynomial, collect_coefficients, create_atom, get_atoms
from ortnorm.optimizer.matchers.scale_shift import has_large_rounding_error

_OPERATORS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_MAX_NODE_COUNT = 5


@dataclass(frozen=True)
class Modulation:
    output: ir.Value
    scale: ir.Value
    offset: float
    shift: ir.Value | None


def _read_operand(analysis: GraphAnalysis, value: ir.Value, rank: int) -> Expression:
    """Return `value` as a number, an atom, or an atom plus a number. `rank` is the rank of the norm's output."""
    scalar = analysis.get_scalar(value)
    shape = analysis.get_shape(value)
    if isinstance(scalar, float) and all(dim == 1 for dim in shape) and len(shape) <= rank:
        return create_atom(value) if has_large_rounding_error(abs(scalar), analysis[value].dtype) else scalar
    producer = value.producer()
    if producer and get_op_type(producer) == "Add" and get_sole_consumer(value):
        addends = get_inputs(producer)
        if any(analysis[addend].is_constant for addend in addends):
            expression = sum(_read_operand(analysis, addend, rank) for addend in addends)
            if len(get_atoms(expression)) == 1:
                return expression
    return create_atom(value)


def _match_modulation(expression: Expression, y: ir.Value, output: ir.Value) -> Modulation | None:
    coefficients = collect_coefficients(expression, lambda atom: atom is y)
    multiplier = coefficients.pop(create_atom(y), 0)
    addend = coefficients.pop(1, 0)
    scale = next(iter(get_atoms(multiplier)), None)
    shift = next(iter(get_atoms(addend)), None)
    if coefficients or scale is None:
        return None
    offset = multiplier - create_atom(scale)
    expected_addend = 0 if shift is None else create_atom(shift)
    if isinstance(offset, Polynomial) or addend != expected_addend:
        return None
    return Modulation(output, scale, offset, shift)


def find_modulations(analysis: GraphAnalysis, y: ir.Value) -> list[Modulation]:
    """Return the modulations of `y`, shortest first, for which no other node uses `y` or an intermediate value."""
    rank = len(analysis.get_shape(y))
    expressions = {y: create_atom(y)}
    pending = set(y.consumers())
    operand_atoms = {y}
    modulations = []
    output = y
    while pending and len(expressions) <= _MAX_NODE_COUNT and not output.is_graph_output():
        node = min(pending, key=analysis.node_order.__getitem__)
        inputs = get_inputs(node)
        if node.graph is not y.graph or get_op_type(node) not in _OPERATORS:
            break
        if any(analysis.get_shape(value) is None for value in inputs):
            break
        operands = [
            expressions[value] if value in expressions else _read_operand(analysis, value, rank) for value in inputs
        ]
        operand_atoms.update(*map(get_atoms, operands))
        output = node.outputs[0]
        expression = _OPERATORS[get_op_type(node)](*operands)
        expressions[output] = expression
        pending.remove(node)
        # Every operand must remain in the expression, since one that cancels could still broadcast the output.
        is_complete = not pending and get_atoms(expression) == operand_atoms
        if is_complete and (modulation := _match_modulation(expression, y, output)):
            modulations.append(modulation)
        pending.update(output.consumers())
    return modulations
