"""A matrix product whose operands are scaled to int16 in blocks of input channels."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import Int16PairPointer, Matrix, Pointer, View3D, add_axis, create_view3d, get_stride
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import store
from custom_ops.microkernels.block_scaling import quantize_panel, quantize_row
from custom_ops.microkernels.gemm import GemmScales
from custom_ops.microkernels.output import StoreOps
from custom_ops.primitives.gemm import MatrixRows, multiply_rows, select_store_ops
from ortnorm.planning.arithmetic import LANES, Triple, align_up, ceil_div, compute_padded_stride
from ortnorm.planning.row_partition import GEMM_ROW_MULTIPLE, choose_chunk_channels

_MAX_BLOCK_CHANNELS = 512


class Int16Weights(NamedTuple):
    pairs: View3D
    """They are indexed by panel and pair of input channels."""
    scales: Matrix
    """They are indexed by block and column."""


class Int16Rows(NamedTuple):
    pairs: Matrix
    offsets: Pointer[int]
    scales: Matrix
    """They are indexed by block and row."""


def _choose_block_channels(channels: int) -> int:
    return choose_chunk_channels(max(channels, 1), _MAX_BLOCK_CHANNELS)


def _count_blocks(channels: int) -> int:
    return ceil_div(channels, _choose_block_channels(channels))


def _get_block_range(channels: int, block: int) -> tuple[int, int]:
    start = block * _choose_block_channels(channels)
    return start, min(start + _choose_block_channels(channels), channels)


def allocate_int16_weights(shape: tuple[int, int], allocator: Allocator) -> Int16Weights:
    channels, column_count = shape
    panel_stride = ceil_div(channels, 2) * LANES
    pairs = Int16PairPointer(allocator.allocate_floats(ceil_div(column_count, LANES) * panel_stride))
    scales = allocator.allocate_matrix(_count_blocks(channels), align_up(column_count, LANES))
    return Int16Weights(create_view3d(pairs, (panel_stride, LANES)), scales)


def allocate_int16_rows(row_count: int, channels: int, allocator: Allocator) -> Int16Rows:
    row_stride = compute_padded_stride(ceil_div(channels, 2))
    pairs = add_axis(Int16PairPointer(allocator.allocate_floats(row_count * row_stride)), row_stride)
    offsets = allocator.allocate_array(row_count, 0)
    return Int16Rows(pairs, offsets, allocator.allocate_matrix(_count_blocks(channels), row_count))


def select_columns(weights: Int16Weights, first_column: int) -> Int16Weights:
    """`first_column` starts a panel."""
    return Int16Weights(weights.pairs[first_column // LANES :], weights.scales[:, first_column:])


def select_rows(rows: Int16Rows, first_row: int) -> Int16Rows:
    return Int16Rows(rows.pairs, rows.offsets[first_row:], rows.scales[:, first_row:])


def quantize_weights(panels: View3D, shape: tuple[int, int], target: Int16Weights) -> None:
    """`panels` are indexed by panel and input channel, and have `shape` unpacked."""
    channels, column_count = shape
    for panel in range(ceil_div(column_count, LANES)):
        for block in range(_count_blocks(channels)):
            start, end = _get_block_range(channels, block)
            scales = quantize_panel(panels[panel][start:], end - start, target.pairs[panel][start // 2 :])
            store(target.scales[block], panel * LANES, scales)


def quantize_rows(source: MatrixRows, channels: int, target: Int16Rows) -> None:
    block_channels = _choose_block_channels(channels)
    block_count = _count_blocks(channels)
    for row in range(source.row_count):
        target.offsets[row] = row * get_stride(target.pairs)
        for block in range(block_count):
            start = block * block_channels
            values = source.data[source.offsets[row] + start :]
            pairs = Int16PairPointer(target.pairs[row][start // 2 :])
            target.scales[block][row] = quantize_row(values, min(block_channels, channels - start), pairs)


def multiply_int16_blocks(
    rows: Int16Rows, weights: Int16Weights, shape: Triple, output: Matrix, store_ops: StoreOps
) -> None:
    """`shape` has the rows, the input channels and the columns. The last block applies `store_ops`."""
    row_count, channels, column_count = shape
    prefetch_distance = GEMM_ROW_MULTIPLE * get_stride(rows.pairs)
    for block in range(_count_blocks(channels) if TUNING.has_int16_gemm else 0):
        start, end = _get_block_range(channels, block)
        multiply_rows(
            MatrixRows(rows.pairs[0][start // 2 :], rows.offsets, row_count, prefetch_distance),
            weights.pairs[:, start // 2 :],
            (ceil_div(end - start, 2), column_count),
            output,
            select_store_ops(store_ops, start == 0, end == channels),
            GemmScales(rows.scales[block], weights.scales[block]),
        )
