"""Finds where the heads of a query, a key, a value or an output lie before or after their Transposes and Reshapes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_permutation
from ortnorm.optimizer.analysis.permutations import invert_permutation
from ortnorm.optimizer.analysis.polynomial import divide_exactly, is_integral
from ortnorm.optimizer.matchers.attention_scores import read_scalar_factor
from ortnorm.optimizer.matchers.axes import (
    Factor,
    Layout,
    create_layout,
    flatten_layout,
    get_axis_size,
    get_leaf_factors,
    reshape_layout,
    resolve_layout,
)
from ortnorm.optimizer.matchers.norms import LayoutValue
from ortnorm.optimizer.matchers.views import is_view, iter_later_views
from ortnorm.report import MatchFailure
from ortnorm.schemas.fused_attention import RANK, HeadLayout, HeadOrder


class Heads(NamedTuple):
    """If `value` has rank 3, its batch and head axes are merged. With rank 2, it has neither."""

    value: ir.Value
    layout: HeadLayout
    merged_count: int = 1
    """The number of heads in the merged axis."""
    scale: float = 1.0
    repeats: int = 1
    order: HeadOrder = HeadOrder.interleave


def split_batch_dim(dim: Dim, head_count: int) -> Dim:
    """Return the batch size of an axis that merges it with `head_count` heads."""
    batch_size = divide_exactly(dim, head_count)
    if batch_size is None or not is_integral(batch_size):
        raise MatchFailure(f"an axis that merges samples and heads is not known to be a multiple of {head_count}")
    return batch_size


def _create_head_axes(analysis: GraphAnalysis, value: ir.Value, head_count: int) -> tuple[Layout, Layout]:
    """Return the four axes of `value`, of which the last two are those of its matrices, and its own layout."""
    shape = analysis.get_shape(value)
    if shape is None or not 2 <= len(shape) <= RANK:
        raise MatchFailure(f"its tensors are not known to have rank 2 to {RANK}")
    if len(shape) == RANK - 1:
        axes = create_layout((split_batch_dim(shape[0], head_count), head_count, *shape[1:]))
        return axes, (axes[0] + axes[1], *axes[2:])
    axes = create_layout((1,) * (RANK - len(shape)) + shape)
    return axes, axes[-len(shape) :]


def _identify_layout(axes: Layout, layout: Layout) -> HeadLayout | None:
    """`axes` are those of the batch, the heads, the sequence and the channels."""
    batch, head, sequence, channel = resolve_layout(axes)
    known_layouts = [
        *((tuple(resolve_layout(axes)[axis] for axis in member.permutation), member) for member in HeadLayout),
        ((batch + head, sequence, channel), HeadLayout.BHSD),
        ((sequence, batch + head, channel), HeadLayout.SBHD),
        ((sequence, channel), None if batch + head else HeadLayout.BHSD),
    ]
    return next((member for known, member in known_layouts if known == resolve_layout(layout)), None)


def _remove_repeats(analysis: GraphAnalysis, node: ir.Node, layout: Layout) -> Layout:
    """Return the input layout of an Expand or a Tile, which lacks the factors that the node repeats it over."""
    input_shape = analysis.get_shape(get_input(node, 0))
    if len(input_shape) != len(layout):
        raise MatchFailure("an Expand adds axes")
    axes = []
    for axis, dim in zip(layout, input_shape, strict=True):
        size = get_axis_size(axis)
        if size != dim and not (is_static(size, dim) and dim):
            raise MatchFailure("an axis is repeated an unknown number of times")
        axes.append(axis if size == dim else reshape_layout((axis,), (size // dim, dim))[1])
    return tuple(axes)


def _iter_earlier_views(
    analysis: GraphAnalysis, view: LayoutValue, has_scale: bool
) -> Iterator[tuple[LayoutValue, float]]:
    """Yield `view` and each of its sources, with the factor by which `view` is larger."""
    scale = 1.0
    with suppress(MatchFailure):
        while True:
            yield view, scale
            node = view.value.producer()
            if node is None or not node.inputs or (shape := analysis.get_shape(source := get_input(node, 0))) is None:
                return
            layout = view.layout
            if has_scale and (scaling := read_scalar_factor(analysis, node)):
                source = scaling[0]
                scale *= scaling[1]
            elif get_op_type(node) == "Transpose":
                layout = tuple(layout[axis] for axis in invert_permutation(get_permutation(node, len(layout))))
            elif is_view(analysis, node):
                layout = reshape_layout(layout, shape)
            elif get_op_type(node) in ("Expand", "Tile"):
                layout = _remove_repeats(analysis, node, resolve_layout(layout))
            else:
                return
            view = LayoutValue(source, layout)


def _describe_heads(axes: Layout, view: LayoutValue, scale: float) -> Heads | None:
    head_factors = get_leaf_factors(axes[1])
    stored: tuple[Factor, ...] = tuple(factor for factor in head_factors if factor in flatten_layout(view.layout))
    repeats = get_axis_size(factor for factor in head_factors if factor not in stored)
    layout = _identify_layout((axes[0], stored, *axes[2:]), view.layout)
    merged_count = get_axis_size(stored) if len(view.layout) == RANK - 1 else 1
    if layout is None or not is_static(repeats, merged_count) or not merged_count:
        return None
    heads = Heads(view.value, layout, merged_count, scale, repeats)
    if head_factors[: len(stored)] == stored:
        return heads
    return heads._replace(order=HeadOrder.tile) if head_factors[-len(stored) :] == stored else None


def _list_candidates(axes: Layout, views: Iterable[tuple[LayoutValue, float]]) -> list[Heads]:
    """A tensor of rank 3 needs a Reshape, so it is left out unless it saves a copy."""
    candidates: list[Heads] = []
    for view, scale in views:
        if heads := _describe_heads(axes, view, scale):
            is_plain_view = candidates and (heads.layout, heads.scale) == (candidates[-1].layout, candidates[-1].scale)
            if len(view.layout) == RANK or not is_plain_view:
                candidates.append(heads)
    return candidates


def list_input_heads(
    analysis: GraphAnalysis, operand: ir.Value, head_count: int, *, is_transposed: bool = False, has_scale: bool = True
) -> list[Heads]:
    """Return the tensors that an op can read in place of a MatMul's `operand`. The last one saves the most nodes.

    `head_count` divides the first axis of an operand of rank 3. If `is_transposed`, its last axis is the sequence.
    """
    axes, layout = _create_head_axes(analysis, operand, head_count)
    if is_transposed:
        axes = axes[0], axes[1], axes[3], axes[2]
    return _list_candidates(axes, _iter_earlier_views(analysis, LayoutValue(operand, layout), has_scale))


def find_output_heads(analysis: GraphAnalysis, output: ir.Value, head_count: int) -> Heads:
    """Return the last view of `output` that an op can write."""
    axes, layout = _create_head_axes(analysis, output, head_count)
    return _list_candidates(axes, ((view, 1.0) for view in iter_later_views(analysis, LayoutValue(output, layout))))[-1]
