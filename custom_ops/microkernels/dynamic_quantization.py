"""DynamicQuantizeLinear, with ONNX Runtime's float32 arithmetic. A value is quantized, minus the zero point."""

from collections.abc import Callable
from typing import NamedTuple

from custom_ops.dsl.integer_vector import ROUNDING_SHIFT, store_int16
from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Int16PairPointer
from custom_ops.dsl.vector import Vec, load, maximum, reduce_max, splat, store, to_float32, where
from ortnorm.planning.arithmetic import LANES, align_down
from ortnorm.schemas.quantized_conv import MAX_UINT8


class ValueRange(NamedTuple):
    low: float
    high: float


class Quantizer(NamedTuple):
    scale: float
    low: float
    high: float
    """With `low`, the bounds of the quantized values."""


def create_zero_range() -> ValueRange:
    return ValueRange(to_float32(0), to_float32(0))


def merge_ranges(first: ValueRange, second: ValueRange) -> ValueRange:
    return ValueRange(min(first.low, second.low), max(first.high, second.high))


def find_range(values: FloatPointer, count: int) -> ValueRange:
    """The range includes 0, and ignores NaN."""
    tail_start = align_down(count, LANES)
    tail = load(values, tail_start, count - tail_start)
    maxima = maximum(tail, splat(0))
    minima = where(tail < 0, tail, 0)
    for offset in range(0, tail_start, LANES):
        vector = load(values, offset)
        maxima = maximum(vector, maxima)
        minima = where(vector < minima, vector, minima)
    return ValueRange(-reduce_max(-minima), reduce_max(maxima))


def create_quantizer(value_range: ValueRange) -> Quantizer:
    low, high = value_range
    max_value = to_float32(MAX_UINT8)
    shift = to_float32(ROUNDING_SHIFT)
    scale = (high - low) / max_value if high > low else to_float32(1)
    zero_point = min(-low / scale, max_value) + shift - shift
    return Quantizer(scale, -zero_point, max_value - zero_point)


@always_inline
def _scale_and_clamp(values: Vec, quantizer: Quantizer) -> Vec:
    scaled = maximum(values / quantizer.scale, splat(quantizer.low))
    return where(scaled < quantizer.high, scaled, quantizer.high)


@always_inline
def store_dequantized(target: FloatPointer, offset: int, values: Vec, quantizer: Quantizer) -> None:
    """Store the quantized values times their scale."""
    store(target, offset, (_scale_and_clamp(values, quantizer) + ROUNDING_SHIFT - ROUNDING_SHIFT) * quantizer.scale)


@always_inline
def store_quantized(target: Int16PairPointer, offset: int, values: Vec, quantizer: Quantizer) -> None:
    store_int16(target, offset, _scale_and_clamp(values, quantizer))


def quantize_elements[Target](
    source: FloatPointer,
    count: int,
    quantizer: Quantizer,
    store_vector: Callable[[Target, int, Vec, Quantizer], None],
    target: Target,
) -> None:
    """`target` has room for whole vectors, and may be `source`."""
    tail_start = align_down(count, LANES)
    for offset in range(0, tail_start, LANES):
        store_vector(target, offset, load(source, offset), quantizer)
    if tail_start < count:
        store_vector(target, tail_start, load(source, tail_start, count - tail_start), quantizer)
