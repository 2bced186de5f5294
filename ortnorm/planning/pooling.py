"""How ONNX Runtime's pooling kernels treat what ONNX leaves undefined: undersized inputs, NaN and -inf."""

from enum import IntEnum

from ortnorm.planning.arithmetic import LANES, Triple, ceil_div, count_elements

LOWEST_FLOAT = -3.4028234663852886e38
"""The lowest finite float32. A maximum starts from it, and it fills the padding."""
VECTOR_WIDTH = 4
"""The lanes of ONNX Runtime's vectors. It compares the remainder of a row as scalars."""

_PARTIAL_STORE_COST = 12
_STAGING_COST = 4
"""Both are in vector loads."""
_MAX_COLUMN_STRIDE = 2
_MAX_COLUMN_WINDOW = 32
_MAX_COLUMN_PADDED_WIDTH = 2045


class MaxOrder(IntEnum):
    """The order in which a window's values are compared."""

    SEQUENTIAL = 0
    IMAGE_COLUMNS = 1
    """Down each column from its first value, and then across the columns."""
    VOLUME_COLUMNS = 2
    """The same, but each column starts from LOWEST_FLOAT."""
    INTERLEAVED = 3
    """The whole input, with VECTOR_WIDTH partial results."""


def select_max_order(spatial_rank: int, size: Triple, window: Triple, strides: Triple, padding: Triple) -> MaxOrder:
    """`padding` is the sum of both ends of each axis."""
    if window == size and max(strides) == 1 and max(padding) == 0:
        return MaxOrder.INTERLEAVED
    is_small = max(window) <= _MAX_COLUMN_WINDOW and size[2] + padding[2] <= _MAX_COLUMN_PADDED_WIDTH
    if spatial_rank > 1 and strides[2] <= _MAX_COLUMN_STRIDE and is_small:
        return MaxOrder.VOLUME_COLUMNS if spatial_rank == 3 else MaxOrder.IMAGE_COLUMNS
    return MaxOrder.SEQUENTIAL


def compute_pooled_size(size: int, window: int, stride: int, padding: int) -> int:
    """The division truncates, so an input that is less than a stride smaller than the window gives size 1."""
    excess = size + padding - window
    return 1 + (excess // stride if excess >= 0 else -(-excess // stride))


def is_flat_row(channels: int, stride: int) -> bool:
    """Return whether it is cheapest to compute a window at every column, with several columns in each vector."""
    return stride == 1 or channels * stride < LANES


def is_separable_faster(channels: int, window: Triple, stride: int) -> bool:
    """Compare the loads for one output pixel, in two passes and in one."""
    vector_count = ceil_div(channels, LANES)
    direct_cost = vector_count * count_elements(window) + (_PARTIAL_STORE_COST if channels < LANES else 0)
    flat_vectors = stride * channels / LANES
    row_vectors = flat_vectors if is_flat_row(channels, stride) else vector_count
    return (
        flat_vectors * (window[0] * window[1] + _STAGING_COST) + row_vectors * (window[2] + _STAGING_COST) < direct_cost
    )
