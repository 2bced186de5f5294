"""A linear layer with constant weights, or up to three that have the same input.

y = output_norm(activation((input_norm(x) @ weight * scale + bias) * multiplier) + residual)
"""

import math

import numpy as np

from ortnorm.schemas.activations import FORMULAS, Activation
from ortnorm.schemas.common import Precision, ResidualPosition
from ortnorm.schemas.dtypes import DType, TypeVariable
from ortnorm.schemas.packed_weights import WeightFormat, unpack_weights
from ortnorm.schemas.schema import (
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    broadcast_equal_ranks,
    declare_input,
    declare_range,
    declare_schema,
)

MAX_COLUMNS = 2**30
MAX_PROJECTIONS = 3


class RowNormKind(EnumAttribute):
    none, layer, rms = range(3)


def _get_or_default(values: Array, default: float) -> Array:
    return values.ravel() if values.size else np.array(default)


def _normalize_rows(x: Array, kind: RowNormKind, epsilon: float, gamma: Array, beta: Array) -> Array:
    if kind == RowNormKind.none:
        return x
    centered = x - x.mean(-1, keepdims=True) if kind == RowNormKind.layer else x
    deviation = np.sqrt(np.square(centered).mean(-1, keepdims=True) + epsilon)
    return centered / deviation * _get_or_default(gamma, 1) + _get_or_default(beta, 0)


def clear_dead_rows(y: Array, live_rows: Array) -> Array:
    """`live_rows` applies only if it has one value for each row along the last axis of `y`."""
    if live_rows.size != math.prod(y.shape[:-1]):
        return y
    return np.where(live_rows.reshape(*y.shape[:-1], 1) != 0, y, 0)


@declare_schema
class Linear[T](Op[T]):
    INPUTS = (
        *("x", "weight", "weight2", "weight3", "scale", "bias", "activation_a", "activation_b"),
        *("multiplier", "residual", "gamma", "beta", "output_gamma", "output_beta", "live_rows"),
    )
    OUTPUTS = ("y", "y2", "y3")
    LAYOUT_SENSITIVE_INPUTS = ()
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    weight: T = declare_input(DType.UINT8)
    weight2: T = declare_input(DType.UINT8)
    weight3: T = declare_input(DType.UINT8)
    weight_format: WeightFormat = WeightFormat.float32
    columns: int = declare_range(1, MAX_COLUMNS, default=1)
    columns2: int = declare_range(0, MAX_COLUMNS, default=0)
    columns3: int = declare_range(0, MAX_COLUMNS, default=0)
    """The output channels of each weight. An output whose count is 0 is empty."""

    precision: Precision = Precision.float32

    scale: T = declare_input(TypeVariable.PARAMETER)
    bias: T = declare_input(TypeVariable.PARAMETER)
    activation: Activation = Activation.None_
    activation_a: T = declare_input(TypeVariable.PARAMETER)
    activation_b: T = declare_input(TypeVariable.PARAMETER)
    """These four inputs have one value, or one for each column of all outputs."""

    multiplier: T = declare_input(TypeVariable.DATA)
    residual: T = declare_input(TypeVariable.DATA)
    """Both have the rank of `x`, and broadcast with the product. Like the output norm, they need a single weight."""
    add_residual: ResidualPosition = ResidualPosition.after

    input_norm: RowNormKind = RowNormKind.none
    epsilon: float = declare_range(0, math.inf, default=1e-5)
    gamma: T = declare_input(TypeVariable.PARAMETER)
    beta: T = declare_input(TypeVariable.PARAMETER)

    output_norm: RowNormKind = RowNormKind.none
    output_epsilon: float = declare_range(0, math.inf, default=1e-5)
    output_gamma: T = declare_input(TypeVariable.PARAMETER)
    output_beta: T = declare_input(TypeVariable.PARAMETER)

    live_rows: T = declare_input(TypeVariable.DATA)
    """If it has one value for each row of the output, the rows where it is 0 are not computed, and are zeros."""

    @property
    def column_counts(self) -> tuple[int, int, int]:
        return self.columns, self.columns2, self.columns3

    def infer_output_shapes(self: "Linear[TensorInfo]") -> list[Shape]:
        operands = [operand for operand in (self.multiplier, self.residual) if operand.is_present]
        row_shape = broadcast_equal_ranks(operand.shape[:-1] for operand in (self.x, *operands))
        return [(*row_shape, columns) if columns else (0,) for columns in self.column_counts]

    def compute_reference(self: "Linear[Array]") -> list[Array]:
        weights = [
            unpack_weights(data, self.weight_format, columns)
            for data, columns in zip((self.weight, self.weight2, self.weight3), self.column_counts, strict=True)
            if columns
        ]
        y = _normalize_rows(self.x, self.input_norm, self.epsilon, self.gamma, self.beta) @ np.hstack(weights)
        y = y * _get_or_default(self.scale, 1) + _get_or_default(self.bias, 0)
        if self.multiplier.shape != (0,):
            y = y * self.multiplier
        has_residual = self.residual.shape != (0,)
        if has_residual and self.add_residual == ResidualPosition.before:
            y = y + self.residual
        y = FORMULAS[self.activation](y, _get_or_default(self.activation_a, 1), _get_or_default(self.activation_b, 1))
        if has_residual and self.add_residual == ResidualPosition.after:
            y = y + self.residual
        y = _normalize_rows(y, self.output_norm, self.output_epsilon, self.output_gamma, self.output_beta)
        outputs = np.split(clear_dead_rows(y, self.live_rows), np.cumsum(self.column_counts[:-1]), -1)
        return [output if output.shape[-1] else np.zeros(0) for output in outputs]

    def describe_fusions(self: "Linear[TensorInfo]") -> list[str]:
        projection_count = sum(map(bool, self.column_counts))
        steps = {
            f"{self.input_norm.name} norm before": self.input_norm,
            f"{projection_count} projections": projection_count > 1,
            f"{self.weight_format.name} weights": self.weight_format,
            "int16": self.precision,
            "gate": self.multiplier.is_present,
            self.activation.name: self.activation,
            "residual": self.residual.is_present,
            f"{self.output_norm.name} norm after": self.output_norm,
            "live rows only": self.live_rows.is_present,
        }
        return [name for name, is_fused in steps.items() if is_fused]
