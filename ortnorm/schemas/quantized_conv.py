"""ExtendedConv with 8-bit weights. It may quantize the result of its prologue, as DynamicQuantizeLinear does."""

from dataclasses import replace
from typing import Self

import numpy as np

from ortnorm.schemas.common import Precision
from ortnorm.schemas.dtypes import DType, TypeVariable
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.schema import Array, TensorInfo, declare_input, declare_schema

MAX_UINT8 = 255


def _quantize_dynamically(x: Array) -> tuple[Array, np.float32]:
    """Return the quantized values minus their zero point, and the scale. The arithmetic is float32, as in ONNX."""
    x = x.astype(np.float32)
    low, high = np.fmin.reduce(x, None, initial=0), np.fmax.reduce(x, None, initial=0)
    scale = (high - low) / MAX_UINT8 if high > low else np.float32(1)
    zero_point = np.rint(np.clip(-low / scale, 0, MAX_UINT8))
    return np.rint(np.fmin(np.fmax(x / scale, -zero_point), MAX_UINT8 - zero_point)).astype(np.float64), scale


@declare_schema
class QuantizedConv[T](ExtendedConv[T]):
    SCHEMA_VERSION = 1
    INPUTS = (*ExtendedConv.INPUTS, "weight_scale", "weight_zero_point")

    weight: T = declare_input(DType.UINT8)
    weight_scale: T = declare_input(TypeVariable.PARAMETER)
    weight_zero_point: T = declare_input(TypeVariable.PARAMETER)
    """Both have one value, or one for each index of the weight's first axis. A zero point is from 0 to 255."""
    quantizes_input: bool = False
    rounds_bias: bool = False
    """Whether the bias is rounded down to a multiple of the product of both scales. It needs `quantizes_input`."""
    precision: Precision = Precision.float32
    """The products of a quantized input are exact in int16."""

    def apply_convolution(self: "QuantizedConv[Array]", x: Array, weight: Array) -> Array:
        parameter_shape = -1, *[1] * (weight.ndim - 1)
        weight_scale = self.weight_scale.ravel() if self.weight_scale.size else np.ones(1)
        zero_point = self.weight_zero_point.reshape(parameter_shape) if self.weight_zero_point.size else 0
        weight = (weight.astype(np.float64) - zero_point) * weight_scale.reshape(parameter_shape)
        if not self.quantizes_input:
            return ExtendedConv.apply_convolution(self, x, weight)
        integers, scale = _quantize_dynamically(x)
        y = ExtendedConv.apply_convolution(self, integers * scale, weight)
        if self.rounds_bias and self.bias.size:
            step = scale * weight_scale.astype(np.float32)
            y += np.floor(self.bias.ravel().astype(np.float32) / step).astype(np.float64) * step - self.bias.ravel()
        return y

    def describe_fusions(self: "QuantizedConv[TensorInfo]") -> list[str]:
        quantization = "dynamic quantization" if self.quantizes_input else "8-bit weights"
        return [quantization, *["int16"] * self.precision, *ExtendedConv.describe_fusions(self)]

    def simplify_op(self) -> Self:
        return self

    def bypass_quantizer(self) -> Self:
        """Return the op without its discontinuity, for comparing it with an equivalent one."""
        return replace(self, quantizes_input=False, rounds_bias=False)
