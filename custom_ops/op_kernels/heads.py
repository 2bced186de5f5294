"""Views of tensors whose axes are the batch, the heads, the sequence and the channels, in any `HeadLayout`."""

from custom_ops.dsl.memory import FloatPointer, Pointer, View4D, create_view4d
from ortnorm.planning.arithmetic import Triple
from ortnorm.schemas.fused_attention import RANK, HeadLayout


def get_head_axes(layout: HeadLayout) -> Triple:
    """Return the index of the batch, head and sequence axes."""
    if layout == HeadLayout.BSHD:
        return 0, 2, 1
    return (1, 2, 0) if layout == HeadLayout.SBHD else (0, 1, 2)


def _get_stride(dims: Pointer[int], axis: int) -> int:
    stride = 0 if dims[axis] == 1 else 1
    for inner_axis in range(axis + 1, RANK):
        stride *= dims[inner_axis]
    return stride


def view_heads(data: FloatPointer, dims: Pointer[int], layout: HeadLayout) -> View4D:
    """It is indexed by sample, head and position. An axis of size 1 has a stride of 0, and so broadcasts."""
    batch_axis, head_axis, sequence_axis = get_head_axes(layout)
    strides = _get_stride(dims, batch_axis), _get_stride(dims, head_axis), _get_stride(dims, sequence_axis)
    return create_view4d(data, strides)
