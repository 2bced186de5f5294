"""InvertedResidual."""

from typing import NamedTuple

from custom_ops.drivers.conv.weight_packing import pack_conv_weights
from custom_ops.drivers.inverted_residual import run_inverted_residual
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View4D, add_axis, allocate_stack, c_string, view_rows
from custom_ops.dsl.parallel import bind_temporary
from custom_ops.dsl.scratchpad import Allocator, bind_scratchpad, get_scratchpad_size
from custom_ops.microkernels.epilogue import create_post_ops
from custom_ops.op_kernels.conv_geometry import compute_spatial_output_shape, resolve_per_axis
from custom_ops.op_kernels.parameters import create_epilogue, read_activation, read_bias
from custom_ops.op_kernels.shapes import (
    TensorShape,
    allocate_output,
    count_tensor_elements,
    read_input_shape,
    read_optional_tensor,
    read_pads,
    read_triple,
    require_rank,
)
from custom_ops.primitives.coefficients import bind_periodic_table, fill_periodic_table
from custom_ops.primitives.conv.weight_packing import allocate_packed_weights, get_tap_strides
from custom_ops.primitives.depthwise import create_depthwise_layer
from custom_ops.primitives.descriptors import create_identity_activation, get_post_ops
from custom_ops.primitives.gate import GateParams
from custom_ops.primitives.inverted_residual import BlockProblem
from custom_ops.primitives.layer_epilogue import LayerEpilogue
from custom_ops.primitives.pointwise import PointwiseLayer, create_pointwise_layer
from custom_ops.runtime.context import PREPACKED_TABLES, PREPACKED_WEIGHTS, KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import count_elements
from ortnorm.planning.block_plan import BlockShape
from ortnorm.planning.geometry import ConvDescriptor, count_input_channels, create_unit_descriptor
from ortnorm.planning.windows import SlidingWindow, create_pointwise_window
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.inverted_residual import MAX_BLOCK_RANK, MIN_BLOCK_RANK, InvertedResidual

_LAYER_COUNT = 5
_EXPANSION, _DEPTHWISE, _SQUEEZE, _EXCITE, _PROJECTION = range(_LAYER_COUNT)


class _LayerInputs(NamedTuple):
    weight: Tensor
    bias: Tensor
    activation: Activation
    a: Tensor
    b: Tensor


class _Layer(NamedTuple):
    """A layer that is left out has no channels."""

    inputs: _LayerInputs
    descriptor: ConvDescriptor
    weights: View4D
    table: Matrix


def _get_layer_inputs(node: InvertedResidual[Tensor], index: int) -> _LayerInputs:
    return (
        _LayerInputs(node.expand_weight, node.expand_bias, node.expand_activation, node.expand_a, node.expand_b),
        _LayerInputs(
            node.depthwise_weight, node.depthwise_bias, node.depthwise_activation, node.depthwise_a, node.depthwise_b
        ),
        _LayerInputs(node.squeeze_weight, node.squeeze_bias, node.squeeze_activation, node.squeeze_a, node.squeeze_b),
        _LayerInputs(node.excite_weight, node.excite_bias, Activation.None_, node.excite_bias, node.excite_bias),
        _LayerInputs(node.weight, node.bias, node.output_activation, node.output_a, node.output_b),
    )[index]


def _read_layer(node: InvertedResidual[Tensor], context: KernelContext, index: int) -> _Layer:
    inputs = _get_layer_inputs(node, index)
    weight = inputs.weight
    descriptor = create_unit_descriptor(0, 0)
    if weight.size and not MIN_BLOCK_RANK <= weight.rank <= MAX_BLOCK_RANK:
        template = c_string("%s has rank %lld, not %lld or %lld")
        context.report_error(template, (weight.name, weight.rank, MIN_BLOCK_RANK, MAX_BLOCK_RANK))
    elif weight.size and index == _DEPTHWISE:
        kernel_shape = read_triple(weight.dims[2:], weight.rank - 2, 1)
        descriptor = create_unit_descriptor(1, weight.dims[0])._replace(kernel_shape=kernel_shape, is_depthwise=True)
        if weight.dims[1] != 1:
            context.report_error(c_string("%s has size %lld on axis 1, not 1"), (weight.name, weight.dims[1]))
    elif weight.size:
        descriptor = create_unit_descriptor(weight.dims[1], weight.dims[0])
        if weight.size != weight.dims[0] * weight.dims[1]:
            context.report_error(c_string("%s must have a kernel of one tap"), (weight.name,))
    null = add_axis(FloatPointer(0), 0)
    return _Layer(inputs, descriptor, add_axis(add_axis(null, 0), 0), null)


def _read_layers(node: InvertedResidual[Tensor], context: KernelContext, layers: Pointer[_Layer]) -> None:
    for index in range(_LAYER_COUNT):
        layers[index] = _read_layer(node, context, index)


def _bind_weights(layers: Pointer[_Layer], allocator: Allocator) -> None:
    for index in range(_LAYER_COUNT):
        layers[index] = layers[index]._replace(weights=allocate_packed_weights(layers[index].descriptor, allocator))


def _bind_tables(layers: Pointer[_Layer], allocator: Allocator) -> None:
    for index in range(_LAYER_COUNT):
        channels = layers[index].descriptor.output_channels
        if channels:
            layers[index] = layers[index]._replace(table=bind_periodic_table(channels, allocator))


def _pack_weights(context: KernelContext, layers: Pointer[_Layer]) -> None:
    for index in range(_LAYER_COUNT):
        pack_conv_weights(context, layers[index].descriptor, layers[index].inputs.weight.data, layers[index].weights)


def _fill_tables(context: KernelContext, layers: Pointer[_Layer]) -> None:
    for index in range(_LAYER_COUNT):
        inputs = layers[index].inputs
        channels = layers[index].descriptor.output_channels
        if channels:
            bias = read_bias(context, inputs.bias, channels)
            activation = read_activation(context, inputs.activation, inputs.a, inputs.b, channels)
            if not context.has_failed():
                fill_periodic_table(layers[index].table, channels, bias, activation)


def prepack_constants(node: InvertedResidual[Tensor], context: KernelContext) -> None:
    layers = allocate_stack(_LAYER_COUNT, _read_layer(node, context, _EXPANSION))
    _read_layers(node, context, layers)
    has_constant_weights = has_constant_tables = True
    for index in range(_LAYER_COUNT):
        weight, bias, _, a, b = layers[index].inputs
        has_constant_weights &= weight.is_constant
        has_constant_tables &= bias.is_constant and a.is_constant and b.is_constant
    if not has_constant_weights:
        return
    if context.allocate_prepacked(PREPACKED_WEIGHTS, get_scratchpad_size(_bind_weights, layers)):
        bind_scratchpad(_bind_weights, layers, context.prepacked[PREPACKED_WEIGHTS])
        _pack_weights(context, layers)
    if has_constant_tables and context.allocate_prepacked(PREPACKED_TABLES, get_scratchpad_size(_bind_tables, layers)):
        bind_scratchpad(_bind_tables, layers, context.prepacked[PREPACKED_TABLES])
        _fill_tables(context, layers)


def _prepare_layers(context: KernelContext, layers: Pointer[_Layer]) -> None:
    if context.prepacked[PREPACKED_WEIGHTS]:
        bind_scratchpad(_bind_weights, layers, context.prepacked[PREPACKED_WEIGHTS])
    else:
        bind_temporary(context, _bind_weights, layers)
        _pack_weights(context, layers)
    if context.prepacked[PREPACKED_TABLES]:
        bind_scratchpad(_bind_tables, layers, context.prepacked[PREPACKED_TABLES])
    else:
        bind_temporary(context, _bind_tables, layers)
        _fill_tables(context, layers)


def _chain_channels(context: KernelContext, layer: _Layer, channels: int) -> int:
    """Return the output channels of `layer`, whose input has `channels`."""
    weight = layer.inputs.weight
    if not weight.size:
        return channels
    if count_input_channels(layer.descriptor) != channels:
        template = c_string("%s takes %lld channels, but its input has %lld")
        context.report_error(template, (weight.name, count_input_channels(layer.descriptor), channels))
    return layer.descriptor.output_channels


def _validate_gate(
    node: InvertedResidual[Tensor], context: KernelContext, layers: Pointer[_Layer], channels: int
) -> None:
    if (node.squeeze_weight.size > 0) != (node.excite_weight.size > 0):
        context.report_error(c_string("squeeze_weight and excite_weight must be given together"))
    gate_channels = _chain_channels(context, layers[_EXCITE], _chain_channels(context, layers[_SQUEEZE], channels))
    if gate_channels != channels:
        context.report_error(c_string("excite_weight gives %lld channels, not %lld"), (gate_channels, channels))


def _read_window(
    node: InvertedResidual[Tensor], context: KernelContext, shape: TensorShape, descriptor: ConvDescriptor
) -> SlidingWindow:
    require_rank(context, node.depthwise_weight, shape.rank)
    pads = read_pads(context, node.pads, shape.rank, 0)
    strides = resolve_per_axis(0, node.height_stride, node.stride, shape.rank, 1)
    dilations = resolve_per_axis(0, node.height_dilation, node.dilation, shape.rank, 1)
    descriptor = descriptor._replace(strides=strides, dilations=dilations)
    output_shape = compute_spatial_output_shape(context, shape, 1, descriptor, pads)
    return SlidingWindow(shape.spatial_shape, output_shape, descriptor.kernel_shape, strides, dilations, pads.before)


def _create_epilogue(layer: _Layer) -> LayerEpilogue:
    return LayerEpilogue(layer.table, create_post_ops(layer.inputs.activation))


def _create_pointwise(layer: _Layer) -> PointwiseLayer:
    return create_pointwise_layer(layer.descriptor, layer.weights, _create_epilogue(layer))


def compute_outputs(node: InvertedResidual[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    if not MIN_BLOCK_RANK <= node.x.rank <= MAX_BLOCK_RANK:
        context.report_error(
            c_string("x has rank %lld, not %lld or %lld"), (node.x.rank, MIN_BLOCK_RANK, MAX_BLOCK_RANK)
        )
    if not (node.expand_weight.size or node.depthwise_weight.size or node.squeeze_weight.size or node.weight.size):
        context.report_error(c_string("all weights are left out"))
    if node.residual.size and not node.weight.size:
        context.report_error(c_string("residual is given, so weight is needed"))
    layers = allocate_stack(_LAYER_COUNT, _read_layer(node, context, _EXPANSION))
    _read_layers(node, context, layers)
    channels = _chain_channels(
        context, layers[_DEPTHWISE], _chain_channels(context, layers[_EXPANSION], shape.channels)
    )
    _validate_gate(node, context, layers, channels)
    output_shape = shape._replace(channels=_chain_channels(context, layers[_PROJECTION], channels))

    # Without a depthwise layer, the pixels are one row. Without a gate either, so are those of all samples.
    batch_size = shape.batch_size if node.depthwise_weight.size or node.squeeze_weight.size else 1
    pixel_count = count_elements(shape.spatial_shape) * (shape.batch_size if batch_size == 1 else 1)
    window = create_pointwise_window((1, 1, pixel_count))
    if node.depthwise_weight.size and not context.has_failed():
        window = _read_window(node, context, shape, layers[_DEPTHWISE].descriptor)
        output_shape = output_shape._replace(spatial_shape=window.output_shape)
    residual = read_optional_tensor(context, node.residual, output_shape)
    y = allocate_output(context, 0, output_shape)
    if context.has_failed() or not count_tensor_elements(output_shape):
        return
    _prepare_layers(context, layers)
    if context.has_failed():
        return

    depthwise = create_depthwise_layer(
        window, layers[_DEPTHWISE].weights, get_tap_strides(layers[_DEPTHWISE].descriptor)
    )
    block_shape = BlockShape(
        window=depthwise.window,
        batch_size=batch_size,
        input_channels=shape.channels,
        hidden_channels=channels,
        output_channels=output_shape.channels,
        has_expansion=node.expand_weight.size > 0,
        has_depthwise=node.depthwise_weight.size > 0,
        has_gate=node.squeeze_weight.size > 0,
        has_projection=node.weight.size > 0,
    )
    activation = create_identity_activation()._replace(kind=node.output_activation)
    post_ops = get_post_ops(create_epilogue(node, residual, activation), prefetch_distance=0)
    problem = BlockProblem(
        shape=block_shape,
        expansion=_create_pointwise(layers[_EXPANSION]),
        depthwise=depthwise,
        depthwise_epilogue=_create_epilogue(layers[_DEPTHWISE]),
        squeeze=_create_pointwise(layers[_SQUEEZE]),
        excite=_create_pointwise(layers[_EXCITE]),
        gate=GateParams(node.gate, node.gate_alpha, node.gate_beta, node.gate_offset),
        projection=_create_pointwise(layers[_PROJECTION])._replace(
            epilogue=LayerEpilogue(layers[_PROJECTION].table, post_ops)
        ),
        x=view_rows(node.x.data, depthwise.window.input_shape[2], shape.channels),
        y=view_rows(y, depthwise.window.output_shape[2], output_shape.channels),
        residual=view_rows(residual, depthwise.window.output_shape[2], output_shape.channels),
    )
    run_inverted_residual(context, problem)
