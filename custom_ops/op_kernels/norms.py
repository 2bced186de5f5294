"""What the op kernels of the norms share."""

from custom_ops.drivers.norm import NormProblem, run_norm
from custom_ops.dsl.memory import Float16Pointer
from custom_ops.microkernels.copy import fill_elements
from custom_ops.op_kernels.parameters import read_epilogue, read_norm_activation
from custom_ops.op_kernels.shapes import (
    TensorShape,
    allocate_output,
    count_tensor_elements,
    create_padding,
    read_pads,
    require_constant_padding,
    to_norm_shape,
)
from custom_ops.primitives.descriptors import NormParams
from custom_ops.primitives.padding import Padding, get_padded_shape
from custom_ops.runtime.context import PREPACKED_TABLES, KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.common import NormOp, PaddedNormOp
from ortnorm.schemas.dtypes import DType


def read_padding(node: PaddedNormOp[Tensor], context: KernelContext, shape: TensorShape) -> Padding:
    return create_padding(shape, read_pads(context, node.pads, shape.rank, 0), 1, node.pad_mode, node.pad_value)


def create_norm_problem(
    node: NormOp[Tensor], context: KernelContext, shape: TensorShape, norm: NormParams, padding: Padding
) -> NormProblem:
    """Read the epilogue and allocate the output. If `x` is empty, fill the output with the padding."""
    epilogue = read_epilogue(node, context, shape, read_norm_activation(node, context, shape.channels))
    output_shape = shape._replace(spatial_shape=get_padded_shape(padding))
    pad_count = 0 if node.x.size else count_tensor_elements(output_shape)
    if pad_count:
        require_constant_padding(context, padding.mode)
    y = allocate_output(context, 0, output_shape)
    if pad_count and not context.has_failed():
        if node.x.dtype == DType.FLOAT16.value:
            fill_elements(Float16Pointer(y), pad_count, padding.value)
        else:
            fill_elements(y, pad_count, padding.value)
    return NormProblem(y, to_norm_shape(shape), norm, epilogue, padding, context.prepacked[PREPACKED_TABLES])


def dispatch_norm(node: NormOp[Tensor], context: KernelContext, problem: NormProblem) -> None:
    """Run the driver that is compiled for the dtype of `x`, unless there is nothing to do."""
    if context.has_failed() or not node.x.size:
        return
    if node.x.dtype == DType.FLOAT16.value:
        run_norm(context, Float16Pointer(node.x.data), problem)
    else:
        run_norm(context, node.x.data, problem)
