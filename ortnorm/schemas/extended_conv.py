"""NormConv with groups, per-axis strides and dilations, a Concat of inputs, a second addend and planar tensors."""

from dataclasses import fields, replace

import numpy as np

from ortnorm.planning.arithmetic import Triple
from ortnorm.schemas.dtypes import TypeVariable
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.schemas.schema import UNVERSIONED, Array, Shape, TensorInfo, declare_input, declare_range, declare_schema

CONCAT_INPUTS = ("x2", "x3", "x4", "x5")
MAX_PLANAR_CHANNELS = 16
"""The limit for a planar tensor, which has its channels first."""


@declare_schema
class ExtendedConv[T](NormConv[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = (*NormConv.INPUTS, "addend", *CONCAT_INPUTS)
    LAYOUT_SENSITIVE_INPUTS = (*NormConv.LAYOUT_SENSITIVE_INPUTS, "addend", *CONCAT_INPUTS)

    addend: T = declare_input(TypeVariable.DATA)
    x2: T = declare_input(TypeVariable.DATA)
    x3: T = declare_input(TypeVariable.DATA)
    x4: T = declare_input(TypeVariable.DATA)
    x5: T = declare_input(TypeVariable.DATA)
    filter_groups: int = declare_range(1, 2**31, default=1)
    depth_stride: int = declare_range(0, 64, default=0)
    height_stride: int = declare_range(0, 64, default=0)
    depth_dilation: int = declare_range(0, 64, default=0)
    height_dilation: int = declare_range(0, 64, default=0)
    planar_input: bool = False
    planar_output: bool = False

    @property
    def strides(self) -> Triple:
        return self.depth_stride or self.stride, self.height_stride or self.stride, self.stride

    @property
    def dilations(self) -> Triple:
        return self.depth_dilation or self.dilation, self.height_dilation or self.dilation, self.dilation

    def infer_shape(self: "ExtendedConv[TensorInfo]") -> Shape:
        batch_size, *dims = self.x.shape
        x = TensorInfo((batch_size, *dims[1:], dims[0]), None) if self.planar_input else self.x
        batch_size, *spatial_shape, channels = NormConv.infer_shape(replace(self, x=x))
        channels *= self.filter_groups if self.transposed else 1
        return (batch_size, channels, *spatial_shape) if self.planar_output else (batch_size, *spatial_shape, channels)

    def compute_reference(self: "ExtendedConv[Array]") -> list[Array]:
        x = np.moveaxis(self.x, 1, -1) if self.planar_input else self.x
        sources = [x, *(self.inputs[name] for name in CONCAT_INPUTS if self.inputs[name].ndim > 1)]
        [y] = NormConv.compute_reference(replace(self, x=np.concatenate(sources, -1)))
        return [np.moveaxis(y, -1, 1) if self.planar_output else y]

    def apply_convolution(self: "ExtendedConv[Array]", x: Array, weight: Array) -> Array:
        groups = zip(np.split(x, self.filter_groups, -1), np.split(weight, self.filter_groups), strict=True)
        y = np.concatenate([NormConv.apply_convolution(self, *group) for group in groups], -1)
        return y + self.addend if self.addend.size else y

    def describe_fusions(self: "ExtendedConv[TensorInfo]") -> list[str]:
        return ["Concat"] * self.x2.is_present + NormConv.describe_fusions(self) + ["sum"] * self.addend.is_present

    def simplify_op(self) -> NormConv[T]:
        """Return a NormConv if no extension is used, because it has fewer inputs and older libraries run it."""
        base_values = {field.name: getattr(self, field.name) for field in fields(NormConv)}
        for field in fields(self):
            value = getattr(self, field.name)
            is_default = isinstance(value, int | None) and value == field.default
            if field.name not in base_values and not is_default:
                return self
        return NormConv(**base_values)
