"""A convolution with a prologue (norm, activation, upsampling, padding) and an epilogue (residual, activation)."""

from typing import ClassVar

import numpy as np

from ortnorm.planning.arithmetic import Triple
from ortnorm.planning.geometry import compute_output_size
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import (
    AffineOp,
    PadMode,
    apply_activation,
    apply_padding,
    get_pad_pairs,
    get_total_padding,
    reshape_per_channel,
)
from ortnorm.schemas.dtypes import DType, TypeVariable
from ortnorm.schemas.schema import (
    UNVERSIONED,
    Array,
    DataFormat,
    EnumAttribute,
    Shape,
    TensorInfo,
    declare_input,
    declare_range,
    declare_schema,
)


class Statistics(EnumAttribute):
    none, instance, batch = range(3)


def format_kernel(weight: TensorInfo) -> str:
    kernel_shape = weight.shape[2:]
    return "x".join(map(str, kernel_shape)) + "-tap" * (len(kernel_shape) == 1)


def _slice_spatial_axes(starts: Array, counts: Array, strides: Array) -> tuple[slice, ...]:
    return slice(None), *map(slice, starts, starts + (counts - 1) * strides + 1, strides)


@declare_schema
class NormConv[T](AffineOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS: ClassVar[tuple[str, ...]] = (
        *("x", "weight", "bias", "gamma", "beta", "activation_a", "activation_b"),
        *("residual", "pads", "output_a", "output_b"),
    )
    FORMATS = (DataFormat.NHWC,)

    weight: T = declare_input(TypeVariable.PARAMETER)
    bias: T = declare_input(TypeVariable.PARAMETER)
    pads: T = declare_input(DType.INT64)
    output_a: T = declare_input(TypeVariable.PARAMETER)
    output_b: T = declare_input(TypeVariable.PARAMETER)
    data_format: DataFormat = DataFormat.NHWC
    statistics: Statistics = Statistics.none
    groups: int = declare_range(0, 2**31, default=0)
    pad_mode: PadMode = PadMode.constant
    upsample: int = declare_range(1, 8, default=1)
    stride: int = declare_range(1, 64, default=1)
    dilation: int = declare_range(1, 64, default=1)
    transposed: bool = False
    output_activation: Activation = Activation.None_

    @property
    def strides(self) -> Triple:
        """Along the depth, the height and the width, of which an input of lower rank has the last."""
        return self.stride, self.stride, self.stride

    @property
    def dilations(self) -> Triple:
        return self.dilation, self.dilation, self.dilation

    def infer_shape(self: "NormConv[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, _ = self.x.shape
        spatial_rank = len(spatial_shape)
        windows = zip(self.weight.shape[2:], self.strides[-spatial_rank:], self.dilations[-spatial_rank:], strict=True)
        output_shape = (
            compute_output_size(size * self.upsample, *window, get_total_padding(self.pads, axis), self.transposed)
            for axis, (size, window) in enumerate(zip(spatial_shape, windows, strict=True))
        )
        return batch_size, *output_shape, self.weight.shape[1 if self.transposed else 0]

    def compute_reference(self: "NormConv[Array]") -> list[Array]:
        x = self.normalize_groups(self.x, self.groups) if self.statistics == Statistics.instance else self.x
        x = self.normalize_batch(x) if self.statistics == Statistics.batch else x
        y = self.apply_convolution(
            apply_activation(self.activation, self.apply_affine(x), self.activation_a, self.activation_b), self.weight
        )
        y += reshape_per_channel(self.bias, y, 0)
        return [self.activate_with_residual(y, self.output_activation, self.output_a, self.output_b)]

    def apply_convolution(self: "NormConv[Array]", x: Array, weight: Array) -> Array:
        strides, dilations = np.array([self.strides, self.dilations])[:, 2 - x.ndim :]
        if self.transposed:
            return self._convolve_transposed(x, weight, strides)
        for axis in range(1, x.ndim - 1):
            x = x.repeat(self.upsample, axis)
        x = apply_padding(x, self.pads, self.pad_mode, 0)
        size = (x.shape[1:-1] - np.subtract(weight.shape[2:], 1) * dilations - 1) // strides + 1
        y = np.zeros((len(x), *size, len(weight)))
        for tap in np.ndindex(weight.shape[2:]):
            y += np.tensordot(x[_slice_spatial_axes(tap * dilations, size, strides)], weight[..., *tap].T, 1)
        return y

    def _convolve_transposed(self: "NormConv[Array]", x: Array, weight: Array, strides: Array) -> Array:
        size = np.array(x.shape[1:-1])
        margin = strides.max()  # Negative pads extend the output into it.
        uncropped_size = (size - 1) * strides + weight.shape[2:]
        y = np.zeros((len(x), *(uncropped_size + 2 * margin), weight.shape[1]))
        for tap in np.ndindex(weight.shape[2:]):
            y[_slice_spatial_axes(np.add(tap, margin), size, strides)] += np.tensordot(x, weight[..., *tap], 1)
        before, after = get_pad_pairs(self.pads, x).T
        return y[_slice_spatial_axes(margin + before, uncropped_size - before - after, np.ones_like(strides))]

    def describe_fusions(self: "NormConv[TensorInfo]") -> list[str]:
        return [
            *self.activation.report_names,
            *["Resize"] * (self.upsample > 1),
            *[f"{self.pad_mode.name} Pad"] * (self.pad_mode != PadMode.constant),  # Zeros are the Conv's own padding.
            f"{format_kernel(self.weight)} {'ConvTranspose' if self.transposed else 'Conv'}",
            *["residual"] * self.residual.is_present,
            *self.output_activation.report_names,
        ]
