"""Matches the ops around a norm: a residual Add, a Pad, a nearest-neighbour Resize, a Conv, a gate and a Concat."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    Operand,
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    get_quantized_conv,
    get_sole_consumer,
    is_conv,
)
from ortnorm.optimizer.analysis.op_arguments import get_constant_pads
from ortnorm.optimizer.analysis.permutations import (
    Permutation,
    PermutedValue,
    get_channel_axis,
    get_format_permutation,
    identity_permutation,
    invert_permutation,
)
from ortnorm.optimizer.analysis.resampling import read_integer_resize
from ortnorm.optimizer.analysis.windows import Window, read_window
from ortnorm.optimizer.matchers.activations import ActivationMatch, find_activation
from ortnorm.report import MatchFailure
from ortnorm.schemas.common import PadMode, ResidualPosition
from ortnorm.schemas.enlarge import Sampling
from ortnorm.schemas.extended_conv import CONCAT_INPUTS, ExtendedConv
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.schema import MAX_RANK, DataFormat

QUANTIZED_REASON = "it is statically quantized, and ONNX Runtime runs it in int8"
_TOTAL_PADDING_LIMIT = 2**20


@dataclass(frozen=True)
class EpilogueMatch:
    """An activation, with a residual Add before or after it. Either may be absent."""

    output: PermutedValue
    activation: ActivationMatch | None
    residual: PermutedValue | None
    add_residual: ResidualPosition


@dataclass(frozen=True)
class PadMatch:
    pads: np.ndarray
    """The padding at the start of each spatial axis, followed by the padding at the end of each."""
    mode: PadMode
    value: float


class AddMatch(NamedTuple):
    addend: PermutedValue
    output: PermutedValue


class GateMatch(NamedTuple):
    x: ir.Value
    gate: ir.Value


def _wrap_unpermuted(analysis: GraphAnalysis, value: ir.Value) -> PermutedValue:
    return PermutedValue(value, identity_permutation(len(analysis.get_shape(value))))


def _find_residual_add(analysis: GraphAnalysis, source: PermutedValue, data_format: DataFormat) -> AddMatch | None:
    """Match the sole consumer of `source`, after any Transposes, as the addition of a tensor of the same shape.

    The Transposes may at most change the data format, since any other permutation would cost a copy of the addend.
    """
    operand = source.skip_consumer_transposes()
    node = get_sole_consumer(operand.value)
    if node is None or get_op_type(node) not in ("Add", "Sum") or len(node.inputs) != 2:
        return None
    rank = len(operand.permutation)
    format_permutations = [get_format_permutation(data_format, target_format, rank) for target_format in DataFormat]
    addends = [value for value in get_inputs(node) if value is not operand.value]
    if operand.permutation not in format_permutations or len(addends) != 1:
        return None
    if analysis.get_shape(addends[0]) != analysis.get_shape(operand.value):
        return None
    return AddMatch(addend=operand.with_value(addends[0]), output=operand.with_value(node.outputs[0]))


def find_addend(analysis: GraphAnalysis, value: ir.Value, data_format: DataFormat) -> AddMatch | None:
    """Return the first Add if two consecutive residual Adds follow `value`."""
    first_add = _find_residual_add(analysis, _wrap_unpermuted(analysis, value), data_format)
    return first_add if first_add and _find_residual_add(analysis, first_add.output, data_format) else None


def find_epilogue(
    analysis: GraphAnalysis,
    value: ir.Value | PermutedValue,
    data_format: DataFormat,
    allow_activation: bool = True,
    allow_residual: bool = True,
) -> EpilogueMatch:
    """Match the epilogue that follows `value`, looking through Transposes.

    It has an activation only with `allow_activation`, and a residual Add only with `allow_residual`.
    """
    output = value if isinstance(value, PermutedValue) else _wrap_unpermuted(analysis, value)
    residual = None
    activation = None
    if allow_activation:
        if allow_residual and (add_before := _find_residual_add(analysis, output, data_format)):
            residual = add_before.addend
            output = add_before.output
        activation_input = output.skip_consumer_transposes()
        permutation = activation_input.permutation
        channel_axis = permutation.index(get_channel_axis(data_format, len(permutation)))
        activation = find_activation(analysis, activation_input.value, channel_axis)
        if activation:
            output = activation_input.with_value(activation.output)
    if allow_residual and residual is None and (add_after := _find_residual_add(analysis, output, data_format)):
        return EpilogueMatch(add_after.output, activation, add_after.addend, ResidualPosition.after)
    return EpilogueMatch(output, activation, residual, ResidualPosition.before)


def read_pad(
    analysis: GraphAnalysis, node: ir.Node | None, permutation: Permutation, data_format: DataFormat
) -> PadMatch | None:
    """Match `node` as a Pad that adds constant amounts to the spatial axes only.

    The input of `node` is a tensor in `data_format`, transposed by `permutation`.
    """
    if node is None or get_op_type(node) != "Pad" or not (pads := get_constant_pads(analysis, node)):
        return None
    unpermuted_pads = np.reshape(pads, (2, -1))[:, invert_permutation(permutation)]
    channel_axis = get_channel_axis(data_format, len(permutation))
    spatial_pads = np.delete(unpermuted_pads, [0, channel_axis], axis=1).ravel()
    total_padding = sum(pads)
    if min(pads) < 0 or spatial_pads.sum() != total_padding or not 0 < total_padding < _TOTAL_PADDING_LIMIT:
        return None
    mode = get_attribute(node, "mode", "constant")
    fill_values = analysis.get_argument(node, "value", 2, [0.0])
    fill_value = fill_values[0] if fill_values else None
    if mode not in PadMode.__members__ or not isinstance(fill_value, float) or math.isnan(fill_value):
        return None
    return PadMatch(spatial_pads, PadMode[mode], fill_value if mode == "constant" else 0.0)


def _is_valid_conv_attribute(name: str, value: float) -> bool:
    return value % 1 == 0 and NormConv.get_attribute_specs()[name].accepts_value(int(value))


def read_upsample(analysis: GraphAnalysis, node: ir.Node | None, permutation: Permutation) -> int | None:
    """Return the scale of `node` if it is a nearest-neighbour Resize that repeats pixels equally on all spatial axes.

    The input of `node` is a channels-first tensor, transposed by `permutation`.
    """
    resize = read_integer_resize(analysis, node)
    if resize is None:
        return None
    sampling, scales = resize
    if sampling != Sampling.nearest:
        return None
    batch_scale, channel_scale, scale, *other_scales = (scales[axis] for axis in invert_permutation(permutation))
    if batch_scale != 1 or channel_scale != 1 or any(other_scale != scale for other_scale in other_scales):
        return None
    return scale if scale > 1 and _is_valid_conv_attribute("upsample", scale) else None


def _get_conv_pads(node: ir.Node, window: Window, spatial_shape: Shape) -> list[int] | None:
    """Return the explicit pads of `node`, or None if unsupported. A ConvTranspose's output padding is negative."""
    pads = None if "output_shape" in node.attributes else window.resolve_pads(spatial_shape)
    min_pads = [1 - stride if window.is_transposed else 0 for stride in window.strides * 2]
    return pads if pads and all(pad >= min_pad for pad, min_pad in zip(pads, min_pads, strict=False)) else None


def _encode_depth_and_height(per_axis_values: list[int]) -> tuple[int, int]:
    """Return the depth and height entries of `per_axis_values`. Each is 0 if absent or equal to the width entry."""
    *outer_values, width_value = per_axis_values
    encoded = [0, 0] + [0 if value == width_value else value for value in outer_values]
    return encoded[-2], encoded[-1]


def _has_supported_strides_and_dilations(window: Window, spatial_rank: int) -> bool:
    return (
        all(_is_valid_conv_attribute("stride", stride) for stride in window.strides)
        and all(_is_valid_conv_attribute("dilation", dilation) for dilation in window.dilations)
        and len(window.strides) == len(window.dilations) == spatial_rank
        and (not window.is_transposed or window.dilations == [1] * spatial_rank)
    )


def read_conv(analysis: GraphAnalysis, node: ir.Node) -> ExtendedConv[Operand] | None:
    """Return the result of `require_conv`, or None if `node` is not a supported convolution."""
    if is_conv(node):
        with suppress(MatchFailure):
            return require_conv(analysis, node)
    return None


def require_conv(analysis: GraphAnalysis, node: ir.Node) -> ExtendedConv[Operand]:
    """Convert `node`, a float32 Conv or ConvTranspose with constant weights, to an op, or raise MatchFailure."""
    if quantized_conv := get_quantized_conv(node):
        return quantized_conv
    weight = get_input(node, 1)
    if not analysis[weight].is_constant:
        producer = weight.producer()
        is_quantized = producer is not None and producer.op_type == "DequantizeLinear"
        raise MatchFailure(QUANTIZED_REASON if is_quantized else "its weights are not constant")
    return replace(read_conv_geometry(analysis, node, get_input(node, 0)), bias=get_input(node, 2))


def read_conv_geometry(analysis: GraphAnalysis, node: ir.Node, x: ir.Value) -> ExtendedConv[Operand]:
    """Return a convolution of `x` with the weight and the window of `node`, and no bias, or raise MatchFailure."""
    weight = get_input(node, 1)
    input_shape = analysis.get_shape(x)
    weight_shape = analysis.get_shape(weight)
    output_shape = analysis.get_shape(node.outputs[0])
    if input_shape is None or output_shape is None or weight_shape is None or not is_static(*weight_shape):
        raise MatchFailure("its shapes are not known")
    if analysis[x].dtype != ir.DataType.FLOAT:
        raise MatchFailure("its input is not float32")
    rank = len(input_shape)
    if len(weight_shape) != rank or not 3 <= rank <= MAX_RANK or 0 in weight_shape:
        raise MatchFailure("ortnorm's convolutions have one to three axes, and weights that are not empty")
    window = read_window(node, weight_shape[2:])
    if not _has_supported_strides_and_dilations(window, rank - 2):
        raise MatchFailure("ortnorm's convolutions do not take its strides or dilations")
    if not (pads := _get_conv_pads(node, window, input_shape[2:])):
        raise MatchFailure("ortnorm's convolutions do not take its padding")
    group_count = get_attribute(node, "group", 1)
    if group_count < 1 or weight_shape[0] % group_count != 0:
        raise MatchFailure("its groups do not divide its filters")
    depth_stride, height_stride = _encode_depth_and_height(window.strides)
    depth_dilation, height_dilation = _encode_depth_and_height(window.dilations)
    return ExtendedConv(
        x=x,
        data_format=DataFormat.NCHW,
        weight=weight,
        pads=np.array(pads),
        stride=window.strides[-1],
        dilation=window.dilations[-1],
        transposed=window.is_transposed,
        filter_groups=group_count,
        depth_stride=depth_stride,
        height_stride=height_stride,
        depth_dilation=depth_dilation,
        height_dilation=height_dilation,
    )


def read_gate(analysis: GraphAnalysis, node: ir.Node | None, channel_axis: int) -> GateMatch | None:
    """Match `node` as a Mul of a tensor by one run-time value per sample and channel, as in squeeze-and-excite."""
    if node is None or get_op_type(node) != "Mul" or (shape := analysis.get_shape(node.outputs[0])) is None:
        return None
    gate_shape = tuple(dim if axis in (0, channel_axis) else 1 for axis, dim in enumerate(shape))
    if gate_shape == shape:
        return None
    inputs = get_inputs(node)
    for x, gate in inputs, inputs[::-1]:
        has_expected_shapes = analysis.get_shape(x) == shape and analysis.get_shape(gate) == gate_shape
        if has_expected_shapes and not analysis[gate].is_shape_derived:
            return GateMatch(x, gate)
    return None


def read_concat_inputs(analysis: GraphAnalysis, node: ir.Node | None, channel_axis: int) -> list[ir.Value]:
    """Return the inputs of a Concat along `channel_axis` if a convolution can read them without a copy, else []."""
    if node is None or get_op_type(node) != "Concat":
        return []
    inputs = get_inputs(node)
    if not 1 < len(inputs) <= 1 + len(CONCAT_INPUTS):
        return []
    shapes = [analysis.get_shape(value) for value in inputs]
    if not all(shape and is_static(shape[channel_axis]) and shape[channel_axis] != 0 for shape in shapes):
        return []
    if get_attribute(node, "axis") % len(shapes[0]) != channel_axis:
        return []
    return [] if any(analysis[value].is_shape_derived for value in inputs) else inputs
