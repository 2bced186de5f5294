"""Pool."""

from custom_ops.drivers.pool import PoolParams, run_pool
from custom_ops.dsl.memory import c_string
from custom_ops.op_kernels.shapes import allocate_feature_maps, read_axis_values, read_input_shape, read_pads
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import Triple, replace_axis
from ortnorm.planning.pooling import compute_pooled_size, select_max_order
from ortnorm.schemas.pool import Pool
from ortnorm.schemas.schema import MAX_RANK


def compute_outputs(node: Pool[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    window = read_axis_values(context, node.window, shape.rank)
    strides = read_axis_values(context, node.strides, shape.rank)
    before, after = read_pads(context, node.pads, shape.rank, 0)
    total_pads = before[0] + after[0], before[1] + after[1], before[2] + after[2]

    output_shape: Triple = 0, 0, 0
    for axis in range(3):
        size = shape.spatial_shape[axis]
        pooled_size = compute_pooled_size(size, window[axis], strides[axis], total_pads[axis])
        pad = max(before[axis], after[axis])
        index = axis - (MAX_RANK - shape.rank)
        if pad >= window[axis]:
            pad_index = index if pad == before[axis] else index + shape.rank - 2
            template = c_string("pads[%lld] is %lld, but must be less than window[%lld], which is %lld")
            context.report_error(template, (pad_index, pad, index, window[axis]))
        if pooled_size < 0 or (not size and shape.batch_size):
            template = c_string("x has a spatial size of %lld, too small for window[%lld], which is %lld")
            context.report_error(template, (size, index, window[axis]))
        output_shape = replace_axis(output_shape, axis, pooled_size)
    maps = allocate_feature_maps(node, context, shape, output_shape)
    if not context.has_failed() and node.x.size and min(output_shape):
        order = select_max_order(shape.rank - 2, shape.spatial_shape, window, strides, total_pads)
        run_pool(context, PoolParams(maps, node.reduction, window, strides, before, order))
