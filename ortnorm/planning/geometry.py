"""Convolution geometry. A convolution with fewer than three spatial axes gets leading axes of size 1."""

from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, Triple, ceil_div

_MAX_CHANNEL_MULTIPLIER = 7
"""With more outputs for each input channel, those fill a vector themselves."""


def compute_output_size(size: int, taps: int, stride: int, dilation: int, padding: int, is_transposed: bool) -> int:
    """`padding` is the sum of both ends of the axis. A transposed convolution crops that much instead."""
    extent = (taps - 1) * dilation + 1
    return (size - 1) * stride + extent - padding if is_transposed else (size + padding - extent) // stride + 1


class ConvDescriptor(NamedTuple):
    input_channels: int
    output_channels: int
    """Both are those of one group."""
    kernel_shape: Triple
    strides: Triple
    dilations: Triple
    is_transposed: bool
    crop: Triple
    """What a transposed convolution removes from the start of each output axis."""
    is_upsampled_2x: bool
    """Whether the input is upsampled by 2 and then padded by 1 on every side."""
    pixels_per_vector: int
    """With few output channels, a vector holds those of this many adjacent pixels, computed with a wider kernel."""
    group_count: int
    is_depthwise: bool
    """Whether each output channel reads one input channel, which has few outputs.

    Group `i` then has output `i` of every input channel, so `group_count` is the channel multiplier.
    """


def create_conv_descriptor(
    weight_dims: tuple[int, int],
    group_count: int,
    kernel_shape: Triple,
    strides: Triple,
    dilations: Triple,
    is_transposed: bool,
    crop: Triple,
    is_upsampled_2x: bool,
) -> ConvDescriptor:
    """`weight_dims` are the first two dims of the weight."""
    input_channels = weight_dims[0] // group_count if is_transposed else weight_dims[1]
    output_channels = weight_dims[1] if is_transposed else weight_dims[0] // group_count
    has_few_outputs = output_channels < min(group_count, _MAX_CHANNEL_MULTIPLIER + 1)
    is_depthwise = input_channels == 1 and has_few_outputs and not is_transposed
    pixels_per_vector = LANES // max(output_channels, 1) if dilations[2] == 1 and not is_depthwise else 1
    if is_transposed:
        pixels_per_vector -= pixels_per_vector % strides[2]
    return ConvDescriptor(
        input_channels=input_channels,
        output_channels=group_count if is_depthwise else output_channels,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        is_transposed=is_transposed,
        crop=crop,
        is_upsampled_2x=is_upsampled_2x,
        pixels_per_vector=max(1, pixels_per_vector),
        group_count=output_channels if is_depthwise else group_count,
        is_depthwise=is_depthwise,
    )


def create_unit_descriptor(input_channels: int, output_channels: int) -> ConvDescriptor:
    """Return that of a 1x1 convolution whose vectors hold one pixel each."""
    ones = 1, 1, 1
    return ConvDescriptor(input_channels, output_channels, ones, ones, ones, False, (0, 0, 0), False, 1, 1, False)


def count_input_channels(descriptor: ConvDescriptor) -> int:
    """Count those of all groups."""
    return descriptor.output_channels if descriptor.is_depthwise else descriptor.group_count * descriptor.input_channels


def count_output_channels(descriptor: ConvDescriptor) -> int:
    """Count those of all groups."""
    return descriptor.group_count * descriptor.output_channels


def count_panels(descriptor: ConvDescriptor) -> int:
    """Count the panels of one group. A panel is LANES output channels."""
    return ceil_div(descriptor.output_channels, LANES)


class AxisWindow(NamedTuple):
    """A window that slides along one axis of the padded input.

    At position `i` it reads `extent` pixels from `start + i * stride`, and produces `output_count` pixels.
    """

    output_count: int
    stride: int
    start: int
    extent: int
    phase_count: int
    """The number of separate GEMMs for a position's outputs. Each uses its own subset of the packed taps."""
    tap_count: int


def get_axis_window(descriptor: ConvDescriptor, axis: int) -> AxisWindow:
    kernel_size = descriptor.kernel_shape[axis]
    stride = descriptor.strides[axis]
    pixel_count = descriptor.pixels_per_vector if axis == 2 else 1
    if not descriptor.is_transposed:
        tap_count = kernel_size + (pixel_count - 1) * stride
        extent = (tap_count - 1) * descriptor.dilations[axis] + 1
        return AxisWindow(
            output_count=pixel_count,
            stride=pixel_count * stride,
            start=0,
            extent=extent,
            phase_count=1,
            tap_count=tap_count,
        )
    crop = descriptor.crop[axis]
    output_count = max(pixel_count, stride)
    start = -((kernel_size - 1 - crop) // stride)
    extent = max(1, (output_count - 1 + crop) // stride - start + 1)
    return AxisWindow(
        output_count=output_count,
        stride=output_count // stride,
        start=start,
        extent=extent,
        phase_count=1 if pixel_count > 1 else stride,
        tap_count=extent if pixel_count > 1 else kernel_size,
    )


def compute_input_extent(window: AxisWindow, position_count: int) -> int:
    """Return the number of input pixels that `position_count` consecutive positions read."""
    return (position_count - 1) * window.stride + window.extent


def get_tap_offset(descriptor: ConvDescriptor, axis: int, window_start: int, output: int, tap: int) -> int:
    """Return the offset in the window that `tap` reads for a position's `output`; -1 if that output does not use it."""
    if not descriptor.is_transposed:
        return output * descriptor.strides[axis] + tap * descriptor.dilations[axis]
    offset, remainder = divmod(output + descriptor.crop[axis] - tap, descriptor.strides[axis])
    return -1 if remainder else offset - window_start
