"""The loops over one query's keys: its mask, its softmax, and its products where packing does not pay.

A range of keys starts at a multiple of LANES. A row of scores has room for whole vectors.
"""

import math
from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Matrix, allocate_stack, get_address
from custom_ops.dsl.vector import (
    Vec,
    concat_vectors,
    load,
    mask_first_lanes,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    split_vector,
    store,
    to_float32,
    where,
)
from custom_ops.microkernels.activations import compute_softmax_exp
from ortnorm.planning.arithmetic import LANES, align_down, align_up
from ortnorm.schemas.fused_attention import LOWEST

_VALUE_VECTORS = 4
"""The sums of values that stay in registers."""


class KeyRange(NamedTuple):
    start: int
    end: int


class Addends(NamedTuple):
    """One query's rows of the bias and the mask. Either may be null."""

    bias: FloatPointer
    mask: FloatPointer
    mask_replaces: bool


@always_inline
def _apply_addends(scores: Vec, addends: Addends, key: int, lane_count: int) -> Vec:
    if get_address(addends.bias):
        scores += load(addends.bias, key, lane_count)
    if not get_address(addends.mask):
        return scores
    mask = load(addends.mask, key, lane_count)
    return where(abs(mask) > 0, mask, scores + mask) if addends.mask_replaces else scores + mask


@always_inline
def _load_addend_sums(addends: Addends, key: int, end: int) -> Vec:
    """Lanes from `end` on are -inf."""
    lane_count = min(end - key, LANES)
    return where(mask_first_lanes(lane_count), _apply_addends(splat(0), addends, key, lane_count), -math.inf)


def _is_negligible(addends: Addends, key: int, end: int, threshold: float) -> bool:
    return reduce_sum(where(_load_addend_sums(addends, key, end) < threshold, 0, 1)) == 0


def find_key_range(addends: Addends, key_count: int, margin: float) -> KeyRange:
    """Leave out the vectors at both ends in which every addend is more than `margin` below the largest."""
    if not get_address(addends.bias) and not get_address(addends.mask):
        return KeyRange(0, key_count)
    maxima = splat(LOWEST)
    for key in range(0, key_count, LANES):
        maxima = maximum(_load_addend_sums(addends, key, key_count), maxima)
    threshold = to_float32(max(reduce_max(maxima) - margin, LOWEST))
    end = key_count
    while end > 0 and _is_negligible(addends, align_down(end - 1, LANES), key_count, threshold):
        end = align_down(end - 1, LANES)
    start = 0
    while start < end and _is_negligible(addends, start, key_count, threshold):
        start += LANES
    return KeyRange(start, end)


@always_inline
def mask_scores(scores: FloatPointer, addends: Addends, keys: KeyRange) -> float:
    """Apply `addends` in place, and pad the last vector with -inf. Return the maximum, which ignores NaN."""
    maxima = splat(LOWEST)
    tail_start = align_down(keys.end, LANES)
    if get_address(addends.bias) or get_address(addends.mask):
        for key in range(keys.start, tail_start, LANES):
            masked = _apply_addends(load(scores, key), addends, key, LANES)
            store(scores, key, masked)
            maxima = maximum(masked, maxima)
    else:
        for key in range(keys.start, tail_start, LANES):
            maxima = maximum(load(scores, key), maxima)
    lane_count = keys.end - tail_start
    if lane_count:
        tail = _apply_addends(load(scores, tail_start), addends, tail_start, lane_count)
        tail = where(mask_first_lanes(lane_count), tail, -math.inf)
        store(scores, tail_start, tail)
        maxima = maximum(tail, maxima)
    return reduce_max(maxima)


@always_inline
def _scale_weights(weights: Vec, factors: FloatPointer | None, key: int) -> Vec:
    if factors is None:
        return weights
    return weights * load(factors, key)


@always_inline
def exponentiate_scores(scores: FloatPointer, keys: KeyRange, shift: float, factors: FloatPointer | None) -> Vec:
    """Replace the scores with `exp(score - shift) * factors`. Return the sum in each lane, without `factors`."""
    sums = splat(0)
    key = keys.start
    end = align_up(keys.end, LANES)
    while key + 2 * LANES <= end:
        pair = concat_vectors(load(scores, key), load(scores, key + LANES))
        first, second = split_vector(compute_softmax_exp(pair - shift))
        store(scores, key, _scale_weights(first, factors, key))
        store(scores, key + LANES, _scale_weights(second, factors, key + LANES))
        sums = sums + first + second
        key += 2 * LANES
    if key < end:
        last = compute_softmax_exp(load(scores, key) - shift)
        store(scores, key, _scale_weights(last, factors, key))
        sums += last
    return sums


def compute_dot_products(query: FloatPointer, key: Matrix, channels: int, keys: KeyRange, scores: FloatPointer) -> None:
    """`query` is padded with zeros to whole vectors."""
    tail_start = align_down(channels, LANES)
    for index in range(keys.start, keys.end):
        sums = splat(0)
        for channel in range(0, tail_start, LANES):
            sums += load(query, channel) * load(key[index], channel)
        if tail_start < channels:
            sums += load(query, tail_start) * load(key[index], tail_start, channels - tail_start)
        scores[index] = reduce_sum(sums)


def add_weighted_values(weights: FloatPointer, value: Matrix, channels: int, keys: KeyRange, y: FloatPointer) -> None:
    """`y` has room for whole vectors."""
    sums = allocate_stack(_VALUE_VECTORS, splat(0))
    for first_channel in range(0, channels, _VALUE_VECTORS * LANES):
        remaining = channels - first_channel
        for vector in range(_VALUE_VECTORS):
            sums[vector] = splat(0)
        for index in range(keys.start, keys.end):
            row = value[index][first_channel:]
            for vector in range(_VALUE_VECTORS):
                sums[vector] += weights[index] * load(row, vector * LANES, remaining - vector * LANES)
        for vector in range(_VALUE_VECTORS):
            if vector * LANES < remaining:
                channel = first_channel + vector * LANES
                store(y, channel, load(y, channel) + sums[vector])
