"""Reads what the convolution ops have in common: all but their weights."""

from collections.abc import Callable

from custom_ops.drivers.conv.convolution import create_conv_input
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, View4D, add_axis, allocate_stack, create_view4d
from custom_ops.dsl.parallel import bind_temporary
from custom_ops.op_kernels.conv_geometry import (
    MAX_INPUT_TENSORS,
    compute_output_shape,
    read_descriptor,
    read_input_tensors,
)
from custom_ops.op_kernels.parameters import (
    read_activation,
    read_bias,
    read_epilogue,
    read_instance_norm,
    read_norm,
    read_norm_activation,
)
from custom_ops.op_kernels.shapes import (
    NO_PADS,
    Pads,
    TensorShape,
    allocate_output,
    create_padding,
    read_optional_tensor,
    to_norm_shape,
)
from custom_ops.primitives.coefficients import bind_periodic_table, fill_periodic_table
from custom_ops.primitives.conv.problem import ConvOutput, ConvProblem, InputTensor
from custom_ops.primitives.conv.simplification import extend_upsampled_padding
from custom_ops.primitives.conv.weight_packing import get_tap_strides
from custom_ops.primitives.descriptors import ActivationParams, NormParams, Prologue, StatisticsKind, get_post_ops
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import count_elements
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.planning.norm_partition import compute_period
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.norm_conv import Statistics


def read_output_activation(node: ExtendedConv[Tensor], context: KernelContext, channels: int) -> ActivationParams:
    return read_activation(context, node.output_activation, node.output_a, node.output_b, channels)


def _read_prologue(
    node: ExtendedConv[Tensor], context: KernelContext, shape: TensorShape, descriptor: ConvDescriptor, pads: Pads
) -> Prologue:
    if node.statistics == Statistics.instance:
        norm = read_instance_norm(node, context, node.groups, shape.channels, shape.batch_size)
    elif node.statistics == Statistics.batch:
        norm = read_norm(node, context, StatisticsKind.BATCH, shape.channels, 1)
    else:
        norm = read_norm(node, context, StatisticsKind.NONE, shape.channels, shape.batch_size)
    padding = create_padding(shape, NO_PADS if node.transposed else pads, node.upsample, node.pad_mode, 0.0)
    if descriptor.is_upsampled_2x:
        padding = extend_upsampled_padding(padding)
    return Prologue(norm, read_norm_activation(node, context, shape.channels), padding)


def create_table(context: KernelContext, channels: int, bias: NormParams, activation: ActivationParams) -> Matrix:
    """Return the coefficients of an epilogue, which last until the op returns."""
    table = bind_temporary(context, bind_periodic_table, channels)
    if not context.has_failed():
        fill_periodic_table(table, channels, bias, activation)
    return table


def run_conv_node[Node: ExtendedConv[Tensor]](
    node: Node, context: KernelContext, run_problem: Callable[[Node, KernelContext, ConvProblem], None]
) -> None:
    """Validate the node and allocate its output. `run_problem` must add the weights and the epilogue's table."""
    descriptor, pads = read_descriptor(node, context)
    tensors = allocate_stack(MAX_INPUT_TENSORS, InputTensor(node.x.data, 0, 0))
    shape = read_input_tensors(node, context, tensors)
    output_shape = compute_output_shape(node, context, shape, descriptor, pads)
    channels = output_shape.channels
    prologue = _read_prologue(node, context, shape, descriptor, pads)
    read_bias(context, node.bias, channels)
    epilogue = read_epilogue(node, context, output_shape, read_output_activation(node, context, channels))
    addend = read_optional_tensor(context, node.addend, output_shape)
    y = allocate_output(context, 0, output_shape._replace(channels_last=not node.planar_output))
    if context.has_failed() or not shape.batch_size:
        return
    output = ConvOutput(
        data=y,
        residual=epilogue.residual,
        addend=addend,
        shape=output_shape.spatial_shape,
        channels=channels,
        plane_stride=count_elements(output_shape.spatial_shape) if node.planar_output else 0,
        table=add_axis(FloatPointer(0), 0),
        period=compute_period(channels, TUNING),
        post_ops=get_post_ops(epilogue, prefetch_distance=0),
    )
    conv_input = create_conv_input(context, tensors, to_norm_shape(shape), prologue)
    no_weights = create_view4d(FloatPointer(0), (0, 0, 0))
    tap_strides = get_tap_strides(descriptor)
    run_problem(node, context, ConvProblem(shape.batch_size, conv_input, descriptor, no_weights, tap_strides, output))


def attach_parameters(problem: ConvProblem, weights: View4D, table: Matrix) -> ConvProblem:
    return problem._replace(packed_weights=weights, output=problem.output._replace(table=table))
