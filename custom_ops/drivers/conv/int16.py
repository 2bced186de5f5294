"""The driver of a direct convolution of 8-bit integers, on the int16 GEMM. Its input has been padded already."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import (
    FloatPointer,
    Int16PairPointer,
    Pointer,
    add_axis,
    create_view3d,
    get_address,
    get_stride,
)
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.microkernels.gemm import ALL_OFFSETS, GemmInput, GemmParams, GemmScales, TapOffset, Taps
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.gemm import compute_split_gemm
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from custom_ops.primitives.padding import get_padded_shape
from ortnorm.planning.arithmetic import LANES, Triple, count_elements, unravel_index
from ortnorm.planning.row_partition import (
    GEMM_ROW_MULTIPLE,
    MAX_GEMM_ROWS,
    RowPartition,
    count_row_parts,
    count_row_tasks,
    get_row_part,
    get_row_task,
)
from ortnorm.planning.unpacked_plan import partition_pointwise


class Int16ConvProblem(NamedTuple):
    conv: ConvProblem
    """Its descriptor and its weights count the input channels in pairs. It has one group, and is not transposed."""
    x: Int16PairPointer
    input_scale: float
    weight_scales: FloatPointer
    """One for each output channel, in whole panels."""


class _Params(NamedTuple):
    problem: Int16ConvProblem
    partition: RowPartition


class _Scratchpad(NamedTuple):
    row_offsets: Pointer[int]
    tap_offsets: Pointer[TapOffset]
    row_scales: FloatPointer


def _bind_scratchpad(params: _Params, allocator: Allocator) -> _Scratchpad:
    tap_count = count_elements(params.problem.conv.descriptor.kernel_shape)
    return _Scratchpad(
        row_offsets=allocator.allocate_array(MAX_GEMM_ROWS, 0),
        tap_offsets=allocator.allocate_array(tap_count, TapOffset(0, 0)),
        row_scales=allocator.allocate_floats(MAX_GEMM_ROWS),
    )


def _count_output_pixels(conv: ConvProblem) -> int:
    return conv.batch_size * count_elements(conv.output.shape)


def _get_input_offset(conv: ConvProblem, position: Triple, steps: Triple) -> int:
    _, height, width = get_padded_shape(conv.input.padding)
    z, y, x = position
    return ((z * steps[0] * height + y * steps[1]) * width + x * steps[2]) * conv.descriptor.input_channels


def _list_taps(conv: ConvProblem, tap_offsets: Pointer[TapOffset]) -> Taps:
    """A row of taps that is contiguous in memory counts as one."""
    descriptor = conv.descriptor
    merged_count = descriptor.kernel_shape[2] if descriptor.dilations[2] == 1 else 1
    tap_count = count_elements(descriptor.kernel_shape) // merged_count
    for index in range(tap_count):
        tap = index * merged_count
        offset = _get_input_offset(conv, unravel_index(tap, descriptor.kernel_shape), descriptor.dilations)
        tap_offsets[index] = TapOffset(offset, tap * descriptor.input_channels * LANES)
    return Taps(tap_offsets, tap_count, merged_count * descriptor.input_channels)


def _list_pixels(conv: ConvProblem, first_pixel: int, pixel_count: int, row_offsets: Pointer[int]) -> None:
    descriptor = conv.descriptor
    sample_stride = count_elements(get_padded_shape(conv.input.padding)) * descriptor.input_channels
    index = 0
    while index < pixel_count:
        sample, pixel = divmod(first_pixel + index, count_elements(conv.output.shape))
        position = unravel_index(pixel, conv.output.shape)
        offset = sample * sample_stride + _get_input_offset(conv, position, descriptor.strides)
        for x in range(min(conv.output.shape[2] - position[2], pixel_count - index)):
            row_offsets[index] = offset + x * descriptor.strides[2] * descriptor.input_channels
            index += 1


def _compute_tile(
    problem: Int16ConvProblem, taps: Taps, first_pixel: int, tile: OutputTile, scratchpad: _Scratchpad
) -> None:
    conv = problem.conv
    output = conv.output
    has_addend = get_address(output.addend) != 0
    for row in range(tile.row_count if has_addend else 0):
        addend = output.addend[(first_pixel + row) * output.channels + tile.first_channel :]
        copy_elements(addend, tile.data[row], tile.channel_count)
    _list_pixels(conv, first_pixel, tile.row_count, scratchpad.row_offsets)
    prefetch_distance = GEMM_ROW_MULTIPLE * conv.descriptor.strides[2] * conv.descriptor.input_channels
    epilogue = LayerEpilogue(output.table, output.post_ops)
    panels = conv.packed_weights[tile.first_channel // LANES :]
    params = GemmParams(
        input=GemmInput(add_axis(problem.x, 0), scratchpad.row_offsets, tile.row_count, prefetch_distance, ALL_OFFSETS),
        taps=taps,
        weights=create_view3d(Int16PairPointer(panels[0][0][0]), (get_stride(panels), 0)),
        column_count=tile.channel_count,
        pads_half_panel=False,
        output=add_axis(tile.data, 0),
        store_ops=create_store_ops(epilogue, tile, has_addend),
        scales=GemmScales(scratchpad.row_scales, problem.weight_scales[tile.first_channel :]),
    )
    if TUNING.has_int16_gemm:
        compute_split_gemm(params, 1, TUNING.pointwise_chunk_channels)
    finish_tile(epilogue, tile)


@parallel_kernel(_bind_scratchpad)
def _compute_tiles(params: _Params, task_index: int, scratchpad: _Scratchpad) -> None:
    conv = params.problem.conv
    task = get_row_task(params.partition, task_index)
    taps = _list_taps(conv, scratchpad.tap_offsets)
    fill_elements(scratchpad.row_scales, MAX_GEMM_ROWS, params.problem.input_scale)
    y = add_axis(conv.output.data, conv.output.channels)[:, task.first_channel :]
    residual = add_axis(conv.output.residual, conv.output.channels)[:, task.first_channel :]
    for part in range(count_row_parts(task, _count_output_pixels(conv), MAX_GEMM_ROWS)):
        start, end = get_row_part(task, _count_output_pixels(conv), MAX_GEMM_ROWS, part)
        tile = OutputTile(
            y[start:], residual[start:], end - start, task.first_channel, task.end_channel - task.first_channel
        )
        _compute_tile(params.problem, taps, start, tile, scratchpad)


def run_int16_conv(runtime: Runtime, problem: Int16ConvProblem) -> None:
    descriptor = problem.conv.descriptor
    pair_count = count_elements(descriptor.kernel_shape) * descriptor.input_channels
    partition = partition_pointwise(
        _count_output_pixels(problem.conv), pair_count, descriptor.output_channels, runtime.thread_count, TUNING
    )
    _compute_tiles(runtime, _Params(problem, partition), count_row_tasks(partition))
