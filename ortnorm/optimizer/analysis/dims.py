"""Tensor dims: integers, or polynomials in the atoms defined here. Equal expressions are equal dims at run time."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from ortnorm.optimizer.analysis.polynomial import (
    CONSTANT_MONOMIAL,
    Expression,
    Polynomial,
    create_atom,
    divide_exactly,
    get_atoms,
    get_terms,
    is_integral,
    substitute_atoms,
)

type Dim = Any
"""An int or a Polynomial."""
type Shape = tuple[Dim, ...]
type _DimFunction = Callable[[Sequence[float]], float]

_DEFAULT_SIZE_HINT = 64
_MAX_EXPANSION_DEPTH = 24
"""A DerivedDim that is nested more deeply is treated as a free atom."""


@dataclass(frozen=True, eq=False)
class SymbolicDim:
    """An atom for a dim that is unknown until run time."""

    size_hint: float = _DEFAULT_SIZE_HINT
    """The value that the cost model assumes."""


@dataclass(frozen=True, eq=False)
class DerivedDim:
    """An atom for a non-polynomial function of other dims.

    Instances are interned, so that a comparison is by identity and does not recurse into `operands`.
    """

    operands: tuple[Dim, ...]
    function: _DimFunction
    size_hint: float
    depth: int


class BroadcastDim(DerivedDim):
    """The result of broadcasting `operands`: whichever of them is not 1."""


@dataclass(frozen=True)
class SumFactor:
    """An atom that wraps a sum of terms, so that the sum can be a divisor."""

    expression: Expression


_interned_dims: WeakValueDictionary[object, DerivedDim] = WeakValueDictionary()


def _derive_dim(
    *, key: object, operands: Iterable[Dim], function: _DimFunction, atom_class: type[DerivedDim] = DerivedDim
) -> Dim:
    """Return the dim `function(operands)`. Calls with an equal `key` share one atom."""
    operands = tuple(operands)
    depths = [atom.depth for operand in operands for atom in get_atoms(operand) if isinstance(atom, DerivedDim)]
    size_hint = function([evaluate_dim(operand) for operand in operands])
    derived = atom_class(operands, function, size_hint, depth=max(depths, default=0) + 1)
    return create_atom(_interned_dims.setdefault(key, derived))


def create_symbolic_dim(size_hint: Dim = _DEFAULT_SIZE_HINT) -> Dim:
    """Return a new unknown dim, which the cost model assumes to be about `size_hint`."""
    return create_atom(SymbolicDim(evaluate_dim(size_hint)))


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def floor_divide(dim: Dim, divisor: int) -> Dim:
    constant_term = get_terms(dim).get(CONSTANT_MONOMIAL, 0)
    constant_quotient, constant_remainder = divmod(constant_term, divisor)
    symbolic_terms = dim - constant_term
    quotient = divide_exactly(symbolic_terms, divisor)
    if not is_integral(quotient):
        dividend = symbolic_terms + constant_remainder
        quotient = _derive_dim(key=(dividend, divisor), operands=[dividend], function=lambda sizes: sizes[0] // divisor)
    return quotient + int(constant_quotient)


def truncate_divide(dim: Dim, divisor: int) -> Dim:
    """Divide and round towards zero, which differs from floor division if `dim` can be negative."""
    if is_static(dim):
        return dim // divisor if dim >= 0 else -(-dim // divisor)
    if is_integral(divide_exactly(dim, divisor)) or has_only_positive_coefficients(dim):
        return floor_divide(dim, divisor)
    return _derive_dim(key=(dim, divisor, "truncate"), operands=[dim], function=lambda sizes: int(sizes[0] / divisor))


def has_only_positive_coefficients(dim: Dim) -> bool:
    """Raises ValueError if `dim` has no terms, that is, if it is 0 or None."""
    return min(get_terms(dim).values()) > 0


def as_factor(expression: Expression) -> Expression:
    """Return `expression` as a single term, by wrapping it in a SumFactor if it has several."""
    return create_atom(SumFactor(expression)) if len(get_terms(expression)) > 1 else expression


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    output_shape = []
    for axis in range(-rank, 0):
        dims = dict.fromkeys(shape[axis] for shape in shapes if -axis <= len(shape) and shape[axis] != 1)
        output_shape.append(_broadcast_dims(dims))
    return tuple(output_shape)


def get_broadcast_operands(dim: Dim) -> tuple[Dim, ...]:
    """Return the dims that were broadcast to give `dim`, or only `dim` if it is no broadcast."""
    atom = next(iter(get_atoms(dim)), None)
    return atom.operands if isinstance(atom, BroadcastDim) and dim == create_atom(atom) else (dim,)


def _broadcast_dims(dims: Collection[Dim]) -> Dim:
    """Return the dim that `dims` broadcast to. `dims` must not contain 1."""
    if len(dims) <= 1:
        return next(iter(dims), 1)
    if static_dims := [dim for dim in dims if is_static(dim)]:
        return static_dims[0]
    operands = dict.fromkeys(operand for dim in dims for operand in get_broadcast_operands(dim))
    return _derive_dim(
        key=frozenset(operands),
        operands=operands,
        function=lambda sizes: max(sizes) if all(sizes) else 0,
        atom_class=BroadcastDim,
    )


# The shape formulas in `ortnorm.planning` and `ortnorm.schemas` accept symbolic dims but may not import the optimizer,
# so they call these operations as methods. `polynomial` cannot define them without a circular import.
Polynomial.__floordiv__ = floor_divide
Polynomial.truncate_divide = staticmethod(truncate_divide)
Polynomial.broadcast_dims = staticmethod(_broadcast_dims)


def _is_expandable(atom: Any) -> bool:
    """Return whether the value of `atom` can be computed from its operands."""
    return isinstance(atom, DerivedDim) and atom.depth <= _MAX_EXPANSION_DEPTH


def get_free_atoms(dim: Dim, assignment: Mapping[Any, int]) -> list[Any]:
    """Return the atoms of `dim` whose values `assignment` does not determine."""

    @cache
    def is_determined(atom: Any) -> bool:
        if atom in assignment:
            return True
        if not _is_expandable(atom):
            return False
        return all(is_determined(inner_atom) for operand in atom.operands for inner_atom in get_atoms(operand))

    return [atom for atom in get_atoms(dim) if not is_determined(atom)]


def evaluate_dim(dim: Dim, assignment: Mapping[Any, int] | None = None) -> float:
    """Return the value of `dim`. Atoms take their values from `assignment`, and free atoms take their size hints."""
    atom_values: dict[Any, float] = dict(assignment or {})

    def evaluate_atom(atom: Any) -> float:
        if isinstance(atom, SumFactor):
            return substitute_atoms(atom.expression, evaluate_atom)
        if assignment and atom not in atom_values and _is_expandable(atom):
            atom_values[atom] = atom.function([substitute_atoms(operand, evaluate_atom) for operand in atom.operands])
        return atom_values.get(atom, atom.size_hint)

    return substitute_atoms(dim, evaluate_atom)


def get_shape_hint(shape: Shape) -> tuple[int, ...]:
    """Return `shape` with each symbolic dim replaced by its size hint. Every dim of the result is at least 1."""
    return tuple(max(1, dim if is_static(dim) else round(evaluate_dim(dim))) for dim in shape)


def estimate_element_count(shape: Shape) -> int:
    return math.prod(get_shape_hint(shape))
