"""How the GEMM and depthwise microkernels store their accumulators, with the steps that are cheap in registers."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import (
    FloatPointer,
    Matrix,
    Pointer,
    View,
    WordPointer,
    add_axis,
    allocate_stack,
    get_address,
    prefetch_for_read,
    prefetch_for_write,
)
from custom_ops.dsl.vector import Vec, count_lanes, load_like, resize_like, splat, store, where
from custom_ops.microkernels.activations import clip_vector
from custom_ops.microkernels.copy import store_partial_vector
from ortnorm.planning.arithmetic import LANES
from ortnorm.schemas.activations import Activation

MAX_MR = 7
_MAX_NR = 4
MAX_ACCUMULATORS = MAX_MR * _MAX_NR

Accumulators = View[Pointer[Vec]]
"""They are indexed by row and panel. With constant indices, they stay in registers."""


class EpilogueRows(NamedTuple):
    """Where a separate epilogue will write and read. Prefetching hides the time that other cores take to release it."""

    offsets: Pointer[int]
    """One for each row, or null if there is no such epilogue."""
    target: FloatPointer
    operand: FloatPointer


class StoreOps(NamedTuple):
    """output = activation(sum [+ output] [+ bias] [+ residual])"""

    accumulates: bool
    bias: FloatPointer
    """Null if there is none."""
    residual: Matrix
    has_residual: bool
    activation: Activation
    """One for which `is_register_activation` is true."""
    low: FloatPointer
    high: FloatPointer
    """With `low`, the bounds of Clip for each column."""
    epilogue_rows: EpilogueRows


def is_register_activation(activation: Activation) -> bool:
    return activation == Activation.None_ or activation == Activation.Relu or activation == Activation.Clip


def create_plain_store(accumulates: bool) -> StoreOps:
    null = FloatPointer(0)
    return StoreOps(
        accumulates,
        null,
        add_axis(null, 0),
        False,
        Activation.None_,
        null,
        null,
        EpilogueRows(WordPointer(0), null, null),
    )


@always_inline
def clear_accumulators(mr: int, nr: int, storage: Pointer[Vec], zero: Vec) -> Accumulators:
    """`storage` must have MAX_ACCUMULATORS vectors."""
    accumulators = add_axis(storage, _MAX_NR)
    for row in range(mr):
        for panel in range(nr):
            accumulators[row][panel] = zero
    return accumulators


@always_inline
def prefetch_operands(mr: int, nr: int, ops: StoreOps, output: Matrix, start: tuple[int, int]) -> None:
    """Fetch what `store_accumulators` will read from a whole tensor, while the sums are being computed."""
    first_row, column = start
    if ops.accumulates:
        for row in range(mr):
            for panel in range(nr):
                prefetch_for_write(output[first_row + row], column + panel * LANES)
    if ops.has_residual:
        for row in range(mr):
            for panel in range(nr):
                prefetch_for_read(ops.residual[first_row + row], column + panel * LANES)
    offsets, target, operand = ops.epilogue_rows
    if get_address(offsets):
        for row in range(mr):
            for panel in range(nr):
                prefetch_for_write(target, offsets[first_row + row] + column + panel * LANES)
                prefetch_for_read(operand, offsets[first_row + row] + column + panel * LANES)


@always_inline
def _add_rows(mr: int, nr: int, sums: Accumulators, addend: Matrix, lane_count: int) -> None:
    for row in range(mr):
        for panel in range(nr):
            sums[row][panel] += load_like(sums[row][panel], addend[row], panel * LANES, lane_count)


@always_inline
def _apply_store_ops(
    mr: int, nr: int, sums: Accumulators, ops: StoreOps, output: Matrix, start: tuple[int, int], lane_count: int
) -> None:
    first_row, column = start
    if ops.accumulates:
        _add_rows(mr, nr, sums, output[first_row:, column:], lane_count)
    if get_address(ops.bias):
        _add_rows(mr, nr, sums, add_axis(ops.bias[column:], 0), lane_count)
    if ops.has_residual:
        _add_rows(mr, nr, sums, ops.residual[first_row:, column:], lane_count)
    if ops.activation == Activation.Relu:
        for row in range(mr):
            for panel in range(nr):
                sums[row][panel] = where(sums[row][panel] < 0, 0, sums[row][panel])
    elif ops.activation == Activation.Clip:
        for panel in range(nr):
            low = load_like(sums[0][0], ops.low, column + panel * LANES, lane_count)
            high = load_like(sums[0][0], ops.high, column + panel * LANES, lane_count)
            for row in range(mr):
                sums[row][panel] = clip_vector(sums[row][panel], low, high)


def _store_partial_panel(
    sums: Pointer[Vec], row_count: int, ops: StoreOps, output: Matrix, start: tuple[int, int], lane_count: int
) -> None:
    first_row, column = start
    for row in range(row_count):
        _apply_store_ops(1, 1, add_axis(sums[row:], 0), ops, output, (first_row + row, column), lane_count)
        store_partial_vector(output[first_row + row][column:], sums[row], lane_count)


@always_inline
def store_accumulators(
    mr: int, nr: int, sums: Accumulators, ops: StoreOps, output: Matrix, start: tuple[int, int], column_count: int
) -> None:
    """`start` is the first row and the first column. Only if `nr` is 1 may the sums extend past `column_count`."""
    first_row, column = start
    if nr == 1 and column + count_lanes(sums[0][0]) > column_count:
        spilled = allocate_stack(MAX_MR, splat(0))
        for row in range(mr):
            spilled[row] = resize_like(sums[row][0], splat(0))
        _store_partial_panel(spilled, mr, ops, output, start, column_count - column)
        return
    _apply_store_ops(mr, nr, sums, ops, output, start, LANES)
    for row in range(mr):
        for panel in range(nr):
            store(output[first_row + row], column + panel * LANES, sums[row][panel])
