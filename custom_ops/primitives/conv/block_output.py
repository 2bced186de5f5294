"""Transforms a block's accumulators back, and stores them through the epilogue."""

from custom_ops.dsl.memory import View3D, View4D, add_axis, allocate_stack, create_view4d, get_stride
from custom_ops.microkernels.transforms import TransformKind
from custom_ops.primitives.conv.block import (
    Block,
    count_inner_positions,
    get_interleave_counts,
    get_output_slab_grid,
    get_output_strides,
)
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.scratchpad import ConvScratchpad
from custom_ops.primitives.conv.tensor_io import OutputRow, compact_rows, store_output_row
from custom_ops.primitives.conv.transform_passes import PASS_COUNT, create_empty_pass, plan_passes, run_passes
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div
from ortnorm.planning.conv_plan import has_transform


def _get_output_index(block: Block, axis: int, phase: Triple, tile_group: int, position: int) -> int:
    """`tile_group` counts from the start of the block, and `position` from the start of the tile group."""
    tiling = block.plan.axes[axis]
    start = (block.first_tile_group[axis] + tile_group) * tiling.outer.output_count - tiling.output_shift
    return start + position * tiling.inner.output_count + phase[axis]


def _store_slab(
    problem: ConvProblem, block: Block, phase: Triple, tile_group: Triple, shape: Triple, slab: View4D, panel: int
) -> None:
    """Store `shape` inner positions from `tile_group` on, without those that lie outside the block."""
    outputs = block.outputs
    pixels_per_vector = problem.descriptor.pixels_per_vector
    pixel_stride = block.plan.axes[2].inner.phase_count
    channel_count = min(get_stride(slab[0][0]), problem.descriptor.output_channels - panel * LANES)
    left = _get_output_index(block, 2, phase, tile_group[2], 0)
    first_pixel = ceil_div(max(outputs.start[2] - left, 0), pixel_stride)
    end_pixel = min(shape[2] * pixels_per_vector, ceil_div(outputs.end[2] - left, pixel_stride))
    if first_pixel >= end_pixel:
        return
    for slab_z in range(shape[0]):
        for slab_y in range(shape[1]):
            z = _get_output_index(block, 0, phase, tile_group[0], slab_z)
            y = _get_output_index(block, 1, phase, tile_group[1], slab_y)
            if outputs.start[0] <= z < outputs.end[0] and outputs.start[1] <= y < outputs.end[1]:
                pixels = slab[slab_z][slab_y]
                if pixels_per_vector > 1:
                    vectors = compact_rows(pixels, shape[2], pixels_per_vector * channel_count)
                    pixels = add_axis(vectors[0], channel_count)
                start = z, y, left + first_pixel * pixel_stride
                row = OutputRow(outputs.sample, start, end_pixel - first_pixel, pixel_stride)
                store_output_row(problem, pixels[first_pixel:], row, panel * LANES, channel_count)


def store_accumulators(
    problem: ConvProblem, block: Block, scratchpad: ConvScratchpad, phase: Triple, accumulators: View3D, panel: int
) -> None:
    """`accumulators` is indexed by point and row, and starts at `panel`.

    for slab of tile groups:
        transform it back, unless the algorithm is direct
        for row: apply the epilogue
    """
    plan = block.plan
    depth, height, width = plan.axes
    grid = block.grid
    slab_grid = get_output_slab_grid(plan, grid)
    strides = get_output_strides(plan, grid, get_stride(accumulators[0]), get_stride(accumulators))
    slab = create_view4d(scratchpad.slab if has_transform(plan) else accumulators[0][0], strides.spatial)
    rows = create_view4d(accumulators[0][0], strides.transformed)
    passes = allocate_stack(PASS_COUNT, create_empty_pass())
    for z in range(grid[0] // slab_grid[0]):
        for y in range(grid[1] // slab_grid[1]):
            for slab_index in range(ceil_div(grid[2], slab_grid[2])):
                x = slab_index * slab_grid[2]
                counts = slab_grid[0], slab_grid[1], min(slab_grid[2], grid[2] - x)
                if has_transform(plan):
                    interleave_counts = get_interleave_counts(plan, TransformKind.OUTPUT)
                    plan_passes(plan.axes, counts, interleave_counts, strides, scratchpad.intermediate_buffer, passes)
                    first_row = rows[z * depth.rows_per_group][y * height.rows_per_group][x * width.rows_per_group]
                    run_passes(passes, TransformKind.OUTPUT, scratchpad.slab, first_row)
                shape = (
                    count_inner_positions(depth, counts[0]),
                    count_inner_positions(height, counts[1]),
                    count_inner_positions(width, counts[2]),
                )
                _store_slab(problem, block, phase, (z, y, x), shape, slab, panel)
