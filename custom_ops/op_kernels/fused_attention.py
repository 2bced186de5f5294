"""FusedAttention."""

from custom_ops.drivers.attention import AttentionProblem, run_attention
from custom_ops.dsl.memory import FloatPointer, View4D, allocate_stack, c_string, create_view4d
from custom_ops.microkernels.copy import fill_elements
from custom_ops.op_kernels.broadcasting import broadcast_dim, expand_tensor
from custom_ops.op_kernels.heads import get_head_axes, view_heads
from custom_ops.op_kernels.parameters import read_live_rows
from custom_ops.op_kernels.shapes import allocate_dims, is_present, require_rank
from custom_ops.primitives.attention import SoftmaxParams
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.attention_plan import AttentionShape
from ortnorm.schemas.common import Precision
from ortnorm.schemas.fused_attention import CHANNEL_AXIS, RANK, Causality, FusedAttention, HeadLayout, HeadOrder


def _view_addend(context: KernelContext, tensor: Tensor, key_count: int) -> View4D:
    """The keys of a row must be contiguous, so a tensor that is broadcast along them is copied."""
    if not is_present(tensor):
        return create_view4d(FloatPointer(0), (0, 0, 0))
    dims = allocate_stack(RANK, 0)
    for axis in range(CHANNEL_AXIS):
        dims[axis] = tensor.dims[axis]
    dims[CHANNEL_AXIS] = key_count
    data = expand_tensor(context, tensor.data, tensor, dims, dims[0] * dims[1] * dims[2] * key_count)
    return view_heads(data, dims, HeadLayout.BHSD)


def _read_shape(node: FusedAttention[Tensor], context: KernelContext) -> AttentionShape:
    batch_axis, head_axis, sequence_axis = get_head_axes(node.query_layout)
    batch_size = node.x.dims[batch_axis]
    head_count = node.x.dims[head_axis]
    query_count = node.x.dims[sequence_axis]
    for tensor, layout in (node.key, node.key_layout), (node.value, node.value_layout):
        batch_axis, head_axis, _ = get_head_axes(layout)
        batch_size = broadcast_dim(context, batch_size, tensor, batch_axis, 1)
        head_count = broadcast_dim(context, head_count, tensor, head_axis, node.head_repeats)
    key_count = node.key.dims[get_head_axes(node.key_layout)[2]]
    for tensor in node.bias, node.mask:
        if is_present(tensor):
            require_rank(context, tensor, RANK)
            batch_size = broadcast_dim(context, batch_size, tensor, 0, 1)
            head_count = broadcast_dim(context, head_count, tensor, 1, 1)
            query_count = broadcast_dim(context, query_count, tensor, 2, 1)
            key_count = broadcast_dim(context, key_count, tensor, 3, 1)

    channels = node.x.dims[CHANNEL_AXIS]
    if node.key.dims[CHANNEL_AXIS] != channels:
        context.report_error(c_string("key has %lld channels, not %lld"), (node.key.dims[CHANNEL_AXIS], channels))
    value_count = node.value.dims[get_head_axes(node.value_layout)[2]]
    if value_count != key_count:
        context.report_error(c_string("value has %lld positions, not %lld"), (value_count, key_count))
    return AttentionShape(batch_size, head_count, query_count, key_count, channels, node.value.dims[CHANNEL_AXIS])


def _get_causal_offset(causality: Causality, shape: AttentionShape) -> int:
    if causality == Causality.none:
        return shape.key_count
    return shape.key_count - shape.query_count if causality == Causality.last else 0


def compute_outputs(node: FusedAttention[Tensor], context: KernelContext) -> None:
    for tensor in node.x, node.key, node.value:
        require_rank(context, tensor, RANK)
    shape = _read_shape(node, context)
    dims = allocate_stack(RANK, 0)
    batch_axis, head_axis, sequence_axis = get_head_axes(node.output_layout)
    dims[batch_axis] = shape.batch_size
    dims[head_axis] = shape.head_count
    dims[sequence_axis] = shape.query_count
    dims[CHANNEL_AXIS] = shape.value_channels
    y = allocate_dims(context, 0, dims, RANK)
    element_count = dims[0] * dims[1] * dims[2] * dims[3]
    if context.has_failed() or not element_count:
        return
    if not shape.key_count:
        fill_elements(y, element_count, 0.0)
        return
    params = SoftmaxParams(
        score_scale=node.score_scale,
        mask_replaces=node.mask_replaces,
        mask_margin=node.mask_margin,
        causal_offset=_get_causal_offset(node.causal, shape),
        row_guard=node.row_guard,
    )
    problem = AttentionProblem(
        shape=shape,
        params=params,
        query=view_heads(node.x.data, node.x.dims, node.query_layout),
        key=view_heads(node.key.data, node.key.dims, node.key_layout),
        value=view_heads(node.value.data, node.value.dims, node.value_layout),
        bias=_view_addend(context, node.bias, shape.key_count),
        mask=_view_addend(context, node.mask, shape.key_count),
        y=view_heads(y, dims, node.output_layout),
        is_int16=node.precision == Precision.int16 and context.has_fast_int16,
        head_repeats=node.head_repeats,
        tiles_heads=node.head_order == HeadOrder.tile,
        live_rows=read_live_rows(node.live_rows, shape.batch_size * shape.query_count),
    )
    run_attention(context, problem)
