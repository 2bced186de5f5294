"""GlobalResponseNorm."""

from custom_ops.drivers.response_norm import ResponseParams, run_response_norm
from custom_ops.dsl.memory import FloatPointer
from custom_ops.microkernels.epilogue import create_post_ops
from custom_ops.op_kernels.parameters import read_affine
from custom_ops.op_kernels.shapes import allocate_output, read_input_shape, to_norm_shape
from custom_ops.primitives.channel_norm import NormOutput
from custom_ops.primitives.epilogue import Operands
from custom_ops.primitives.padding import create_identity_padding
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.norm_partition import simplify_shape
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.global_response_norm import GlobalResponseNorm


def compute_outputs(node: GlobalResponseNorm[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    params = ResponseParams(read_affine(context, node.gamma, node.beta, shape.channels, 1), node.epsilon, node.passed)
    y = allocate_output(context, 0, shape)
    if context.has_failed() or not node.x.size:
        return
    operands = Operands(node.x.data, y, residual=FloatPointer(0), multiplier=FloatPointer(0))
    output = NormOutput(operands, create_post_ops(Activation.None_), create_identity_padding(shape.spatial_shape))
    run_response_norm(context, simplify_shape(to_norm_shape(shape)), params, output)
