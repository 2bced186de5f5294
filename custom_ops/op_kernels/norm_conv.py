"""NormConv and ExtendedConv."""

from custom_ops.drivers.conv.convolution import run_convolution
from custom_ops.drivers.conv.weight_packing import pack_conv_weights
from custom_ops.dsl.parallel import bind_temporary
from custom_ops.dsl.scratchpad import bind_scratchpad, get_scratchpad_size
from custom_ops.op_kernels.conv_geometry import read_descriptor
from custom_ops.op_kernels.conv_problem import attach_parameters, create_table, read_output_activation, run_conv_node
from custom_ops.op_kernels.parameters import read_bias
from custom_ops.primitives.coefficients import bind_periodic_table, fill_periodic_table
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.weight_packing import allocate_packed_weights
from custom_ops.runtime.context import PREPACKED_TABLES, PREPACKED_WEIGHTS, KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.geometry import count_output_channels
from ortnorm.schemas.extended_conv import ExtendedConv


def _can_prepack_weights(node: ExtendedConv[Tensor]) -> bool:
    return node.weight.is_constant and node.pads.is_constant


def _can_prepack_table(node: ExtendedConv[Tensor]) -> bool:
    return node.bias.is_constant and node.output_a.is_constant and node.output_b.is_constant


def prepack_constants(node: ExtendedConv[Tensor], context: KernelContext) -> None:
    if not _can_prepack_weights(node):
        return
    descriptor, _ = read_descriptor(node, context)
    if context.has_failed():
        return
    address = context.allocate_prepacked(PREPACKED_WEIGHTS, get_scratchpad_size(allocate_packed_weights, descriptor))
    if address:
        weights = bind_scratchpad(allocate_packed_weights, descriptor, address)
        pack_conv_weights(context, descriptor, node.weight.data, weights)
    channels = count_output_channels(descriptor)
    table_bytes = get_scratchpad_size(bind_periodic_table, channels)
    if _can_prepack_table(node) and context.allocate_prepacked(PREPACKED_TABLES, table_bytes):
        table = bind_scratchpad(bind_periodic_table, channels, context.prepacked[PREPACKED_TABLES])
        activation = read_output_activation(node, context, channels)
        bias = read_bias(context, node.bias, channels)
        if not context.has_failed():
            fill_periodic_table(table, channels, bias, activation)


def _run_problem(node: ExtendedConv[Tensor], context: KernelContext, problem: ConvProblem) -> None:
    descriptor = problem.descriptor
    channels = problem.output.channels
    if context.prepacked[PREPACKED_WEIGHTS]:
        weights = bind_scratchpad(allocate_packed_weights, descriptor, context.prepacked[PREPACKED_WEIGHTS])
    else:
        weights = bind_temporary(context, allocate_packed_weights, descriptor)
        pack_conv_weights(context, descriptor, node.weight.data, weights)
    if context.prepacked[PREPACKED_TABLES]:
        table = bind_scratchpad(bind_periodic_table, channels, context.prepacked[PREPACKED_TABLES])
    else:
        bias = read_bias(context, node.bias, channels)
        table = create_table(context, channels, bias, read_output_activation(node, context, channels))
    run_convolution(context, attach_parameters(problem, weights, table))


def compute_outputs(node: ExtendedConv[Tensor], context: KernelContext) -> None:
    run_conv_node(node, context, _run_problem)
