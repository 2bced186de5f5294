"""AxisSoftmax."""

from custom_ops.drivers.softmax import SoftmaxProblem, run_softmax
from custom_ops.dsl.memory import c_string
from custom_ops.op_kernels.shapes import allocate_output, read_input_shape
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.axis_softmax import AxisSoftmax


def compute_outputs(node: AxisSoftmax[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    if node.axis >= node.x.rank:
        context.report_error(c_string("axis is %lld, but x has rank %lld"), (node.axis, node.x.rank))
    y = allocate_output(context, 0, shape)
    if context.has_failed() or not node.x.size:
        return
    inner_size = 1
    for axis in range(node.axis + 1, node.x.rank):
        inner_size *= node.x.dims[axis]
    axis_size = node.x.dims[node.axis]
    run_softmax(context, SoftmaxProblem(node.x.data, y, node.x.size // (axis_size * inner_size), axis_size, inner_size))
