"""Plans the convolutions that read their input in place: pointwise, depthwise, and direct with skipped taps."""

import math

from ortnorm.planning.arithmetic import LANES, ceil_div, count_elements
from ortnorm.planning.geometry import ConvDescriptor, count_input_channels, count_output_channels
from ortnorm.planning.row_partition import (
    GEMM_ROW_MULTIPLE,
    MAX_GEMM_ROWS,
    RowCosts,
    RowPartition,
    RowWorkload,
    partition_rows,
)
from ortnorm.planning.tuning import Tuning
from ortnorm.planning.windows import (
    SlidingWindow,
    count_output_rows,
    count_tap_ranges,
    count_valid_taps,
    get_window_extent,
)

_MIN_SEGMENT_WIDTH = 28
_MIN_PHASE_PIXELS = 4
_DEPTHWISE_PIXELS = 6
"""About how many outputs the depthwise microkernel computes."""


def is_pointwise_faster(descriptor: ConvDescriptor) -> bool:
    """With under half a vector of output channels, it is faster to let several pixels share a vector."""
    return descriptor.group_count == 1 and not descriptor.is_transposed and descriptor.output_channels >= LANES // 2


def partition_pointwise(
    pixel_count: int, input_channels: int, output_channels: int, thread_count: int, tuning: Tuning
) -> RowPartition:
    """A row of the partition is GEMM_ROW_MULTIPLE pixels."""
    row_count = ceil_div(pixel_count, GEMM_ROW_MULTIPLE)
    pixels_per_row = max(pixel_count / row_count, tuning.min_costed_rows)
    store_cost = tuning.partial_store_cost if output_channels % (LANES // 2) else 0.0
    costs = RowCosts(
        row_panel=pixels_per_row * (input_channels + tuning.accumulator_cost),
        panel=input_channels * tuning.weight_fetch_cost,
        row=pixels_per_row * (input_channels / LANES * tuning.input_fetch_cost + store_cost),
    )
    return partition_rows(RowWorkload(row_count, row_count, 1, 1, output_channels, True), costs, thread_count, tuning)


def count_depthwise_phases(window: SlidingWindow) -> int:
    """Return how many interleaved phases a row is computed in. It is the dilation, unless that leaves few pixels."""
    dilation = window.dilations[2]
    is_long = min(window.output_shape[2], MAX_GEMM_ROWS) >= _MIN_PHASE_PIXELS * dilation
    return dilation if is_long and window.strides[2] == 1 and window.kernel_shape[2] > 1 else 1


def has_aliased_pixels(window: SlidingWindow, channels: int, tuning: Tuning) -> bool:
    """Return whether the pixels that one depthwise microkernel reads overflow their sets in L1."""
    spacing = count_depthwise_phases(window) * channels
    set_count = tuning.l1_way_elements // math.gcd(max(spacing, LANES), tuning.l1_way_elements)
    if set_count == tuning.l1_way_elements // LANES:
        return False
    row_count = count_valid_taps(window, 1) / window.output_shape[1]
    width = _DEPTHWISE_PIXELS * window.strides[2] + count_valid_taps(window, 2) / window.output_shape[2]
    return row_count * min(width, window.input_shape[2]) > set_count * tuning.l1_usable_ways


def estimate_depthwise_cost(window: SlidingWindow, tuning: Tuning) -> float:
    """Estimate the cost of one output vector."""
    return count_elements(window.kernel_shape) * tuning.depthwise_tap_cost + tuning.accumulator_cost


def partition_depthwise(
    window: SlidingWindow, batch_size: int, channels: int, thread_count: int, tuning: Tuning
) -> RowPartition:
    """A segment is so narrow that its input rows stay in cache until the last kernel row has read them."""
    width = window.output_shape[2]
    column_elements = get_window_extent(window, 1) * window.strides[2] * channels
    min_width = _MIN_SEGMENT_WIDTH * count_depthwise_phases(window)
    segment_count = ceil_div(width, max(tuning.direct_input_elements // column_elements, min_width))
    segment_width = width / segment_count
    costs = RowCosts(
        row_panel=segment_width * (estimate_depthwise_cost(window, tuning) + tuning.input_fetch_cost),
        panel=count_elements(window.kernel_shape) * tuning.weight_fetch_cost,
        row=segment_width * tuning.group_pixel_cost,
    )
    row_count = count_output_rows(window, batch_size)
    return partition_rows(
        RowWorkload(row_count, row_count, width, segment_count, channels, True), costs, thread_count, tuning
    )


def count_mean_taps(window: SlidingWindow) -> float:
    """Return the mean number of an output's taps that read the input."""
    tap_count = 1.0
    for axis in range(3):
        tap_count *= count_valid_taps(window, axis) / window.output_shape[axis]
    return tap_count


def partition_indirect(
    descriptor: ConvDescriptor, window: SlidingWindow, batch_size: int, thread_count: int, tuning: Tuning
) -> RowPartition:
    """A task has up to MAX_GEMM_ROWS pixels. It has all channels if there are several groups."""
    width = window.output_shape[2]
    segment_count = ceil_div(width, MAX_GEMM_ROWS)
    segment_width = ceil_div(width, segment_count)
    channels = count_output_channels(descriptor)
    tap_count = count_mean_taps(window)
    # A group fills whole halves of panels, and half a panel takes more than half the time.
    panel_count, odd_half_count = divmod(ceil_div(descriptor.output_channels, LANES // 2), 2)
    groups_per_panel = descriptor.group_count / ceil_div(channels, LANES)
    panel_cost = groups_per_panel * (panel_count + odd_half_count * tuning.half_panel_cost)
    sum_cost = tap_count * (descriptor.input_channels + tuning.indirect_tap_cost) + 2 * tuning.accumulator_cost
    pixel_cost = panel_cost * sum_cost + 2 * tuning.accumulator_cost
    if descriptor.output_channels % (LANES // 2):
        pixel_cost += groups_per_panel * tuning.partial_store_cost
    # Each box fetches the weights of its taps, and a small one leaves the FMA units idle.
    row_count = count_output_rows(window, batch_size)
    max_rows = min(MAX_GEMM_ROWS // segment_width, row_count)
    column_boxes = ceil_div(count_tap_ranges(window, 2) + segment_count - 1, segment_count)
    depth, height, _ = window.output_shape
    row_boxes = count_tap_ranges(window, 0) * count_tap_ranges(window, 1) / max(depth * height, max_rows)
    box_cost = panel_cost * sum_cost * tuning.weight_fetch_cost + tuning.input_row_cost / ceil_div(channels, LANES)
    input_cost = tap_count * count_input_channels(descriptor) / LANES * tuning.weight_fetch_cost
    costs = RowCosts(
        row_panel=segment_width * pixel_cost + row_boxes * column_boxes * box_cost,
        panel=column_boxes * box_cost / 2,
        row=segment_width * (input_cost + tuning.indirect_pixel_cost) + column_boxes * tuning.indirect_row_cost,
    )
    workload = RowWorkload(
        row_count=row_count,
        max_task_rows=max_rows,
        width=width,
        segment_count=segment_count,
        channels=channels,
        can_split_channels=descriptor.group_count == 1,
    )
    return partition_rows(workload, costs, thread_count, tuning)
