"""One tile of a 1x1 convolution, on one thread. The GEMM reads the input and writes the output in place."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import Matrix, View3D, View4D, allocate_stack, get_stride
from custom_ops.microkernels.output import create_plain_store
from custom_ops.primitives.gemm import MatrixRows, multiply_chunks
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from ortnorm.planning.arithmetic import LANES, ceil_div
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.planning.row_partition import GEMM_ROW_MULTIPLE, MAX_GEMM_ROWS, choose_chunk_channels, split_aligned_range


class PointwiseLayer(NamedTuple):
    weights: View3D
    """They are indexed by panel and input channel."""
    input_channels: int
    output_channels: int
    chunk_channels: int
    """The input channels of one float32 sum."""
    epilogue: LayerEpilogue


def create_pointwise_layer(descriptor: ConvDescriptor, weights: View4D, epilogue: LayerEpilogue) -> PointwiseLayer:
    chunk_channels = choose_chunk_channels(descriptor.input_channels, TUNING.pointwise_chunk_channels)
    return PointwiseLayer(
        weights[:, 0], descriptor.input_channels, descriptor.output_channels, chunk_channels, epilogue
    )


def _multiply_rows(layer: PointwiseLayer, x: Matrix, channel_range: tuple[int, int], tile: OutputTile) -> None:
    row_offsets = allocate_stack(MAX_GEMM_ROWS, 0)
    for row in range(tile.row_count):
        row_offsets[row] = row * get_stride(x)
    first_channel, end_channel = channel_range
    is_last = end_channel == layer.input_channels
    accumulates = first_channel > 0
    multiply_chunks(
        MatrixRows(x[0], row_offsets, tile.row_count, GEMM_ROW_MULTIPLE * get_stride(x)),
        layer.weights[tile.first_channel // LANES :, first_channel:],
        (end_channel - first_channel, tile.channel_count),
        layer.chunk_channels,
        tile.data,
        create_store_ops(layer.epilogue, tile, accumulates) if is_last else create_plain_store(accumulates),
    )
    if is_last:
        finish_tile(layer.epilogue, tile)


def compute_pointwise_tile(layer: PointwiseLayer, x: Matrix, channel_range: tuple[int, int], tile: OutputTile) -> None:
    """Add the products of a range of input channels, at the first of which `x` starts.

    The ranges of a tile must come in ascending order. The first overwrites it, and the last applies the epilogue.

    for rows, up to MAX_GEMM_ROWS at a time:
        for chunk of input channels:
            compute_gemm_tile
        finish_tile
    """
    part_count = ceil_div(tile.row_count, MAX_GEMM_ROWS)
    for part in range(part_count):
        start, end = split_aligned_range(tile.row_count, GEMM_ROW_MULTIPLE, part_count, part)
        rows = tile._replace(data=tile.data[start:], residual=tile.residual[start:], row_count=end - start)
        _multiply_rows(layer, x[start:], channel_range, rows)
