"""Sums of `x - shift` and of its square, in float32 over short runs and in float64 across the runs.

Long inputs are read as several interleaved streams, because memory delivers more to those than to a single one.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import DoublePointer, FloatPointer, Matrix, add_axis
from custom_ops.dsl.vector import Vec, extend_to_float64, load, mask_first_lanes, reduce_sum, splat, store, where
from ortnorm.planning.arithmetic import LANES, align_down


@always_inline
def _load_shifted(x: FloatPointer, shift: Vec, lane_count: int) -> Vec:
    return where(mask_first_lanes(lane_count), load(x, 0, lane_count) - shift, 0)


@always_inline
def _sum_vectors(vectors: Matrix, count: int, shift: Vec, lane_count: int) -> tuple[Vec, Vec]:
    """Return the sums and the sums of squares. Two dependency chains hide the latency of the additions."""
    even_sums = odd_sums = even_squares = odd_squares = splat(-0.0)
    for _ in range(count >> 1):
        even = _load_shifted(vectors[0], shift, lane_count)
        odd = _load_shifted(vectors[1], shift, lane_count)
        even_sums += even
        odd_sums += odd
        even_squares += even * even
        odd_squares += odd * odd
        vectors = vectors[2:]
    if count & 1:
        even = _load_shifted(vectors[0], shift, lane_count)
        even_sums += even
        even_squares += even * even
    return even_sums + odd_sums, even_squares + odd_squares


def _get_stream_length(count: int) -> int:
    """Split `count` vectors or rows among the streams. An odd length maps long streams to different cache sets."""
    length = count // TUNING.stream_count
    return length - 1 if length > TUNING.float32_run_vectors and length % 2 == 0 else length


@always_inline
def _sum_short_row(x: FloatPointer, length: int, shift: Vec) -> tuple[Vec, Vec]:
    vectors = add_axis(x, LANES)
    vector_count = length // LANES
    tail_length = length % LANES
    sums, squares = _sum_vectors(vectors, vector_count, shift, LANES)
    if tail_length:
        tail = _load_shifted(vectors[vector_count], shift, tail_length)
        sums += tail
        squares += tail * tail
    return sums, squares


@always_inline
def sum_rows(rows: Matrix, row_count: int, row_length: int, shift: Vec) -> tuple[float, float]:
    """Return the sum and the sum of squares of all elements.

    for row:
        for run:                       # Added in float64.
            for position in the run:   # Added in float32.
                for stream: add one vector
        add what is left after the streams
    """
    if row_count == 1 and row_length <= TUNING.max_short_row:
        sums, squares = _sum_short_row(rows[0], row_length, shift)
        return float(reduce_sum(sums)), float(reduce_sum(squares))
    total_sums = total_squares = extend_to_float64(splat(0))
    stream_length = _get_stream_length(row_length // LANES) if row_length > TUNING.max_short_row else 0
    streamed_count = TUNING.stream_count * stream_length
    for row in range(row_count):
        vectors = add_axis(rows[row], LANES)
        run_start = 0
        while run_start < stream_length:
            sums = squares = splat(0)
            for position in range(run_start, min(run_start + TUNING.float32_run_vectors, stream_length)):
                new_sums, new_squares = _sum_vectors(
                    vectors[position::stream_length], TUNING.stream_count, shift, LANES
                )
                sums += new_sums
                squares += new_squares
            total_sums += extend_to_float64(sums)
            total_squares += extend_to_float64(squares)
            run_start += TUNING.float32_run_vectors
        sums, squares = _sum_short_row(vectors[streamed_count], row_length - streamed_count * LANES, shift)
        total_sums += extend_to_float64(sums)
        total_squares += extend_to_float64(squares)
    return reduce_sum(total_sums), reduce_sum(total_squares)


class ColumnBlock(NamedTuple):
    """Rows whose column `i` belongs to channel `i % channels`."""

    rows: Matrix
    row_count: int
    column_count: int
    last_row_length: int
    """The length of a partial row after the others, or 0."""
    channels: int


class ColumnSums(NamedTuple):
    """Each buffer has one value for each column."""

    shifts: FloatPointer
    run_sums: FloatPointer
    run_squares: FloatPointer
    sums: DoublePointer
    squares: DoublePointer


@always_inline
def _accumulate_vector(rows: Matrix, row_count: int, column: int, lane_count: int, result: ColumnSums) -> None:
    sums, squares = _sum_vectors(rows[:, column:], row_count, load(result.shifts, column), lane_count)
    store(result.run_sums, column, load(result.run_sums, column) + sums)
    store(result.run_squares, column, load(result.run_squares, column) + squares)


@always_inline
def _accumulate_rows(rows: Matrix, row_count: int, column_count: int, result: ColumnSums) -> None:
    tail_start = align_down(column_count, LANES)
    for column in range(0, tail_start, LANES):
        _accumulate_vector(rows, row_count, column, LANES, result)
    if column_count % LANES:
        _accumulate_vector(rows, row_count, tail_start, column_count % LANES, result)


def sum_columns(block: ColumnBlock, result: ColumnSums) -> None:
    """Fill `result.sums` and `result.squares`, given `result.shifts`.

    for run:                           # Added in float64.
        for position in the run:       # Added in float32.
            for vector of columns:
                for stream: add one row
    """
    rows, row_count, column_count, last_row_length, _ = block
    stream_length = _get_stream_length(row_count)
    streamed_count = TUNING.stream_count * stream_length
    for column in range(0, column_count, LANES):
        store(result.sums, column, splat(0))
        store(result.squares, column, splat(0))
    run_start = 0
    while run_start < max(stream_length, 1):
        run_end = min(run_start + TUNING.float32_run_vectors, stream_length)
        for column in range(0, column_count, LANES):
            store(result.run_sums, column, splat(0))
            store(result.run_squares, column, splat(0))
        for position in range(run_start, run_end):
            _accumulate_rows(rows[position::stream_length], TUNING.stream_count, column_count, result)
        if run_end == stream_length:
            if streamed_count < row_count:
                _accumulate_rows(rows[streamed_count:], row_count - streamed_count, column_count, result)
            _accumulate_rows(rows[row_count:], 1, last_row_length, result)
        for column in range(0, column_count, LANES):
            run_sums = extend_to_float64(load(result.run_sums, column))
            store(result.sums, column, load(result.sums, column) + run_sums)
            run_squares = extend_to_float64(load(result.run_squares, column))
            store(result.squares, column, load(result.squares, column) + run_squares)
        run_start += TUNING.float32_run_vectors
