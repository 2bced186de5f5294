"""One task of an inverted residual block. `planning/block_plan.py` explains the terms."""

from typing import NamedTuple

from custom_ops.dsl.memory import Matrix, Pointer, View3D, get_stride, prefetch_for_read, view_rows
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import copy_elements
from custom_ops.microkernels.depthwise import KernelRow
from custom_ops.primitives.depthwise import (
    UNLIMITED_PERIOD,
    DepthwiseLayer,
    InputRows,
    allocate_kernel_rows,
    compute_depthwise_row,
)
from custom_ops.primitives.gate import GateParams, sum_pixels
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from custom_ops.primitives.pointwise import PointwiseLayer, compute_pointwise_tile
from ortnorm.planning.arithmetic import LANES, ceil_div, compute_padded_stride
from ortnorm.planning.block_plan import BlockPlan, BlockShape, get_phase_window
from ortnorm.planning.row_partition import RowTask
from ortnorm.planning.windows import SlidingWindow, find_input_range, unravel_row

_PREFETCHED_PIXELS = 4


class BlockProblem(NamedTuple):
    """The layers that `shape` does not have are never read."""

    shape: BlockShape
    expansion: PointwiseLayer
    depthwise: DepthwiseLayer
    depthwise_epilogue: LayerEpilogue
    squeeze: PointwiseLayer
    excite: PointwiseLayer
    gate: GateParams
    projection: PointwiseLayer
    x: View3D
    y: View3D
    residual: View3D
    """The three tensors are indexed by row and pixel."""


class BlockParams(NamedTuple):
    problem: BlockProblem
    plan: BlockPlan
    hidden: View3D
    """It is indexed by row and pixel. A fused plan does not use it."""
    segment_sums: View3D
    """For a gate, the sums of the hidden tensor. They are indexed by row and segment."""


class BlockScratchpad(NamedTuple):
    ring: Matrix
    band: Matrix
    kernel_rows: Pointer[KernelRow]


class _Rectangle(NamedTuple):
    """The operands of a 1x1 layer. They are indexed by row and pixel."""

    x: View3D
    y: View3D
    residual: View3D
    row_count: int
    width: int


def bind_block_scratchpad(params: BlockParams, allocator: Allocator) -> BlockScratchpad:
    plan = params.plan
    workload = plan.partition.workload
    pixel_stride = compute_padded_stride(plan.chunk_channels)
    band_pixels = plan.band_rows * ceil_div(workload.width, workload.segment_count) if plan.is_fused else 0
    return BlockScratchpad(
        ring=allocator.allocate_matrix(plan.ring_rows * plan.ring_width, pixel_stride),
        band=allocator.allocate_matrix(band_pixels, pixel_stride),
        kernel_rows=allocate_kernel_rows(params.problem.shape.window, allocator),
    )


def _multiply_rectangle(
    layer: PointwiseLayer, rectangle: _Rectangle, input_channels: tuple[int, int], output_channels: tuple[int, int]
) -> None:
    x, y, residual, row_count, width = rectangle
    if get_stride(x) == width * get_stride(x[0]) and get_stride(y) == width * get_stride(y[0]):
        row_count, width = 1, row_count * width
    for row in range(row_count):
        tile = OutputTile(y[row], residual[row], width, output_channels[0], output_channels[1] - output_channels[0])
        compute_pointwise_tile(layer, x[row], input_channels, tile)


def _copy_rectangle(rectangle: _Rectangle, channel_range: tuple[int, int]) -> None:
    start, end = channel_range
    for row in range(rectangle.row_count):
        for pixel in range(rectangle.width):
            for channel in range(start, end, LANES):
                prefetch_for_read(rectangle.x[row][pixel + _PREFETCHED_PIXELS], channel)
            copy_elements(rectangle.x[row][pixel][start:], rectangle.y[row][pixel], end - start)


def _find_input_rows(window: SlidingWindow, output_row: int) -> tuple[int, int]:
    sample, _, y = unravel_row(window, output_row)
    start, end = find_input_range(window, 1, y, y + 1)
    return sample * window.input_shape[1] + start, sample * window.input_shape[1] + end


def _find_input_columns(params: BlockParams, chunk: RowTask) -> tuple[int, int]:
    window = params.problem.shape.window
    if params.plan.partition.workload.segment_count == 1:  # Whole rows are contiguous.
        return 0, window.input_shape[2]
    return find_input_range(window, 2, chunk.first_pixel, chunk.end_pixel)


def _fill_ring(params: BlockParams, chunk: RowTask, row_range: tuple[int, int], ring: Matrix) -> InputRows:
    """Add a range of input rows to the ring buffer, and return its view for the depthwise layer."""
    problem = params.problem
    shape = problem.shape
    period = params.plan.ring_rows
    left, right = _find_input_columns(params, chunk)
    x = problem.x[:, left:]
    slots = view_rows(ring[0], right - left, get_stride(ring))
    channel_range = chunk.first_channel, chunk.end_channel
    row, end_row = row_range
    while row < end_row:
        slot = row % period
        row_count = min(end_row - row, period - slot)
        rectangle = _Rectangle(x[row:], slots[slot:], slots, row_count, right - left)
        if shape.has_expansion:
            _multiply_rectangle(problem.expansion, rectangle, (0, shape.input_channels), channel_range)
        else:
            _copy_rectangle(rectangle, channel_range)
        row += row_count
    return InputRows(slots[:, -left:], period)


def _view_band(tensor: View3D, band: RowTask) -> View3D:
    return tensor[band.first_row :, band.first_pixel :]


def _view_hidden_band(params: BlockParams, band: RowTask, scratchpad: BlockScratchpad) -> View3D:
    if params.plan.is_fused:
        return view_rows(scratchpad.band[0], band.end_pixel - band.first_pixel, get_stride(scratchpad.band))
    return _view_band(params.hidden, band)[..., band.first_channel :]


def _compute_band(params: BlockParams, band: RowTask, depthwise_input: InputRows, scratchpad: BlockScratchpad) -> None:
    problem = params.problem
    shape = problem.shape
    hidden = _view_hidden_band(params, band, scratchpad)
    row_count = band.end_row - band.first_row
    width = band.end_pixel - band.first_pixel
    channel_range = band.first_channel, band.end_channel
    channel_count = band.end_channel - band.first_channel
    if shape.has_expansion and not shape.has_depthwise:
        rectangle = _Rectangle(_view_band(problem.x, band), hidden, hidden, row_count, width)
        _multiply_rectangle(problem.expansion, rectangle, (0, shape.input_channels), channel_range)
    for index in range(row_count):
        row = band.first_row + index
        if shape.has_depthwise:
            tile = OutputTile(hidden[index], hidden[index], width, band.first_channel, channel_count)
            store_ops = create_store_ops(problem.depthwise_epilogue, tile, False)
            start = row, band.first_pixel
            compute_depthwise_row(problem.depthwise, depthwise_input, start, tile, store_ops, scratchpad.kernel_rows)
            finish_tile(problem.depthwise_epilogue, tile)
        if shape.has_gate:
            sum_pixels(
                hidden[index], width, channel_count, params.segment_sums[row][band.segment][band.first_channel :]
            )
    if params.plan.is_fused:
        y = _view_band(problem.y, band)
        residual = _view_band(problem.residual, band)
        rectangle = _Rectangle(hidden, y, residual, row_count, width)
        _multiply_rectangle(problem.projection, rectangle, channel_range, (0, shape.output_channels))


def _compute_chunk(params: BlockParams, chunk: RowTask, scratchpad: BlockScratchpad) -> None:
    plan = params.plan
    shape = params.problem.shape
    depthwise_input = InputRows(params.problem.x[..., chunk.first_channel :], UNLIMITED_PERIOD)
    expanded_end = 0
    row = chunk.first_row
    while row < chunk.end_row:
        remaining = chunk.end_row - row
        end_row = row + ceil_div(remaining, ceil_div(remaining, plan.band_rows))
        if plan.ring_rows:
            input_start = _find_input_rows(shape.window, row)[0]
            input_end = _find_input_rows(shape.window, end_row - 1)[1]
            while input_end - input_start > plan.ring_rows:
                end_row -= 1
                input_end = _find_input_rows(shape.window, end_row - 1)[1]
            new_rows = max(input_start, expanded_end), input_end
            depthwise_input = _fill_ring(params, chunk, new_rows, scratchpad.ring)
            expanded_end = input_end
        _compute_band(params, chunk._replace(first_row=row, end_row=end_row), depthwise_input, scratchpad)
        row = end_row


def _compute_image_range(params: BlockParams, task: RowTask, scratchpad: BlockScratchpad) -> None:
    """The ring buffer keeps the rows that consecutive bands share, so a task expands each input pixel once.

    for chunk of hidden channels:  # Its weights stay in L2.
        for band of rows:
            expand the new input rows into the ring buffer
            for row: compute_depthwise_row, and sum it for the gate
            add the band's projection to the output, if the plan is fused
    """
    channel = task.first_channel
    while channel < task.end_channel:
        end_channel = min(channel + params.plan.chunk_channels, task.end_channel)
        _compute_chunk(params, task._replace(first_channel=channel, end_channel=end_channel), scratchpad)
        channel = end_channel


def _select_phase(params: BlockParams, sample: int, phase: int) -> BlockParams:
    problem = params.problem
    step = params.plan.phase_count
    row = sample * problem.shape.window.input_shape[1] + phase
    window = get_phase_window(problem.shape.window, step, phase)
    phase_problem = problem._replace(
        shape=problem.shape._replace(window=window),
        depthwise=problem.depthwise._replace(window=window),
        x=problem.x[row::step],
        y=problem.y[row::step],
        residual=problem.residual[row::step],
    )
    return BlockParams(phase_problem, params.plan, params.hidden[row::step], params.segment_sums[row::step])


def compute_block_task(params: BlockParams, task: RowTask, scratchpad: BlockScratchpad) -> None:
    if params.plan.phase_count == 1:
        _compute_image_range(params, task, scratchpad)
        return
    height = params.problem.shape.window.output_shape[1]
    for sample in range(task.first_row // height, ceil_div(task.end_row, height)):
        start = sample * height
        for phase in range(params.plan.phase_count):
            phase_params = _select_phase(params, sample, phase)
            row_count = phase_params.problem.shape.window.output_shape[1]
            rows = task._replace(first_row=max(task.first_row - start, 0), end_row=min(task.end_row - start, row_count))
            _compute_image_range(phase_params, rows, scratchpad)
            start += row_count
