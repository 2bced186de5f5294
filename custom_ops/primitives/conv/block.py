"""The geometry of a *block*: the box of outputs that one task computes, and the layout of its buffers."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.microkernels.transforms import TransformKind
from custom_ops.primitives.conv.transform_passes import TransformStrides
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div, compute_padded_stride, round_up
from ortnorm.planning.conv_plan import ConvPlan, count_chunks, has_transform
from ortnorm.planning.partition import TaskRange
from ortnorm.planning.tiling import (
    AxisTiling,
    compute_inner_extent,
    compute_input_shape,
    count_tile_groups,
    get_last_transformed_axis,
    is_transformed,
)

_ALIASING_CHANNELS = 64
"""Pixels whose stride is a multiple of this would evict each other from L1."""


class InputLayout(NamedTuple):
    shape: Triple
    """The shape of the padded input that the block reads."""
    strides: TransformStrides


class Block(NamedTuple):
    plan: ConvPlan
    outputs: TaskRange
    """The range in output pixels. Its `sample` is a sample group."""
    first_tile_group: Triple
    grid: Triple
    """The number of tile groups along each axis."""
    layout: InputLayout


class InputSlabs(NamedTuple):
    """How a block's input is cut along its outermost axis into slabs that are packed and transformed together.

    The unit is a *layer*: a tile group along a transformed axis, and one position along a direct one.
    """

    axis: int
    layer_count: int
    """The number of layers in one slab."""
    layer_stride: int
    overlap: int
    """The positions that consecutive layers share."""


def compute_input_layout(plan: ConvPlan, grid: Triple) -> InputLayout:
    depth, height, width = plan.axes
    shape = compute_input_shape(plan.axes, grid)
    if is_transformed(width):
        pixel_stride = round_up(plan.chunk_channels, LANES)
    else:
        pixel_stride = plan.chunk_channels + (LANES if plan.chunk_channels % _ALIASING_CHANNELS == 0 else 0)
    row_stride = compute_padded_stride(shape[2] * pixel_stride)
    slice_stride = compute_padded_stride(shape[1] * row_stride)
    inner_row_stride = compute_inner_extent(width, grid[2]) * pixel_stride if is_transformed(width) else row_stride
    inner_slice_stride = slice_stride
    if is_transformed(width) or is_transformed(height):
        inner_slice_stride = compute_inner_extent(height, grid[1]) * inner_row_stride
    strides = TransformStrides(
        spatial=(slice_stride, row_stride, pixel_stride),
        transformed=(inner_slice_stride, inner_row_stride, pixel_stride),
        point=compute_padded_stride(compute_inner_extent(depth, grid[0]) * inner_slice_stride),
    )
    return InputLayout(shape, strides)


def compute_transformed_input_size(plan: ConvPlan, layout: InputLayout) -> int:
    return count_chunks(plan) * plan.point_count * layout.strides.point


def _find_tile_groups(tiling: AxisTiling, start: int, end: int) -> tuple[int, int]:
    """Return the first of the tile groups that cover a range of outputs, and their count."""
    first = (start + tiling.output_shift) // tiling.outer.output_count
    return first, count_tile_groups(tiling, end) - first


def create_block(plan: ConvPlan, outputs: TaskRange) -> Block:
    z, depth = _find_tile_groups(plan.axes[0], outputs.start[0], outputs.end[0])
    y, height = _find_tile_groups(plan.axes[1], outputs.start[1], outputs.end[1])
    x, width = _find_tile_groups(plan.axes[2], outputs.start[2], outputs.end[2])
    grid = depth, height, width
    return Block(plan, outputs, (z, y, x), grid, compute_input_layout(plan, grid))


def get_first_output(tiling: AxisTiling, tile_group: int, output_size: int) -> int:
    return min(max(tile_group * tiling.outer.output_count - tiling.output_shift, 0), output_size)


def _get_first_outputs(plan: ConvPlan, tile_group: Triple, output_shape: Triple) -> Triple:
    return (
        get_first_output(plan.axes[0], tile_group[0], output_shape[0]),
        get_first_output(plan.axes[1], tile_group[1], output_shape[1]),
        get_first_output(plan.axes[2], tile_group[2], output_shape[2]),
    )


def get_output_range(plan: ConvPlan, tile_groups: TaskRange, output_shape: Triple) -> TaskRange:
    """Convert a range of tile groups to output pixels."""
    return tile_groups._replace(
        start=_get_first_outputs(plan, tile_groups.start, output_shape),
        end=_get_first_outputs(plan, tile_groups.end, output_shape),
    )


def get_input_origin(block: Block, axis: int) -> int:
    """Return where the block's input starts, in padded coordinates."""
    window = block.plan.axes[axis].outer
    return window.start + block.first_tile_group[axis] * window.stride


def plan_input_slabs(block: Block) -> InputSlabs:
    shape = block.layout.shape
    axis = 0 if shape[0] > 1 else 1 if shape[1] > 1 else 2
    tiling = block.plan.axes[axis]
    layer_stride = tiling.outer.stride if is_transformed(tiling) else 1
    overlap = tiling.outer.extent - tiling.outer.stride if is_transformed(tiling) else 0
    layer_elements = layer_stride * block.layout.strides.spatial[axis]
    layer_count = max(TUNING.input_slab_elements // layer_elements, ceil_div(overlap, layer_stride), 1)
    return InputSlabs(axis, layer_count, layer_stride, overlap)


def _get_interleave_count(tiling: AxisTiling, kind: TransformKind) -> int:
    has_phases = is_transformed(tiling) and kind == TransformKind.INPUT
    return tiling.rows_per_group * (tiling.inner.stride if has_phases else 1)


def get_interleave_counts(plan: ConvPlan, kind: TransformKind) -> Triple:
    """Return the number of tiles in a tile group, along each axis."""
    depth, height, width = plan.axes
    return _get_interleave_count(depth, kind), _get_interleave_count(height, kind), _get_interleave_count(width, kind)


def count_inner_positions(tiling: AxisTiling, tile_group_count: int) -> int:
    """Count the positions that the output transform yields."""
    return tile_group_count * tiling.rows_per_group * tiling.tile_size


def get_output_slab_grid(plan: ConvPlan, grid: Triple) -> Triple:
    """Return the tile groups that are transformed back together: so few that they are stored from cache."""
    if not has_transform(plan):
        return grid
    last_axis = get_last_transformed_axis(plan.axes)
    row_elements = count_inner_positions(plan.axes[2], 1) * plan.tile_panels * LANES
    width = min(grid[2], max(1, TUNING.output_slab_elements // row_elements))
    return 1, 1 if last_axis else grid[1], width if last_axis == 2 else grid[2]


def get_output_strides(plan: ConvPlan, grid: Triple, pixel_stride: int, point_stride: int) -> TransformStrides:
    """The spatial strides are those of one output slab, and the transformed ones those of the block's accumulators."""
    _, height, width = plan.axes
    slab_grid = get_output_slab_grid(plan, grid)
    row_stride = count_inner_positions(width, slab_grid[2]) * pixel_stride
    if is_transformed(width):
        row_stride = compute_padded_stride(row_stride)
    inner_row_stride = grid[2] * width.rows_per_group * pixel_stride
    return TransformStrides(
        spatial=(count_inner_positions(height, slab_grid[1]) * row_stride, row_stride, pixel_stride),
        transformed=(grid[1] * height.rows_per_group * inner_row_stride, inner_row_stride, pixel_stride),
        point=point_stride,
    )
