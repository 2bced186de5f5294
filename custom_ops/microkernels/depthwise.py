"""The depthwise microkernel: MR output pixels of one row and one vector of channels, accumulated in registers."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline, call_unrolled
from custom_ops.dsl.memory import (
    FloatPointer,
    Matrix,
    Pointer,
    View3D,
    allocate_stack,
    hide_value,
    is_in_range,
    prefetch_for_read,
)
from custom_ops.dsl.vector import Vec, load_like
from custom_ops.microkernels.output import (
    MAX_ACCUMULATORS,
    MAX_MR,
    Accumulators,
    StoreOps,
    clear_accumulators,
    store_accumulators,
)
from ortnorm.planning.arithmetic import LANES

MAX_STEP = 2
_MAX_GROUP_TAPS = 5
_MAX_GROUP_INPUTS = (MAX_MR - 1) * MAX_STEP + _MAX_GROUP_TAPS


class KernelRow(NamedTuple):
    """A row of the kernel that is not in the padding."""

    input: FloatPointer
    """Pixel 0 of the input row that it reads."""
    weight_offset: int
    """Where its taps start, within a panel."""


class DepthwiseParams(NamedTuple):
    """output[pixel] = Σ input[start + pixel * pixel_distance + tap * tap_distance] * weights[tap], in each channel

    The sum is over the taps of all kernel rows. The input is read in place, and taps outside it are skipped. Input
    positions are in elements.
    """

    kernel_rows: Pointer[KernelRow]
    kernel_row_count: int
    kernel_width: int
    weights: View3D
    """They are indexed by panel and by the tap along the width."""
    row_length: int
    start: int
    pixel_distance: int
    tap_distance: int
    pixel_count: int
    channel_count: int
    output: Matrix
    store_ops: StoreOps
    next_rows: Matrix
    next_row_count: int
    """With `next_rows`, the input rows to prefetch: those that the next output row is the first to read."""


class _Tile(NamedTuple):
    """The constants of one specialization, and the position of one call."""

    mr: int
    step: int
    zero: Vec
    lane_count: int
    channel: int
    start: int


@always_inline
def _accumulate_input(
    index: int,
    tile: _Tile,
    sums: Accumulators,
    weights: Pointer[Vec],
    tap_count: int,
    row: FloatPointer,
    position: Pointer[int],
    params: DepthwiseParams,
) -> None:
    """Load input `index` once, and add it to every pixel for which it is under one of the taps."""
    if index >= (tile.mr - 1) * tile.step + tap_count:
        return
    if is_in_range(position[0], params.row_length):
        value = load_like(tile.zero, row, position[0], tile.lane_count)
        for tap in range(tap_count):
            pixel, remainder = divmod(index - tap, tile.step)
            if not remainder and 0 <= pixel < tile.mr:
                sums[pixel][0] += value * weights[tap]
    position[0] = hide_value(position[0] + (params.pixel_distance if tap_count == 1 else params.tap_distance))


@always_inline
def _accumulate_taps(tap_count: int, tile: _Tile, sums: Accumulators, params: DepthwiseParams, first_tap: int) -> None:
    weights = allocate_stack(_MAX_GROUP_TAPS, tile.zero)
    position = allocate_stack(1, 0)
    taps = params.weights[tile.channel // LANES][first_tap:, tile.channel % LANES :]
    for index in range(params.kernel_row_count):
        row, weight_offset = params.kernel_rows[index]
        for tap in range(tap_count):
            weights[tap] = load_like(tile.zero, taps[tap], weight_offset)
        position[0] = hide_value(tile.start + first_tap * params.tap_distance)
        arguments = tile, sums, weights, tap_count, row[tile.channel :], position, params
        call_unrolled(_MAX_GROUP_INPUTS, _accumulate_input, arguments)


@always_inline
def run_depthwise_microkernel(
    mr: int, step: int, zero: Vec, params: DepthwiseParams, first_pixel: int, channel: int, lane_count: int
) -> None:
    """Compute `mr` pixels of as many channels as `zero` has lanes. No more than `lane_count` channels are read.

        for group of taps along the width:
            for kernel row:
                for input pixel:
                    for tap in the group: accumulators[the pixel that reads it] += input * weights[tap]

    `mr` and `step` must be constants. Pixels share their inputs if they are `step` taps apart, and otherwise `step`
    must be 1. That determines the groups, and so the order of the sum.
    """
    sums = clear_accumulators(mr, 1, allocate_stack(MAX_ACCUMULATORS, zero), zero)
    tile = _Tile(mr, step, zero, lane_count, channel, params.start + first_pixel * params.pixel_distance)
    if channel % LANES == 0:
        for row in range(params.next_row_count):
            for index in range(mr * step):
                prefetch_for_read(params.next_rows[row], tile.start + index * (params.pixel_distance // step) + channel)
    shares_inputs = params.pixel_distance == step * params.tap_distance
    tap = 0
    while tap < params.kernel_width:
        remaining = params.kernel_width - tap if shares_inputs else 1
        if remaining >= 5:
            _accumulate_taps(5, tile, sums, params, tap)
            tap += 5
        elif remaining >= 3:
            _accumulate_taps(3, tile, sums, params, tap)
            tap += 3
        elif remaining == 2:
            _accumulate_taps(2, tile, sums, params, tap)
            tap += 2
        else:
            _accumulate_taps(1, tile._replace(step=1), sums, params, tap)
            tap += 1
    store_accumulators(mr, 1, sums, params.store_ops, params.output, (first_pixel, channel), params.channel_count)
