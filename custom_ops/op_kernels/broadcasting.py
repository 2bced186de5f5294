"""Multidirectional broadcasting of float32 tensors that have the same rank."""

from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Pointer, add_axis, c_string
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.op_kernels.shapes import require_rank
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor


def broadcast_dim(context: KernelContext, dim: int, tensor: Tensor, axis: int, repeats: int) -> int:
    """Return the broadcast of `dim` against `repeats` times the size of `tensor` along `axis`."""
    size = tensor.dims[axis] * repeats
    if dim != 1 and size != 1 and size != dim:
        template = c_string("%s has size %lld on axis %lld, which does not broadcast to %lld")
        context.report_error(template, (tensor.name, size, axis, dim))
    return size if dim == 1 else dim


def broadcast_dims(context: KernelContext, dims: Pointer[int], rank: int, tensor: Tensor) -> None:
    """Replace `dims` with their broadcast against those of `tensor`."""
    require_rank(context, tensor, rank)
    for axis in range(rank):
        dims[axis] = broadcast_dim(context, dims[axis], tensor, axis, 1)


def expand_tensor(
    context: KernelContext, data: FloatPointer, tensor: Tensor, dims: Pointer[int], element_count: int
) -> FloatPointer:
    """Return `data`, which has the shape of `tensor`, repeated in memory to `dims`."""
    if tensor.size == element_count:
        return data
    expanded = FloatPointer(context.allocate_temporary(FLOAT_BYTES * element_count))
    if context.has_failed():
        return expanded
    row_axis = tensor.rank - 1
    while row_axis and dims[row_axis] == tensor.dims[row_axis] == 1:
        row_axis -= 1
    row_length = dims[row_axis]
    for row in range(element_count // row_length):
        offset = 0
        stride = tensor.dims[row_axis]
        outer_index = row
        for axis in range(row_axis - 1, -1, -1):
            outer_index, index = divmod(outer_index, dims[axis])
            offset += index % tensor.dims[axis] * stride
            stride *= tensor.dims[axis]
        target = add_axis(expanded, row_length)[row]
        if tensor.dims[row_axis] == 1:
            fill_elements(target, row_length, data[offset])
        else:
            copy_elements(data[offset:], target, row_length)
    return expanded
