"""Selects an algorithm for each axis of a convolution, its cache blocking, and its partition among threads.

The plan determines the order of every sum, so it must not depend on the thread count. Only the partition does.
"""

import math
from typing import NamedTuple

from ortnorm.planning.algorithms import ALGORITHM_COUNT, ALGORITHMS, DIRECT
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div, count_elements, has_bit, round_up
from ortnorm.planning.geometry import AxisWindow, ConvDescriptor, count_input_channels, count_panels
from ortnorm.planning.partition import TaskCosts, Workload, WorkPartition, get_max_block_shape, partition_work
from ortnorm.planning.tiling import (
    AxisTiling,
    Tilings,
    compute_inner_extent,
    compute_input_shape,
    compute_tile_grid,
    count_points,
    count_rows,
    count_rows_per_group,
    create_inner_descriptor,
    create_tilings,
    get_inner_tap_counts,
    get_last_transformed_axis,
    get_phase_counts,
    is_candidate,
    is_transformed,
)
from ortnorm.planning.tuning import Tuning
from ortnorm.planning.unpacked_plan import partition_indirect
from ortnorm.planning.windows import SlidingWindow

_MAX_ERROR_AMPLIFICATION = (3.2, 10.0, 21.0)
"""The limits for one, two and three axes that have more than one tap."""
_MAX_UPSAMPLED_ERROR_AMPLIFICATION = 31.0
_MAX_POINTS = 600
_MAX_ROWS_PER_GROUP = 256
_MAX_GROUP_ELEMENTS = 1 << 20
_MAX_BLOCK_ELEMENTS = 1 << 22
"""The limits for the transformed input. A larger scratchpad would be mapped afresh, and faulted in, by every task."""


class ConvPlan(NamedTuple):
    axes: Tilings
    inner: ConvDescriptor
    point_count: int
    chunk_channels: int
    """The input channels of one GEMM tile: KC."""
    tile_panels: int
    """The panels of one GEMM tile."""
    max_block_rows: int


class DenseSelection(NamedTuple):
    plan: ConvPlan
    is_indirect: bool
    """Whether it is cheaper than `plan` to read the input in place, and to skip the taps in the padding."""
    cost: float


def has_transform(plan: ConvPlan) -> bool:
    return plan.point_count > 1


def _count_row_elements(descriptor: ConvDescriptor, axes: Tilings) -> int:
    """Count the elements of the transformed input for each GEMM row."""
    stride = axes[0].inner.stride * axes[1].inner.stride * axes[2].inner.stride
    return count_points(axes) * descriptor.input_channels * stride


def create_plan(descriptor: ConvDescriptor, axes: Tilings, tuning: Tuning) -> ConvPlan:
    """Choose the cache blocking for the algorithms in `axes`."""
    channels = descriptor.input_channels
    point_count = count_points(axes)
    tap_count = count_elements(get_inner_tap_counts(axes))
    row_elements = _count_row_elements(descriptor, axes)
    if point_count == 1:
        chunk_channels = channels
        tile_panels = max(tuning.direct_tile_panels, tuning.direct_weight_vectors // (channels * tap_count))
        tile_panels = min(tile_panels, count_panels(descriptor))
        max_rows = max(tuning.direct_input_elements // (row_elements * descriptor.group_count), tuning.min_direct_rows)
        max_rows = min(max_rows, tuning.max_accumulator_vectors // tile_panels)
    else:
        vectors_per_channel = point_count * ceil_div(tap_count, count_elements(get_phase_counts(axes)))
        max_channels = min(tuning.chunk_weight_vectors // vectors_per_channel, tuning.max_chunk_channels)
        chunk_count = ceil_div(channels, max(max_channels, tuning.min_chunk_channels))
        chunk_channels = min(round_up(ceil_div(channels, chunk_count), LANES), channels)
        multiple = tuning.tile_panel_multiple
        tile_panels = multiple * max(tuning.tile_weight_vectors // (multiple * vectors_per_channel * chunk_channels), 1)
        tile_panels = min(tile_panels, count_panels(descriptor), tuning.max_tile_panels)
        max_rows = max(tuning.transformed_input_elements // row_elements, tuning.min_block_rows)
        max_rows = min(max_rows, tuning.max_block_rows, tuning.max_row_points // axes[2].point_count)
        max_rows = min(max_rows, max(_MAX_BLOCK_ELEMENTS // row_elements, 1))
    return ConvPlan(axes, create_inner_descriptor(descriptor, axes), point_count, chunk_channels, tile_panels, max_rows)


def create_direct_plan(descriptor: ConvDescriptor, tuning: Tuning) -> ConvPlan:
    return create_plan(descriptor, create_tilings(descriptor, (DIRECT, DIRECT, DIRECT)), tuning)


def count_chunks(plan: ConvPlan) -> int:
    return ceil_div(plan.inner.input_channels, plan.chunk_channels)


def count_chunk_channels(plan: ConvPlan, chunk: int) -> int:
    return min(plan.chunk_channels, plan.inner.input_channels - chunk * plan.chunk_channels)


def _get_transform_cost(tiling: AxisTiling, tuning: Tuning) -> float:
    return ALGORITHMS[tiling.algorithm].transform_cost * tuning.transform_cost


def _estimate_input_cost(plan: ConvPlan, grid: Triple, tuning: Tuning) -> float:
    """Estimate the cost of packing and transforming the input of a `grid` of tile groups."""
    channels = plan.inner.input_channels
    input_shape = compute_input_shape(plan.axes, grid)
    pixel_count = count_elements(input_shape)
    vector_count = pixel_count * (round_up(channels, LANES) if is_transformed(plan.axes[2]) else channels) / LANES
    cost = vector_count * tuning.input_packing_cost
    if has_transform(plan):
        cost += pixel_count * tuning.range_check_cost
    if plan.inner.group_count > 1:
        cost += 2 * pixel_count * tuning.group_pixel_cost
    for axis in range(3):
        tiling = plan.axes[axis]
        vector_count *= compute_inner_extent(tiling, grid[axis]) * tiling.point_count / input_shape[axis]
        cost += vector_count * _get_transform_cost(tiling, tuning)
    return cost


def _estimate_row_cost(plan: ConvPlan, tuning: Tuning) -> float:
    """Estimate the cost of one GEMM row and its output transform."""
    phase_count = count_elements(get_phase_counts(plan.axes))
    cost = phase_count * count_chunks(plan) * tuning.accumulator_cost
    cost += count_elements(get_inner_tap_counts(plan.axes)) * plan.inner.input_channels
    vector_count = float(phase_count)
    for axis in range(2, -1, -1):
        tiling = plan.axes[axis]
        cost += vector_count * _get_transform_cost(tiling, tuning)
        vector_count *= tiling.tile_size / tiling.point_count
    return cost * plan.point_count * count_panels(plan.inner)


def _estimate_weight_cost(plan: ConvPlan, tuning: Tuning) -> float:
    """Estimate one task's cost of fetching or transforming all the weights."""
    tap_count = count_elements(get_inner_tap_counts(plan.axes))
    vector_count = plan.point_count * tap_count * plan.inner.input_channels * count_panels(plan.inner)
    if not has_transform(plan):
        return vector_count * tuning.weight_fetch_cost
    taps_per_point = 1.0
    for tiling in plan.axes:
        taps_per_point *= ALGORITHMS[tiling.algorithm].tap_count / tiling.point_count
    last_tiling = plan.axes[get_last_transformed_axis(plan.axes)]
    transform_cost = _get_transform_cost(last_tiling, tuning) + tuning.weight_transform_cost
    return vector_count * (transform_cost + taps_per_point * tuning.weight_gather_cost)


def estimate_plan_cost(plan: ConvPlan, batch_size: int, output_shape: Triple, tuning: Tuning) -> float:
    """Estimate the time on one thread, in vector multiply-adds."""
    grid = compute_tile_grid(plan.axes, output_shape)
    row_count = count_rows(plan.axes, grid)
    sample_cost = _estimate_input_cost(plan, grid, tuning)
    sample_cost += max(row_count, tuning.min_costed_rows) * _estimate_row_cost(plan, tuning)
    sample_cost += ceil_div(row_count, plan.max_block_rows) * _estimate_weight_cost(plan, tuning)
    return batch_size * sample_cost + (tuning.transform_setup_cost if has_transform(plan) else 0.0)


def _find_candidates(descriptor: ConvDescriptor, axis: int, direct_axes: int) -> int:
    """Return a mask with a bit for each algorithm that can compute `axis`."""
    mask = 1 << DIRECT
    if descriptor.kernel_shape[axis] > descriptor.strides[axis] and not has_bit(direct_axes, axis):
        for algorithm in range(ALGORITHM_COUNT):
            if is_candidate(descriptor, axis, algorithm):
                mask |= 1 << algorithm
    return mask


def _is_within_limits(descriptor: ConvDescriptor, axes: Tilings) -> bool:
    amplification = 1.0
    windowed_axis_count = 0
    for axis in range(3):
        amplification *= ALGORITHMS[axes[axis].algorithm].error_amplification
        if descriptor.kernel_shape[axis] > 1:
            windowed_axis_count += 1
    limit = _MAX_ERROR_AMPLIFICATION[windowed_axis_count - 1]
    if descriptor.is_upsampled_2x and windowed_axis_count > 1:
        limit = _MAX_UPSAMPLED_ERROR_AMPLIFICATION
    is_small = count_points(axes) <= _MAX_POINTS and count_rows_per_group(axes) <= _MAX_ROWS_PER_GROUP
    group_elements = count_rows_per_group(axes) * _count_row_elements(descriptor, axes)
    return amplification <= limit and is_small and (group_elements <= _MAX_GROUP_ELEMENTS or count_points(axes) == 1)


def select_plan(
    descriptor: ConvDescriptor, batch_size: int, output_shape: Triple, tuning: Tuning, direct_axes: int
) -> ConvPlan:
    """Return the cheapest plan. `direct_axes` has a bit for each axis that must use the direct algorithm."""
    best_plan = create_direct_plan(descriptor, tuning)
    best_cost = math.inf
    depth_mask = _find_candidates(descriptor, 0, direct_axes)
    height_mask = _find_candidates(descriptor, 1, direct_axes)
    width_mask = _find_candidates(descriptor, 2, direct_axes)
    if depth_mask == height_mask == width_mask == 1 << DIRECT:
        return best_plan
    for depth_algorithm in range(ALGORITHM_COUNT):
        if not has_bit(depth_mask, depth_algorithm):
            continue
        for height_algorithm in range(ALGORITHM_COUNT):
            if not has_bit(height_mask, height_algorithm):
                continue
            for width_algorithm in range(ALGORITHM_COUNT):
                if not has_bit(width_mask, width_algorithm):
                    continue
                axes = create_tilings(descriptor, (depth_algorithm, height_algorithm, width_algorithm))
                plan = create_plan(descriptor, axes, tuning)
                cost = estimate_plan_cost(plan, batch_size, output_shape, tuning)
                if cost < best_cost and _is_within_limits(descriptor, axes):
                    best_plan = plan
                    best_cost = cost
    return best_plan


def _compute_halo(window: AxisWindow) -> float:
    """Return the input that a block reads beyond its own positions, in positions."""
    return window.extent / window.stride - 1


def partition_conv(
    plan: ConvPlan, batch_size: int, output_shape: Triple, thread_count: int, tuning: Tuning
) -> WorkPartition:
    """For a grouped convolution, the partition's panels stand for the groups."""
    depth, height, width = plan.axes
    is_grouped = plan.inner.group_count > 1
    rows_per_group = count_rows_per_group(plan.axes)
    unit_cost = rows_per_group * _estimate_row_cost(plan, tuning)
    input_row_count = depth.outer.stride * height.outer.stride
    input_vector_count = input_row_count * width.outer.stride * plan.inner.input_channels / LANES
    vector_cost = tuning.input_packing_cost + (2 * tuning.transform_cost if has_transform(plan) else 0.0)
    costs = TaskCosts(
        fixed=_estimate_weight_cost(plan, tuning) / unit_cost,
        input_element=input_vector_count * vector_cost / unit_cost,
        halo=(_compute_halo(depth.outer), _compute_halo(height.outer), _compute_halo(width.outer)),
        input_row=tuning.input_row_cost * (input_row_count + 1) * count_chunks(plan) / unit_cost,
        odd_panel=0.0 if is_grouped else tuning.odd_panel_cost,
        straggler_delay=tuning.straggler_delay,
        shared_transform=tuning.parallel_region_cost / unit_cost
        if has_transform(plan) and not is_grouped
        else math.inf,
    )
    workload = Workload(
        batch_size=batch_size,
        grid=compute_tile_grid(plan.axes, output_shape),
        panel_count=plan.inner.group_count if is_grouped else count_panels(plan.inner),
        max_block_size=max(1, plan.max_block_rows // rows_per_group),
    )
    return partition_work(workload, costs, thread_count)


def _estimate_halo_cost(plan: ConvPlan, partition: WorkPartition, tuning: Tuning) -> float:
    """Estimate what `estimate_plan_cost` leaves out: packing the inputs that several blocks read again."""
    block_costs = count_elements(partition.spatial_splits) * _estimate_input_cost(
        plan, get_max_block_shape(partition), tuning
    )
    sample_cost = block_costs - _estimate_input_cost(plan, partition.workload.grid, tuning)
    return partition.workload.batch_size * plan.inner.group_count * max(sample_cost, 0.0)


def select_dense_conv(
    descriptor: ConvDescriptor, window: SlidingWindow, batch_size: int, is_unpacked: bool, tuning: Tuning
) -> DenseSelection:
    """`is_unpacked` is whether the input needs no prologue."""
    sample_groups = batch_size * descriptor.group_count
    plan = select_plan(descriptor, sample_groups, window.output_shape, tuning, direct_axes=0)
    cost = estimate_plan_cost(plan, sample_groups, window.output_shape, tuning)
    cost += _estimate_halo_cost(plan, partition_conv(plan, batch_size, window.output_shape, 1, tuning), tuning)
    if descriptor.is_transposed:
        return DenseSelection(plan, False, cost)
    indirect_cost = partition_indirect(descriptor, window, batch_size, 1, tuning).cost
    if not is_unpacked:
        input_size = batch_size * count_elements(window.input_shape) * count_input_channels(descriptor)
        indirect_cost += 2 * input_size / LANES * tuning.input_packing_cost
    return DenseSelection(plan, indirect_cost < cost, min(indirect_cost, cost))
