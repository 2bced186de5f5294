"""A convolution's window over an input that is read in place, so that taps in the zero padding must be skipped.

The *rows* of a tensor are those of all slices of all samples, numbered consecutively.
"""

from typing import NamedTuple

from ortnorm.planning.arithmetic import Triple, ceil_div


class SlidingWindow(NamedTuple):
    input_shape: Triple
    output_shape: Triple
    kernel_shape: Triple
    strides: Triple
    dilations: Triple
    pads_before: Triple


def create_pointwise_window(shape: Triple) -> SlidingWindow:
    return SlidingWindow(shape, shape, (1, 1, 1), (1, 1, 1), (1, 1, 1), (0, 0, 0))


def swap_plane_axes(values: Triple) -> Triple:
    return values[0], values[2], values[1]


def is_single_column(window: SlidingWindow) -> bool:
    return window.input_shape[2] == window.output_shape[2] == 1


def transpose_window(window: SlidingWindow) -> SlidingWindow:
    """Swap the height and the width. A single column becomes a row, and its tensors keep their order in memory."""
    return SlidingWindow(
        input_shape=swap_plane_axes(window.input_shape),
        output_shape=swap_plane_axes(window.output_shape),
        kernel_shape=swap_plane_axes(window.kernel_shape),
        strides=swap_plane_axes(window.strides),
        dilations=swap_plane_axes(window.dilations),
        pads_before=swap_plane_axes(window.pads_before),
    )


def count_output_rows(window: SlidingWindow, batch_size: int) -> int:
    return batch_size * window.output_shape[0] * window.output_shape[1]


def unravel_row(window: SlidingWindow, output_row: int) -> Triple:
    """Return the sample, the slice and the row within it."""
    output_slice, y = divmod(output_row, window.output_shape[1])
    if window.output_shape[0] == 1:  # A division is slow.
        return output_slice, 0, y
    sample, z = divmod(output_slice, window.output_shape[0])
    return sample, z, y


def get_input_position(window: SlidingWindow, axis: int, output: int, tap: int) -> int:
    """The result is outside the input if the tap reads padding."""
    return output * window.strides[axis] + tap * window.dilations[axis] - window.pads_before[axis]


def get_window_extent(window: SlidingWindow, axis: int) -> int:
    return (window.kernel_shape[axis] - 1) * window.dilations[axis] + 1


def find_valid_taps(window: SlidingWindow, axis: int, output: int) -> tuple[int, int]:
    """Return the range of the taps that read the input."""
    start = get_input_position(window, axis, output, 0)
    remaining = window.input_shape[axis] - start
    first_tap = ceil_div(-start, window.dilations[axis]) if start < 0 else 0
    if remaining >= get_window_extent(window, axis):
        return first_tap, window.kernel_shape[axis]
    return first_tap, ceil_div(remaining, window.dilations[axis])


def find_input_range(window: SlidingWindow, axis: int, first_output: int, end_output: int) -> tuple[int, int]:
    """Return the range of the input that covers the windows of a range of outputs."""
    size = window.input_shape[axis]
    start = get_input_position(window, axis, first_output, 0)
    end = get_input_position(window, axis, end_output - 1, 0) + get_window_extent(window, axis)
    return min(max(start, 0), size), min(max(end, 0), size)


def count_valid_taps(window: SlidingWindow, axis: int) -> int:
    """Return the sum, over all outputs of the axis, of the taps that read the input."""
    total = 0
    for tap in range(window.kernel_shape[axis]):
        offset = get_input_position(window, axis, 0, tap)
        first_output = max(ceil_div(-offset, window.strides[axis]), 0)
        end_output = min(ceil_div(window.input_shape[axis] - offset, window.strides[axis]), window.output_shape[axis])
        total += max(end_output - first_output, 0)
    return total


def count_tap_ranges(window: SlidingWindow, axis: int) -> int:
    """Estimate how many different results `find_valid_taps` has along the axis."""
    first_start, first_end = find_valid_taps(window, axis, 0)
    last_start, last_end = find_valid_taps(window, axis, window.output_shape[axis] - 1)
    return min(1 + first_start - last_start + first_end - last_end, window.output_shape[axis])
