"""Enlarge."""

from custom_ops.drivers.resize import ResizeParams, run_resize
from custom_ops.op_kernels.shapes import allocate_feature_maps, read_axis_values, read_input_shape
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.enlarge import Enlarge


def compute_outputs(node: Enlarge[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    factors = read_axis_values(context, node.factors, shape.rank)
    depth, height, width = shape.spatial_shape
    maps = allocate_feature_maps(node, context, shape, (depth * factors[0], height * factors[1], width * factors[2]))
    if not context.has_failed() and node.x.size:
        run_resize(context, ResizeParams(maps, node.sampling, factors))
