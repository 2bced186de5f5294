"""Writes a window of a normalized, activated, upsampled and padded tensor: a norm's output or a convolution's input.

Each source pixel is computed once, at its first position in the window. Its other positions are copied from there.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Matrix, View3D, View4D, add_axis, allocate_stack, cast_like, get_stride
from custom_ops.dsl.vector import to_float32
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.microkernels.epilogue import PostOps
from custom_ops.primitives.epilogue import Coefficients, apply_epilogue_to_pixels, apply_epilogue_to_planes, create_tile
from ortnorm.planning.arithmetic import Triple, ceil_div
from ortnorm.schemas.common import PadMode

STAGING_ELEMENTS = 1024
"""The size of the stack buffer through which a planar tensor is read or written."""
_PAD_CONSTANT = -1


class PaddedAxis(NamedTuple):
    size: int
    upsample: int
    pad_before: int
    padded_size: int
    """After upsampling and padding."""


class Padding(NamedTuple):
    depth: PaddedAxis
    height: PaddedAxis
    width: PaddedAxis
    mode: PadMode
    value: float


class WindowSource(NamedTuple):
    """One channels-last sample or, if `period` is 0, one channel's plane."""

    x: View4D
    residual: View4D
    channels: int
    """How many of each pixel's channels to write."""
    coefficients: Coefficients
    period: int
    post_ops: PostOps
    plane_stride: int
    """If `x` is planar and is written channels-last, the stride of its channels. Otherwise it is 0."""
    is_identity: bool
    """Whether `coefficients` and `post_ops` change nothing."""


class Window(NamedTuple):
    """A rectangle of one depth slice, in padded coordinates."""

    z: int
    top: int
    bottom: int
    left: int
    right: int


def create_unpadded_axis(size: int) -> PaddedAxis:
    return PaddedAxis(size, upsample=1, pad_before=0, padded_size=size)


def create_identity_padding(shape: Triple) -> Padding:
    depth, height, width = shape
    return Padding(
        create_unpadded_axis(depth), create_unpadded_axis(height), create_unpadded_axis(width), PadMode.constant, 0.0
    )


def get_source_shape(padding: Padding) -> Triple:
    return padding.depth.size, padding.height.size, padding.width.size


def get_padded_shape(padding: Padding) -> Triple:
    return padding.depth.padded_size, padding.height.padded_size, padding.width.padded_size


def is_padded(padding: Padding) -> bool:
    """Upsampling counts as padding."""
    return get_padded_shape(padding) != get_source_shape(padding)


@always_inline
def _get_source_index(axis: PaddedAxis, mode: PadMode, position: int) -> int:
    """Map a padded position to a source index, or to _PAD_CONSTANT."""
    size = axis.size * axis.upsample
    index = position - axis.pad_before
    if not 0 <= index < size:
        if mode == PadMode.constant or position >= axis.padded_size:
            return _PAD_CONSTANT
        if mode == PadMode.edge or size == 1:
            index = 0 if index < 0 else size - 1
        else:
            period = 2 * (size - 1)
            index = abs(index)
            if index > period:
                index %= period
            index = min(index, period - index)
    return index if axis.upsample == 1 else index // axis.upsample


def _copy_pixels(source: Matrix, pixel_count: int, channels: int, target: Matrix) -> None:
    if get_stride(source) == get_stride(target) == channels:
        copy_elements(source[0], target[0], pixel_count * channels)
        return
    for pixel in range(pixel_count):
        copy_elements(source[pixel], target[pixel], channels)


def _interleave_planes(source: WindowSource, pixels: Matrix, pixel_count: int, target: Matrix) -> None:
    planes = add_axis(pixels[0], source.plane_stride)
    for channel in range(source.channels):
        for pixel in range(pixel_count):
            target[pixel][channel] = planes[channel][pixel]


def _compute_planar_row(source: WindowSource, pixels: Matrix, pixel_count: int, target: Matrix) -> None:
    if source.is_identity:
        _interleave_planes(source, pixels, pixel_count, target)
        return
    buffer = FloatPointer(allocate_stack(STAGING_ELEMENTS, to_float32(0)))
    staged = add_axis(cast_like(buffer, target[0]), source.channels)
    capacity = STAGING_ELEMENTS // source.channels
    for part in range(ceil_div(pixel_count, capacity)):
        start = part * capacity
        count = min(capacity, pixel_count - start)
        _interleave_planes(source, pixels[start:], count, staged)
        tile = create_tile(staged, target[start:], staged, count, source.channels)
        apply_epilogue_to_pixels(tile, source.coefficients, source.period, source.post_ops)


def _compute_rectangle(source: WindowSource, origin: Triple, row_count: int, pixel_count: int, target: View3D) -> None:
    """`origin` is in source coordinates."""
    z, y, x = origin
    rows = source.x[z][y:, x:]
    residuals = source.residual[z][y:, x:]
    if not source.period:
        tile = create_tile(rows[:, 0], target[:, 0], residuals[:, 0], row_count, pixel_count)
        apply_epilogue_to_planes(tile, source.coefficients, 0, source.post_ops)
        return
    for row in range(row_count):
        if source.plane_stride:
            _compute_planar_row(source, rows[row], pixel_count, target[row])
        elif source.is_identity:
            _copy_pixels(rows[row], pixel_count, source.channels, target[row])
        else:
            tile = create_tile(rows[row], target[row], residuals[row], pixel_count, source.channels)
            apply_epilogue_to_pixels(tile, source.coefficients, source.period, source.post_ops)


def _get_source_range(axis: PaddedAxis, start: int, end: int) -> tuple[int, int]:
    """Return the source indices whose first positions lie between the padded positions `start` and `end`."""
    start = max(start - axis.pad_before, 0)
    end = min(end - axis.pad_before, axis.size * axis.upsample)
    return (start, end) if axis.upsample == 1 else (ceil_div(start, axis.upsample), ceil_div(end, axis.upsample))


def _get_first_position(axis: PaddedAxis, source_index: int) -> int:
    return axis.pad_before + source_index * axis.upsample


def _get_next_position(axis: PaddedAxis, position: int, source_start: int, source_end: int) -> int:
    """Return the next position that may need a copy or a fill, skipping those that have been computed."""
    is_computed = axis.upsample == 1 and source_start <= position - axis.pad_before < source_end
    return axis.pad_before + source_end if is_computed else position + 1


def _write_rows(
    source: WindowSource, padding: Padding, window: Window, z: int, y: int, row_count: int, target: View3D
) -> None:
    """Write consecutive source rows, from row `y` of slice `z` on, padded along the width."""
    axis = padding.width
    pixels = target[:, -window.left :]
    start, end = _get_source_range(axis, window.left, window.right)
    if start < end:
        first_positions = pixels[:, _get_first_position(axis, start) :: axis.upsample]
        _compute_rectangle(source, (z, y, start), row_count, end - start, first_positions)
    x = window.left
    while x < window.right:
        index = _get_source_index(axis, padding.mode, x)
        if index == _PAD_CONSTANT:
            for row in range(row_count):
                fill_elements(pixels[row][x], source.channels, padding.value)
        elif not start <= index < end:
            _compute_rectangle(source, (z, y, index), row_count, 1, pixels[:, x:])
        elif x != _get_first_position(axis, index):
            for row in range(row_count):
                copy_elements(pixels[row][_get_first_position(axis, index)], pixels[row][x], source.channels)
        x = _get_next_position(axis, x, start, end)


def write_window(source: WindowSource, padding: Padding, window: Window, target: View3D) -> None:
    axis = padding.height
    rows = target[-window.top :]
    row_length = (window.right - window.left - 1) * get_stride(target[0]) + source.channels
    z = _get_source_index(padding.depth, padding.mode, window.z)
    start, end = (0, 0) if z == _PAD_CONSTANT else _get_source_range(axis, window.top, window.bottom)
    if start < end:
        first_positions = rows[_get_first_position(axis, start) :: axis.upsample]
        _write_rows(source, padding, window, z, start, end - start, first_positions)
    y = window.top
    while y < window.bottom:
        index = _get_source_index(axis, padding.mode, y)
        if z == _PAD_CONSTANT or index == _PAD_CONSTANT:
            fill_elements(rows[y][0], row_length, padding.value)
        elif not start <= index < end:
            _write_rows(source, padding, window, z, index, 1, rows[y:])
        elif y != _get_first_position(axis, index):
            copy_elements(rows[_get_first_position(axis, index)][0], rows[y][0], row_length)
        y = _get_next_position(axis, y, start, end)


def compute_valid_range(
    padding: Padding,
    origin: tuple[int, int],
    shape: tuple[int, int],
    strides: tuple[int, int],
    is_transformed: tuple[bool, bool],
) -> tuple[int, int]:
    """Return the range of offsets, in a packed block of the input, outside which there is only constant padding.

    Each pair is for the depth and the height. A transformed axis mixes its positions, so all of it is valid.
    """
    start = 0
    end = strides[1]
    for index in range(2):
        axis = padding.height if index else padding.depth
        first = 0
        last = shape[index] - 1
        if not is_transformed[index] and padding.mode == PadMode.constant:
            pad_before = axis.pad_before - origin[index]
            first = max(pad_before, 0)
            last = min(pad_before + axis.size * axis.upsample - 1, last)
        start += first * strides[index]
        end += last * strides[index]
    return start, end
