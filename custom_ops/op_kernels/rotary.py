"""Rotary."""

from custom_ops.drivers.rotary import RotaryProblem, run_rotary
from custom_ops.dsl.memory import allocate_stack, c_string
from custom_ops.op_kernels.broadcasting import broadcast_dims
from custom_ops.op_kernels.heads import get_head_axes, view_heads
from custom_ops.op_kernels.shapes import allocate_dims, require_rank
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.fused_attention import CHANNEL_AXIS, RANK, HeadLayout
from ortnorm.schemas.rotary import Rotary


def compute_outputs(node: Rotary[Tensor], context: KernelContext) -> None:
    require_rank(context, node.x, RANK)
    channels = node.x.dims[CHANNEL_AXIS]
    if channels % 2:
        context.report_error(c_string("x has %lld channels, which is odd"), (channels,))
    dims = allocate_stack(RANK, 0)
    for index, axis in enumerate(get_head_axes(node.input_layout)):
        dims[index] = node.x.dims[axis]
    dims[CHANNEL_AXIS] = channels
    for table in node.cosine, node.sine:
        broadcast_dims(context, dims, RANK, table)
        if table.dims[CHANNEL_AXIS] != channels:
            values = table.name, table.dims[CHANNEL_AXIS], channels
            context.report_error(c_string("%s has %lld channels, not %lld"), values)
    y = allocate_dims(context, 0, dims, RANK)
    if context.has_failed() or not dims[0] * dims[1] * dims[2] * channels:
        return
    problem = RotaryProblem(
        x=view_heads(node.x.data, node.x.dims, node.input_layout),
        cosine=view_heads(node.cosine.data, node.cosine.dims, HeadLayout.BHSD),
        sine=view_heads(node.sine.data, node.sine.dims, HeadLayout.BHSD),
        y=y,
        row_shape=(dims[0], dims[1], dims[2]),
        channels=channels,
    )
    run_rotary(context, problem)
