"""Cuts attention into *units*, each a block of one head's queries. The plan does not change any result."""

from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, align_down, ceil_div, round_up
from ortnorm.planning.row_partition import GEMM_ROW_MULTIPLE
from ortnorm.planning.tuning import Tuning

_MIN_BLOCK_QUERIES = 48
_MAX_BLOCK_QUERIES = 768
_MIN_BLOCK_KEYS = 64
MAX_BLOCK_KEYS = 256
_UNITS_PER_THREAD = 4
_MAX_TASKS_PER_THREAD = 16
_SOFTMAX_COST = 24
"""For each vector of scores, in vector multiply-adds."""


class AttentionShape(NamedTuple):
    batch_size: int
    head_count: int
    query_count: int
    key_count: int
    key_channels: int
    value_channels: int


class AttentionPlan(NamedTuple):
    block_queries: int
    query_block_count: int
    block_keys: int
    """It determines the order of the sums, so it depends on the shape alone."""
    unit_count: int
    task_count: int


def plan_attention(shape: AttentionShape, thread_count: int, tuning: Tuning) -> AttentionPlan:
    channels = max(shape.key_channels, shape.value_channels)
    head_count = shape.batch_size * shape.head_count
    max_queries = min(max(tuning.attention_query_elements // channels, _MIN_BLOCK_QUERIES), _MAX_BLOCK_QUERIES)
    block_count = ceil_div(shape.query_count, max_queries)
    if thread_count > 1:
        balanced_count = ceil_div(_UNITS_PER_THREAD * thread_count, head_count)
        block_count = max(block_count, min(balanced_count, shape.query_count // _MIN_BLOCK_QUERIES))
    block_queries = round_up(ceil_div(shape.query_count, block_count), GEMM_ROW_MULTIPLE)
    block_count = ceil_div(shape.query_count, block_queries)
    block_keys = min(max(tuning.attention_key_elements // channels, _MIN_BLOCK_KEYS), MAX_BLOCK_KEYS)
    block_keys = min(align_down(block_keys, LANES), round_up(shape.key_count, LANES))

    # Reading the keys and values takes as long as several queries do.
    row_cost = ceil_div(shape.key_count, LANES) * (shape.key_channels + shape.value_channels + _SOFTMAX_COST)
    cost = float(head_count) * (shape.query_count + tuning.min_costed_rows) * row_cost
    unit_count = head_count * block_count
    max_task_count = min(unit_count, _MAX_TASKS_PER_THREAD * thread_count) if thread_count > 1 else 1
    task_count = int(min(max(cost / tuning.min_attention_task_cost, 1.0), max_task_count))
    return AttentionPlan(block_queries, block_count, block_keys, unit_count, task_count)
