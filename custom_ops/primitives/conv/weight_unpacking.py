"""Converts 8-bit weights, in ONNX's order, to what `pack_conv_panel` reads."""

from typing import NamedTuple

from custom_ops.dsl.integer_vector import INT16_BITS, INT16_MASK
from custom_ops.dsl.memory import BytePointer, FloatPointer, Int16PairPointer
from custom_ops.dsl.vector import to_float32
from custom_ops.primitives.descriptors import Parameter
from ortnorm.planning.arithmetic import Triple, ceil_div


class QuantizedWeights(NamedTuple):
    data: BytePointer
    shape: Triple
    """The first two dims of the tensor, and its number of taps."""
    scale: Parameter
    zero_point: Parameter
    """Their channel is the tensor's first axis."""


def dequantize_weights(weights: QuantizedWeights, target: FloatPointer) -> None:
    filter_size = weights.shape[1] * weights.shape[2]
    for index in range(weights.shape[0]):
        scale = weights.scale[0][index][0]
        zero_point = weights.zero_point[0][index][0]
        for offset in range(index * filter_size, (index + 1) * filter_size):
            target[offset] = (to_float32(weights.data[offset]) - zero_point) * scale


def pair_weights(weights: QuantizedWeights, target: Int16PairPointer) -> None:
    """Subtract the zero points, and join every two input channels into one of int16 pairs."""
    filter_count, channels, tap_count = weights.shape
    pair_count = ceil_div(channels, 2)
    for index in range(filter_count):
        zero_point = int(weights.zero_point[0][index][0])
        for pair in range(pair_count):
            source = weights.data[(index * channels + 2 * pair) * tap_count :]
            for tap in range(tap_count):
                second = int(source[tap_count + tap]) - zero_point if 2 * pair + 1 < channels else 0
                first = int(source[tap]) - zero_point
                target[(index * pair_count + pair) * tap_count + tap] = second << INT16_BITS | first & INT16_MASK
