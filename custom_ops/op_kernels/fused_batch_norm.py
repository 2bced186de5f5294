"""FusedBatchNorm."""

from custom_ops.dsl.scratchpad import bind_scratchpad, get_scratchpad_size
from custom_ops.op_kernels.norms import create_norm_problem, dispatch_norm, read_padding
from custom_ops.op_kernels.parameters import read_norm, read_norm_activation, read_stored_norm
from custom_ops.op_kernels.shapes import read_input_shape
from custom_ops.primitives.coefficients import bind_periodic_table, fill_periodic_table
from custom_ops.primitives.descriptors import StatisticsKind
from custom_ops.primitives.padding import create_identity_padding
from custom_ops.runtime.context import PREPACKED_TABLES, KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.norm_partition import NormShape
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm


def _get_parameters(node: FusedBatchNorm[Tensor]) -> tuple[Tensor, ...]:
    return node.gamma, node.beta, node.mean, node.variance, node.activation_a, node.activation_b


def _get_max_parameter_size(node: FusedBatchNorm[Tensor]) -> int:
    """It is the channel count, unless all parameters are scalars."""
    size = 0
    for tensor in _get_parameters(node):
        size = max(size, tensor.size)
    return size


def _can_prepack_table(node: FusedBatchNorm[Tensor]) -> bool:
    for tensor in _get_parameters(node):
        if not tensor.is_constant:
            return False
    return not node.is_training and _get_max_parameter_size(node) > 1


def prepack_constants(node: FusedBatchNorm[Tensor], context: KernelContext) -> None:
    channels = _get_max_parameter_size(node)
    if _can_prepack_table(node) and context.allocate_prepacked(
        PREPACKED_TABLES, get_scratchpad_size(bind_periodic_table, channels)
    ):
        table = bind_scratchpad(bind_periodic_table, channels, context.prepacked[PREPACKED_TABLES])
        norm = read_stored_norm(node, context, channels)
        activation = read_norm_activation(node, context, channels)
        if not context.has_failed():
            fill_periodic_table(table, channels, norm, activation)


def compute_outputs(node: FusedBatchNorm[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    if node.is_training:
        norm = read_norm(node, context, StatisticsKind.BATCH, shape.channels, 1)
    else:
        norm = read_stored_norm(node, context, shape.channels)
    problem = create_norm_problem(node, context, shape, norm, read_padding(node, context, shape))
    if not node.is_training and not node.pads.size and _get_max_parameter_size(node) == 1:
        # With scalar parameters, a tensor of any shape is one long row.
        padding = create_identity_padding((1, 1, node.x.size))
        problem = problem._replace(shape=NormShape(1, 1, node.x.size, False), padding=padding)
    dispatch_norm(node, context, problem)
