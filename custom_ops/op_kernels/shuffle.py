"""Shuffle."""

from custom_ops.drivers.shuffle import ShuffleParams, run_shuffle
from custom_ops.dsl.memory import c_string
from custom_ops.op_kernels.shapes import allocate_output, read_input_shape, require_rank
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.shuffle import Shuffle


def compute_outputs(node: Shuffle[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    require_rank(context, node.x, 4)
    _, height, width = shape.spatial_shape
    size = node.block
    area = size * size
    if node.to_depth:
        if height % size or width % size:
            context.report_error(c_string("x is %lld by %lld, not a multiple of block %lld"), (height, width, size))
        output_shape = shape._replace(channels=shape.channels * area, spatial_shape=(1, height // size, width // size))
    else:
        if shape.channels % area:
            template = c_string("x has %lld channels, not a multiple of the square of block %lld")
            context.report_error(template, (shape.channels, size))
        output_shape = shape._replace(channels=shape.channels // area, spatial_shape=(1, height * size, width * size))
    y = allocate_output(context, 0, output_shape)
    if context.has_failed() or not node.x.size:
        return
    depth_shape = output_shape if node.to_depth else shape
    params = ShuffleParams(
        depth_tensor=y if node.to_depth else node.x.data,
        space_tensor=node.x.data if node.to_depth else y,
        row_count=depth_shape.batch_size * depth_shape.spatial_shape[1],
        width=depth_shape.spatial_shape[2],
        channels=depth_shape.channels // area,
        block_size=size,
        mode=node.packing,
        to_depth=node.to_depth,
    )
    run_shuffle(context, params)
