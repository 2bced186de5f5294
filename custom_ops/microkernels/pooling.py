"""The sum and the maximum of a pooling window, for one vector of channels.

ONNX does not define the maximum for NaN, and some of ONNX Runtime's kernels clamp -inf to the lowest finite value. To
give the same results, each function compares in the order of the kernel that `planning.pooling` names.
"""

import math
from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import View4D, allocate_stack
from custom_ops.dsl.vector import Vec, load, splat, where
from ortnorm.planning.arithmetic import Triple
from ortnorm.planning.pooling import LOWEST_FLOAT, VECTOR_WIDTH, MaxOrder


class PoolWindow(NamedTuple):
    slices: View4D
    start: Triple
    end: Triple
    """With `start`, the part of the window that lies inside the input."""
    is_padded_left: bool
    is_padded_right: bool
    input_width: int


@always_inline
def compare_scalar(maximum: Vec, value: Vec) -> Vec:
    """With a NaN on either side, the result is `maximum`."""
    return where(value > maximum, value, maximum)


@always_inline
def compare_vector(maximum: Vec, value: Vec) -> Vec:
    """With a NaN on either side, the result is `value` on x86 and NaN on Arm."""
    result = where(maximum > value, maximum, value)
    return where(abs(maximum) > -1, result, maximum) if TUNING.max_propagates_nan else result


@always_inline
def _reduce_sequentially(window: PoolWindow, channel: int, lane_count: int) -> Vec:
    maximum = splat(LOWEST_FLOAT)
    for z in range(window.start[0], window.end[0]):
        for y in range(window.start[1], window.end[1]):
            for x in range(window.start[2], window.end[2]):
                maximum = compare_scalar(maximum, load(window.slices[z][y][x], channel, lane_count))
    return maximum


@always_inline
def reduce_column(
    window: PoolWindow, x: int, is_volume: bool, is_vectorized: bool, channel: int, lane_count: int
) -> Vec:
    slices, start, end = window.slices, window.start, window.end
    maximum = splat(LOWEST_FLOAT) if is_volume else load(slices[0][start[1]][x], channel, lane_count)
    for z in range(start[0], end[0]) if is_volume else range(1):
        for y in range(start[1] if is_volume else start[1] + 1, end[1]):
            value = load(slices[z][y][x], channel, lane_count)
            maximum = compare_vector(maximum, value) if is_vectorized else compare_scalar(maximum, value)
    return maximum


@always_inline
def _reduce_by_columns(window: PoolWindow, is_volume: bool, channel: int, lane_count: int) -> Vec:
    start, end = window.start, window.end
    vectorized_width = window.input_width - window.input_width % VECTOR_WIDTH
    maximum = splat(LOWEST_FLOAT if window.is_padded_left else -math.inf)  # Any value replaces -inf, even NaN.
    for x in range(start[2], end[2]):
        if x < vectorized_width:
            column = reduce_column(window, x, is_volume, True, channel, lane_count)
        else:
            column = reduce_column(window, x, is_volume, False, channel, lane_count)
        maximum = compare_vector(maximum, column)
    return compare_vector(maximum, splat(LOWEST_FLOAT)) if window.is_padded_right else maximum


def _reduce_interleaved(window: PoolWindow, channel: int, lane_count: int) -> Vec:
    """The window is the whole input."""
    count = window.end[0] * window.end[1] * window.end[2]
    vectorized_count = count - count % VECTOR_WIDTH
    pixels = window.slices[0][0]
    partial = allocate_stack(VECTOR_WIDTH, splat(0))
    for index in range(VECTOR_WIDTH):
        partial[index] = splat(LOWEST_FLOAT)
    for index in range(vectorized_count):
        value = load(pixels[index], channel, lane_count)
        partial[index % VECTOR_WIDTH] = compare_vector(partial[index % VECTOR_WIDTH], value)
    even = compare_vector(partial[0], partial[2])
    odd = compare_vector(partial[1], partial[3])
    maximum = compare_vector(even, odd)
    for index in range(vectorized_count, count):
        maximum = compare_scalar(maximum, load(pixels[index], channel, lane_count))
    return maximum


@always_inline
def reduce_window_max(window: PoolWindow, order: MaxOrder, channel: int, lane_count: int) -> Vec:
    if order == MaxOrder.SEQUENTIAL:
        return _reduce_sequentially(window, channel, lane_count)
    if order == MaxOrder.INTERLEAVED:
        return _reduce_interleaved(window, channel, lane_count)
    return _reduce_by_columns(window, order == MaxOrder.VOLUME_COLUMNS, channel, lane_count)


@always_inline
def reduce_window_sum(window: PoolWindow, channel: int, lane_count: int) -> Vec:
    total = splat(0)
    for z in range(window.start[0], window.end[0]):
        for y in range(window.start[1], window.end[1]):
            for x in range(window.start[2], window.end[2]):
                total += load(window.slices[z][y][x], channel, lane_count)
    return total
