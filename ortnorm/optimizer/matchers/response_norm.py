"""Matches global response normalization: x · (gamma · G / (mean(G) + epsilon) + passed) + beta, with G = √Σx²."""

from dataclasses import dataclass

import onnx_ir as ir

from ortnorm.optimizer.analysis.polynomial import Expression, Polynomial, collect_coefficients, create_atom, get_atoms
from ortnorm.optimizer.matchers.axes import Layout, flatten_layout, resolve_layout
from ortnorm.optimizer.matchers.evaluator import Evaluator
from ortnorm.optimizer.matchers.moments import Parameter, Response, X, filter_atoms, is_statistic


@dataclass(frozen=True)
class ResponseNormMatch:
    value: ir.Value
    layout: Layout
    response: Response
    gamma: Expression
    beta: Expression
    passed: float
    """The coefficient of the skip connection from x, named after the attribute of GlobalResponseNorm."""


def match_response_norm(evaluator: Evaluator, value: ir.Value) -> ResponseNormMatch | None:
    """Match `value`, which `evaluator` has already visited, as a global response norm with per-channel parameters."""
    tensor = evaluator.tensors[value]
    if tensor is None or not (responses := filter_atoms(tensor.expression, Response)):
        return None
    response = responses[0]
    divisor = response.mean.divisor
    coefficients = collect_coefficients(tensor.expression, is_statistic)
    # G equals √(n · divisor), so the coefficient of this monomial is gamma · √n.
    monomial = X * create_atom(divisor) ** 0.5 * create_atom(response) ** -1
    gamma = coefficients.pop(monomial, 0) * evaluator.algebra.get_element_count(divisor.reduced_factors) ** -0.5
    skip_scale = coefficients.pop(X, 0)
    beta = coefficients.pop(1, 0)
    if coefficients or gamma == 0 or isinstance(skip_scale, Polynomial):
        return None
    channel_factors = response.mean.reduced_factors.get_leaves()
    for atom in get_atoms(gamma) | get_atoms(beta):
        if not isinstance(atom, Parameter) or not channel_factors.issuperset(flatten_layout(atom.layout)):
            return None
    return ResponseNormMatch(value, resolve_layout(tensor.layout), response, gamma, beta, passed=skip_scale)
