"""Nearest and linear resizing by integer factors.

for row segment:
    interpolate the input rows along the depth and the height
    for pixel: interpolate along the width
"""

from typing import NamedTuple

from custom_ops.drivers.resampling import (
    FeatureMaps,
    RowSegment,
    count_resampling_tasks,
    get_row_segment,
    get_task_pixels,
)
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, allocate_stack
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import to_float32
from custom_ops.microkernels.copy import copy_elements
from custom_ops.microkernels.interpolation import blend_rows
from ortnorm.planning.arithmetic import Triple
from ortnorm.schemas.enlarge import Sampling

_MAX_SOURCE_ROWS = 4


class ResizeParams(NamedTuple):
    maps: FeatureMaps
    sampling: Sampling
    factors: Triple


class _Neighbors(NamedTuple):
    """The two input indices that an output lies between."""

    lower: int
    upper: int
    upper_weight: float


def _find_neighbors(params: ResizeParams, axis: int, position: int) -> _Neighbors:
    """Every step rounds to float32, as in ONNX Runtime. On a long axis, that is visible in the result."""
    size = params.maps.input_shape[axis]
    factor = params.factors[axis]
    if params.sampling == Sampling.nearest or factor == 1:
        return _Neighbors(position // factor, position // factor, 0.0)
    one = to_float32(1)
    half = to_float32(0.5)
    if params.sampling == Sampling.half_pixel:
        coordinate = (to_float32(position) + half) / to_float32(factor) - half
    elif params.sampling == Sampling.align_corners:
        coordinate = to_float32(position) * (to_float32(size) - one) / (to_float32(size * factor) - one)
    else:
        coordinate = to_float32(position) / to_float32(factor)
    clamped = min(max(coordinate, 0.0), size - 1.0)
    lower = int(clamped)
    return _Neighbors(lower, min(lower + 1, size - 1), clamped - lower)


def _bind_row_buffer(params: ResizeParams, allocator: Allocator) -> FloatPointer:
    row_length = params.maps.input_shape[2] * params.maps.channels
    return allocator.allocate_floats(0 if params.sampling == Sampling.nearest else row_length)


def _interpolate_source_row(params: ResizeParams, segment: RowSegment, buffer: FloatPointer) -> Matrix:
    """Return an input row at the segment's depth and height. Only the pixels that the segment reads are valid."""
    maps = params.maps
    slices = maps.x[segment.sample * maps.input_shape[0] :]
    depth = _find_neighbors(params, 0, segment.z)
    height = _find_neighbors(params, 1, segment.y)
    if params.sampling == Sampling.nearest:
        return slices[depth.lower][height.lower]
    left = _find_neighbors(params, 2, segment.left).lower
    right = _find_neighbors(params, 2, segment.right - 1).upper + 1
    rows = allocate_stack(_MAX_SOURCE_ROWS, buffer)
    weights = FloatPointer(allocate_stack(_MAX_SOURCE_ROWS, to_float32(0)))
    row_count = 0
    for is_upper_z in range(min(params.factors[0], 2)):
        for is_upper_y in range(min(params.factors[1], 2)):
            z = depth.upper if is_upper_z else depth.lower
            y = height.upper if is_upper_y else height.lower
            z_weight = depth.upper_weight if is_upper_z else 1 - depth.upper_weight
            y_weight = height.upper_weight if is_upper_y else 1 - height.upper_weight
            rows[row_count] = slices[z][y][left]
            weights[row_count] = z_weight * y_weight
            row_count += 1
    blend_rows(rows, weights, row_count, (right - left) * maps.channels, buffer[left * maps.channels :])
    return add_axis(buffer, maps.channels)


@parallel_kernel(_bind_row_buffer)
def _resize_pixels(params: ResizeParams, task: int, buffer: FloatPointer) -> None:
    maps = params.maps
    pair = allocate_stack(2, buffer)
    weights = FloatPointer(allocate_stack(2, to_float32(0)))
    pixel, end_pixel = get_task_pixels(maps, task)
    while pixel < end_pixel:
        segment = get_row_segment(maps, pixel, end_pixel)
        source = _interpolate_source_row(params, segment, buffer)
        target = maps.y[segment.sample * maps.output_shape[0] + segment.z][segment.y]
        for x in range(segment.left, segment.right):
            neighbors = _find_neighbors(params, 2, x)
            if params.sampling == Sampling.nearest or params.factors[2] == 1:
                copy_elements(source[neighbors.lower], target[x], maps.channels)
            else:
                pair[0] = source[neighbors.lower]
                pair[1] = source[neighbors.upper]
                weights[0] = 1 - neighbors.upper_weight
                weights[1] = neighbors.upper_weight
                blend_rows(pair, weights, 2, maps.channels, target[x])
        pixel += segment.right - segment.left


def run_resize(runtime: Runtime, params: ResizeParams) -> None:
    _resize_pixels(runtime, params, count_resampling_tasks(params.maps))
