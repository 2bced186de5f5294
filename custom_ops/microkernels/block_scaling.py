"""Scales blocks of floats to int16, so that the int32 dot product of a row and a column cannot overflow.

By the Cauchy-Schwarz inequality, it is at most the product of their L2 norms. Rounding adds at most 12 to the norm of a
block of 576 values, and (MAX_ROW_NORM + 12) * (MAX_COLUMN_NORM + 12) < 2³¹.
"""

import math

from custom_ops.dsl.integer_vector import store_int16, store_pairs
from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Int16PairPointer, Matrix
from custom_ops.dsl.vector import Vec, compute_square_root, load, max_nonnegative, reduce_sum, splat, to_float32, where
from ortnorm.planning.arithmetic import LANES, align_down, ceil_div

MAX_ROW_NORM = 32700
"""Each value of the row then fits int16 too."""
MAX_COLUMN_NORM = 65500
MIN_MAGNITUDE = 2.0**-110
"""A smaller column is scaled as if it had this magnitude, so that its factor is finite."""
_MAX_INT16 = 32767
_MIN_SAFE_SQUARES = 2.0**-80
_PRESCALE = 2.0**70
"""It moves a block whose squares underflow, or its reciprocal one whose squares overflow, to where they do not."""


@always_inline
def _sum_squares(source: FloatPointer, count: int, prescale: float) -> float:
    even_sums = splat(0)
    odd_sums = splat(0)
    paired_count = align_down(count, 2 * LANES)
    for offset in range(0, paired_count, 2 * LANES):
        even = load(source, offset) * prescale
        odd = load(source, offset + LANES) * prescale
        even_sums += even * even
        odd_sums += odd * odd
    if paired_count < count:
        even = load(source, paired_count, count - paired_count) * prescale
        odd = load(source, paired_count + LANES, count - paired_count - LANES) * prescale
        even_sums += even * even
        odd_sums += odd * odd
    return reduce_sum(even_sums + odd_sums)


@always_inline
def _store_row(source: FloatPointer, count: int, prescale: float, squares: float, target: Int16PairPointer) -> float:
    norm = math.sqrt(max(squares, to_float32(_MIN_SAFE_SQUARES)))
    factor = to_float32(MAX_ROW_NORM) / norm
    tail_start = align_down(count, LANES)
    for offset in range(0, tail_start, LANES):
        store_int16(target, offset, load(source, offset) * prescale * factor)
    if tail_start < count:
        store_int16(target, tail_start, load(source, tail_start, count - tail_start) * prescale * factor)
    return norm * to_float32(1 / MAX_ROW_NORM / prescale)


def _quantize_extreme_row(source: FloatPointer, count: int, is_tiny: bool, target: Int16PairPointer) -> float:
    prescale = _PRESCALE if is_tiny else 1 / _PRESCALE
    squares = _sum_squares(source, count, prescale)
    if math.isfinite(squares):
        return _store_row(source, count, prescale, squares, target)
    # With a scale of infinity and the signs of the infinite values, the products are those of float32.
    for offset in range(0, count, LANES):
        values = load(source, offset, count - offset)
        store_int16(target, offset, where(abs(values) < math.inf, 0, where(values < 0, -1, 1)))
    return squares


def quantize_row(source: FloatPointer, count: int, target: Int16PairPointer) -> float:
    """Return the scale. `target` has room for whole vectors, and is padded with zeros."""
    squares = _sum_squares(source, count, 1.0)
    if _MIN_SAFE_SQUARES < squares < math.inf:
        return _store_row(source, count, 1.0, squares, target)
    return _quantize_extreme_row(source, count, squares < 1, target)


def quantize_panel(panel: Matrix, channel_count: int, target: Matrix) -> Vec:
    """Write a vector of pairs for every two channels of `panel`, and return each column's scale."""
    maxima = splat(MIN_MAGNITUDE)
    for channel in range(channel_count):
        maxima = max_nonnegative(maxima, abs(load(panel[channel], 0)))
    reciprocals = 1 / maxima
    squares = splat(0)
    for channel in range(channel_count):
        normalized = load(panel[channel], 0) * reciprocals
        squares += normalized * normalized
    max_peaks = MAX_COLUMN_NORM / compute_square_root(squares)
    factors = where(max_peaks > _MAX_INT16, _MAX_INT16, max_peaks) * reciprocals
    for pair in range(ceil_div(channel_count, 2)):
        second = load(panel[2 * pair + 1], 0) if 2 * pair + 1 < channel_count else splat(0)
        store_pairs(Int16PairPointer(target[pair]), load(panel[2 * pair], 0) * factors, second * factors)
    return 1 / factors
