"""Plans an inverted residual block. Its *hidden* tensor is the input of the projection, which is its last layer.

A *fused* block projects each band of the hidden tensor while that is in cache. Otherwise the whole hidden tensor is
written first. A gate needs that, and it lets the threads split the weights of a small image. The chunks of channels
determine the order of the projection's sum, so they depend on the shape alone.
"""

from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, ceil_div, count_elements, replace_axis, round_up
from ortnorm.planning.row_partition import (
    MAX_GEMM_ROWS,
    RowCosts,
    RowPartition,
    RowWorkload,
    choose_chunk_channels,
    partition_rows,
)
from ortnorm.planning.tuning import Tuning
from ortnorm.planning.unpacked_plan import estimate_depthwise_cost, has_aliased_pixels, partition_pointwise
from ortnorm.planning.windows import SlidingWindow, count_output_rows, get_window_extent

_MIN_CHUNK_CHANNELS = 48
_MIN_WEIGHT_CHUNK_CHANNELS = 128
"""Large weights do not make a chunk smaller than this, because each chunk reads and writes the output again."""
_MIN_SEGMENT_WIDTH = 12
_MIN_PHASE_WIDTH = 24
"""A GEMM tile then has only one row of the image."""


class BlockShape(NamedTuple):
    window: SlidingWindow
    """That of the depthwise layer, which has one slice."""
    batch_size: int
    input_channels: int
    hidden_channels: int
    output_channels: int
    has_expansion: bool
    has_depthwise: bool
    has_gate: bool
    has_projection: bool


class BlockPlan(NamedTuple):
    partition: RowPartition
    phase_count: int
    """The rows of a sample are computed as this many interleaved images, which the partition counts in turn."""
    band_rows: int
    ring_rows: int
    """The rows of the depthwise layer's input that the ring buffer holds, or 0 if it reads the block's input."""
    ring_width: int
    chunk_channels: int
    projection_chunk_channels: int
    is_fused: bool


def computes_hidden(shape: BlockShape) -> bool:
    """If not, the hidden tensor is the block's input."""
    return shape.has_expansion or shape.has_depthwise


def count_hidden_pixels(shape: BlockShape) -> int:
    return shape.batch_size * count_elements(shape.window.output_shape)


def get_phase_window(window: SlidingWindow, phase_count: int, phase: int) -> SlidingWindow:
    """Return the window over every `phase_count`-th row."""
    if phase_count == 1:
        return window
    height = ceil_div(window.input_shape[1] - phase, phase_count)
    return window._replace(
        input_shape=replace_axis(window.input_shape, 1, height),
        output_shape=replace_axis(window.output_shape, 1, height),
        dilations=replace_axis(window.dilations, 1, 1),
        pads_before=replace_axis(window.pads_before, 1, window.pads_before[1] // phase_count),
    )


def _has_ring_buffer(shape: BlockShape, tuning: Tuning) -> bool:
    """The depthwise layer reads a copy of the input if the input's own pixels would evict each other from L1."""
    return shape.has_depthwise and (
        shape.has_expansion or has_aliased_pixels(shape.window, shape.input_channels, tuning)
    )


def _count_row_phases(shape: BlockShape, tuning: Tuning) -> int:
    """Rows that are a dilation apart read only each other, so their phases need a smaller halo and ring buffer."""
    window = shape.window
    dilation = window.dilations[1]
    keeps_height = window.strides[1] == 1 and window.input_shape[1] == window.output_shape[1] >= dilation
    is_separable = keeps_height and window.pads_before[1] % dilation == 0
    is_wide = window.output_shape[2] >= _MIN_PHASE_WIDTH
    return dilation if is_separable and is_wide and _has_ring_buffer(shape, tuning) else 1


def _count_ring_rows(shape: BlockShape, band_rows: int) -> int:
    window = shape.window
    input_height = window.input_shape[1]
    output_height = window.output_shape[1]
    sample_gap = max(input_height - output_height * window.strides[1], 0)
    row_count = (band_rows - 1) * window.strides[1] + min(get_window_extent(window, 1), input_height)
    row_count += ceil_div(band_rows - 1, output_height) * sample_gap
    return max(min(row_count, shape.batch_size * input_height), 1)


def _choose_block_chunk(shape: BlockShape, ring_pixels: int, tuning: Tuning) -> int:
    weights_per_channel = shape.input_channels * shape.has_expansion + shape.output_channels * shape.has_projection
    max_channels = max(tuning.chunk_weight_elements // max(weights_per_channel, 1), _MIN_WEIGHT_CHUNK_CHANNELS)
    max_channels = min(max_channels, max(tuning.ring_elements // ring_pixels, _MIN_CHUNK_CHANNELS))
    return choose_chunk_channels(shape.hidden_channels, min(max_channels, tuning.pointwise_chunk_channels))


def _estimate_task_costs(shape: BlockShape, segment_count: int, is_fused: bool, tuning: Tuning) -> RowCosts:
    window = shape.window
    width = window.output_shape[2] / segment_count
    input_width = window.input_shape[2] / segment_count
    weight_count = shape.input_channels * shape.has_expansion + shape.output_channels * is_fused
    row_cost = width * (shape.output_channels if is_fused else tuning.input_fetch_cost)
    panel_cost = weight_count * tuning.weight_fetch_cost
    if shape.has_depthwise:
        row_cost += width * estimate_depthwise_cost(window, tuning)
    if not shape.has_expansion:
        return RowCosts(row_cost, panel_cost, width * tuning.group_pixel_cost)
    input_row_cost = input_width * (shape.input_channels + 2 * tuning.accumulator_cost)
    halo_rows = max(min(get_window_extent(window, 1), window.input_shape[1]) - window.strides[1], 0)
    return RowCosts(
        row_panel=row_cost + window.strides[1] * input_row_cost,
        panel=panel_cost + halo_rows * input_row_cost,
        row=window.strides[1] * input_width * shape.input_channels / LANES * tuning.input_fetch_cost,
    )


def plan_block(shape: BlockShape, thread_count: int, tuning: Tuning) -> BlockPlan:
    pixel_count = count_hidden_pixels(shape)
    row_count = count_output_rows(shape.window, shape.batch_size)
    has_ring = _has_ring_buffer(shape, tuning)
    phase_count = _count_row_phases(shape, tuning)
    window = get_phase_window(shape.window, phase_count, 0)
    shape = shape._replace(window=window)
    width = window.output_shape[2]
    window_width = get_window_extent(window, 2)
    # A wide window gets wide segments, because each segment expands its halo again.
    segment_count = ceil_div(width, max(MAX_GEMM_ROWS, 8 * window_width))
    segment_width = ceil_div(width, segment_count)
    band_rows = min(max((tuning.band_pixels + segment_width // 2) // segment_width, 1), row_count)
    ring_rows = _count_ring_rows(shape, band_rows) if has_ring else 0
    ring_width = window.input_shape[2]
    if segment_count > 1:
        ring_width = min((segment_width - 1) * window.strides[2] + window_width, ring_width)
    chunk_channels = _choose_block_chunk(shape, max(ring_rows * ring_width, band_rows * segment_width), tuning)
    if row_count == 1 and segment_count > 1 and not shape.has_gate:  # The segments order the sum of a gate's mean.
        segment_count = min(round_up(segment_count, thread_count), width // _MIN_SEGMENT_WIDTH)

    workload = RowWorkload(row_count, row_count, width, segment_count, shape.hidden_channels, True)
    partition = partition_rows(
        workload, _estimate_task_costs(shape, segment_count, False, tuning), thread_count, tuning
    )
    plan = BlockPlan(partition, phase_count, band_rows, ring_rows, ring_width, chunk_channels, chunk_channels, False)
    is_chain = shape.has_projection and computes_hidden(shape) and not shape.has_gate
    if not is_chain or pixel_count < tuning.min_fused_pixels:
        long_chunk = choose_chunk_channels(shape.hidden_channels, tuning.pointwise_chunk_channels)
        return plan._replace(projection_chunk_channels=long_chunk)
    fused_costs = _estimate_task_costs(shape, segment_count, True, tuning)
    fused = partition_rows(workload._replace(can_split_channels=False), fused_costs, thread_count, tuning)
    projection = partition_pointwise(pixel_count, shape.hidden_channels, shape.output_channels, thread_count, tuning)
    transfer_cost = pixel_count * shape.hidden_channels / LANES * tuning.hidden_transfer_cost / thread_count
    is_faster = fused.cost < partition.cost + transfer_cost + projection.cost
    return plan._replace(partition=fused, is_fused=True) if is_faster else plan
