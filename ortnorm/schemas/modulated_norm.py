"""`norm(x) * scale + residual` for any norm, as in adaLN and SPADE. The three tensors broadcast against each other."""

import math

import numpy as np

from ortnorm.schemas.common import NormOp, reshape_per_channel
from ortnorm.schemas.dtypes import TypeVariable
from ortnorm.schemas.schema import (
    UNVERSIONED,
    Array,
    EnumAttribute,
    Shape,
    TensorInfo,
    broadcast_dims,
    declare_input,
    declare_range,
    declare_schema,
)


class NormKind(EnumAttribute):
    instance, layer, batch, stored = range(4)


@declare_schema
class ModulatedNorm[T](NormOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "gamma", "beta", "mean", "variance", "scale", "activation_a", "activation_b", "residual")
    LAYOUT_SENSITIVE_INPUTS = ("x", "scale", "residual")

    mean: T = declare_input(TypeVariable.PARAMETER)
    variance: T = declare_input(TypeVariable.PARAMETER)
    scale: T = declare_input(TypeVariable.DATA)
    over: NormKind = NormKind.instance
    groups: int = declare_range(0, 2**31, default=0)
    scale_offset: float = declare_range(-math.inf, math.inf, default=0.0)

    def infer_shape(self: "ModulatedNorm[TensorInfo]") -> Shape:
        shapes = (tensor.shape for tensor in (self.x, self.scale, self.residual) if tensor.is_present)
        return tuple(map(broadcast_dims, zip(*shapes, strict=True)))

    def compute_reference(self: "ModulatedNorm[Array]") -> list[Array]:
        x = self.x
        if self.over == NormKind.stored:
            deviation = np.sqrt(reshape_per_channel(self.variance, x, 1) + self.epsilon) + self.epsilon_outside
            x = (x - reshape_per_channel(self.mean, x, 0)) / deviation
        elif self.over == NormKind.instance:
            x = self.normalize_groups(x, self.groups)
        else:
            x = self.normalize_axes(x, (-1,)) if self.over == NormKind.layer else self.normalize_batch(x)
        x = self.apply_affine(x) * (self.scale + self.scale_offset)
        return [self.activate_with_residual(x, self.activation, self.activation_a, self.activation_b)]

    def describe_fusions(self: "ModulatedNorm[TensorInfo]") -> list[str]:
        return ["modulation", *self.activation.report_names]
