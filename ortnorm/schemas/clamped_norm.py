"""A layer or RMS norm whose deviation has a lower bound. L2 normalization is one."""

import math

import numpy as np

from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.schema import UNVERSIONED, Array, declare_range, declare_schema


@declare_schema
class ClampedNorm[T](LayerNormAffine[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = LayerNormAffine.INPUTS

    least_deviation: float = declare_range(0, math.inf, default=0.0)
    flat_is_zero: bool = False

    def compute_moments(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        mean, deviation = LayerNormAffine.compute_moments(self, x, axes)
        is_clamped = deviation <= self.least_deviation
        return mean, np.where(is_clamped, np.inf if self.flat_is_zero else self.least_deviation, deviation)
