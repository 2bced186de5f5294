"""Max pooling and average pooling."""

from typing import NamedTuple

from custom_ops.drivers.resampling import FeatureMaps, count_resampling_tasks, get_row_segment, get_task_pixels
from custom_ops.dsl.jit import always_inline, call_specialized
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator, bind_nothing
from custom_ops.dsl.vector import Vec, store
from custom_ops.microkernels.pooling import PoolWindow, reduce_window_max, reduce_window_sum
from custom_ops.primitives.separable_pool import RowPool, RowScratchpad, bind_row_scratchpad, pool_row
from ortnorm.planning.arithmetic import LANES, Triple, count_elements
from ortnorm.planning.pooling import MaxOrder, is_separable_faster
from ortnorm.schemas.pool import Reduction


class PoolParams(NamedTuple):
    maps: FeatureMaps
    reduction: Reduction
    window_shape: Triple
    strides: Triple
    pads_before: Triple
    max_order: MaxOrder


def _get_input_range(params: PoolParams, axis: int, position: int) -> tuple[int, int]:
    start = position * params.strides[axis] - params.pads_before[axis]
    return max(start, 0), min(start + params.window_shape[axis], params.maps.input_shape[axis])


@always_inline
def _reduce_window(params: PoolParams, order: MaxOrder, window: PoolWindow, channel: int, lane_count: int) -> Vec:
    if order != MaxOrder.SEQUENTIAL or params.reduction == Reduction.largest:
        return reduce_window_max(window, order, channel, lane_count)
    start = window.start
    end = window.end
    valid_count = (end[0] - start[0]) * (end[1] - start[1]) * (end[2] - start[2])
    divisor = valid_count if params.reduction == Reduction.mean else count_elements(params.window_shape)
    return reduce_window_sum(window, channel, lane_count) / divisor


@always_inline
def _pool_pixels(order: MaxOrder, params: PoolParams, task: int) -> None:
    maps = params.maps
    channels = maps.channels
    input_width = maps.input_shape[2]
    pixel, end_pixel = get_task_pixels(maps, task)
    while pixel < end_pixel:
        segment = get_row_segment(maps, pixel, end_pixel)
        front, back = _get_input_range(params, 0, segment.z)
        top, bottom = _get_input_range(params, 1, segment.y)
        target = maps.y[segment.sample * maps.output_shape[0] + segment.z][segment.y]
        for x in range(segment.left, segment.right):
            left, right = _get_input_range(params, 2, x)
            origin = x * params.strides[2] - params.pads_before[2]
            window = PoolWindow(
                slices=maps.x[segment.sample * maps.input_shape[0] :],
                start=(front, top, left),
                end=(back, bottom, right),
                is_padded_left=origin < 0,
                is_padded_right=origin + params.window_shape[2] > input_width,
                input_width=input_width,
            )
            if channels < LANES:
                store(target[x], 0, _reduce_window(params, order, window, 0, channels), channels)
                continue
            for start in range(0, channels, LANES):
                channel = min(start, channels - LANES)  # The last vector overlaps the previous one.
                store(target[x], channel, _reduce_window(params, order, window, channel, LANES))
        pixel += segment.right - segment.left


@parallel_kernel(bind_nothing)
def _run_pool_tasks(params: PoolParams, task: int, _: int) -> None:
    order = params.max_order if params.reduction == Reduction.largest else MaxOrder.SEQUENTIAL
    call_specialized(_pool_pixels, order, (params, task))


def _describe_row_pool(params: PoolParams) -> RowPool:
    return RowPool(params.reduction, params.max_order, params.window_shape, params.strides[2], params.maps.channels)


def _count_segment_pixels(params: PoolParams) -> int:
    """A segment stays in L1, unless it would then repeat most columns of the previous one."""
    pixel_count = TUNING.row_block_elements // (params.maps.channels * params.strides[2])
    return min(max(pixel_count, 4 * params.window_shape[2]), params.maps.output_shape[2])


def _bind_separable_scratchpad(params: PoolParams, allocator: Allocator) -> RowScratchpad:
    return bind_row_scratchpad(_describe_row_pool(params), _count_segment_pixels(params), allocator)


@parallel_kernel(_bind_separable_scratchpad)
def _run_separable_tasks(params: PoolParams, task: int, scratchpad: RowScratchpad) -> None:
    maps = params.maps
    pixel, end_pixel = get_task_pixels(maps, task)
    while pixel < end_pixel:
        segment = get_row_segment(maps, pixel, min(end_pixel, pixel + _count_segment_pixels(params)))
        front, back = _get_input_range(params, 0, segment.z)
        top, bottom = _get_input_range(params, 1, segment.y)
        slices = maps.x[segment.sample * maps.input_shape[0] :]
        column = PoolWindow(slices, (front, top, 0), (back, bottom, 1), False, False, maps.input_shape[2])
        target = maps.y[segment.sample * maps.output_shape[0] + segment.z][segment.y][segment.left :]
        start = segment.left * params.strides[2] - params.pads_before[2]
        pool_row(_describe_row_pool(params), column, start, segment.right - segment.left, target, scratchpad)
        pixel += segment.right - segment.left


def run_pool(runtime: Runtime, params: PoolParams) -> None:
    maps = params.maps
    shares_columns = params.max_order != MaxOrder.INTERLEAVED and maps.output_shape[2] > 2
    if shares_columns and is_separable_faster(maps.channels, params.window_shape, params.strides[2]):
        _run_separable_tasks(runtime, params, count_resampling_tasks(maps))
    else:
        _run_pool_tasks(runtime, params, count_resampling_tasks(maps))
