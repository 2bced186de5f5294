"""Decides where a transformed convolution is as accurate as a direct one.

The error of a direct convolution's output is bounded by the values in its own window, and a window of zeros gives
exactly the bias. A transform mixes a whole tile. So a tile is unsafe if the magnitudes in one of its windows are far
below its largest, or if it has a value that could overflow or is not finite.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, View3D, create_view3d
from custom_ops.dsl.vector import (
    Vec,
    load,
    mask_first_lanes,
    max_nonnegative,
    min_nonnegative,
    reduce_max_nonnegative,
    reduce_min_nonnegative,
    splat,
    store,
    where,
)
from ortnorm.planning.arithmetic import LANES, Triple, count_elements

_MAX_RATIO = 64
"""The limit on the ratio of a tile's largest magnitude to the largest in any one of its windows."""
_MAX_MAGNITUDE = 1e30


class Magnitudes(NamedTuple):
    pixels: View3D
    windows: View3D
    """The maximum over the window that starts at each pixel."""


class Box(NamedTuple):
    start: Triple
    end: Triple


def compute_window_magnitudes(pixels: FloatPointer, shape: Triple, tap_counts: Triple, dilations: Triple) -> Magnitudes:
    """Run a separable maximum filter. The buffer `pixels` must have twice the size of `shape` and a vector."""
    count = count_elements(shape)
    strides = shape[1] * shape[2], shape[2], 1
    windows = pixels[count + LANES :]
    source = pixels
    for axis in range(3):
        tap_stride = strides[axis] * dilations[axis]
        if tap_counts[axis] > 1 or axis == 2:
            count -= (tap_counts[axis] - 1) * tap_stride
            for offset in range(0, count, LANES):
                maximum = load(source, offset)
                for tap in range(1, tap_counts[axis]):
                    maximum = max_nonnegative(maximum, load(source, offset + tap * tap_stride))
                store(windows, offset, maximum)
            source = windows
    return Magnitudes(create_view3d(pixels, (strides[0], strides[1])), create_view3d(windows, (strides[0], strides[1])))


@always_inline
def _compute_bounds(values: View3D, box: Box) -> tuple[Vec, Vec]:
    minimum = splat(_MAX_MAGNITUDE)
    maximum = splat(0)
    for z in range(box.start[0], box.end[0]):
        for y in range(box.start[1], box.end[1]):
            for x in range(box.start[2], box.end[2], LANES):
                is_inside = mask_first_lanes(box.end[2] - x)
                vector = load(values[z][y], x)
                minimum = min_nonnegative(minimum, where(is_inside, vector, minimum))
                maximum = max_nonnegative(maximum, where(is_inside, vector, maximum))
    return minimum, maximum


def has_safe_dynamic_range(magnitudes: Magnitudes, inputs: Box, window_starts: Box) -> bool:
    """Return whether a transform may mix `inputs` to compute the windows that start in `window_starts`."""
    minimum = reduce_min_nonnegative(_compute_bounds(magnitudes.windows, window_starts)[0])
    maximum = reduce_max_nonnegative(_compute_bounds(magnitudes.pixels, inputs)[1])
    return maximum <= min(minimum * _MAX_RATIO, _MAX_MAGNITUDE)
