"""Attention's two products in int16.

Each key and each value has a scale of its own, so that no masked key affects the rounding of another. The scale of a
value is multiplied into its weight.
"""

import math
from typing import NamedTuple

from custom_ops.dsl.integer_vector import store_pairs
from custom_ops.dsl.memory import FloatPointer, Int16PairPointer, View3D
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, max_nonnegative, reduce_max_nonnegative, splat, to_float32
from custom_ops.microkernels.block_scaling import MAX_COLUMN_NORM, MIN_MAGNITUDE
from custom_ops.microkernels.copy import fill_elements
from custom_ops.primitives.int16_gemm import Int16Rows, Int16Weights, allocate_int16_rows, allocate_int16_weights
from ortnorm.planning.arithmetic import LANES, align_up, ceil_div
from ortnorm.planning.attention_plan import MAX_BLOCK_KEYS, AttentionShape

_MAX_VALUE = MAX_COLUMN_NORM // math.isqrt(MAX_BLOCK_KEYS)
"""It bounds the norm of a channel over a block of keys."""


class Int16Operands(NamedTuple):
    queries: Int16Rows
    keys: Int16Weights
    weights: Int16Rows
    values: Int16Weights
    """The scales of its columns are 1."""
    value_scales: FloatPointer


def allocate_int16_operands(
    shape: AttentionShape, query_count: int, tile_rows: int, key_count: int, allocator: Allocator
) -> Int16Operands:
    return Int16Operands(
        queries=allocate_int16_rows(query_count, shape.key_channels, allocator),
        keys=allocate_int16_weights((shape.key_channels, key_count), allocator),
        weights=allocate_int16_rows(tile_rows, key_count, allocator),
        values=allocate_int16_weights((key_count, shape.value_channels), allocator),
        value_scales=allocator.allocate_floats(key_count),
    )


def quantize_values(panels: View3D, key_count: int, channels: int, operands: Int16Operands) -> None:
    """`panels` are indexed by panel of channels and by key."""
    panel_count = ceil_div(channels, LANES)
    for key in range(key_count):
        maxima = splat(MIN_MAGNITUDE)
        for panel in range(panel_count):
            maxima = max_nonnegative(maxima, abs(load(panels[panel][key], 0)))
        operands.value_scales[key] = reduce_max_nonnegative(maxima) * to_float32(1 / _MAX_VALUE)
    fill_elements(operands.value_scales[key_count:], align_up(key_count, LANES) - key_count, 0.0)
    for pair in range(ceil_div(key_count, 2)):
        first = 2 * pair
        second = min(first + 1, key_count - 1)  # The weight of a key that does not exist is 0.
        first_factor = to_float32(1) / operands.value_scales[first]
        second_factor = to_float32(1) / operands.value_scales[second]
        for panel in range(panel_count):
            target = Int16PairPointer(operands.values.pairs[panel][pair])
            store_pairs(
                target, load(panels[panel][first], 0) * first_factor, load(panels[panel][second], 0) * second_factor
            )
    fill_elements(operands.values.scales[0], panel_count * LANES, 1.0)
