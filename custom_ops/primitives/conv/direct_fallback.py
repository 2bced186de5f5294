"""Recomputes, with the direct algorithm, the tile groups of a block whose dynamic range is unsafe."""

from typing import NamedTuple

from custom_ops.dsl.scratchpad import Allocator
from custom_ops.primitives.conv.block import Block, create_block, get_first_output, get_input_origin, get_output_range
from custom_ops.primitives.conv.block_gemm import compute_block
from custom_ops.primitives.conv.dynamic_range import Box, Magnitudes, compute_window_magnitudes, has_safe_dynamic_range
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.scratchpad import ConvScratchpad, bind_conv_scratchpad
from ortnorm.planning.arithmetic import Triple, ceil_div
from ortnorm.planning.conv_plan import ConvPlan
from ortnorm.planning.geometry import ConvDescriptor, compute_input_extent
from ortnorm.planning.partition import TaskRange

_FALLBACK_WIDTH = 16
"""The outputs of a row that are recomputed together."""


class _AxisRanges(NamedTuple):
    """Relative to the block's input."""

    input_start: int
    input_end: int
    first_window: int
    end_window: int


def _count_window_taps(descriptor: ConvDescriptor, axis: int) -> int:
    """Return the number of taps that every output has."""
    if descriptor.is_transposed:
        return max(1, descriptor.kernel_shape[axis] // descriptor.strides[axis])
    return descriptor.kernel_shape[axis]


def _get_axis_ranges(problem: ConvProblem, block: Block, axis: int, first_group: int, end_group: int) -> _AxisRanges:
    descriptor = problem.descriptor
    tiling = block.plan.axes[axis]
    stride = descriptor.strides[axis]
    first_output = get_first_output(tiling, first_group, problem.output.shape[axis])
    last_output = get_first_output(tiling, end_group, problem.output.shape[axis]) - 1
    if descriptor.is_transposed:
        tap_count = _count_window_taps(descriptor, axis)
        position, phase = divmod(last_output + descriptor.crop[axis], stride)
        last_window = position + 1 - tap_count
        if phase + tap_count * stride < descriptor.kernel_shape[axis]:
            last_window -= 1  # A phase with one more tap contains the previous window too, which is not all padding.
        first_window = min((first_output + descriptor.crop[axis]) // stride + 1 - tap_count, last_window)
    else:
        first_window = first_output * stride
        last_window = last_output * stride
    origin = get_input_origin(block, axis)
    input_start = (first_group - block.first_tile_group[axis]) * tiling.outer.stride
    return _AxisRanges(
        input_start=input_start,
        input_end=input_start + compute_input_extent(tiling.outer, end_group - first_group),
        first_window=max(first_window - origin, input_start),
        end_window=max(last_window - origin, input_start) + 1,
    )


def _is_safe(problem: ConvProblem, block: Block, magnitudes: Magnitudes, start: Triple, end: Triple) -> bool:
    """`start` and `end` are in tile groups."""
    z = _get_axis_ranges(problem, block, 0, start[0], end[0])
    y = _get_axis_ranges(problem, block, 1, start[1], end[1])
    x = _get_axis_ranges(problem, block, 2, start[2], end[2])
    inputs = Box((z.input_start, y.input_start, x.input_start), (z.input_end, y.input_end, x.input_end))
    window_starts = Box((z.first_window, y.first_window, x.first_window), (z.end_window, y.end_window, x.end_window))
    return has_safe_dynamic_range(magnitudes, inputs, window_starts)


def _count_fallback_groups(plan: ConvPlan, axis: int) -> int:
    """Return the largest number of tile groups that are recomputed together."""
    return ceil_div(_FALLBACK_WIDTH, plan.axes[2].outer.output_count) if axis == 2 else 1


def _count_direct_positions(plan: ConvPlan, direct_plan: ConvPlan, axis: int) -> int:
    tiling = plan.axes[axis]
    output_count = tiling.outer.output_count * _count_fallback_groups(plan, axis)
    position_count = ceil_div(output_count, direct_plan.axes[axis].outer.output_count)
    return position_count + 1 if tiling.output_shift > 0 else position_count


def bind_fallback_scratchpad(plan: ConvPlan, direct_plan: ConvPlan, allocator: Allocator) -> ConvScratchpad:
    grid = (
        _count_direct_positions(plan, direct_plan, 0),
        _count_direct_positions(plan, direct_plan, 1),
        _count_direct_positions(plan, direct_plan, 2),
    )
    return bind_conv_scratchpad(direct_plan, grid, allocator)


def recompute_unsafe_tiles(
    problem: ConvProblem,
    block: Block,
    tile_groups: TaskRange,
    scratchpad: ConvScratchpad,
    direct_plan: ConvPlan,
    direct_scratchpad: ConvScratchpad,
) -> None:
    """Test the whole block first, then each of its rows, and then each tile group."""
    descriptor = problem.descriptor
    tap_counts = _count_window_taps(descriptor, 0), _count_window_taps(descriptor, 1), _count_window_taps(descriptor, 2)
    magnitudes = compute_window_magnitudes(scratchpad.magnitudes, block.layout.shape, tap_counts, descriptor.dilations)
    if _is_safe(problem, block, magnitudes, tile_groups.start, tile_groups.end):
        return
    right = tile_groups.end[2]
    for z in range(tile_groups.start[0], tile_groups.end[0]):
        for y in range(tile_groups.start[1], tile_groups.end[1]):
            x = tile_groups.start[2]
            if _is_safe(problem, block, magnitudes, (z, y, x), (z + 1, y + 1, right)):
                continue
            while x < right:
                max_end = min(right, x + _count_fallback_groups(block.plan, 2))
                end = x
                while end < max_end and not _is_safe(problem, block, magnitudes, (z, y, end), (z + 1, y + 1, end + 1)):
                    end += 1
                if end > x:
                    unsafe_groups = tile_groups._replace(start=(z, y, x), end=(z + 1, y + 1, end))
                    outputs = get_output_range(block.plan, unsafe_groups, problem.output.shape)
                    compute_block(problem, create_block(direct_plan, outputs), direct_scratchpad)
                x = end + 1 if end < max_end else end  # Skip a tile group that is known to be safe.
