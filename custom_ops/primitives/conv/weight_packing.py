"""Packs convolution weights in the order that the microkernels read them."""

from custom_ops.dsl.memory import FloatPointer, View3D, View4D, add_axis, create_view3d, get_stride
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import fill_elements
from custom_ops.primitives.gemm import pack_weights
from ortnorm.planning.arithmetic import LANES, count_elements
from ortnorm.planning.geometry import ConvDescriptor, count_panels, get_axis_window, get_tap_offset


def get_tap_strides(descriptor: ConvDescriptor) -> tuple[int, int]:
    packed_width = get_axis_window(descriptor, 2).tap_count
    return descriptor.kernel_shape[1] * packed_width, packed_width


def allocate_packed_weights(descriptor: ConvDescriptor, allocator: Allocator) -> View4D:
    """There is one vector for each panel of each group, each tap and each input channel."""
    tap_count = descriptor.kernel_shape[0] * get_tap_strides(descriptor)[0]
    tap_size = descriptor.input_channels * LANES
    taps = allocator.allocate_matrices(descriptor.group_count * count_panels(descriptor) * tap_count, tap_size, LANES)
    return add_axis(taps, tap_count * tap_size)


def _view_kernels(descriptor: ConvDescriptor, weights: FloatPointer, group: int) -> View3D:
    """Return a group's ONNX weights, indexed by input channel, output channel and tap."""
    kernel_size = count_elements(descriptor.kernel_shape)
    if descriptor.is_depthwise:
        return create_view3d(weights[group * kernel_size :], (0, descriptor.group_count * kernel_size))
    group_weights = weights[group * descriptor.input_channels * descriptor.output_channels * kernel_size :]
    if descriptor.is_transposed:
        return create_view3d(group_weights, (descriptor.output_channels * kernel_size, kernel_size))
    return create_view3d(group_weights, (kernel_size, descriptor.input_channels * kernel_size))


def pack_conv_panel(descriptor: ConvDescriptor, weights: FloatPointer, group: int, panel: int, packed: View3D) -> None:
    input_channels = descriptor.input_channels
    output_channels = descriptor.output_channels
    kernel_rows = descriptor.kernel_shape[0] * descriptor.kernel_shape[1]
    kernel_width = descriptor.kernel_shape[2]
    kernels = _view_kernels(descriptor, weights, group)[:, panel * LANES :]
    window = get_axis_window(descriptor, 2)
    lane_count = min(LANES, output_channels - panel * LANES)
    if lane_count < LANES:
        fill_elements(packed[0][0], kernel_rows * window.tap_count * get_stride(packed), 0.0)
    for pixel in range(descriptor.pixels_per_vector):
        for row in range(kernel_rows):
            for x in range(kernel_width):
                tap = get_tap_offset(descriptor, 2, window.start, pixel, x) if descriptor.pixels_per_vector > 1 else x
                if tap >= 0:
                    target = packed[row * window.tap_count + tap][:, pixel * output_channels :]
                    pack_weights(kernels[..., row * kernel_width + x :], input_channels, lane_count, target)
