"""One output row of a depthwise convolution, on one thread. It has no sum over channels, so no transform would pay."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Pointer, View3D, View4D, add_axis, create_view3d, get_stride
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import Vec, count_lanes, create_half_vector, splat
from custom_ops.microkernels.config import get_gemm_config
from custom_ops.microkernels.depthwise import MAX_STEP, DepthwiseParams, KernelRow, run_depthwise_microkernel
from custom_ops.microkernels.output import StoreOps
from custom_ops.primitives.layer_epilogue import OutputTile
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div
from ortnorm.planning.unpacked_plan import count_depthwise_phases
from ortnorm.planning.windows import (
    SlidingWindow,
    find_valid_taps,
    get_input_position,
    is_single_column,
    swap_plane_axes,
    transpose_window,
    unravel_row,
)

UNLIMITED_PERIOD = 1 << 62


class DepthwiseLayer(NamedTuple):
    window: SlidingWindow
    weights: View3D
    """They are indexed by panel and tap."""
    tap_strides: Triple
    """The strides of the kernel's axes along the tap axis of `weights`."""


class InputRows(NamedTuple):
    """The rows of all slices of all samples, numbered consecutively: a tensor, or a ring buffer of its latest rows."""

    data: View3D
    """It is indexed by `row % period` and by pixel, and starts at the first channel of the output tile."""
    period: int


def create_depthwise_layer(window: SlidingWindow, weights: View4D, tap_strides: tuple[int, int]) -> DepthwiseLayer:
    """A single column is treated as a row, because the microkernel computes several pixels of a row."""
    taps = create_view3d(weights[0][0][0], (get_stride(weights), LANES))
    strides = tap_strides[0], tap_strides[1], 1
    if is_single_column(window):
        return DepthwiseLayer(transpose_window(window), taps, swap_plane_axes(strides))
    return DepthwiseLayer(window, taps, strides)


def allocate_kernel_rows(window: SlidingWindow, allocator: Allocator) -> Pointer[KernelRow]:
    return allocator.allocate_array(window.kernel_shape[0] * window.kernel_shape[1], KernelRow(FloatPointer(0), 0))


def _list_kernel_rows(layer: DepthwiseLayer, x: InputRows, row: int, kernel_rows: Pointer[KernelRow]) -> int:
    """Return their count."""
    window = layer.window
    sample, z, y = unravel_row(window, row)
    first_z_tap, end_z_tap = find_valid_taps(window, 0, z)
    first_y_tap, end_y_tap = find_valid_taps(window, 1, y)
    count = 0
    for z_tap in range(first_z_tap, end_z_tap):
        input_slice = sample * window.input_shape[0] + get_input_position(window, 0, z, z_tap)
        for y_tap in range(first_y_tap, end_y_tap):
            input_row = input_slice * window.input_shape[1] + get_input_position(window, 1, y, y_tap)
            tap = z_tap * layer.tap_strides[0] + y_tap * layer.tap_strides[1]
            index = input_row if input_row < x.period else input_row % x.period
            kernel_rows[count] = KernelRow(x.data[index][0], tap * LANES)
            count += 1
    return count


@always_inline
def _compute_channels(mr: int, step: int, zero: Vec, params: DepthwiseParams, pixel: int) -> None:
    channel = 0
    while channel + count_lanes(zero) <= params.channel_count:
        run_depthwise_microkernel(mr, step, zero, params, pixel, channel, LANES)
        channel += count_lanes(zero)
    if channel < params.channel_count:
        run_depthwise_microkernel(mr, step, zero, params, pixel, channel, params.channel_count - channel)


@always_inline
def _compute_pixels(step: int, zero: Vec, params: DepthwiseParams) -> None:
    """The last pixels overlap the previous ones, which get the same values again."""
    mr = get_gemm_config(params.weights).depthwise_mr
    count = params.pixel_count
    pixel = 0
    while pixel < count:
        remaining = count - pixel
        if mr >= 7 and count >= 7 and remaining > 4 and remaining != 8:
            _compute_channels(7, step, zero, params, min(pixel, count - 7))
            pixel += 7
        elif count >= 4 and remaining > 1:
            _compute_channels(4, step, zero, params, min(pixel, count - 4))
            pixel += 4
        else:
            _compute_channels(1, step, zero, params, pixel)
            pixel += 1


@always_inline
def _compute_phase(step: int, params: DepthwiseParams) -> None:
    if get_gemm_config(params.weights).depthwise_lanes == LANES:
        _compute_pixels(step, splat(0), params)
    else:
        _compute_pixels(step, create_half_vector(), params)


def compute_depthwise_row(
    layer: DepthwiseLayer,
    x: InputRows,
    start: tuple[int, int],
    tile: OutputTile,
    store_ops: StoreOps,
    kernel_rows: Pointer[KernelRow],
) -> None:
    """`start` is the output row and its first pixel. The rows of `tile` are the pixels from there on.

    for phase:  # With a dilation, the pixels of a phase share their inputs.
        for pixels, MR at a time:
            for vector of channels:
                run_depthwise_microkernel
    """
    window = layer.window
    pixel_stride = get_stride(x.data[0])
    phase_count = count_depthwise_phases(window)
    kernel_row_count = _list_kernel_rows(layer, x, start[0], kernel_rows)
    is_large = window.input_shape[1] * window.input_shape[2] * pixel_stride > TUNING.min_prefetched_elements
    prefetches = is_large and x.period == UNLIMITED_PERIOD and kernel_row_count > 0
    last_row = kernel_rows[kernel_row_count - 1].input if prefetches else x.data[0][0]
    params = DepthwiseParams(
        kernel_rows=kernel_rows,
        kernel_row_count=kernel_row_count,
        kernel_width=window.kernel_shape[2],
        weights=layer.weights[tile.first_channel // LANES :, :: layer.tap_strides[2]],
        row_length=window.input_shape[2] * pixel_stride,
        start=0,
        pixel_distance=phase_count * window.strides[2] * pixel_stride,
        tap_distance=window.dilations[2] * pixel_stride,
        pixel_count=0,
        channel_count=tile.channel_count,
        output=tile.data,
        store_ops=store_ops,
        next_rows=add_axis(last_row, get_stride(x.data))[1:],
        next_row_count=min(window.strides[1], MAX_STEP) if prefetches else 0,
    )
    for phase in range(min(phase_count, tile.row_count)):
        phase_params = params._replace(
            start=get_input_position(window, 2, start[1] + phase, 0) * pixel_stride,
            pixel_count=ceil_div(tile.row_count - phase, phase_count),
            output=tile.data[phase::phase_count],
            store_ops=store_ops._replace(residual=store_ops.residual[phase::phase_count]),
        )
        if params.pixel_distance == MAX_STEP * params.tap_distance:
            _compute_phase(MAX_STEP, phase_params)
        else:
            _compute_phase(1, phase_params)
