"""LayerNormAffine."""

from custom_ops.op_kernels.norms import create_norm_problem, dispatch_norm
from custom_ops.op_kernels.parameters import read_norm, read_variance_params
from custom_ops.op_kernels.shapes import read_input_shape
from custom_ops.primitives.descriptors import StatisticsKind
from custom_ops.primitives.padding import create_identity_padding
from custom_ops.primitives.statistics import VarianceParams
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.layer_norm_affine import LayerNormAffine


def compute_layer_norm(node: LayerNormAffine[Tensor], context: KernelContext, variance_params: VarianceParams) -> None:
    shape = read_input_shape(node, context)
    norm = read_norm(node, context, StatisticsKind.LAYER, shape.channels, 1)._replace(variance_params=variance_params)
    padding = create_identity_padding(shape.spatial_shape)
    dispatch_norm(node, context, create_norm_problem(node, context, shape, norm, padding))


def compute_outputs(node: LayerNormAffine[Tensor], context: KernelContext) -> None:
    compute_layer_norm(node, context, read_variance_params(node))
