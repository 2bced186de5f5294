"""The driver of a depthwise convolution. Each task computes one segment of some rows."""

from typing import NamedTuple

from custom_ops.drivers.conv.materialization import get_sliding_window, materialize_input
from custom_ops.drivers.inverted_residual import run_inverted_residual
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, add_axis, get_address, view_rows
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.depthwise import KernelRow
from custom_ops.microkernels.output import create_plain_store
from custom_ops.primitives.conv.problem import ConvProblem, is_plain_output, merge_groups
from custom_ops.primitives.conv.tensor_io import OutputRow, store_output_row
from custom_ops.primitives.depthwise import (
    UNLIMITED_PERIOD,
    DepthwiseLayer,
    InputRows,
    allocate_kernel_rows,
    compute_depthwise_row,
    create_depthwise_layer,
)
from custom_ops.primitives.gate import GateParams
from custom_ops.primitives.inverted_residual import BlockProblem
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from custom_ops.primitives.pointwise import create_pointwise_layer
from ortnorm.planning.arithmetic import LANES, ceil_div, round_up
from ortnorm.planning.block_plan import BlockShape
from ortnorm.planning.geometry import count_panels
from ortnorm.planning.row_partition import RowPartition, RowTask, count_row_tasks, get_row_task
from ortnorm.planning.unpacked_plan import has_aliased_pixels, partition_depthwise
from ortnorm.planning.windows import unravel_row
from ortnorm.schemas.inverted_residual import GateFunction


class _Params(NamedTuple):
    problem: ConvProblem
    layer: DepthwiseLayer
    x: InputRows
    is_staged: bool
    """Whether the sums pass through the scratchpad."""
    partition: RowPartition


class _Scratchpad(NamedTuple):
    kernel_rows: Pointer[KernelRow]
    sums: Matrix
    interleaved_sums: Matrix


def _bind_scratchpad(params: _Params, allocator: Allocator) -> _Scratchpad:
    workload = params.partition.workload
    pixel_count = ceil_div(workload.width, workload.segment_count) if params.is_staged else 0
    return _Scratchpad(
        kernel_rows=allocate_kernel_rows(params.layer.window, allocator),
        sums=allocator.allocate_matrix(pixel_count, round_up(workload.channels, LANES)),
        interleaved_sums=allocator.allocate_matrix(pixel_count, round_up(params.problem.output.channels, LANES)),
    )


def _compute_staged_row(params: _Params, x: InputRows, task: RowTask, row: int, scratchpad: _Scratchpad) -> None:
    problem = params.problem
    multiplier = problem.descriptor.group_count
    pixel_count = task.end_pixel - task.first_pixel
    channel_count = task.end_channel - task.first_channel
    tile = OutputTile(scratchpad.sums, scratchpad.sums, pixel_count, task.first_channel, channel_count)
    for group in range(multiplier):
        layer = params.layer._replace(weights=params.layer.weights[group * count_panels(problem.descriptor) :])
        compute_depthwise_row(
            layer, x, (row, task.first_pixel), tile, create_plain_store(False), scratchpad.kernel_rows
        )
        for pixel in range(pixel_count if multiplier > 1 else 0):
            targets = add_axis(scratchpad.interleaved_sums[pixel][group:], multiplier)
            for channel in range(channel_count):
                targets[channel][0] = scratchpad.sums[pixel][channel]
    sample, z, y = unravel_row(params.layer.window, row)
    ungrouped = merge_groups(problem)._replace(output=problem.output._replace(shape=params.layer.window.output_shape))
    sums = scratchpad.interleaved_sums if multiplier > 1 else scratchpad.sums
    output_row = OutputRow(sample, (z, y, task.first_pixel), pixel_count, pixel_stride=1)
    store_output_row(ungrouped, sums, output_row, task.first_channel * multiplier, channel_count * multiplier)


def _view_pixels(data: FloatPointer, params: _Params, task: RowTask, row: int) -> Matrix:
    rows = view_rows(data, params.partition.workload.width, params.problem.output.channels)
    return rows[row][task.first_pixel :, task.first_channel :]


@parallel_kernel(_bind_scratchpad)
def _compute_rows(params: _Params, task_index: int, scratchpad: _Scratchpad) -> None:
    task = get_row_task(params.partition, task_index)
    output = params.problem.output
    epilogue = LayerEpilogue(output.table, output.post_ops)
    x = params.x._replace(data=params.x.data[..., task.first_channel :])
    for row in range(task.first_row, task.end_row):
        if params.is_staged:
            _compute_staged_row(params, x, task, row, scratchpad)
            continue
        tile = OutputTile(
            data=_view_pixels(output.data, params, task, row),
            residual=_view_pixels(output.residual, params, task, row),
            row_count=task.end_pixel - task.first_pixel,
            first_channel=task.first_channel,
            channel_count=task.end_channel - task.first_channel,
        )
        store_ops = create_store_ops(epilogue, tile, False)
        compute_depthwise_row(params.layer, x, (row, task.first_pixel), tile, store_ops, scratchpad.kernel_rows)
        finish_tile(epilogue, tile)


def _run_as_block(runtime: Runtime, problem: ConvProblem, layer: DepthwiseLayer, x: View3D) -> None:
    output = problem.output
    epilogue = LayerEpilogue(output.table, output.post_ops)
    channels = output.channels
    unused = create_pointwise_layer(problem.descriptor, problem.packed_weights, epilogue)
    y = view_rows(output.data, layer.window.output_shape[2], channels)
    shape = BlockShape(
        layer.window,
        problem.batch_size,
        channels,
        channels,
        channels,
        has_expansion=False,
        has_depthwise=True,
        has_gate=False,
        has_projection=False,
    )
    gate = GateParams(GateFunction.Sigmoid, 0.0, 0.0, 0.0)
    run_inverted_residual(runtime, BlockProblem(shape, unused, layer, epilogue, unused, unused, gate, unused, x, y, y))


def run_depthwise_conv(runtime: Runtime, problem: ConvProblem) -> None:
    channels = problem.input.channels
    layer = create_depthwise_layer(get_sliding_window(problem), problem.packed_weights, problem.tap_strides)
    window = layer.window
    x = view_rows(materialize_input(runtime, problem), window.input_shape[2], channels)
    is_staged = problem.descriptor.group_count > 1 or not is_plain_output(problem.output)
    is_image = (
        window.input_shape[0] == window.output_shape[0] == window.kernel_shape[0] == 1 and not window.pads_before[0]
    )
    fits_block = is_image and not is_staged and not get_address(problem.output.residual)
    if fits_block and has_aliased_pixels(window, channels, TUNING):  # A block copies such an input to its ring buffer.
        _run_as_block(runtime, problem, layer, x)
        return
    partition = partition_depthwise(window, problem.batch_size, channels, runtime.thread_count, TUNING)
    params = _Params(problem, layer, InputRows(x, UNLIMITED_PERIOD), is_staged, partition)
    _compute_rows(runtime, params, count_row_tasks(partition))
