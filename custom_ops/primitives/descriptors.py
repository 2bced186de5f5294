"""What an op computes before and after its main work. Op kernels fill these records, and drivers execute them.

    prologue(x) = pad(activation(norm(x)))
    epilogue(y) = activation(y * (multiplier + multiplier_offset) [+ residual]) [+ residual]

A norm op computes `pad(epilogue(norm(x)))`, and a convolution `epilogue(conv(prologue(x)) + bias)`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from custom_ops.dsl.memory import FloatPointer, View3D, create_view3d, get_address
from custom_ops.microkernels.epilogue import PostOps
from custom_ops.primitives.padding import Padding
from custom_ops.primitives.statistics import VarianceParams, create_variance_params
from ortnorm.schemas.activations import Activation

_ZERO_AND_ONE = np.array([0, 1], np.float32)

Parameter = View3D
"""`parameter[sample][channel][0]`. The stride is 0 along an axis on which it does not vary."""


class StatisticsKind(IntEnum):
    NONE = 0
    STORED = 1
    INSTANCE = 2
    """Over each group of channels of each sample."""
    BATCH = 3
    LAYER = 4
    """Over the channels of each position."""


class AffineParams(NamedTuple):
    gamma: Parameter
    beta: Parameter
    has_gamma: bool
    has_beta: bool
    """A missing `gamma` or `beta` can still be read, and is 1 or 0."""


class ActivationParams(NamedTuple):
    kind: Activation
    a: Parameter
    b: Parameter


class NormParams(NamedTuple):
    statistics: StatisticsKind
    group_size: int
    """The channels in a group, for INSTANCE statistics. Otherwise it is 0."""
    variance_params: VarianceParams
    stored_mean: Parameter
    stored_variance: Parameter
    affine: AffineParams


class Prologue(NamedTuple):
    norm: NormParams
    activation: ActivationParams
    padding: Padding


class Epilogue(NamedTuple):
    """`multiplier` and `residual` have the shape and the dtype of the result. Either may be null."""

    multiplier: FloatPointer
    multiplier_offset: float
    residual: FloatPointer
    adds_before_activation: bool
    activation: ActivationParams


def create_constant_parameter(value: int) -> Parameter:
    """`value` must be 0 or 1."""
    return create_view3d(FloatPointer(_ZERO_AND_ONE.ctypes.data)[value:], (0, 0))


def create_identity_affine() -> AffineParams:
    return AffineParams(create_constant_parameter(1), create_constant_parameter(0), has_gamma=False, has_beta=False)


def create_identity_activation() -> ActivationParams:
    return ActivationParams(Activation.None_, create_constant_parameter(1), create_constant_parameter(1))


def create_identity_epilogue() -> Epilogue:
    return Epilogue(FloatPointer(0), 0.0, FloatPointer(0), False, create_identity_activation())


def create_affine_norm(affine: AffineParams) -> NormParams:
    """Return the norm that has no statistics, and only applies `affine`."""
    return NormParams(
        statistics=StatisticsKind.NONE,
        group_size=0,
        variance_params=create_variance_params(True, 0.0, 0.0),
        stored_mean=create_constant_parameter(0),
        stored_variance=create_constant_parameter(1),
        affine=affine,
    )


def computes_statistics(norm: NormParams) -> bool:
    return norm.statistics != StatisticsKind.NONE and norm.statistics != StatisticsKind.STORED


def preserves_values(prologue: Prologue) -> bool:
    """Return whether the prologue does nothing but pad."""
    norm = prologue.norm
    has_norm = norm.statistics != StatisticsKind.NONE or norm.affine.has_gamma or norm.affine.has_beta
    return not has_norm and prologue.activation.kind == Activation.None_


def get_post_ops(epilogue: Epilogue, prefetch_distance: int) -> PostOps:
    has_residual = get_address(epilogue.residual) != 0
    return PostOps(
        activation=epilogue.activation.kind,
        has_multiplier=get_address(epilogue.multiplier) != 0,
        multiplier_offset=epilogue.multiplier_offset,
        adds_before_activation=has_residual and epilogue.adds_before_activation,
        adds_after_activation=has_residual and not epilogue.adds_before_activation,
        prefetch_distance=prefetch_distance,
    )
