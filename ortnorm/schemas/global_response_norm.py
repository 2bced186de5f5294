"""Global response normalization, as in ConvNeXt V2."""

import math

import numpy as np

from ortnorm.schemas.common import reshape_per_channel
from ortnorm.schemas.dtypes import TypeVariable
from ortnorm.schemas.schema import UNVERSIONED, Array, Op, declare_input, declare_range, declare_schema


@declare_schema
class GlobalResponseNorm[T](Op[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "gamma", "beta")

    gamma: T = declare_input(TypeVariable.PARAMETER)
    beta: T = declare_input(TypeVariable.PARAMETER)
    epsilon: float = declare_range(0, math.inf, default=1e-6)
    passed: float = declare_range(-math.inf, math.inf, default=1.0)

    def compute_reference(self: "GlobalResponseNorm[Array]") -> list[Array]:
        x = self.x
        length = np.sqrt(np.square(x).sum(tuple(range(1, x.ndim - 1)), keepdims=True))
        response = length / (length.sum(-1, keepdims=True) / x.shape[-1] + self.epsilon)
        return [
            x * (response * reshape_per_channel(self.gamma, x, 1) + self.passed) + reshape_per_channel(self.beta, x, 0)
        ]
