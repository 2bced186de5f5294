"""Tracks the axes of a tensor through Reshapes, Transposes and broadcasts.

An axis is a sequence of *factors*, like the digits of a mixed-radix index. A Reshape regroups the factors, and splits
one where necessary. A `Layout` lists the factors of each axis; an axis of size 1 has no factors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, is_static
from ortnorm.optimizer.analysis.nodes import get_op_type, get_permutation
from ortnorm.optimizer.analysis.polynomial import divide_exactly, is_integral
from ortnorm.report import MatchFailure

_MISALIGNED_BROADCAST_REASON = "the statistics are broadcast along other axes than those that they were taken over"


@dataclass(eq=False)
class Factor:
    size: Dim
    is_unbound: bool = False
    """Whether the factor belongs to a parameter that has not been broadcast against the data yet."""
    children: tuple[Factor, ...] = ()
    """The factors that this factor was split into, or was unified with."""


Axis = tuple[Factor, ...]
Layout = tuple[Axis, ...]


def get_leaf_factors(factors: Iterable[Factor]) -> Axis:
    """Return `factors`, with each factor that has children recursively replaced by them."""
    leaves: list[Factor] = []
    for factor in factors:
        if factor.children:
            leaves.extend(get_leaf_factors(factor.children))
        else:
            leaves.append(factor)
    return tuple(leaves)


def resolve_layout(layout: Layout) -> Layout:
    """Return `layout` in terms of leaf factors."""
    return tuple(map(get_leaf_factors, layout))


def flatten_layout(layout: Iterable[Axis]) -> Axis:
    """Return the leaf factors of `layout` in memory order."""
    return get_leaf_factors(factor for axis in layout for factor in axis)


def get_axis_size(axis: Iterable[Factor]) -> Dim:
    return math.prod(factor.size for factor in axis)


def get_layout_shape(layout: Layout) -> Shape:
    return tuple(map(get_axis_size, layout))


def create_layout(shape: Shape, is_unbound: bool = False) -> Layout:
    """Return a layout with one new factor for each dim of `shape` that is not 1."""
    return tuple(() if dim == 1 else (Factor(dim, is_unbound),) for dim in shape)


def reshape_layout(layout: Layout, shape: Shape) -> Layout:
    """Regroup the factors of `layout` into axes of `shape`. A factor that spans two axes is split in place."""
    pending = list(flatten_layout(layout))
    output_axes = []
    for dim in shape:
        axis: list[Factor] = []
        remaining_dim = dim
        while remaining_dim != 1 and pending:
            factor = pending.pop(0)
            quotient = divide_exactly(remaining_dim, factor.size)
            if quotient is not None and is_integral(quotient):
                axis.append(factor)
                remaining_dim = quotient
            elif is_static(remaining_dim, factor.size) and remaining_dim > 1 and factor.size % remaining_dim == 0:
                outer = Factor(remaining_dim, factor.is_unbound)
                inner = Factor(factor.size // remaining_dim, factor.is_unbound)
                factor.children = (outer, inner)
                pending = [outer, inner, *pending]
            else:
                break
        output_axes.append(tuple(axis))
    output_layout = tuple(output_axes)
    if get_layout_shape(output_layout) != shape or pending:
        raise MatchFailure("a Reshape mixes the axes in a way that cannot be followed")
    return output_layout


def propagate_layout(layout: Layout, node: ir.Node, output_shape: Shape) -> Layout:
    """Return the output layout of `node`, a Transpose or any reshaping op whose input has `layout`."""
    if get_op_type(node) == "Transpose":
        return tuple(layout[axis] for axis in get_permutation(node, len(layout)))
    return reshape_layout(layout, output_shape)


def _unify_axes(first: Axis, second: Axis) -> Axis:
    """Return the axis that `first` and `second` broadcast to. An unbound factor is bound to the other axis."""
    if not first or not second or first == second:
        return first or second
    if get_axis_size(first) != get_axis_size(second):
        raise MatchFailure("two operands have sizes that cannot be shown to be equal")
    for axis, other_axis in (first, second), (second, first):
        if len(axis) == 1 and axis[0].is_unbound:
            axis[0].children = other_axis
            return other_axis
    if len(first) > 1 and [factor.size for factor in first] == [factor.size for factor in second]:
        return flatten_layout(_unify_axes((left,), (right,)) for left, right in zip(first, second, strict=True))
    raise MatchFailure(_MISALIGNED_BROADCAST_REASON)


def broadcast_layouts(layouts: Sequence[Layout]) -> Layout:
    rank = max(map(len, layouts))
    output_axes: list[Axis] = [()] * rank
    for layout in layouts:
        for index, axis in enumerate(layout, start=rank - len(layout)):
            output_axes[index] = _unify_axes(get_leaf_factors(output_axes[index]), get_leaf_factors(axis))
    factors = flatten_layout(output_axes)
    if len(set(factors)) < len(factors):
        raise MatchFailure(_MISALIGNED_BROADCAST_REASON)
    return tuple(output_axes)
