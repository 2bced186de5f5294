"""QuantizedConv. It runs on the int16 GEMM, or else as a float32 convolution of the dequantized operands."""

import numpy as np

from custom_ops.drivers.conv.convolution import run_convolution
from custom_ops.drivers.conv.input_quantization import measure_input, quantize_input_to_floats, quantize_input_to_int16
from custom_ops.drivers.conv.int16 import Int16ConvProblem, run_int16_conv
from custom_ops.drivers.conv.weight_packing import pack_conv_weights
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, BytePointer, FloatPointer, Int16PairPointer, Matrix, View4D, c_string
from custom_ops.dsl.parallel import bind_temporary
from custom_ops.dsl.scratchpad import bind_scratchpad, get_scratchpad_size
from custom_ops.dsl.vector import to_float32
from custom_ops.microkernels.copy import repeat_elements
from custom_ops.op_kernels.conv_geometry import read_descriptor
from custom_ops.op_kernels.conv_problem import attach_parameters, create_table, read_output_activation, run_conv_node
from custom_ops.op_kernels.parameters import read_bias, read_parameter
from custom_ops.primitives.coefficients import get_coefficients
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.weight_packing import allocate_packed_weights
from custom_ops.primitives.conv.weight_unpacking import QuantizedWeights, dequantize_weights, pair_weights
from custom_ops.runtime.context import PREPACKED_WEIGHTS, KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import LANES, align_up, ceil_div, count_elements
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.planning.norm_partition import compute_period
from ortnorm.schemas.common import Precision
from ortnorm.schemas.quantized_conv import MAX_UINT8, QuantizedConv


def _read_weights(node: QuantizedConv[Tensor], context: KernelContext, descriptor: ConvDescriptor) -> QuantizedWeights:
    shape = node.weight.dims[0], node.weight.dims[1], count_elements(descriptor.kernel_shape)
    scale = read_parameter(context, node.weight_scale, shape[0], 1, 1)
    zero_point = read_parameter(context, node.weight_zero_point, shape[0], 1, 0)
    if node.rounds_bias and (node.transposed or not node.quantizes_input):
        context.report_error(c_string("rounds_bias is 1, so quantizes_input must be 1, and transposed 0"))
    return QuantizedWeights(BytePointer(node.weight.data), shape, scale, zero_point)


def _validate_zero_points(node: QuantizedConv[Tensor], context: KernelContext) -> None:
    for index in range(node.weight_zero_point.size):
        value = node.weight_zero_point.data[index]
        if not (0 <= value <= MAX_UINT8 and value == int(value)):
            context.report_error(c_string("weight_zero_point[%lld] is no integer from 0 to 255"), (index,))


def _is_int16(node: QuantizedConv[Tensor], context: KernelContext) -> bool:
    is_plain = node.filter_groups == 1 and node.upsample == 1 and not node.transposed and not node.planar_output
    return node.precision == Precision.int16 and node.quantizes_input and context.has_fast_int16 and is_plain


def _get_packed_descriptor(
    node: QuantizedConv[Tensor], context: KernelContext, descriptor: ConvDescriptor
) -> ConvDescriptor:
    if _is_int16(node, context):
        return descriptor._replace(input_channels=ceil_div(descriptor.input_channels, 2), pixels_per_vector=1)
    return descriptor


def _pack_weights(
    node: QuantizedConv[Tensor], context: KernelContext, descriptor: ConvDescriptor, packed: View4D
) -> None:
    """A pair of int16 is packed as if it were a float."""
    weights = _read_weights(node, context, descriptor)
    _validate_zero_points(node, context)
    unpacked = FloatPointer(context.allocate_temporary(FLOAT_BYTES * node.weight.size))
    if context.has_failed():
        return
    if _is_int16(node, context):
        pair_weights(weights, Int16PairPointer(unpacked))
    else:
        dequantize_weights(weights, unpacked)
    pack_conv_weights(context, _get_packed_descriptor(node, context, descriptor), unpacked, packed)


def prepack_constants(node: QuantizedConv[Tensor], context: KernelContext) -> None:
    for tensor in node.weight, node.weight_scale, node.weight_zero_point, node.pads:
        if not tensor.is_constant:
            return
    descriptor, _ = read_descriptor(node, context)
    if context.has_failed():
        return
    packed_descriptor = _get_packed_descriptor(node, context, descriptor)
    address = context.allocate_prepacked(
        PREPACKED_WEIGHTS, get_scratchpad_size(allocate_packed_weights, packed_descriptor)
    )
    _pack_weights(node, context, descriptor, bind_scratchpad(allocate_packed_weights, packed_descriptor, address))


def _prepare_weights(node: QuantizedConv[Tensor], context: KernelContext, descriptor: ConvDescriptor) -> View4D:
    packed_descriptor = _get_packed_descriptor(node, context, descriptor)
    if context.prepacked[PREPACKED_WEIGHTS]:
        return bind_scratchpad(allocate_packed_weights, packed_descriptor, context.prepacked[PREPACKED_WEIGHTS])
    packed = bind_temporary(context, allocate_packed_weights, packed_descriptor)
    _pack_weights(node, context, descriptor, packed)
    return packed


def _create_table(
    node: QuantizedConv[Tensor], context: KernelContext, weights: QuantizedWeights, channels: int, input_scale: float
) -> Matrix:
    table = create_table(
        context, channels, read_bias(context, node.bias, channels), read_output_activation(node, context, channels)
    )
    if node.rounds_bias and not context.has_failed():
        shifts = get_coefficients(table, 0).shift
        for channel in range(channels):
            step = input_scale * weights.scale[0][channel][0]
            shifts[channel] = np.floor(shifts[channel] / step) * step
        repeat_elements(shifts, channels, compute_period(channels, TUNING))
    return table


def _expand_weight_scales(context: KernelContext, weights: QuantizedWeights) -> FloatPointer:
    padded_count = align_up(weights.shape[0], LANES)
    scales = FloatPointer(context.allocate_temporary(FLOAT_BYTES * padded_count))
    for channel in range(0 if context.has_failed() else padded_count):
        scales[channel] = weights.scale[0][channel][0] if channel < weights.shape[0] else 0
    return scales


def _run_problem(node: QuantizedConv[Tensor], context: KernelContext, problem: ConvProblem) -> None:
    weights = _read_weights(node, context, problem.descriptor)
    packed = _prepare_weights(node, context, problem.descriptor)
    channels = problem.output.channels
    if not node.quantizes_input:
        table = _create_table(node, context, weights, channels, to_float32(1))
        run_convolution(context, attach_parameters(problem, packed, table))
        return
    measured = measure_input(context, problem)
    table = _create_table(node, context, weights, channels, measured.quantizer.scale)
    if _is_int16(node, context):
        conv = attach_parameters(measured.problem, packed, table)
        conv = conv._replace(descriptor=_get_packed_descriptor(node, context, problem.descriptor))
        x = quantize_input_to_int16(context, measured)
        run_int16_conv(
            context, Int16ConvProblem(conv, x, measured.quantizer.scale, _expand_weight_scales(context, weights))
        )
    else:
        run_convolution(context, attach_parameters(quantize_input_to_floats(context, measured), packed, table))


def compute_outputs(node: QuantizedConv[Tensor], context: KernelContext) -> None:
    run_conv_node(node, context, _run_problem)
