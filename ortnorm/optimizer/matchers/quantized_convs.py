"""Matches a convolution whose weights have 8 bits: a dynamically quantized one, or one that dequantizes its weights."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    get_sole_consumer,
    has_trait,
)
from ortnorm.optimizer.analysis.weights import classify_filters
from ortnorm.optimizer.matchers.scale_shift import ScaleShift, read_axis_constant
from ortnorm.optimizer.op_traits import Trait
from ortnorm.report import MatchFailure

_CHANNEL_AXIS = 1
_UNKNOWN_FORM = "its sums are not scaled back as ONNX Runtime's quantizer writes it"


class QuantizedConvMatch(NamedTuple):
    """The arrays have one value, or one for each channel."""

    x: ir.Value
    output: ir.Value
    weight: ir.Value
    weight_scale: np.ndarray
    weight_zero_point: np.ndarray
    bias: np.ndarray
    quantizes_input: bool
    rounds_bias: bool = False

    def append_chain(self, chain: ScaleShift) -> "QuantizedConvMatch":
        bias = (self.bias - chain.center) * chain.scale + chain.shift
        return self._replace(weight_scale=self.weight_scale * chain.scale, bias=bias, output=chain.output)


def _read_vector(analysis: GraphAnalysis, value: ir.Value | None, size: int) -> np.ndarray:
    """An absent `value` is 0."""
    array = np.zeros(1) if value is None else analysis.get_array(value)
    if array is None or array.ndim > 1 or array.size not in (1, size):
        raise MatchFailure("a scale, a zero point or the bias is not one constant for each channel")
    return array.astype(np.float64).ravel()


def _require_byte_weights(analysis: GraphAnalysis, weight: ir.Value) -> ir.TensorProtocol:
    tensor = analysis[weight].tensor
    if tensor is None or tensor.dtype not in (ir.DataType.INT8, ir.DataType.UINT8) or len(tensor.shape) < 3:
        raise MatchFailure("its weights are not stored as int8 or uint8")
    return tensor


def _require_consumer(value: ir.Value, op_type: str) -> ir.Node:
    node = get_sole_consumer(value)
    if node is None or get_op_type(node) != op_type:
        raise MatchFailure(_UNKNOWN_FORM)
    return node


def _require_producer(value: ir.Value, op_type: str) -> ir.Node:
    """Look through views."""
    while (node := value.producer()) and has_trait(node, Trait.VIEW):
        value = get_input(node, 0)
    if node is None or get_op_type(node) != op_type:
        raise MatchFailure(_UNKNOWN_FORM)
    return node


def _get_other_operand(node: ir.Node, operand: ir.Value) -> ir.Value:
    others = [value for value in get_inputs(node) if value is not operand]
    if len(others) != 1:
        raise MatchFailure(_UNKNOWN_FORM)
    return others[0]


def _read_weight_scale(analysis: GraphAnalysis, scale: ir.Value, input_scale: ir.Value, sums: ir.Value) -> np.ndarray:
    """`scale` is the factor of `sums`: the input's scale, perhaps times a constant."""
    if scale is input_scale:
        return np.ones(1)
    product = scale.producer()
    if product and get_op_type(product) == "Mul" and input_scale in product.inputs:
        constant = read_axis_constant(analysis, _get_other_operand(product, input_scale), analysis.get_shape(sums))
        if constant and constant.axis in (None, _CHANNEL_AXIS):
            return constant.values.ravel()
    raise MatchFailure(_UNKNOWN_FORM)


def _read_rounded_bias(analysis: GraphAnalysis, addend: ir.Value, scale: ir.Value, sums: ir.Value) -> np.ndarray:
    """Match `addend` as int32(floor(bias / scale)), as older versions of the quantizer write it."""
    _, channels, *spatial_shape = analysis.get_shape(sums)
    floor = _require_producer(get_input(_require_producer(addend, "Cast"), 0), "Floor")
    quotient = _require_producer(get_input(floor, 0), "Div")
    expected_shape = (channels, *[1] * len(spatial_shape))
    is_per_channel = analysis.get_shape(addend) in (expected_shape, (1, *expected_shape))
    if get_input(quotient, 1) is not scale or analysis.get_shape(scale) not in ((), (1,)) or not is_per_channel:
        raise MatchFailure(_UNKNOWN_FORM)
    return _read_vector(analysis, get_input(quotient, 0), channels)


def match_integer_conv(analysis: GraphAnalysis, node: ir.Node) -> QuantizedConvMatch:
    """Match DynamicQuantizeLinear, the ConvInteger `node`, a Cast to float32 and a Mul, or raise MatchFailure."""
    quantizer = get_input(node, 0).producer()
    is_dynamic = get_op_type(quantizer) == "DynamicQuantizeLinear" and len(quantizer.outputs) == 3
    if not is_dynamic or (get_input(node, 0), get_input(node, 2)) != (quantizer.outputs[0], quantizer.outputs[2]):
        raise MatchFailure("its input does not come from DynamicQuantizeLinear")
    weight = get_input(node, 1)
    channels = _require_byte_weights(analysis, weight).shape.numpy()[0]
    sums = node.outputs[0]
    if analysis.get_shape(sums) is None:
        raise MatchFailure("its shapes are not known")
    rounds_bias = get_op_type(get_sole_consumer(sums)) == "Add"
    biased_sums = _require_consumer(sums, "Add").outputs[0] if rounds_bias else sums
    floats = _require_consumer(biased_sums, "Cast").outputs[0]
    product = _require_consumer(floats, "Mul")
    scale = _get_other_operand(product, floats)
    bias = np.zeros(1)
    if rounds_bias:
        bias = _read_rounded_bias(analysis, _get_other_operand(_require_consumer(sums, "Add"), sums), scale, sums)
    return QuantizedConvMatch(
        x=get_input(quantizer, 0),
        output=product.outputs[0],
        weight=weight,
        weight_scale=_read_weight_scale(analysis, scale, quantizer.outputs[1], sums),
        weight_zero_point=_read_vector(analysis, get_input(node, 3), channels),
        bias=bias,
        quantizes_input=True,
        rounds_bias=rounds_bias,
    )


def has_only_quantized_weights(node: ir.Node) -> bool:
    """If the input is dequantized too, ONNX Runtime runs the node in int8."""
    is_dequantized = [get_op_type(get_input(node, index).producer()) == "DequantizeLinear" for index in (0, 1)]
    return is_dequantized == [False, True]


def match_dequantizing_conv(analysis: GraphAnalysis, node: ir.Node) -> QuantizedConvMatch:
    """Match a Conv or a ConvTranspose for which `has_only_quantized_weights` is true, or raise MatchFailure."""
    x = get_input(node, 0)
    dequantizer = get_input(node, 1).producer()
    weight = get_input(dequantizer, 0)
    weights = read_weight(_require_byte_weights(analysis, weight))
    scale, zero_point = (_read_vector(analysis, get_input(dequantizer, index), len(weights)) for index in (1, 2))
    if get_attribute(dequantizer, "block_size") or (
        scale.size > 1 and get_attribute(dequantizer, "axis", 1) % weights.ndim
    ):
        raise MatchFailure("the scales of its weights do not lie along their first axis")
    filters = (weights.reshape(*weights.shape[:2], -1) - zero_point[:, None, None]) * scale[:, None, None]
    if filters.shape[2] > 1 and filters.shape[1] > 1 and (weight_class := classify_filters(filters)):
        raise MatchFailure(f"{weight_class}, so its results may have to be exact")
    output_shape = analysis.get_shape(node.outputs[0])
    bias = _read_vector(analysis, get_input(node, 2), output_shape[_CHANNEL_AXIS] if output_shape else 1)
    return QuantizedConvMatch(x, node.outputs[0], weight, scale, zero_point, bias, quantizes_input=False)
