"""InstanceNormAffine."""

from custom_ops.op_kernels.norms import create_norm_problem, dispatch_norm, read_padding
from custom_ops.op_kernels.parameters import read_instance_norm
from custom_ops.op_kernels.shapes import read_input_shape
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine


def compute_outputs(node: InstanceNormAffine[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    norm = read_instance_norm(node, context, node.groups, shape.channels, shape.batch_size)
    dispatch_norm(node, context, create_norm_problem(node, context, shape, norm, read_padding(node, context, shape)))
