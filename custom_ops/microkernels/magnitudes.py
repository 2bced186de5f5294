"""A pixel's *magnitude* is its largest absolute value over the channels."""

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, get_stride
from custom_ops.dsl.vector import Vec, load, mask_first_lanes, max_nonnegative, pairwise_max_nonnegative, store, where
from ortnorm.planning.arithmetic import LANES, align_down


@always_inline
def _reduce_to_vector(pixel: FloatPointer, channels: int) -> Vec:
    tail_start = align_down(channels, LANES)
    has_tail = tail_start < channels
    maximum = abs(load(pixel, tail_start, channels - tail_start)) if has_tail else abs(load(pixel, 0))
    for channel in range(0 if has_tail else LANES, tail_start, LANES):
        maximum = max_nonnegative(maximum, abs(load(pixel, channel)))
    return maximum


@always_inline
def _reduce_four_pixels(pixels: Matrix, channels: int) -> Vec:
    """Reduce pixels 0, 4, 8 and 12 to four lanes each."""
    even = pairwise_max_nonnegative(_reduce_to_vector(pixels[0], channels), _reduce_to_vector(pixels[8], channels), 8)
    odd = pairwise_max_nonnegative(_reduce_to_vector(pixels[4], channels), _reduce_to_vector(pixels[12], channels), 8)
    return pairwise_max_nonnegative(even, odd, 4)


@always_inline
def _reduce_eight_pixels(pixels: Matrix, channels: int) -> Vec:
    """Reduce every second pixel to two lanes."""
    return pairwise_max_nonnegative(_reduce_four_pixels(pixels, channels), _reduce_four_pixels(pixels[2:], channels), 2)


@always_inline
def _reduce_pixels(pixels: Matrix, pixel_count: int, channels: int, magnitudes: FloatPointer, accumulate: bool) -> None:
    for start in range(0, pixel_count, LANES):
        even = _reduce_eight_pixels(pixels[start:], channels)
        odd = _reduce_eight_pixels(pixels[start + 1 :], channels)
        result = pairwise_max_nonnegative(even, odd, 1)
        if accumulate:  # The lanes past `pixel_count` belong to the next row.
            result = max_nonnegative(where(mask_first_lanes(pixel_count - start), result, 0), load(magnitudes, start))
        store(magnitudes, start, result)


def compute_magnitudes(
    pixels: Matrix, pixel_count: int, channels: int, magnitudes: FloatPointer, accumulate: bool
) -> None:
    """Read and write LANES pixels at a time, also past `pixel_count`. With `accumulate`, keep any larger magnitude."""
    # Layers with few channels have the least other work to hide this behind, so their loops are unrolled.
    if channels == get_stride(pixels) == LANES:
        _reduce_pixels(add_axis(pixels[0], LANES), pixel_count, LANES, magnitudes, accumulate)
    elif channels == get_stride(pixels) == 2 * LANES:
        _reduce_pixels(add_axis(pixels[0], 2 * LANES), pixel_count, 2 * LANES, magnitudes, accumulate)
    elif channels == get_stride(pixels) == 4 * LANES:
        _reduce_pixels(add_axis(pixels[0], 4 * LANES), pixel_count, 4 * LANES, magnitudes, accumulate)
    else:
        _reduce_pixels(pixels, pixel_count, channels, magnitudes, accumulate)
