"""Max pooling and average pooling."""

import platform
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortnorm.planning.arithmetic import to_triple
from ortnorm.planning.pooling import LOWEST_FLOAT, VECTOR_WIDTH, MaxOrder, compute_pooled_size, select_max_order
from ortnorm.schemas.common import get_pad_pairs, get_total_padding
from ortnorm.schemas.dtypes import DType
from ortnorm.schemas.schema import (
    UNVERSIONED,
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    declare_input,
    declare_schema,
)

_PROPAGATES_NAN = platform.machine().lower() in ("aarch64", "arm64")


class Reduction(EnumAttribute):
    largest, mean, padded_mean = range(3)


def _infer_size(size: Any, window: int, stride: int, pad_sum: int) -> Any:
    """`size` may be one of the optimizer's symbols."""
    if isinstance(size, int):
        return compute_pooled_size(size, window, stride, pad_sum)
    excess = size + pad_sum - window
    may_be_undersized = window - pad_sum > 1
    return 1 + (size.truncate_divide(excess, stride) if may_be_undersized else excess // stride)


def _compare_scalar(maximum: Array, value: Array) -> Array:
    return np.where(value > maximum, value, maximum)


def _compare_vector(maximum: Array, value: Array) -> Array:
    return np.maximum(maximum, value) if _PROPAGATES_NAN else np.where(maximum > value, maximum, value)


def _reduce_max(window: Array, order: MaxOrder, left: int, right: int, input_width: int) -> Array:
    """Reduce all but the last two axes, which are the batch and the channels, as ONNX Runtime does.

    `window` is the part inside the input. With its padding, it spans the columns from `left` to `right`.
    """
    lowest = np.full(window.shape[-2:], LOWEST_FLOAT)
    values = window.reshape(-1, *lowest.shape)
    if order == MaxOrder.SEQUENTIAL:
        return reduce(_compare_scalar, values, lowest)
    if order == MaxOrder.INTERLEAVED:
        count = len(values) - len(values) % VECTOR_WIDTH
        a, b, c, d = (reduce(_compare_vector, values[lane:count:VECTOR_WIDTH], lowest) for lane in range(VECTOR_WIDTH))
        return reduce(_compare_scalar, values[count:], _compare_vector(_compare_vector(a, c), _compare_vector(b, d)))
    columns = []
    for x in range(left, right):
        column = window[..., x - max(left, 0), :, :].reshape(-1, *lowest.shape) if 0 <= x < input_width else [lowest]
        compare = _compare_vector if x < input_width - input_width % VECTOR_WIDTH else _compare_scalar
        columns.append(reduce(compare, column, lowest if order == MaxOrder.VOLUME_COLUMNS else column[0]))
    return reduce(_compare_vector, columns)


@declare_schema
class Pool[T](Op[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "window", "strides", "pads")
    FORMATS = (DataFormat.NHWC,)

    window: T = declare_input(DType.INT64)
    strides: T = declare_input(DType.INT64)
    pads: T = declare_input(DType.INT64)
    data_format: DataFormat = DataFormat.NHWC
    reduction: Reduction = Reduction.largest

    def infer_shape(self: "Pool[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        axes = enumerate(zip(spatial_shape, self.window.values, self.strides.values, strict=True))
        sizes = (
            _infer_size(size, window, stride, get_total_padding(self.pads, axis))
            for axis, (size, window, stride) in axes
        )
        return batch_size, *sizes, channels

    def compute_reference(self: "Pool[Array]") -> list[Array]:
        size = np.array(self.x.shape[1:-1])
        before, after = get_pad_pairs(self.pads, self.x).T
        output_size = list(map(compute_pooled_size, size, self.window, self.strides, before + after))

        def get_windows(x: Array, pad_value: float) -> Array:
            overhang = np.maximum(after, self.window - size - before)  # The input may be smaller than the window.
            padded = np.pad(x, [(0, 0), *zip(before, overhang, strict=True), (0, 0)], constant_values=pad_value)
            views = sliding_window_view(padded, tuple(self.window), range(1, x.ndim - 1))  # type: ignore[call-overload]
            return views[:, *map(slice, [0] * len(size), output_size * self.strides, self.strides)]

        taps = tuple(range(-self.window.size, 0))
        if self.reduction != Reduction.largest:
            counts = get_windows(np.ones_like(self.x), self.reduction == Reduction.padded_mean).sum(taps)
            return [get_windows(self.x, 0).sum(taps) / counts]
        y = get_windows(self.x, -np.inf).max(taps)
        pad_sums = to_triple(before + after, fill=0)
        order = select_max_order(len(size), to_triple(size), to_triple(self.window), to_triple(self.strides), pad_sums)
        for position in np.argwhere(~(y > -np.inf).all((0, -1))):  # Only NaN and -inf depend on the order.
            start = position * self.strides - before
            end = start + self.window
            window = np.moveaxis(self.x[:, *map(slice, np.maximum(start, 0), end)], 0, -2)
            y[:, *position] = _reduce_max(window, order, start[-1], end[-1], size[-1])
        return [y]
