"""Polynomials over arbitrary hashable atoms, with real exponents. A constant polynomial is a plain number."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

type Monomial = frozenset[tuple[Any, float]]
"""A product of atoms, as (atom, exponent) pairs."""
type Expression = Any
"""A number or a Polynomial."""

CONSTANT_MONOMIAL: Monomial = frozenset()
_RELATIVE_TOLERANCE = 1e-14
_MAX_TERM_COUNT = 64


class TooManyTermsError(ArithmeticError):
    """A result has more than _MAX_TERM_COUNT terms."""


class Polynomial:
    __slots__ = ("_hash", "terms")

    # These operations apply only to polynomials that are tensor dims. The `dims` module defines and assigns them.
    __floordiv__: ClassVar[Callable[..., Expression]]
    truncate_divide: ClassVar[Callable[..., Expression]]
    broadcast_dims: ClassVar[Callable[..., Expression]]

    def __init__(self, terms: dict[Monomial, float]) -> None:
        """`terms` maps each monomial to its coefficient."""
        self.terms = terms
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Expression) -> Expression:
        return _sum_terms([*self.terms.items(), *get_terms(other).items()])

    def __mul__(self, other: Expression) -> Expression:
        return _sum_terms(
            (_multiply_monomials(left_monomial, right_monomial), left_coefficient * right_coefficient)
            for left_monomial, left_coefficient in self.terms.items()
            for right_monomial, right_coefficient in get_terms(other).items()
        )

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Expression) -> Expression:
        return self + -other

    def __rsub__(self, other: Expression) -> Expression:
        return -self + other

    def __pow__(self, exponent: float) -> Expression:
        """A single term accepts any `exponent`. A sum of terms accepts only 0, 1, 2 and 3."""
        if len(self.terms) > 1:
            return math.prod([self] * int(exponent)) if exponent in (0, 1, 2, 3) else NotImplemented
        [(monomial, coefficient)] = self.terms.items()
        return _sum_terms([(_raise_monomial(monomial, exponent), coefficient**exponent)])

    __radd__ = __add__
    __rmul__ = __mul__


def create_atom(atom: Hashable) -> Expression:
    """Return the polynomial that consists of `atom` alone."""
    return Polynomial({frozenset([(atom, 1)]): 1})


def get_terms(expression: Expression) -> dict[Monomial, float]:
    if isinstance(expression, Polynomial):
        return expression.terms
    return {CONSTANT_MONOMIAL: expression} if expression else {}


def get_atoms(expression: Expression) -> set[Any]:
    return {atom for monomial in get_terms(expression) for atom, _ in monomial}


def _sum_terms(terms: Iterable[tuple[Monomial, float]]) -> Expression:
    """Combine the like terms in `terms`, and drop those that cancel to within rounding error."""
    coefficients: dict[Monomial, float] = {}
    for monomial, coefficient in terms:
        total = coefficients.get(monomial, 0) + coefficient
        if abs(total) <= _RELATIVE_TOLERANCE * abs(coefficient) < math.inf:
            coefficients.pop(monomial, None)
        elif abs(abs(total) - 1) <= _RELATIVE_TOLERANCE:
            coefficients[monomial] = round(total)  # n * (1 / n) must be exactly 1.
        else:
            coefficients[monomial] = total
    if len(coefficients) > _MAX_TERM_COUNT:
        raise TooManyTermsError
    if coefficients.keys() <= {CONSTANT_MONOMIAL}:
        return coefficients.get(CONSTANT_MONOMIAL, 0)
    return Polynomial(coefficients)


def is_cancellation(left: Expression, right: Expression) -> bool:
    """Return whether `left + right` is zero to within rounding error."""
    return bool(_sum_terms([*get_terms(left).items(), *get_terms(right).items()]) == 0)


def _multiply_monomials(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power != 0)


def _raise_monomial(monomial: Monomial, exponent: float) -> Monomial:
    if not exponent:
        return CONSTANT_MONOMIAL
    return frozenset((atom, power * exponent) for atom, power in monomial)


def substitute_atoms(expression: Expression, get_replacement: Callable[[Any], Any]) -> Any:
    """Replace each atom with `get_replacement(atom)`, which may be a number, an array or an expression."""
    return sum(
        math.prod((get_replacement(atom) ** power for atom, power in monomial), start=coefficient)
        for monomial, coefficient in get_terms(expression).items()
    )


def collect_coefficients(expression: Expression, is_variable: Callable[[Any], bool]) -> dict[Expression, Expression]:
    """Map each product of atoms that satisfy `is_variable` to its coefficient, an expression in the other atoms."""
    groups: dict[Monomial, list[tuple[Monomial, float]]] = {}
    for monomial, coefficient in get_terms(expression).items():
        variables = frozenset((atom, power) for atom, power in monomial if is_variable(atom))
        groups.setdefault(variables, []).append((monomial - variables, coefficient))
    return {_sum_terms([(variables, 1)]): _sum_terms(terms) for variables, terms in groups.items()}


def divide_exactly(dividend: Expression, divisor: Expression) -> Expression:
    """Return the quotient, which may have fractional coefficients, or None if long division leaves a remainder."""
    if divisor == 0:
        return None
    atom_order = list(get_atoms(dividend) | get_atoms(divisor))

    def get_powers(monomial: Monomial) -> list[float]:
        powers = dict(monomial)
        return [powers.get(atom, 0) for atom in atom_order]

    def get_leading_term(expression: Expression) -> tuple[Monomial, float]:
        return max(get_terms(expression).items(), key=lambda term: get_powers(term[0]))

    divisor_monomial, divisor_coefficient = get_leading_term(divisor)
    quotient = 0
    remainder = dividend
    for _ in range(_MAX_TERM_COUNT):
        if remainder == 0:
            return quotient
        monomial, coefficient = get_leading_term(remainder)
        if any(dict(monomial).get(atom, 0) < power for atom, power in divisor_monomial):
            return None
        term_monomial = _multiply_monomials(monomial, _raise_monomial(divisor_monomial, -1))
        ratio = coefficient / divisor_coefficient
        term = _sum_terms([(term_monomial, int(ratio) if ratio.is_integer() else ratio)])
        quotient = quotient + term
        remainder = remainder - term * divisor
    return None


def is_integral(expression: Expression) -> bool:
    """Return whether `expression` has only integer coefficients and positive exponents."""
    return all(
        coefficient == int(coefficient) and all(power > 0 for _, power in monomial)
        for monomial, coefficient in get_terms(expression).items()
    )
