"""Reads and validates the geometry of a NormConv or ExtendedConv node."""

from custom_ops.dsl.memory import Pointer, c_string
from custom_ops.op_kernels.shapes import (
    NO_PADS,
    Pads,
    TensorShape,
    create_shape,
    has_spatial_axis,
    read_input_shape,
    read_pads,
    read_triple,
    require_constant_padding,
)
from custom_ops.primitives.conv.problem import InputTensor
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import Triple, replace_axis
from ortnorm.planning.geometry import (
    ConvDescriptor,
    compute_output_size,
    count_input_channels,
    count_output_channels,
    create_conv_descriptor,
)
from ortnorm.schemas.common import PadMode
from ortnorm.schemas.extended_conv import CONCAT_INPUTS, MAX_PLANAR_CHANNELS, ExtendedConv
from ortnorm.schemas.norm_conv import Statistics
from ortnorm.schemas.schema import MAX_RANK

MAX_INPUT_TENSORS = 1 + len(CONCAT_INPUTS)
_MIN_RANK = 3


def resolve_per_axis(depth: int, height: int, width: int, rank: int, fill: int) -> Triple:
    """A `depth` or `height` of 0 means `width`. An axis that the rank lacks gets `fill`."""
    return (
        (depth or width) if has_spatial_axis(rank, 0) else fill,
        (height or width) if has_spatial_axis(rank, 1) else fill,
        width,
    )


def read_descriptor(node: ExtendedConv[Tensor], context: KernelContext) -> tuple[ConvDescriptor, Pads]:
    dims = node.weight.dims
    rank = max(node.weight.rank, _MIN_RANK)
    group_count = max(node.filter_groups, 1)
    strides = resolve_per_axis(node.depth_stride, node.height_stride, node.stride, rank, 1)
    dilations = resolve_per_axis(node.depth_dilation, node.height_dilation, node.dilation, rank, 1)
    if node.weight.rank < _MIN_RANK or not node.weight.size:
        template = c_string("weight has rank %lld and %lld values, but must have rank %lld to %lld and not be empty")
        context.report_error(template, (node.weight.rank, node.weight.size, _MIN_RANK, MAX_RANK))
    if dims[0] % group_count:
        template = c_string("filter_groups is %lld, which does not divide the first dim of weight, %lld")
        context.report_error(template, (group_count, dims[0]))
    if node.transposed and (node.upsample > 1 or max(dilations) > 1 or node.pad_mode != PadMode.constant):
        context.report_error(c_string("transposed is 1, so upsample and dilation must be 1, and pad_mode constant"))
    pads = read_pads(context, node.pads, rank, 1 - max(strides) if node.transposed else 0)
    descriptor = create_conv_descriptor(
        weight_dims=(dims[0], dims[1]),
        group_count=group_count,
        kernel_shape=read_triple(dims[2:], rank - 2, 1),
        strides=strides,
        dilations=dilations,
        is_transposed=node.transposed,
        crop=pads.before if node.transposed else NO_PADS.before,
        is_upsampled_2x=node.upsample == 2 and pads.before == pads.after == resolve_per_axis(1, 1, 1, rank, 0),
    )
    return descriptor, pads


def _require_planar_channels(context: KernelContext, attribute: int, channels: int) -> None:
    if channels > MAX_PLANAR_CHANNELS:
        template = c_string("%s allows up to %lld channels, not %lld")
        context.report_error(template, (attribute, MAX_PLANAR_CHANNELS, channels))


def read_input_tensors(
    node: ExtendedConv[Tensor], context: KernelContext, tensors: Pointer[InputTensor]
) -> TensorShape:
    """Fill `tensors`, and return the shape of their concatenation."""
    shape = read_input_shape(node, context)
    has_statistics = node.statistics != Statistics.none
    if node.planar_input:
        shape = create_shape(node.x.dims, shape.rank, False)
        _require_planar_channels(context, c_string("planar_input"), shape.channels)
        if has_statistics or node.x2.rank > 1:
            context.report_error(c_string("planar_input is 1, so statistics must be none, and x2 left out"))
        tensors[0] = InputTensor(node.x.data, 0, shape.channels)
        return shape
    tensor_count = 0
    total_channels = 0
    for tensor in node.x, node.x2, node.x3, node.x4, node.x5:
        if tensor.rank > 1:
            channels = tensor.dims[tensor.rank - 1]
            if create_shape(tensor.dims, tensor.rank, True) != shape._replace(channels=channels):
                context.report_error(c_string("%s differs from x in more than its channels"), (tensor.name,))
            tensors[tensor_count] = InputTensor(tensor.data, total_channels, channels)
            tensor_count += 1
            total_channels += channels
    if tensor_count > 1 and has_statistics:
        context.report_error(c_string("the input is %lld tensors, so statistics must be none"), (tensor_count,))
    return shape._replace(channels=total_channels)


def compute_spatial_output_shape(
    context: KernelContext, shape: TensorShape, upsample: int, descriptor: ConvDescriptor, pads: Pads
) -> Triple:
    spatial_shape: Triple = 0, 0, 0
    for axis in range(3):
        size = shape.spatial_shape[axis] * (upsample if has_spatial_axis(shape.rank, axis) else 1)
        tap_count = descriptor.kernel_shape[axis]
        padding = pads.before[axis] + pads.after[axis]
        output_size = compute_output_size(
            size, tap_count, descriptor.strides[axis], descriptor.dilations[axis], padding, descriptor.is_transposed
        )
        if output_size < 1:
            template = c_string("x has a spatial size of %lld with %lld of padding, too small for %lld taps")
            context.report_error(template, (size, padding, tap_count))
        spatial_shape = replace_axis(spatial_shape, axis, output_size)
    return spatial_shape


def compute_output_shape(
    node: ExtendedConv[Tensor], context: KernelContext, shape: TensorShape, descriptor: ConvDescriptor, pads: Pads
) -> TensorShape:
    """Return it with the channels last."""
    input_channels = count_input_channels(descriptor)
    output_channels = count_output_channels(descriptor)
    if node.weight.rank != node.x.rank:
        context.report_error(c_string("weight has rank %lld, but x has rank %lld"), (node.weight.rank, node.x.rank))
    if input_channels != shape.channels:
        context.report_error(c_string("weight takes %lld channels, but x has %lld"), (input_channels, shape.channels))
    if not min(shape.spatial_shape):
        require_constant_padding(context, node.pad_mode)
    if node.planar_output:
        _require_planar_channels(context, c_string("planar_output"), output_channels)
    spatial_shape = compute_spatial_output_shape(context, shape, node.upsample, descriptor, pads)
    return shape._replace(channels=output_channels, spatial_shape=spatial_shape, channels_last=True)
