"""A depthwise-separable block: a 1x1 Conv, a depthwise Conv, squeeze-and-excite, and another 1x1 Conv.

A layer whose weight is left out is skipped.
"""

import math

import numpy as np

from ortnorm.planning.geometry import compute_output_size
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import (
    ResidualPosition,
    apply_activation,
    apply_activation_and_residual,
    get_total_padding,
    reshape_per_channel,
)
from ortnorm.schemas.dtypes import DType, TypeVariable
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.norm_conv import format_kernel
from ortnorm.schemas.schema import (
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    declare_input,
    declare_range,
    declare_schema,
)

MIN_BLOCK_RANK = 3
MAX_BLOCK_RANK = 4


class GateFunction(EnumAttribute):
    Sigmoid, HardSigmoid = range(2)


def _add_bias(x: Array, bias: Array) -> Array:
    return x + reshape_per_channel(bias, x, 0)


def _multiply_channels(x: Array, weight: Array, bias: Array) -> Array:
    return _add_bias(x @ weight.reshape(weight.shape[:2]).T, bias)


@declare_schema
class InvertedResidual[T](Op[T]):
    INPUTS = (
        *("x", "residual"),
        *("expand_weight", "expand_bias", "expand_a", "expand_b"),
        *("depthwise_weight", "depthwise_bias", "depthwise_a", "depthwise_b", "pads"),
        *("squeeze_weight", "squeeze_bias", "squeeze_a", "squeeze_b", "excite_weight", "excite_bias"),
        *("weight", "bias", "output_a", "output_b"),
    )
    LAYOUT_SENSITIVE_INPUTS = ("x", "residual")
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC

    expand_weight: T = declare_input(TypeVariable.PARAMETER)
    expand_bias: T = declare_input(TypeVariable.PARAMETER)
    expand_a: T = declare_input(TypeVariable.PARAMETER)
    expand_b: T = declare_input(TypeVariable.PARAMETER)
    expand_activation: Activation = Activation.None_

    depthwise_weight: T = declare_input(TypeVariable.PARAMETER)
    depthwise_bias: T = declare_input(TypeVariable.PARAMETER)
    depthwise_a: T = declare_input(TypeVariable.PARAMETER)
    depthwise_b: T = declare_input(TypeVariable.PARAMETER)
    depthwise_activation: Activation = Activation.None_
    pads: T = declare_input(DType.INT64)
    stride: int = declare_range(1, 64, default=1)
    dilation: int = declare_range(1, 64, default=1)
    height_stride: int = declare_range(0, 64, default=0)
    height_dilation: int = declare_range(0, 64, default=0)

    squeeze_weight: T = declare_input(TypeVariable.PARAMETER)
    squeeze_bias: T = declare_input(TypeVariable.PARAMETER)
    squeeze_a: T = declare_input(TypeVariable.PARAMETER)
    squeeze_b: T = declare_input(TypeVariable.PARAMETER)
    squeeze_activation: Activation = Activation.None_
    excite_weight: T = declare_input(TypeVariable.PARAMETER)
    excite_bias: T = declare_input(TypeVariable.PARAMETER)
    gate: GateFunction = GateFunction.Sigmoid
    gate_alpha: float = declare_range(-math.inf, math.inf, default=0.2)
    gate_beta: float = declare_range(-math.inf, math.inf, default=0.5)
    gate_offset: float = declare_range(-math.inf, math.inf, default=0.0)

    # The last layer, which is called the projection.
    weight: T = declare_input(TypeVariable.PARAMETER)
    bias: T = declare_input(TypeVariable.PARAMETER)
    output_a: T = declare_input(TypeVariable.PARAMETER)
    output_b: T = declare_input(TypeVariable.PARAMETER)
    output_activation: Activation = Activation.None_
    residual: T = declare_input(TypeVariable.DATA)
    add_residual: ResidualPosition = ResidualPosition.before

    def infer_shape(self: "InvertedResidual[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        if self.depthwise_weight.is_present:
            rank = len(spatial_shape)
            strides = (self.height_stride or self.stride, self.stride)[-rank:]
            dilations = (self.height_dilation or self.dilation, self.dilation)[-rank:]
            axes = zip(spatial_shape, self.depthwise_weight.shape[2:], strides, dilations, strict=True)
            spatial_shape = [
                compute_output_size(*window, get_total_padding(self.pads, axis), False)
                for axis, window in enumerate(axes)
            ]
        for weight in self.expand_weight, self.weight:
            channels = weight.shape[0] if weight.is_present else channels
        return batch_size, *spatial_shape, channels

    def compute_reference(self: "InvertedResidual[Array]") -> list[Array]:
        y = self.x
        if self.expand_weight.size:
            y = _multiply_channels(y, self.expand_weight, self.expand_bias)
            y = apply_activation(self.expand_activation, y, self.expand_a, self.expand_b)
        if self.depthwise_weight.size:
            y = _add_bias(self._convolve_depthwise(y), self.depthwise_bias)
            y = apply_activation(self.depthwise_activation, y, self.depthwise_a, self.depthwise_b)
        if self.squeeze_weight.size:
            y = y * self._compute_gate(y)
        if self.weight.size:
            y = _multiply_channels(y, self.weight, self.bias)
            y = apply_activation_and_residual(
                self.output_activation, y, self.output_a, self.output_b, self.residual, self.add_residual
            )
        return [y]

    def _convolve_depthwise(self: "InvertedResidual[Array]", x: Array) -> Array:
        conv = ExtendedConv(
            x=x,
            pads=self.pads,
            addend=np.empty(0),
            filter_groups=x.shape[-1],
            stride=self.stride,
            dilation=self.dilation,
            height_stride=self.height_stride,
            height_dilation=self.height_dilation,
        )
        return conv.apply_convolution(x, self.depthwise_weight)

    def _compute_gate(self: "InvertedResidual[Array]", x: Array) -> Array:
        mean = x.sum(tuple(range(1, x.ndim - 1)), keepdims=True) / math.prod(x.shape[1:-1])
        squeezed = _multiply_channels(mean, self.squeeze_weight, self.squeeze_bias)
        squeezed = apply_activation(self.squeeze_activation, squeezed, self.squeeze_a, self.squeeze_b)
        logits = _multiply_channels(squeezed, self.excite_weight, self.excite_bias)
        if self.gate == GateFunction.Sigmoid:
            return 1 / (1 + np.exp(-logits)) + self.gate_offset
        return np.clip(logits * self.gate_alpha + self.gate_beta, 0, 1) + self.gate_offset

    def describe_fusions(self: "InvertedResidual[TensorInfo]") -> list[str]:
        names = []
        if self.expand_weight.is_present:
            names += [f"{format_kernel(self.expand_weight)} Conv", *self.expand_activation.report_names]
        if self.depthwise_weight.is_present:
            names += [f"{format_kernel(self.depthwise_weight)} depthwise Conv", *self.depthwise_activation.report_names]
        names += ["squeeze-and-excite"] * self.squeeze_weight.is_present
        if self.weight.is_present:
            names += [f"{format_kernel(self.weight)} Conv", *["residual"] * self.residual.is_present]
        return names + self.output_activation.report_names
