"""The algebra of a norm: polynomials in x, in its means, in the divisor built from those means, and in parameters.

With m = E[x], every decomposition of the variance evaluates to E[x²] - m², and every decomposition of a norm to
gamma · (x - m) / √Divisor + beta.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, SumFactor, as_factor, is_static
from ortnorm.optimizer.analysis.polynomial import (
    Expression,
    Polynomial,
    collect_coefficients,
    create_atom,
    divide_exactly,
    get_atoms,
    get_terms,
    is_cancellation,
    substitute_atoms,
)
from ortnorm.optimizer.matchers.axes import (
    Axis,
    Factor,
    Layout,
    create_layout,
    flatten_layout,
    get_axis_size,
    get_leaf_factors,
)
from ortnorm.report import MatchFailure


class _Input:
    """The atom for x, the tensor that is normalized."""


_INPUT = _Input()
X = create_atom(_INPUT)


@dataclass(frozen=True, eq=False)
class FactorSet:
    """An interned set of factors. It is compared by identity, which stays valid when a factor is split later."""

    factors: Axis

    def get_leaves(self) -> frozenset[Factor]:
        return frozenset(get_leaf_factors(self.factors))


@dataclass(frozen=True)
class Mean:
    """The atom E[x ** power]."""

    power: int
    reduced_factors: FactorSet


@dataclass(frozen=True)
class Divisor:
    """The atom max(√(variance + epsilon) + epsilon_outside, min_deviation)².

    The variance is the sum of squares divided by n - `correction`.
    """

    reduced_factors: FactorSet
    centered: bool
    correction: int = 0
    epsilon: float = 0
    epsilon_outside: float = 0.0
    min_deviation: float = 0.0
    flat_is_zero: bool = False
    """Whether a divisor of 0 is replaced by infinity, so that the quotient is 0."""

    @property
    def is_clamped(self) -> bool:
        return self.min_deviation > 0 or self.flat_is_zero


@dataclass(frozen=True)
class MeanRoot:
    """The atom E[√divisor], a mean over other factors than those that `divisor` reduces."""

    divisor: Divisor
    reduced_factors: FactorSet


@dataclass(frozen=True)
class Response:
    """The denominator of a global response norm: the mean of √Σx² over other factors, plus `epsilon`."""

    mean: MeanRoot
    epsilon: float


@dataclass(frozen=True)
class Guard:
    """An atom of the test that all reduced values are equal."""

    name: str
    """One of "ReduceMin", "ReduceMax", "all_equal" and "finite_mean"."""
    reduced_factors: FactorSet


@dataclass(frozen=True, eq=False)
class Parameter:
    """An opaque tensor: a constant, or a run-time value that has no expression in x."""

    value: ir.Value
    layout: Layout
    array: np.ndarray | None


def is_statistic(atom: object) -> bool:
    """Return whether `atom` is x or is computed from x."""
    return isinstance(atom, _Input | Mean | Divisor | MeanRoot | Response | Guard)


def contains_x(expression: Expression) -> bool:
    """Return whether x itself, as opposed to a statistic of x, occurs in `expression`."""
    return _INPUT in get_atoms(expression)


def filter_atoms[Atom](expression: Expression, atom_type: type[Atom]) -> list[Atom]:
    return [atom for atom in get_atoms(expression) if isinstance(atom, atom_type)]


def _match_root_mean_square(expression: Expression) -> Divisor | None:
    """Return the divisor E[x²] if `expression` is exactly its square root."""
    for divisor in filter_atoms(expression, Divisor):
        if divisor == Divisor(divisor.reduced_factors, centered=False) and expression == create_atom(divisor) ** 0.5:
            return divisor
    return None


def _expand_divisor(divisor: Divisor) -> Expression:
    """Return variance + epsilon as a polynomial in the means of x."""
    variance = create_atom(Mean(2, divisor.reduced_factors))
    if divisor.centered:
        variance -= create_atom(Mean(1, divisor.reduced_factors)) ** 2
    return variance + divisor.epsilon


def _absorb_epsilon(expression: Expression, divisor: Divisor) -> Expression:
    """Rewrite k · divisor + c or k · √divisor + c as one term, by moving the constant c into the divisor."""
    coefficients = collect_coefficients(expression, is_statistic)
    is_under_root = create_atom(divisor) in coefficients and not (divisor.epsilon_outside or divisor.is_clamped)
    scale = coefficients.pop(create_atom(divisor) ** (1 if is_under_root else 0.5), 0)
    addend = coefficients.pop(1, 0)
    is_affine = not coefficients and not isinstance(scale + addend, Polynomial)
    if not is_affine or scale <= 0 or not 0 <= addend < math.inf or divisor.flat_is_zero:
        raise MatchFailure("what is added to the root is not one constant of at least zero")
    epsilon = addend / scale
    if is_under_root:
        return scale * create_atom(replace(divisor, epsilon=divisor.epsilon + epsilon))
    min_deviation = divisor.min_deviation + epsilon if divisor.min_deviation else 0.0
    shifted = replace(divisor, epsilon_outside=divisor.epsilon_outside + epsilon, min_deviation=min_deviation)
    return scale * create_atom(shifted) ** 0.5


class MomentAlgebra:
    """The factors of one tensor x, and the operations on polynomials in x."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.layout = create_layout(shape)
        self._factor_sets: list[FactorSet] = []

    def intern_factors(self, factors: frozenset[Factor]) -> FactorSet:
        for factor_set in self._factor_sets:
            if factor_set.get_leaves() == factors:
                return factor_set
        factor_set = FactorSet(tuple(factors))
        self._factor_sets.append(factor_set)
        return factor_set

    def is_full_layout(self, layout: Layout) -> bool:
        """Return whether `layout` has exactly the factors of x, in any order."""
        return set(flatten_layout(layout)) == set(flatten_layout(self.layout))

    def describe_axis_mismatch(self, mean_factors: FactorSet, variance_factors: FactorSet) -> str:
        mean_axes = self._format_axes(mean_factors)
        variance_axes = self._format_axes(variance_factors)
        return f"mean over axes {mean_axes} but variance over {variance_axes}"

    def _format_axes(self, factor_set: FactorSet) -> str:
        factors = factor_set.get_leaves()
        return ",".join(str(index) for index, axis in enumerate(self.layout) if set(get_leaf_factors(axis)) & factors)

    def factorize_count(self, count: Expression) -> Expression:
        """Rewrite `count`, an expression in dims, as a product, so that counts cancel however they were computed."""
        product = 1
        for dim in self.shape:
            if len(get_terms(dim)) > 1 and (quotient := divide_exactly(count, dim)) is not None:
                product *= as_factor(dim)
                count = quotient
        if len(get_terms(count)) > 1:
            return product * as_factor(count)
        return product * substitute_atoms(count, self._factorize_atom)

    def _factorize_atom(self, atom: object) -> Expression:
        return self.factorize_count(atom.expression) if isinstance(atom, SumFactor) else create_atom(atom)

    def get_element_count(self, factor_set: FactorSet) -> Expression:
        """Return the product of the sizes in `factor_set`, in factorized form."""
        return self.factorize_count(get_axis_size(factor_set.get_leaves()))

    def _get_varying_factors(self, atom: object) -> frozenset[Factor]:
        if isinstance(atom, Parameter):
            return frozenset(flatten_layout(atom.layout))
        if not is_statistic(atom):
            return frozenset()
        all_factors = frozenset(flatten_layout(self.layout))
        if isinstance(atom, Mean):
            return all_factors - atom.reduced_factors.get_leaves()
        if isinstance(atom, Divisor):
            return all_factors - atom.reduced_factors.get_leaves()
        return all_factors

    def compute_mean(self, expression: Expression, factors: frozenset[Factor]) -> Expression:
        """Return the mean of `expression` over `factors`. Atoms that are constant over `factors` are factored out."""
        if any(factor.is_unbound for factor in factors):
            raise MatchFailure("a mean runs over an axis that the data does not have")
        reduced_factors = self.intern_factors(factors)
        coefficients = collect_coefficients(expression, lambda atom: bool(self._get_varying_factors(atom) & factors))
        mean = 0
        for monomial, coefficient in coefficients.items():
            if monomial == 1:
                mean += coefficient
            else:
                mean += coefficient * create_atom(self._create_mean_atom(monomial, reduced_factors))
        return mean

    def _create_mean_atom(self, monomial: Expression, reduced_factors: FactorSet) -> Mean | MeanRoot:
        if monomial == X:
            return Mean(1, reduced_factors)
        if monomial == X * X:
            return Mean(2, reduced_factors)
        if divisor := _match_root_mean_square(monomial):
            return MeanRoot(divisor, reduced_factors)
        if means := filter_atoms(monomial, Mean):
            inner_mean = means[0]
            if monomial != create_atom(inner_mean):
                raise MatchFailure(self.describe_axis_mismatch(inner_mean.reduced_factors, reduced_factors))
            all_reduced_factors = inner_mean.reduced_factors.get_leaves() | reduced_factors.get_leaves()
            return Mean(inner_mean.power, self.intern_factors(all_reduced_factors))
        if filter_atoms(monomial, Parameter):
            raise MatchFailure("the values are weighted or shifted before their statistics are taken")
        raise MatchFailure("a mean is taken of something other than the values or their squares")

    def match_variance(self, expression: Expression) -> tuple[Expression, Divisor]:
        """Return the scale k > 0 and the divisor for which `expression` equals k · divisor."""
        coefficients = collect_coefficients(expression, is_statistic)
        epsilon = coefficients.pop(1, 0)
        means = filter_atoms(expression, Mean)
        mean_square = next((mean for mean in means if mean.power == 2), None)
        if mean_square is None:
            raise MatchFailure("there is no variance under the root")
        reduced_factors = mean_square.reduced_factors
        for mean in means:
            if mean.reduced_factors is not reduced_factors:
                raise MatchFailure(self.describe_axis_mismatch(mean.reduced_factors, reduced_factors))

        scale = coefficients.pop(create_atom(mean_square), 0)
        squared_mean_scale = coefficients.pop(create_atom(Mean(1, reduced_factors)) ** 2, 0)
        is_centered = squared_mean_scale != 0
        if coefficients or (is_centered and not is_cancellation(squared_mean_scale, scale)):
            raise MatchFailure("what is under the root is not a variance")
        if isinstance(epsilon, Polynomial) or not 0 <= epsilon < math.inf:
            raise MatchFailure("epsilon is not one constant of at least zero")
        if isinstance(scale, Polynomial) and not epsilon and scale == self.get_element_count(reduced_factors):
            return scale, Divisor(reduced_factors, is_centered)  # The sum of squares is not divided by any count.
        scale, correction = self._extract_correction(scale, get_axis_size(reduced_factors.get_leaves()))
        return scale, Divisor(reduced_factors, is_centered, correction=correction, epsilon=epsilon / scale)

    def _extract_correction(self, scale: Expression, count: Dim) -> tuple[float, int]:
        """Return the k > 0 and the correction, 0 or 1, for which `scale` equals k · count / (count - correction)."""
        if is_static(count) and count > 1 and not isinstance(scale, Polynomial):
            if math.isclose(scale, count / (count - 1), rel_tol=2e-7) and scale != 1:
                return 1.0, 1
        elif not is_static(count) and isinstance(scale, Polynomial):
            unbiased_scale = scale * self.factorize_count(count - 1) * self.factorize_count(count) ** -1
            if not isinstance(unbiased_scale, Polynomial) and unbiased_scale > 0:
                return unbiased_scale, 1
        if isinstance(scale, Polynomial) or not 0 < scale < math.inf:
            raise MatchFailure("the sum of squares is divided by something other than n or n - 1")
        return scale, 0

    def apply_lower_bound(self, expression: Expression, lower_bound: float) -> Expression:
        """Return max(`expression`, `lower_bound`) for a variance or a standard deviation, which is never negative.

        Raise MatchFailure or ValueError for any other `expression`.
        """
        # Taking the reciprocal reduces `expression` to one term, coefficient · divisor ** exponent.
        [(monomial, coefficient)] = get_terms(self.compute_power(expression, -1)).items()
        divisor, exponent = next(iter(monomial)) if len(monomial) == 1 else (None, 0)
        if not isinstance(divisor, Divisor) or exponent > 0 or coefficient <= 0 or divisor.flat_is_zero:
            raise MatchFailure("it is no variance or deviation")
        if lower_bound == 0:
            return expression
        min_deviation = max(divisor.min_deviation, (lower_bound * coefficient) ** (-0.5 / exponent))
        return create_atom(replace(divisor, min_deviation=min_deviation)) ** -exponent * (1 / coefficient)

    def _match_response(self, expression: Expression, mean_root: MeanRoot) -> Expression:
        """Rewrite `expression`, which must be linear in `mean_root`, as a multiple of a Response atom."""
        coefficients = collect_coefficients(expression, is_statistic)
        scale = (
            coefficients.pop(create_atom(mean_root), 0)
            * self.get_element_count(mean_root.divisor.reduced_factors) ** -0.5
        )
        epsilon = coefficients.pop(1, 0)
        if coefficients or isinstance(scale + epsilon, Polynomial) or scale <= 0 or not 0 <= epsilon < math.inf:
            raise MatchFailure("a mean of deviations is not just added to a constant")
        return scale * create_atom(Response(mean_root, epsilon / scale))

    def compute_power(self, base: Expression, exponent: float) -> Expression:
        """Return `base` ** `exponent`. A root or a reciprocal first reduces `base` to a single term."""
        if exponent in (1, 2, 3):
            return base**exponent
        if mean_roots := filter_atoms(base, MeanRoot):
            return self._match_response(base, mean_roots[0]) ** exponent
        is_integer_exponent = exponent == int(exponent)
        if len(get_terms(base)) == 1:
            [coefficient] = get_terms(base).values()
            if is_integer_exponent and not any(mean.power == 2 for mean in filter_atoms(base, Mean)):
                return base**exponent
            if coefficient > 0 and all(isinstance(atom, Divisor) for atom in get_atoms(base)):
                return base**exponent
        divisors = filter_atoms(base, Divisor)
        if not divisors:
            scale, divisor = self.match_variance(base)
            return (scale * create_atom(divisor)) ** exponent

        divisor = divisors[0]
        divisor_scale = collect_coefficients(base, is_statistic).get(create_atom(divisor))
        if divisor_scale is not None and divisor == Divisor(
            divisor.reduced_factors, divisor.centered, epsilon=divisor.epsilon
        ):
            # The graph has squared a root, so replace the divisor by its definition and match again.
            expanded_base = base + divisor_scale * (_expand_divisor(divisor) - create_atom(divisor))
            return self.compute_power(expanded_base, exponent)
        return _absorb_epsilon(base, divisor) ** exponent
