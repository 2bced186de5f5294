"""Reads a convolution's input through its prologue, and writes its output through its epilogue.

A *sample group* is one group of one sample. Its index is `sample * group_count + group`.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import (
    FloatPointer,
    Matrix,
    View3D,
    View4D,
    add_axis,
    allocate_stack,
    create_view4d,
    get_address,
    get_stride,
    view_pixels,
)
from custom_ops.dsl.vector import load, store, to_float32
from custom_ops.microkernels.epilogue import Tile, create_post_ops
from custom_ops.primitives.coefficients import get_coefficients
from custom_ops.primitives.conv.problem import ConvOutput, ConvProblem
from custom_ops.primitives.epilogue import apply_epilogue_to_pixels, create_tile
from custom_ops.primitives.padding import STAGING_ELEMENTS, Window, WindowSource, get_source_shape, write_window
from ortnorm.planning.arithmetic import LANES, Triple, align_down, ceil_div, count_elements


class OutputRow(NamedTuple):
    """Output pixels along the width, `pixel_stride` apart."""

    sample_group: int
    start: Triple
    pixel_count: int
    pixel_stride: int


def _view_sample(
    data: FloatPointer, shape: Triple, channels: int, plane_stride: int, sample: int, first_channel: int
) -> View4D:
    if not plane_stride:
        return view_pixels(data, shape, channels)[sample * shape[0] :][..., first_channel:]
    slice_stride = shape[1] * shape[2]
    if plane_stride == slice_stride:  # The depth axis may be the batch, with all of a sample's planes in each slice.
        slice_stride *= channels
    offset = sample * channels * count_elements(shape) + first_channel * plane_stride
    return create_view4d(data[offset:], (slice_stride, shape[2], 1))


def pack_input_window(
    problem: ConvProblem, sample_group: int, first_channel: int, channel_count: int, window: Window, target: View3D
) -> None:
    """`first_channel` counts from the start of the group."""
    conv_input = problem.input
    shape = get_source_shape(conv_input.padding)
    sample, group = divmod(sample_group, problem.descriptor.group_count)
    first_channel += group * problem.descriptor.input_channels
    end_channel = first_channel + channel_count
    channel = first_channel
    tensors = conv_input.tensors
    while channel < end_channel:
        tensor = tensors[0]
        tensors = tensors[1:]
        count = min(tensor.first_channel + tensor.channels, end_channel) - channel
        if count <= 0:
            continue
        tensor_channel = channel - tensor.first_channel
        x = _view_sample(tensor.data, shape, tensor.channels, conv_input.plane_stride, sample, tensor_channel)
        source = WindowSource(
            x=x,
            residual=x,
            channels=count,
            coefficients=get_coefficients(conv_input.tables[sample], channel),
            period=conv_input.period if count == conv_input.channels else count,
            post_ops=create_post_ops(conv_input.activation),
            plane_stride=conv_input.plane_stride,
            is_identity=conv_input.is_identity,
        )
        write_window(source, conv_input.padding, window, target[..., channel - first_channel :])
        channel += count


def compact_rows(rows: Matrix, row_count: int, row_length: int) -> Matrix:
    """Remove the unused lanes between rows of whole vectors, in place."""
    compacted = add_axis(rows[0], row_length)
    if row_length < get_stride(rows):
        for row in range(1, row_count):
            for column in range(0, row_length, LANES):
                store(compacted[row], column, load(rows[row], column))
    return compacted


def _view_row(data: FloatPointer, output: ConvOutput, sample: int, row: OutputRow) -> Matrix:
    z, y, x = row.start
    return view_pixels(data, output.shape, output.channels)[sample * output.shape[0] + z][y][x :: row.pixel_stride]


def _add_matrix(accumulators: Matrix, addend: Matrix, row_count: int, column_count: int) -> None:
    tail_start = align_down(column_count, LANES)
    for row in range(row_count):
        target = accumulators[row]
        source = addend[row]
        for column in range(0, tail_start, LANES):
            store(target, column, load(target, column) + load(source, column))
        for column in range(tail_start, column_count):
            target[column] += source[column]


def _store_planar_row(output: ConvOutput, tile: Tile, sample: int, row: OutputRow, first_channel: int) -> None:
    z, y, x = row.start
    channels = tile.column_count
    planes = _view_sample(output.data, output.shape, output.channels, output.plane_stride, sample, first_channel)
    pixels = planes[z][y][x :: row.pixel_stride]
    coefficients = get_coefficients(output.table, first_channel)
    period = output.period if channels == output.channels else channels
    staged = add_axis(FloatPointer(allocate_stack(STAGING_ELEMENTS, to_float32(0))), channels)
    capacity = STAGING_ELEMENTS // channels
    for part in range(ceil_div(tile.row_count, capacity)):
        start = part * capacity
        count = min(capacity, tile.row_count - start)
        staged_tile = create_tile(tile.source[start:], staged, tile.residual[start:], count, channels)
        apply_epilogue_to_pixels(staged_tile, coefficients, period, output.post_ops)
        for channel in range(channels):
            for pixel in range(count):
                pixels[start + pixel][channel * output.plane_stride] = staged[pixel][channel]


@always_inline
def store_output_row(
    problem: ConvProblem, accumulators: Matrix, row: OutputRow, first_channel: int, channel_count: int
) -> None:
    """`first_channel` counts from the start of the group. `accumulators` may be overwritten."""
    output = problem.output
    sample, group = divmod(row.sample_group, problem.descriptor.group_count)
    first_channel += group * problem.descriptor.output_channels
    if channel_count == output.channels < get_stride(accumulators) and row.pixel_stride == 1:
        accumulators = compact_rows(accumulators, row.pixel_count, channel_count)  # The epilogue's rows are then long.
    if get_address(output.addend):
        addend = _view_row(output.addend, output, sample, row)[:, first_channel:]
        _add_matrix(accumulators, addend, row.pixel_count, channel_count)
    target = _view_row(output.data, output, sample, row)[:, first_channel:]
    residual = _view_row(output.residual, output, sample, row)[:, first_channel:]
    tile = create_tile(accumulators, target, residual, row.pixel_count, channel_count)
    if output.plane_stride:
        _store_planar_row(output, tile, sample, row, first_channel)
    else:
        apply_epilogue_to_pixels(tile, get_coefficients(output.table, first_channel), output.period, output.post_ops)
