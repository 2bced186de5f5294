"""Attention for a block of one head's queries, with an online softmax. Only one tile of scores exists at a time.

for block of keys:
    pack the keys and the values into panels
    for tile of queries:
        scores = queries @ keysᵀ
        add the mask, and update each query's maximum, rescaling its sums if that grows
        sums += exp(scores - maximum) @ values
y = sums / the sum of the exponentials
"""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, get_stride, prefetch_for_read
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, reduce_sum, splat, store, to_float32
from custom_ops.microkernels.activations import compute_softmax_exp
from custom_ops.microkernels.attention import (
    Addends,
    KeyRange,
    add_weighted_values,
    compute_dot_products,
    exponentiate_scores,
    mask_scores,
)
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.microkernels.output import create_plain_store
from custom_ops.primitives.gemm import MatrixRows, multiply_rows
from custom_ops.primitives.int16_attention import Int16Operands, allocate_int16_operands, quantize_values
from custom_ops.primitives.int16_gemm import (
    multiply_int16_blocks,
    quantize_rows,
    quantize_weights,
    select_columns,
    select_rows,
)
from custom_ops.primitives.transpose import transpose_tile
from ortnorm.planning.arithmetic import LANES, align_up, ceil_div, compute_padded_stride
from ortnorm.planning.attention_plan import AttentionPlan, AttentionShape
from ortnorm.planning.row_partition import GEMM_ROW_MULTIPLE, split_aligned_range
from ortnorm.schemas.fused_attention import LOWEST, RowGuard

_PREFETCHED_ROWS = 16


class SoftmaxParams(NamedTuple):
    score_scale: float
    mask_replaces: bool
    mask_margin: float
    causal_offset: int
    """Query `i` sees the keys up to `i + causal_offset`."""
    row_guard: RowGuard


class Head(NamedTuple):
    """The rows of `key` and `value` are keys, and those of the others are queries."""

    shape: AttentionShape
    params: SoftmaxParams
    query: Matrix
    key: Matrix
    value: Matrix
    bias: Matrix
    mask: Matrix
    """An absent `bias` or `mask` is null, and has a stride of 0."""
    y: Matrix


class LiveQuery(NamedTuple):
    position: int
    keys: KeyRange


class AttentionScratchpad(NamedTuple):
    live_queries: Pointer[LiveQuery]
    queries: Matrix
    maxima: FloatPointer
    exponential_sums: Matrix
    """One vector for each query."""
    value_sums: Matrix
    key_panels: View3D
    value_panels: View3D
    scores: Matrix
    query_offsets: Pointer[int]
    score_offsets: Pointer[int]
    """The indirection buffers for `queries` and `scores`."""
    is_int16: bool
    int16: Int16Operands


def _get_tile_rows(is_int16: bool) -> int:
    """Int16 multiplies twice as fast, so twice as many queries must share each read of the keys."""
    return TUNING.attention_tile_rows * (2 if is_int16 else 1)


def bind_attention_scratchpad(
    shape: AttentionShape, plan: AttentionPlan, is_int16: bool, allocator: Allocator
) -> AttentionScratchpad:
    query_count = plan.block_queries
    tile_rows = min(_get_tile_rows(is_int16), query_count)
    packed_keys = plan.block_keys if shape.query_count > TUNING.max_unpacked_queries else 0
    value_panel_stride = compute_padded_stride(packed_keys * LANES)
    return AttentionScratchpad(
        live_queries=allocator.allocate_array(query_count, LiveQuery(0, KeyRange(0, 0))),
        queries=allocator.allocate_matrix(query_count, align_up(shape.key_channels, LANES)),
        maxima=allocator.allocate_floats(query_count),
        exponential_sums=allocator.allocate_matrix(query_count, LANES),
        value_sums=allocator.allocate_matrix(query_count, align_up(shape.value_channels, LANES)),
        key_panels=allocator.allocate_matrices(packed_keys // LANES, shape.key_channels * LANES, LANES),
        value_panels=allocator.allocate_matrices(ceil_div(shape.value_channels, LANES), value_panel_stride, LANES),
        scores=allocator.allocate_matrix(tile_rows, compute_padded_stride(plan.block_keys)),
        query_offsets=allocator.allocate_array(query_count, 0),
        score_offsets=allocator.allocate_array(tile_rows, 0),
        is_int16=is_int16,
        int16=allocate_int16_operands(shape, query_count * is_int16, tile_rows, packed_keys * is_int16, allocator),
    )


def get_addends(head: Head, position: int) -> Addends:
    return Addends(head.bias[position], head.mask[position], head.params.mask_replaces)


def _intersect_ranges(first: KeyRange, second: KeyRange) -> KeyRange:
    return KeyRange(max(first.start, second.start), min(first.end, second.end))


def _merge_ranges(queries: Pointer[LiveQuery], query_count: int, limit: KeyRange) -> KeyRange:
    """Return the smallest range that has all keys of `queries` within `limit`."""
    start = limit.end
    end = limit.start
    for index in range(query_count):
        keys = _intersect_ranges(queries[index].keys, limit)
        if keys.start < keys.end:
            start = min(start, keys.start)
            end = max(end, keys.end)
    return KeyRange(start, max(start, end))


def _initialize_queries(head: Head, query_count: int, scratchpad: AttentionScratchpad) -> None:
    channels = head.shape.key_channels
    scale = to_float32(head.params.score_scale)
    for index in range(query_count):
        query = head.query[scratchpad.live_queries[index].position]
        for channel in range(0, channels, LANES):
            prefetch_for_read(query, _PREFETCHED_ROWS * get_stride(head.query) + channel)
            store(scratchpad.queries[index], channel, load(query, channel, channels - channel) * scale)
        scratchpad.maxima[index] = LOWEST
        scratchpad.query_offsets[index] = index * get_stride(scratchpad.queries)
    fill_elements(scratchpad.exponential_sums[0], query_count * LANES, 0.0)
    fill_elements(scratchpad.value_sums[0], query_count * get_stride(scratchpad.value_sums), 0.0)
    for row in range(min(_get_tile_rows(scratchpad.is_int16), query_count)):
        scratchpad.score_offsets[row] = row * get_stride(scratchpad.scores)


def _pack_block(head: Head, block: KeyRange, scratchpad: AttentionScratchpad) -> None:
    """The rows of one head are far apart, so the hardware does not prefetch them."""
    _, _, _, _, key_channels, value_channels = head.shape
    for start in range(block.start, block.end, LANES):
        end = min(start + LANES, block.end)
        for key in range(start, end):
            for channel in range(0, key_channels, LANES):
                prefetch_for_read(head.key[key + _PREFETCHED_ROWS], channel)
            for channel in range(0, value_channels, LANES):
                prefetch_for_read(head.value[key + _PREFETCHED_ROWS], channel)
                values = load(head.value[key], channel, value_channels - channel)
                store(scratchpad.value_panels[channel // LANES][key - block.start], 0, values)
        panel = scratchpad.key_panels[(start - block.start) // LANES]
        if end - start < LANES:
            fill_elements(panel[0], key_channels * LANES, 0.0)
        transpose_tile(head.key[start:], end - start, key_channels, panel)
    if scratchpad.is_int16:
        key_count = block.end - block.start
        quantize_weights(scratchpad.key_panels, (key_channels, key_count), scratchpad.int16.keys)
        quantize_values(scratchpad.value_panels, key_count, value_channels, scratchpad.int16)


def _rescale_sums(index: int, difference: float, scratchpad: AttentionScratchpad) -> None:
    factor = compute_softmax_exp(splat(difference))
    store(scratchpad.exponential_sums[index], 0, load(scratchpad.exponential_sums[index], 0) * factor)
    for channel in range(0, get_stride(scratchpad.value_sums), LANES):
        store(scratchpad.value_sums[index], channel, load(scratchpad.value_sums[index], channel) * factor)


def _update_softmax(
    head: Head, rows: tuple[int, int], keys: KeyRange, factors: FloatPointer | None, scratchpad: AttentionScratchpad
) -> None:
    """Turn the scores of a tile into weights times `factors`. They are 0 outside each query's own range.

    There are two loops over the rows, so that the latencies of different rows overlap.
    """
    first_row, end_row = rows
    scores = scratchpad.scores[-first_row:, -keys.start :]
    for row in range(first_row, end_row):
        query = scratchpad.live_queries[row]
        row_keys = _intersect_ranges(query.keys, keys)
        if row_keys.start < row_keys.end:
            old_maximum = scratchpad.maxima[row]
            new_maximum = max(old_maximum, mask_scores(scores[row], get_addends(head, query.position), row_keys))
            scratchpad.maxima[row] = new_maximum
            if query.keys.start < keys.start and new_maximum > old_maximum:
                _rescale_sums(row, old_maximum - new_maximum, scratchpad)
    for row in range(first_row, end_row):
        row_keys = _intersect_ranges(scratchpad.live_queries[row].keys, keys)
        if row_keys.start < row_keys.end:
            sums = exponentiate_scores(scores[row], row_keys, scratchpad.maxima[row], factors)
            store(scratchpad.exponential_sums[row], 0, load(scratchpad.exponential_sums[row], 0) + sums)
        if row_keys != keys:
            for key in range(keys.start, keys.end, LANES):
                if not row_keys.start <= key < row_keys.end:
                    store(scores[row], key, splat(0))


def _multiply_keys(head: Head, rows: tuple[int, int], keys: KeyRange, scratchpad: AttentionScratchpad) -> None:
    """Here and in `_multiply_values`, `keys` count from the start of the block."""
    first_row, end_row = rows
    shape = end_row - first_row, head.shape.key_channels, align_up(keys.end - keys.start, LANES)
    store_ops = create_plain_store(False)
    if scratchpad.is_int16:
        int16_queries = select_rows(scratchpad.int16.queries, first_row)
        int16_keys = select_columns(scratchpad.int16.keys, keys.start)
        multiply_int16_blocks(int16_queries, int16_keys, shape, scratchpad.scores, store_ops)
    else:
        queries = MatrixRows(scratchpad.queries[0], scratchpad.query_offsets[first_row:], shape[0], 0)
        key_panels = scratchpad.key_panels[keys.start // LANES :]
        multiply_rows(queries, key_panels, shape[1:], scratchpad.scores, store_ops, None)


def _multiply_values(head: Head, rows: tuple[int, int], keys: KeyRange, scratchpad: AttentionScratchpad) -> None:
    first_row, end_row = rows
    shape = end_row - first_row, keys.end - keys.start, align_up(head.shape.value_channels, LANES // 2)
    weights = MatrixRows(scratchpad.scores[0], scratchpad.score_offsets, shape[0], 0)
    sums = scratchpad.value_sums[first_row:]
    store_ops = create_plain_store(True)
    if scratchpad.is_int16:
        operands = scratchpad.int16
        quantize_rows(weights, shape[1], operands.weights)
        values = operands.values._replace(pairs=operands.values.pairs[:, keys.start // 2 :])
        multiply_int16_blocks(operands.weights, values, shape, sums, store_ops)
    else:
        multiply_rows(weights, scratchpad.value_panels[:, keys.start :], shape[1:], sums, store_ops, None)


def _compute_packed_tile(head: Head, rows: tuple[int, int], block: KeyRange, scratchpad: AttentionScratchpad) -> None:
    keys = _merge_ranges(scratchpad.live_queries[rows[0] :], rows[1] - rows[0], block)
    if keys.start < keys.end:
        block_keys = KeyRange(keys.start - block.start, keys.end - block.start)
        _multiply_keys(head, rows, block_keys, scratchpad)
        if scratchpad.is_int16:
            _update_softmax(head, rows, keys, scratchpad.int16.value_scales[-block.start :], scratchpad)
        else:
            _update_softmax(head, rows, keys, None, scratchpad)
        _multiply_values(head, rows, block_keys, scratchpad)


def _compute_unpacked_row(head: Head, row: int, block: KeyRange, scratchpad: AttentionScratchpad) -> None:
    keys = _intersect_ranges(scratchpad.live_queries[row].keys, block)
    if keys.start < keys.end:
        scores = scratchpad.scores[0][-keys.start :]
        compute_dot_products(scratchpad.queries[row], head.key, head.shape.key_channels, keys, scores)
        _update_softmax(head, (row, row + 1), keys, None, scratchpad)
        add_weighted_values(scores, head.value, head.shape.value_channels, keys, scratchpad.value_sums[row])


def _store_outputs(head: Head, query_count: int, scratchpad: AttentionScratchpad) -> None:
    channels = head.shape.value_channels
    for index in range(query_count):
        y = head.y[scratchpad.live_queries[index].position]
        total = reduce_sum(load(scratchpad.exponential_sums[index], 0))
        guard = head.params.row_guard
        if (guard == RowGuard.masked and total == 0) or (guard == RowGuard.nan and not total > 0):
            fill_elements(y, channels, 0.0)
            continue
        sums = scratchpad.value_sums[index]
        reciprocal = to_float32(1) / total
        for channel in range(0, channels, LANES):
            store(sums, channel, load(sums, channel) * reciprocal)
        copy_elements(sums, y, channels)


def compute_attention_block(
    head: Head, query_count: int, block_keys: int, packs_keys: bool, scratchpad: AttentionScratchpad
) -> None:
    """Compute the first `query_count` of `scratchpad.live_queries`."""
    _initialize_queries(head, query_count, scratchpad)
    if scratchpad.is_int16 and packs_keys:
        queries = MatrixRows(scratchpad.queries[0], scratchpad.query_offsets, query_count, 0)
        quantize_rows(queries, head.shape.key_channels, scratchpad.int16.queries)
    tile_count = ceil_div(query_count, _get_tile_rows(scratchpad.is_int16))
    for block_index in range(ceil_div(head.shape.key_count, block_keys)):
        limit = KeyRange(block_index * block_keys, (block_index + 1) * block_keys)
        block = _merge_ranges(scratchpad.live_queries, query_count, limit)
        if packs_keys:
            _pack_block(head, block, scratchpad)
            for tile in range(tile_count):
                rows = split_aligned_range(query_count, GEMM_ROW_MULTIPLE, tile_count, tile)
                _compute_packed_tile(head, rows, block, scratchpad)
        else:
            for row in range(query_count):
                _compute_unpacked_row(head, row, block, scratchpad)
    _store_outputs(head, query_count, scratchpad)
