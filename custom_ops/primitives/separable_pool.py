"""Pools part of a row in two passes: down the columns, and then along the row. Overlapping windows share the first.

Both passes treat the pixels and their channels as one flat row, so that a few channels still fill the vectors.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, get_stride
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import Vec, load, store, to_float32
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.microkernels.pooling import PoolWindow, compare_scalar, compare_vector, reduce_column, reduce_window_sum
from ortnorm.planning.arithmetic import LANES, Triple, count_elements
from ortnorm.planning.pooling import LOWEST_FLOAT, VECTOR_WIDTH, MaxOrder, is_flat_row
from ortnorm.schemas.pool import Reduction


class RowPool(NamedTuple):
    reduction: Reduction
    max_order: MaxOrder
    window_shape: Triple
    stride: int
    channels: int


class RowScratchpad(NamedTuple):
    columns: FloatPointer
    results: FloatPointer


def bind_row_scratchpad(pool: RowPool, pixel_count: int, allocator: Allocator) -> RowScratchpad:
    """Both buffers have room for a last vector that extends past their end."""
    size = (pixel_count * pool.stride + pool.window_shape[2]) * pool.channels + 2 * LANES
    return RowScratchpad(allocator.allocate_floats(size), allocator.allocate_floats(size))


@always_inline
def _reduce_flat_column(pool: RowPool, window: PoolWindow, is_vectorized: bool, offset: int, lane_count: int) -> Vec:
    if pool.reduction != Reduction.largest:
        return reduce_window_sum(window, offset, lane_count)
    if pool.max_order == MaxOrder.IMAGE_COLUMNS:
        return reduce_column(window, 0, False, is_vectorized, offset, lane_count)
    return reduce_column(window, 0, True, is_vectorized, offset, lane_count)


@always_inline
def _reduce_columns(
    pool: RowPool, window: PoolWindow, is_vectorized: bool, left: int, right: int, columns: Matrix
) -> None:
    """`window` is the column at pixel 0. The last vector may overwrite what follows `right` in `columns`."""
    offset = left * pool.channels
    end = right * pool.channels
    while offset + LANES <= end:
        store(columns[0], offset, _reduce_flat_column(pool, window, is_vectorized, offset, LANES))
        offset += LANES
    if offset < end:
        store(columns[0], offset, _reduce_flat_column(pool, window, is_vectorized, offset, end - offset))


@always_inline
def _reduce_along_row(pool: RowPool, columns: Matrix) -> Vec:
    result = load(columns[0], 0)
    if pool.reduction != Reduction.largest:
        for tap in range(1, pool.window_shape[2]):
            result += load(columns[tap], 0)
    elif pool.max_order == MaxOrder.SEQUENTIAL:
        for tap in range(1, pool.window_shape[2]):
            result = compare_scalar(result, load(columns[tap], 0))
    else:
        for tap in range(1, pool.window_shape[2]):
            result = compare_vector(result, load(columns[tap], 0))
    return result


def _fill_columns(pool: RowPool, window: PoolWindow, start: int, end: int, buffer: FloatPointer) -> None:
    """Reduce the columns from `start` to `end`, which may be in the padding."""
    channels = pool.channels
    columns = add_axis(buffer, channels)[-start:]
    width = window.input_width
    left = min(max(start, 0), end)
    right = max(min(end, width), left)
    vectorized_width = 0 if pool.max_order == MaxOrder.SEQUENTIAL else width - width % VECTOR_WIDTH
    middle = min(max(vectorized_width, left), right)
    pad_value = LOWEST_FLOAT if pool.reduction == Reduction.largest else 0.0
    fill_elements(buffer, (left - start) * channels, pad_value)
    _reduce_columns(pool, window, True, left, middle, columns)
    _reduce_columns(pool, window, False, middle, right, columns)
    fill_elements(columns[right], (end - right) * channels + 2 * LANES, pad_value)


def _store_means(pool: RowPool, window: PoolWindow, start: int, sums: Matrix, pixel_count: int, target: Matrix) -> None:
    column_size = (window.end[0] - window.start[0]) * (window.end[1] - window.start[1])
    for pixel in range(pixel_count):
        left = start + pixel * pool.stride
        valid_count = column_size * (min(left + pool.window_shape[2], window.input_width) - max(left, 0))
        divisor = to_float32(valid_count if pool.reduction == Reduction.mean else count_elements(pool.window_shape))
        for channel in range(pool.channels):
            target[pixel][channel] = sums[pixel][channel] / divisor


def pool_row(
    pool: RowPool, window: PoolWindow, start: int, pixel_count: int, target: Matrix, scratchpad: RowScratchpad
) -> None:
    """`window` is the column at pixel 0, and `start` is the first column of the first output's window."""
    channels = pool.channels
    last_start = (pixel_count - 1) * pool.stride
    _fill_columns(pool, window, start, start + last_start + pool.window_shape[2], scratchpad.columns)
    columns = add_axis(scratchpad.columns, channels)
    is_flat = is_flat_row(channels, pool.stride)
    results = add_axis(scratchpad.results, channels * pool.stride if is_flat else channels)
    run_count, run_length = (1, (last_start + 1) * channels) if is_flat else (pixel_count, channels)
    for run in range(run_count):
        for offset in range(0, run_length, LANES):
            store(results[run], offset, _reduce_along_row(pool, columns[run * pool.stride :, offset:]))
    if pool.reduction != Reduction.largest:
        _store_means(pool, window, start, results, pixel_count, target)
    elif get_stride(results) == channels:
        copy_elements(results[0], target[0], pixel_count * channels)
    else:
        for pixel in range(pixel_count):
            copy_elements(results[pixel], target[pixel], channels)
