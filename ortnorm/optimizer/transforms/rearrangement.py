"""Emits the Reshapes and Transposes that convert between layouts, and a norm's parameters in any layout."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, create_symbolic_dim, is_static
from ortnorm.optimizer.analysis.polynomial import (
    Expression,
    collect_coefficients,
    create_atom,
    divide_exactly,
    get_atoms,
    get_terms,
)
from ortnorm.optimizer.matchers.axes import (
    Axis,
    Factor,
    Layout,
    flatten_layout,
    get_axis_size,
    get_layout_shape,
    resolve_layout,
)
from ortnorm.optimizer.matchers.moments import Parameter
from ortnorm.optimizer.matchers.norms import LayoutValue, evaluate_constant, get_varying_factors
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.report import MatchFailure
from ortnorm.schemas.schema import MAX_RANK

type _ValueOrArray = ir.Value | np.ndarray

_ALLOWZERO_OPSET = 14
"""From this opset on, Reshape has the attribute `allowzero`."""


class LayoutBuilder:
    """Adds nodes to `replacement`. It computes symbolic dims from the shape of `x`, and parameters in its dtype."""

    def __init__(self, replacement: ReplacementSubgraph, x: ir.Value) -> None:
        self._replacement = replacement
        self._analysis = replacement.analysis
        self._x = x
        dtype = self._analysis[x].dtype
        assert dtype is not None
        self._dtype = dtype

    @functools.cached_property
    def _x_shape(self) -> ir.Value:
        return self._replacement.add_op("Shape", self._x)

    def _reduce_operands(self, op_type: str, operands: Sequence[_ValueOrArray]) -> _ValueOrArray:
        """Combine `operands` from left to right with the binary op `op_type`."""
        return functools.reduce(functools.partial(self._replacement.add_op, op_type), operands)

    def _emit_dim(self, dim: Dim) -> _ValueOrArray:
        """Return `dim` as a vector of length 1. It must be a constant times a product of dims of `x`."""
        multiplicands: list[_ValueOrArray] = []
        for axis, x_dim in enumerate(self._analysis.get_shape(self._x)):
            if not is_static(x_dim) and (quotient := divide_exactly(dim, x_dim)) is not None:
                dim = quotient
                multiplicands.append(self._replacement.add_op("Gather", self._x_shape, np.array([axis])))
        if not is_static(dim):
            raise MatchFailure("a size that it needs cannot be worked out from the input")
        if dim != 1 or not multiplicands:
            multiplicands.append(np.array([dim]))
        return self._reduce_operands("Mul", multiplicands)

    def _emit_zero_mask(self, dims: _ValueOrArray) -> ir.Value:
        """Return an int64 vector that is 1 where `dims` is 0, and 0 elsewhere."""
        is_zero = self._replacement.add_op("Equal", dims, np.array(0))
        return self._replacement.add_op("Cast", is_zero, to=ir.DataType.INT64)

    def reshape_value(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Return `value` reshaped to `shape`, in a way that also holds if it is empty at run time."""
        old_shape = self._analysis.get_shape(value)
        if old_shape == shape:
            return value
        symbolic_axes = [axis for axis, dim in enumerate(shape) if not is_static(dim)]
        changed_axes = [axis for axis in symbolic_axes if axis >= len(old_shape) or old_shape[axis] != shape[axis]]
        # Reshape infers a dim of -1 and copies a dim of 0. Using both would be ambiguous for an empty tensor.
        if len(symbolic_axes) == 1 or not changed_axes:
            placeholder = -1 if len(symbolic_axes) == 1 else 0
            constant_dims = [dim if is_static(dim) else placeholder for dim in shape]
            return self._replacement.add_op("Reshape", value, np.array(constant_dims, np.int64))

        dims = self._replacement.add_op("Concat", *map(self._emit_dim, shape), axis=0)
        if not any(self._analysis.may_be_empty(shape[axis]) for axis in changed_axes):
            return self._replacement.add_op("Reshape", value, dims)
        # A computed dim of 0 must not copy the input's dim. Without `allowzero`, replace it with -1.
        if self._analysis.opset >= _ALLOWZERO_OPSET:
            return self._replacement.add_op("Reshape", value, dims, allowzero=1)
        nonzero_dims = self._replacement.add_op("Sub", dims, self._emit_zero_mask(dims))
        result = self._replacement.add_op("Reshape", value, nonzero_dims)
        self._analysis[result].shape = shape
        return result

    def flatten_spatial_axes(self, value: ir.Value, layout: Layout) -> ir.Value:
        """Reshape `value` to [batch, channels, spatial]. A spatial size of 0 becomes 1, with a batch size of 0."""
        channel_count = get_axis_size(layout[1])
        spatial_size = self._emit_dim(get_axis_size(flatten_layout(layout[2:])))
        nonzero_spatial_size = self._replacement.add_op("Add", spatial_size, self._emit_zero_mask(spatial_size))
        dims = self._replacement.add_op("Concat", np.array([-1, channel_count]), nonzero_spatial_size, axis=0)
        result = self._replacement.add_op("Reshape", value, dims)
        self._analysis[result].shape = (create_symbolic_dim(), channel_count, create_symbolic_dim())
        return result

    def convert_layout(self, source: LayoutValue, layout: Layout) -> ir.Value:
        """Return the value of `source` in `layout`, with at most one Transpose."""
        value = source.value
        source_layout = resolve_layout(source.layout)
        target_layout = resolve_layout(layout)
        target_order = flatten_layout(target_layout)
        if flatten_layout(source_layout) != target_order:
            # Prefer to transpose the source's or the target's own axes, which can cancel with an adjacent Transpose.
            permutation = _find_permutation(source_layout, target_order)
            if permutation is None:
                source_layout = _regroup_for_transpose(source_layout, target_layout)
                value = self.reshape_value(value, get_layout_shape(source_layout))
                permutation = _find_permutation(source_layout, target_order)
            else:
                permutation = _find_exact_permutation(source_layout, target_layout) or permutation
            value = self._replacement.add_op("Transpose", value, perm=permutation)
        return self.reshape_value(value, get_layout_shape(layout))

    def _evaluate_constant(self, expression: Expression, layout: Layout) -> np.ndarray:
        """Return the constant `expression` as an array that broadcasts against a tensor of `layout`."""
        factors = flatten_layout(layout)
        array = evaluate_constant(expression, factors)
        assert array is not None
        with np.errstate(all="ignore"):
            if not np.isfinite(array.astype(self._dtype.numpy())).all():
                raise MatchFailure("its scale or shift is not finite")
        # If the constant varies over only part of an axis, repeat it over the other factors of that axis.
        varying_factors = get_varying_factors(expression)
        repeated_factors = set(flatten_layout(_restrict_layout(layout, varying_factors))) - varying_factors
        factor_sizes = {
            factor: factor.size if factor in repeated_factors else size
            for factor, size in zip(factors, array.shape, strict=True)
        }
        if not is_static(*factor_sizes.values()):
            raise MatchFailure("a parameter varies over part of an axis of unknown size")
        shape = [math.prod(factor_sizes[factor] for factor in axis) for axis in layout]
        return np.broadcast_to(array, list(factor_sizes.values())).reshape(shape).astype(self._dtype.numpy())

    def _cast_to_input_dtype(self, value: ir.Value) -> ir.Value:
        dtype = self._analysis[value].dtype
        if dtype == self._dtype:
            return value
        if dtype != ir.DataType.FLOAT16 or self._dtype != ir.DataType.FLOAT:
            raise MatchFailure("its parameters have another type than its input")
        return self._replacement.add_op("Cast", value, to=self._dtype)

    def _emit_dynamic_parameter(self, parameter: Parameter, layout: Layout) -> ir.Value:
        """Return the non-constant `parameter` as a value that broadcasts against a tensor of `layout`."""
        source = LayoutValue(self._cast_to_input_dtype(parameter.value), parameter.layout)
        parameter_factors = set(flatten_layout(parameter.layout))
        target_layout = _restrict_layout(layout, parameter_factors)
        target_factors = flatten_layout(target_layout)
        if parameter_factors != set(target_factors):
            # Give each factor an axis of its own, and tile the parameter along the factors that it lacks.
            split_layout = tuple((factor,) for factor in target_factors)
            value = self.convert_layout(source, _restrict_layout(split_layout, parameter_factors))
            counts = [self._emit_dim(1 if factor in parameter_factors else factor.size) for factor in target_factors]
            repeats = self._replacement.add_op("Concat", *counts, axis=0)
            source = LayoutValue(self._replacement.add_op("Tile", value, repeats), split_layout)
        return self.convert_layout(source, target_layout)

    def emit_expression(self, expression: Expression, layout: Layout) -> _ValueOrArray:
        """Return `expression`, a polynomial in Parameters, as an operand that broadcasts against `layout`."""
        layout = resolve_layout(layout)
        coefficients = collect_coefficients(expression, lambda parameter: parameter.array is None) or {1: 0}
        summands = []
        for dynamic_term, coefficient in coefficients.items():
            [monomial] = get_terms(dynamic_term)
            multiplicands: list[_ValueOrArray] = []
            if coefficient != 1 or not monomial:
                multiplicands.append(self._evaluate_constant(coefficient, layout))
            for parameter, exponent in sorted(monomial, key=lambda item: item[0].value.name):
                value = self._emit_dynamic_parameter(parameter, layout)
                if exponent != 1:
                    value = self._replacement.add_op("Pow", value, np.array(exponent, self._dtype.numpy()))
                multiplicands.append(value)
            summands.append(self._reduce_operands("Mul", multiplicands))
        return self._reduce_operands("Add", summands)

    def emit_parameter(self, expression: Expression, batch_axis: Axis, channel_axis: Axis) -> _ValueOrArray:
        """Return `expression` as the gamma or beta of a custom op. Any shape is valid if the batch axis is first."""
        varying_factors = get_varying_factors(expression)
        is_per_sample = bool(varying_factors & set(batch_axis))
        layout = (batch_axis, channel_axis) if is_per_sample else (channel_axis,)
        for parameter in get_atoms(expression):
            if expression == create_atom(parameter) and _is_usable_without_reshape(parameter, layout):
                return self._cast_to_input_dtype(parameter.value)
        result = self.emit_expression(expression, layout)
        if is_per_sample and channel_axis and not varying_factors & set(channel_axis):
            channel_count = self._emit_dim(get_axis_size(channel_axis))
            repeats = self._replacement.add_op("Concat", np.array([1]), channel_count, axis=0)
            return self._replacement.add_op("Tile", result, repeats)
        return result

    def apply_affine(self, source: LayoutValue, gamma: Expression, beta: Expression) -> ir.Value:
        """Return `source * gamma + beta`, computed by standard ops."""
        value = source.value
        if gamma != 1:
            value = self._replacement.add_op("Mul", value, self.emit_expression(gamma, source.layout))
        if beta != 0:
            value = self._replacement.add_op("Add", value, self.emit_expression(beta, source.layout))
        return value


def _is_usable_without_reshape(parameter: Parameter, layout: Layout) -> bool:
    """Return whether a custom op can read the non-constant `parameter` as `layout`: [channels] or [batch, channels]."""
    if parameter.array is not None or len(parameter.layout) > MAX_RANK:
        return False
    if flatten_layout(parameter.layout) != flatten_layout(layout):
        return False
    return len(layout) == 1 or resolve_layout(parameter.layout)[0] == layout[0]


def _restrict_layout(layout: Layout, factors: set[Factor]) -> Layout:
    """Return `layout` with size 1 for each axis that contains none of `factors`."""
    return tuple(axis if factors & set(axis) else () for axis in layout)


def _find_permutation(layout: Layout, factor_order: Axis) -> list[int] | None:
    """Return the axis permutation that puts the factors of `layout` in `factor_order`. Axes of size 1 do not move."""
    movable_indices = [index for index, axis in enumerate(layout) if axis]
    sorted_indices = iter(sorted(movable_indices, key=lambda index: factor_order.index(layout[index][0])))
    permutation = [next(sorted_indices) if axis else index for index, axis in enumerate(layout)]
    return permutation if flatten_layout(layout[index] for index in permutation) == factor_order else None


def _find_exact_permutation(source: Layout, target: Layout) -> list[int] | None:
    """Return the axis permutation that turns `source` into `target` with no Reshape, by moving axes of size 1 too."""
    unused_indices = list(range(len(source)))
    permutation = []
    for axis in target:
        index = next((index for index in unused_indices if source[index] == axis), None)
        if index is None:
            return None
        unused_indices.remove(index)
        permutation.append(index)
    return None if unused_indices else permutation


def _regroup_for_transpose(source: Layout, target: Layout) -> Layout:
    """Return a reshape of `source` that one Transpose can put in the factor order of `target`."""
    source_order = flatten_layout(source)
    if (permutation := _find_permutation(target, source_order)) is not None:
        return tuple(target[index] for index in permutation)
    # Form one axis from each run of factors that is contiguous in both layouts.
    target_order = flatten_layout(target)
    axes: list[Axis] = []
    for factor in source_order:
        if axes and target_order.index(factor) == target_order.index(axes[-1][-1]) + 1:
            axes[-1] += (factor,)
        else:
            axes.append((factor,))
    return tuple(axes)
