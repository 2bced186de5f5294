"""Mean and variance in one pass, accurate for any mean and with outliers anywhere.

The sums of `x - shift` and of its square also show whether `shift` was near the mean. If it was not, they are computed
again with the mean as the shift, while the data is still in cache.

The results are the mean and M2, the sum of squared deviations from it. Without centring, the mean is 0.
"""

import math
from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import DoublePointer, Matrix, add_axis
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, reduce_sum, splat, store, to_float32
from custom_ops.microkernels.copy import repeat_elements
from custom_ops.microkernels.reductions import ColumnBlock, ColumnSums, sum_columns, sum_rows
from ortnorm.planning.arithmetic import LANES

_MAX_CANCELLATION = 0.8
"""The largest fraction of the sum of squares that may be due to the shift's distance from the mean."""


class VarianceParams(NamedTuple):
    """How M2 becomes the divisor of a norm."""

    is_centered: bool
    correction: int
    epsilon: float
    epsilon_outside: float
    min_deviation: float
    clamped_deviation: float
    """It replaces a deviation that is not above `min_deviation`."""


def create_variance_params(is_centered: bool, epsilon: float, epsilon_outside: float) -> VarianceParams:
    return VarianceParams(is_centered, 0, epsilon, epsilon_outside, min_deviation=0.0, clamped_deviation=0.0)


def compute_deviation(params: VarianceParams, m2: float, count: float) -> float:
    variance = m2 * (1 / max(count - params.correction, 0.0))
    deviation = math.sqrt(variance + params.epsilon) + params.epsilon_outside
    return params.clamped_deviation if deviation <= params.min_deviation else deviation


def _is_shift_accurate(shifted_sum: float, squares: float, inverse_count: float) -> bool:
    # `and` would be a branch, which keeps LLVM from vectorizing the loop over the channels.
    return (shifted_sum * shifted_sum * inverse_count <= _MAX_CANCELLATION * squares) & (squares < math.inf)


def _compute_m2(shifted_sum: float, squares: float, inverse_count: float) -> float:
    m2 = squares - shifted_sum * shifted_sum * inverse_count
    return 0.0 if m2 < 0 else m2


@always_inline
def compute_row_moments(rows: Matrix, row_count: int, row_length: int, is_centered: bool) -> tuple[float, float]:
    """Return the mean and M2 of all elements."""
    if not is_centered:
        return 0.0, sum_rows(rows, row_count, row_length, splat(0))[1]
    inverse_count = 1 / (row_count * row_length)
    shift = to_float32(reduce_sum(load(rows[0], 0)) / LANES if row_length > TUNING.max_short_row else 0.0)
    for attempt in range(2):
        shifted_sum, squares = sum_rows(rows, row_count, row_length, splat(shift))
        mean = shift + shifted_sum * inverse_count
        if attempt or _is_shift_accurate(shifted_sum, squares, inverse_count):
            break
        shift = to_float32(mean)
    return mean, _compute_m2(shifted_sum, squares, inverse_count)


def bind_column_sums(column_count: int, allocator: Allocator) -> ColumnSums:
    return ColumnSums(
        shifts=allocator.allocate_floats(column_count),
        run_sums=allocator.allocate_floats(column_count),
        run_squares=allocator.allocate_floats(column_count),
        sums=allocator.allocate_doubles(column_count),
        squares=allocator.allocate_doubles(column_count),
    )


@always_inline
def _estimate_shifts(block: ColumnBlock, is_centered: bool, scratchpad: ColumnSums) -> None:
    """Use the mean of four evenly spaced rows."""
    for column in range(0, block.column_count, LANES):
        store(scratchpad.shifts, column, splat(0))
    if is_centered and block.row_count:
        first = block.rows[0]
        second = block.rows[block.row_count // 4]
        third = block.rows[block.row_count // 2]
        fourth = block.rows[block.row_count * 3 // 4]
        for channel in range(block.channels):
            total = (first[channel] + second[channel]) + (third[channel] + fourth[channel])
            scratchpad.shifts[channel] = total * to_float32(0.25)


@always_inline
def _sum_channels(block: ColumnBlock, scratchpad: ColumnSums) -> None:
    """Leave each channel's sums in the first `block.channels` columns of `scratchpad`."""
    channels = block.channels
    shifts = scratchpad.shifts
    for channel in range(channels):  # With an infinite shift, the mean of an infinity would be NaN.
        shifts[channel] = shifts[channel] if math.isfinite(shifts[channel]) else to_float32(0)
    repeat_elements(shifts, channels, block.column_count)
    sum_columns(block, scratchpad)
    for pixel in range(1, block.column_count // channels):
        for channel in range(channels):
            scratchpad.sums[channel] += add_axis(scratchpad.sums, channels)[pixel][channel]
            scratchpad.squares[channel] += add_axis(scratchpad.squares, channels)[pixel][channel]


def compute_column_moments(
    block: ColumnBlock, is_centered: bool, means: DoublePointer, m2s: DoublePointer, scratchpad: ColumnSums
) -> None:
    """Compute the mean and M2 of each channel."""
    channels = block.channels
    shifts, _, _, sums, squares = scratchpad
    inverse_count = channels / (block.row_count * block.column_count + block.last_row_length)
    _estimate_shifts(block, is_centered, scratchpad)
    for attempt in range(2):
        _sum_channels(block, scratchpad)
        if not is_centered:
            for channel in range(channels):
                means[channel] = 0.0
                m2s[channel] = squares[channel]
            return
        inaccurate_count = 0
        for channel in range(channels):
            means[channel] = shifts[channel] + sums[channel] * inverse_count
            m2s[channel] = _compute_m2(sums[channel], squares[channel], inverse_count)
            inaccurate_count += int(not _is_shift_accurate(sums[channel], squares[channel], inverse_count))
        if attempt or not inaccurate_count:
            return
        for channel in range(channels):
            shifts[channel] = means[channel]


def merge_moments(
    count: float, mean: float, m2: float, other_count: float, other_mean: float, other_m2: float
) -> tuple[float, float]:
    """Return the mean and M2 of the union of two sets of values, by Chan's formula."""
    delta = other_mean - mean
    weight = other_count / (count + other_count)
    merged_mean = mean + delta * weight if math.isfinite(delta) else mean + other_mean
    return merged_mean, m2 + other_m2 + delta * delta * (count * weight)
