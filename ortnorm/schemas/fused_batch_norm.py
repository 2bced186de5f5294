"""Batch norm, by stored statistics or by those of the batch."""

import numpy as np

from ortnorm.schemas.common import PaddedNormOp, reshape_per_channel
from ortnorm.schemas.dtypes import FLOAT_BINDINGS, TypeVariable
from ortnorm.schemas.schema import UNVERSIONED, Array, declare_input, declare_schema


@declare_schema
class FusedBatchNorm[T](PaddedNormOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "gamma", "beta", "mean", "variance", "activation_a", "activation_b", "residual", "pads")
    TYPE_BINDINGS = FLOAT_BINDINGS

    mean: T = declare_input(TypeVariable.PARAMETER)
    variance: T = declare_input(TypeVariable.PARAMETER)
    is_training: bool = False

    def compute_reference(self: "FusedBatchNorm[Array]") -> list[Array]:
        if self.is_training:
            return [self.apply_epilogue(self.normalize_batch(self.x))]
        deviation = np.sqrt(reshape_per_channel(self.variance, self.x, 1) + self.epsilon) + self.epsilon_outside
        return [self.apply_epilogue((self.x - reshape_per_channel(self.mean, self.x, 0)) / deviation)]
