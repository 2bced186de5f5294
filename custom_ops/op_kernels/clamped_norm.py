"""ClampedNorm."""

import math

from custom_ops.op_kernels.layer_norm_affine import compute_layer_norm
from custom_ops.op_kernels.parameters import read_variance_params
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.clamped_norm import ClampedNorm


def compute_outputs(node: ClampedNorm[Tensor], context: KernelContext) -> None:
    variance_params = read_variance_params(node)._replace(
        min_deviation=node.least_deviation, clamped_deviation=math.inf if node.flat_is_zero else node.least_deviation
    )
    compute_layer_norm(node, context, variance_params)
