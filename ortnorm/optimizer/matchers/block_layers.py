"""Matches the layers that an inverted residual block may have, once they are custom ops with their channels last."""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    FusedNode,
    Operand,
    get_attribute,
    get_input,
    get_op_type,
    get_sole_consumer,
    has_trait,
    is_used,
)
from ortnorm.optimizer.matchers.adjacent_ops import read_gate
from ortnorm.optimizer.op_traits import Trait
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import PadMode
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.inverted_residual import MAX_BLOCK_RANK, GateFunction
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.schema import DataFormat

_MIN_POINTWISE_CHANNELS = 8


class LayerKind(StrEnum):
    """The values are letters, so that a sequence of layers is a string."""

    POINTWISE = "P"
    DEPTHWISE = "D"
    GATE = "G"


class GateActivation(NamedTuple):
    """`scale * function(alpha * logit + beta) + offset`. The function of HardSigmoid clips to [0, 1]."""

    function: GateFunction | None = None
    alpha: float = 1.0
    beta: float = 0.0
    scale: float = 1.0
    offset: float = 0.0


class SqueezeExcite(NamedTuple):
    squeeze: ExtendedConv[Operand]
    excite: ExtendedConv[Operand]
    activation: GateActivation
    nodes: list[ir.Node]
    """The two Convs."""


class BlockLayer(NamedTuple):
    kind: LayerKind
    x: ir.Value
    node: ir.Node
    """The node that computes the result. A Conv that has absorbed a gate's Mul is that of two layers."""
    conv: ExtendedConv[Operand] | None = None
    gate: SqueezeExcite | None = None


def is_thin_pointwise(input_channels: int, output_channels: int) -> bool:
    """A block pads its rows to vectors, so such a 1x1 Conv runs faster alone."""
    return max(input_channels, output_channels) < _MIN_POINTWISE_CHANNELS


def _get_channels_last_conv(node: ir.Node | None) -> ExtendedConv[Operand] | None:
    op = node.op if type(node) is FusedNode else None
    return op if type(op) is ExtendedConv and op.data_format == DataFormat.NHWC else None


def _classify_conv(analysis: GraphAnalysis, conv: ExtendedConv[Operand]) -> LayerKind | None:
    """Return None if `conv` has a prologue, or anything else that a block does not support."""
    has_extra_inputs = any(operand is not None for operand in (conv.gamma, conv.beta, conv.addend, conv.x2))
    has_prologue = conv.statistics or conv.activation or conv.upsample > 1 or conv.pad_mode != PadMode.constant
    info = analysis.get_op_info(conv)
    if has_extra_inputs or has_prologue or conv.transposed or len(info.weight.shape) > MAX_BLOCK_RANK:
        return None
    output_channels, input_channels, *kernel_shape = info.weight.shape
    if conv.filter_groups == output_channels > 1:
        return LayerKind.DEPTHWISE if input_channels == 1 and conv.residual is None else None
    keeps_pixels = max(*kernel_shape, *conv.strides[-len(kernel_shape) :]) == 1 and not any(info.pads.values)
    return LayerKind.POINTWISE if keeps_pixels and conv.filter_groups == 1 else None


def _is_channel_vector(analysis: GraphAnalysis, value: ir.Value, batch_size: object) -> bool:
    shape = analysis.get_shape(value)
    return bool(shape) and shape[0] == batch_size and sum(dim != 1 for dim in shape[1:]) <= 1


def _iter_producers(analysis: GraphAnalysis, value: ir.Value) -> Iterator[ir.Node]:
    """Walk backward over first inputs while they are vectors of channels with one consumer. Skip views of them."""
    batch_size = analysis.get_shape(value)[0]
    while (node := value.producer()) and get_sole_consumer(value) and _is_channel_vector(analysis, value, batch_size):
        if not has_trait(node, Trait.VIEW) and get_op_type(node) != "Transpose":
            yield node
        data_inputs = [operand for operand in node.inputs if operand and not analysis[operand].is_shape_derived]
        if len(data_inputs) != 1:
            return
        [value] = data_inputs


def _read_scalar(analysis: GraphAnalysis, operand: Operand) -> float:
    """Return NaN unless `operand` is one constant."""
    array = operand if isinstance(operand, np.ndarray) else analysis.get_array(operand)
    return float(array.item()) if array is not None and array.size == 1 else math.nan


def _apply_affine(activation: GateActivation, scale: float, offset: float) -> GateActivation:
    if activation.function is None:
        return activation._replace(alpha=activation.alpha * scale, beta=activation.beta * scale + offset)
    return activation._replace(scale=activation.scale * scale, offset=activation.offset * scale + offset)


def _apply_clip(activation: GateActivation, low: float, high: float) -> GateActivation | None:
    if activation.function is not None or not low < high:
        return None
    normalized = _apply_affine(activation, 1 / (high - low), -low / (high - low))
    return normalized._replace(function=GateFunction.HardSigmoid, scale=high - low, offset=low)


def _apply_node(analysis: GraphAnalysis, activation: GateActivation, node: ir.Node) -> GateActivation | None:
    """Return `activation` followed by `node`. A value that is not a constant scalar becomes NaN."""
    op_type = get_op_type(node)
    if op_type in ("Add", "Mul"):
        operand = next((value for value in node.inputs if value and analysis[value].is_shape_derived), None)
        constant = _read_scalar(analysis, operand)
        return _apply_affine(activation, *((1.0, constant) if op_type == "Add" else (constant, 0.0)))
    if op_type == "Div" and (divisor := _read_scalar(analysis, get_input(node, 1))):
        return _apply_affine(activation, 1 / divisor, 0.0)
    if op_type == "Clip":
        return _apply_clip(activation, *(_read_scalar(analysis, get_input(node, index)) for index in (1, 2)))
    if op_type == "HardSigmoid":
        scaled = _apply_affine(activation, get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5))
        return _apply_clip(scaled, 0.0, 1.0)
    if op_type == "Sigmoid" and activation == GateActivation():
        return GateActivation(GateFunction.Sigmoid)
    return None


def _read_gate_activation(
    analysis: GraphAnalysis, excite: ExtendedConv[Operand], nodes: list[ir.Node]
) -> GateActivation | None:
    activation: GateActivation | None = GateActivation()
    if excite.output_activation == Activation.Clip:
        bounds = (_read_scalar(analysis, bound) for bound in (excite.output_a, excite.output_b))
        activation = _apply_clip(GateActivation(), *bounds)
    elif excite.output_activation:
        return None
    for node in nodes:
        activation = activation and _apply_node(analysis, activation, node)
    if not activation or activation.function is None or not all(map(math.isfinite, activation[1:])):
        return None
    # A factor of 1/6 is rounded in the graph.
    return activation if math.isclose(activation.scale, 1, rel_tol=np.finfo(np.float32).eps) else None


def _match_squeeze_excite(analysis: GraphAnalysis, x: ir.Value, factors: ir.Value) -> SqueezeExcite | None:
    """Match `factors` as a function of the spatial mean of `x`."""
    activation_nodes: list[ir.Node] = []
    conv_nodes: list[ir.Node] = []
    convs: list[ExtendedConv[Operand]] = []
    for node in _iter_producers(analysis, factors):
        if len(convs) == 2:
            op = analysis.get_custom_op(node)
            is_mean = isinstance(op, Moments) and op.centered and not is_used(node.outputs[1])
            if not (op and is_mean and op.x is x and op.data_format == DataFormat.NHWC):
                return None
            excite, squeeze = convs
            activation = _read_gate_activation(analysis, excite, activation_nodes[::-1])
            has_all_channels = analysis.get_op_info(excite).weight.shape[0] == analysis.get_shape(x)[-1]
            return SqueezeExcite(squeeze, excite, activation, conv_nodes) if activation and has_all_channels else None
        conv = _get_channels_last_conv(node)
        if conv and conv.residual is None and _classify_conv(analysis, conv) == LayerKind.POINTWISE:
            convs.append(conv)
            conv_nodes.append(node)
        elif convs:
            return None
        else:
            activation_nodes.append(node)
    return None


def match_block_layers(analysis: GraphAnalysis, node: ir.Node) -> list[BlockLayer]:
    """Return the layers whose result `node` computes, in execution order."""
    if conv := _get_channels_last_conv(node):
        assert isinstance(conv.x, ir.Value)
        gate = _match_squeeze_excite(analysis, conv.x, conv.gamma) if isinstance(conv.gamma, ir.Value) else None
        kind = _classify_conv(analysis, replace(conv, gamma=None) if gate else conv)
        if gate and kind == LayerKind.POINTWISE:
            return [BlockLayer(LayerKind.GATE, conv.x, node, gate=gate), BlockLayer(kind, conv.x, node, conv)]
        output_channels, input_channels = analysis.get_op_info(conv).weight.shape[:2]
        is_thin = kind == LayerKind.POINTWISE and is_thin_pointwise(input_channels, output_channels)
        return [BlockLayer(kind, conv.x, node, conv)] if kind and not gate and not is_thin else []
    rank = len(analysis.get_shape(node.outputs[0]) or ()) if node.outputs else 0
    product = read_gate(analysis, node, channel_axis=rank - 1)
    if product and (gate := _match_squeeze_excite(analysis, *product)):
        return [BlockLayer(LayerKind.GATE, product.x, node, gate=gate)]
    return []
