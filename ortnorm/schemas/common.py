"""The inputs, attributes and formulas that several ops share. In the formulas, channels come last."""

import math
from typing import ClassVar

import numpy as np

from ortnorm.schemas.activations import FORMULAS, Activation
from ortnorm.schemas.dtypes import DType, TypeVariable
from ortnorm.schemas.schema import (
    Array,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    declare_input,
    declare_range,
    declare_schema,
)


class ResidualPosition(EnumAttribute):
    before, after = range(2)


class Precision(EnumAttribute):
    """With `int16`, a kernel may scale the operands of its matrix products to int16."""

    float32, int16 = range(2)


class PadMode(EnumAttribute):
    constant, reflect, edge = range(3)


def reshape_per_channel(values: Array, x: Array, default: float) -> Array:
    """Make `values` broadcast against `x`. Their shape is that of a scalar, [C] or [N, C]."""
    if values.size <= 1:
        return values.reshape(()) if values.size else np.array(default)
    return values.reshape(values.size // x.shape[-1], *[1] * (x.ndim - 2), x.shape[-1])


def apply_activation(activation: Activation, x: Array, a: Array, b: Array) -> Array:
    return FORMULAS[activation](x, reshape_per_channel(a, x, 1), reshape_per_channel(b, x, 1))


def apply_activation_and_residual(
    activation: Activation, x: Array, a: Array, b: Array, residual: Array, position: ResidualPosition
) -> Array:
    if not residual.size:
        return apply_activation(activation, x, a, b)
    if position == ResidualPosition.before:
        return apply_activation(activation, x + residual, a, b)
    return apply_activation(activation, x, a, b) + residual


def get_pad_pairs(pads: Array, x: Array) -> Array:
    return pads.reshape(2, -1).T if pads.size else np.zeros((x.ndim - 2, 2), int)


def apply_padding(x: Array, pads: Array, mode: PadMode, value: float) -> Array:
    pairs = np.pad(get_pad_pairs(pads, x), [(1, 1), (0, 0)])
    if mode == PadMode.constant:
        return np.pad(x, pairs, constant_values=value)
    return np.pad(x, pairs, "edge" if mode == PadMode.edge else "reflect")


def get_total_padding(pads: TensorInfo, axis: int) -> int:
    """Return the sum of the padding at both ends of the spatial `axis`."""
    return sum(pads.values[axis :: len(pads.values) // 2 or 1])


@declare_schema
class StatisticsOp[T](Op[T]):
    epsilon: float = declare_range(0, math.inf, default=1e-5)
    epsilon_outside: float = declare_range(0, math.inf, default=0.0)
    correction: int = declare_range(0, 2**31, default=0)
    centered: bool = True

    def compute_moments(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the mean, and the divisor of the centred values."""
        count = math.prod(x.shape[axis] for axis in axes)
        mean = x.sum(axes, keepdims=True) / count
        mean = mean if self.centered else np.zeros_like(mean)
        variance = np.square(x - mean).sum(axes, keepdims=True) / max(count - self.correction, 0)
        return mean, np.sqrt(variance + self.epsilon) + self.epsilon_outside

    def normalize_axes(self, x: Array, axes: tuple[int, ...]) -> Array:
        mean, deviation = self.compute_moments(x, axes)
        return (x - mean) / deviation

    def normalize_batch(self, x: Array) -> Array:
        return self.normalize_axes(x, tuple(range(x.ndim - 1)))

    def normalize_groups(self, x: Array, groups: int) -> Array:
        """If `groups` is 0, each channel is a group."""
        groups = groups or x.shape[-1]
        grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // max(groups, 1))
        return self.normalize_axes(grouped, (*range(1, x.ndim - 1), x.ndim)).reshape(x.shape)


@declare_schema
class AffineOp[T](StatisticsOp[T]):
    LAYOUT_SENSITIVE_INPUTS: ClassVar[tuple[str, ...]] = ("x", "residual")

    gamma: T = declare_input(TypeVariable.PARAMETER)
    beta: T = declare_input(TypeVariable.PARAMETER)
    activation_a: T = declare_input(TypeVariable.PARAMETER)
    activation_b: T = declare_input(TypeVariable.PARAMETER)
    residual: T = declare_input(TypeVariable.DATA)
    activation: Activation = Activation.None_
    add_residual: ResidualPosition = ResidualPosition.before

    def apply_affine(self: "AffineOp[Array]", x: Array) -> Array:
        return x * reshape_per_channel(self.gamma, x, 1) + reshape_per_channel(self.beta, x, 0)

    def activate_with_residual(self: "AffineOp[Array]", x: Array, activation: Activation, a: Array, b: Array) -> Array:
        return apply_activation_and_residual(activation, x, a, b, self.residual, self.add_residual)


@declare_schema
class NormOp[T](AffineOp[T]):
    """A norm whose activation and residual are its epilogue, so the optimizer fuses those that follow it."""

    def apply_epilogue(self: "NormOp[Array]", normalized: Array) -> Array:
        return self.activate_with_residual(
            self.apply_affine(normalized), self.activation, self.activation_a, self.activation_b
        )

    def describe_fusions(self: "NormOp[TensorInfo]") -> list[str]:
        return self.activation.report_names + ["residual"] * self.residual.is_present


@declare_schema
class PaddedNormOp[T](NormOp[T]):
    pads: T = declare_input(DType.INT64)
    pad_mode: PadMode = PadMode.constant
    pad_value: float = declare_range(-math.inf, math.inf, default=0.0)

    def infer_shape(self: "PaddedNormOp[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        padded_shape = (size + get_total_padding(self.pads, axis) for axis, size in enumerate(spatial_shape))
        return batch_size, *padded_shape, channels

    def apply_epilogue(self: "PaddedNormOp[Array]", normalized: Array) -> Array:
        return apply_padding(NormOp.apply_epilogue(self, normalized), self.pads, self.pad_mode, self.pad_value)

    def describe_fusions(self: "PaddedNormOp[TensorInfo]") -> list[str]:
        return NormOp.describe_fusions(self) + [f"{self.pad_mode.name} Pad"] * any(self.pads.values or ())
