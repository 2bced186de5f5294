"""The driver of attention. A task has a range of units, whose heads vary fastest so that they share the mask's scan."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Pointer, View4D, get_address, get_stride
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.attention import KeyRange, find_key_range
from custom_ops.microkernels.copy import fill_elements
from custom_ops.primitives.attention import (
    AttentionScratchpad,
    Head,
    LiveQuery,
    SoftmaxParams,
    bind_attention_scratchpad,
    compute_attention_block,
    get_addends,
)
from ortnorm.planning.arithmetic import split_range
from ortnorm.planning.attention_plan import AttentionPlan, AttentionShape, plan_attention


class AttentionProblem(NamedTuple):
    """The views are indexed by sample, head and position. A broadcast axis has a stride of 0."""

    shape: AttentionShape
    params: SoftmaxParams
    query: View4D
    key: View4D
    value: View4D
    bias: View4D
    mask: View4D
    y: View4D
    is_int16: bool
    head_repeats: int
    tiles_heads: bool
    live_rows: FloatPointer
    """One value for each query of each sample, or null if all are live."""


class _Params(NamedTuple):
    problem: AttentionProblem
    plan: AttentionPlan


def _bind_scratchpad(params: _Params, allocator: Allocator) -> AttentionScratchpad:
    return bind_attention_scratchpad(params.problem.shape, params.plan, params.problem.is_int16, allocator)


def _select_head(problem: AttentionProblem, sample: int, head: int) -> Head:
    repeats = problem.head_repeats
    key_head = head % (problem.shape.head_count // repeats) if problem.tiles_heads else head // repeats
    return Head(
        shape=problem.shape,
        params=problem.params,
        query=problem.query[sample][head],
        key=problem.key[sample][key_head],
        value=problem.value[sample][key_head],
        bias=problem.bias[sample][head],
        mask=problem.mask[sample][head],
        y=problem.y[sample][head],
    )


def _is_live(problem: AttentionProblem, sample: int, position: int) -> bool:
    return get_address(problem.live_rows) == 0 or problem.live_rows[sample * problem.shape.query_count + position] != 0


def _has_many_queries(problem: AttentionProblem, sample: int) -> bool:
    live_count = 0
    for position in range(problem.shape.query_count):
        live_count += _is_live(problem, sample, position)
        if live_count > TUNING.max_unpacked_queries:
            return True
    return False


def _list_live_queries(
    problem: AttentionProblem, sample: int, head: Head, positions: tuple[int, int], queries: Pointer[LiveQuery]
) -> int:
    """Fill `queries`, and return their number."""
    key_count = problem.shape.key_count
    has_equal_rows = not get_stride(head.bias) and not get_stride(head.mask) and head.params.causal_offset >= key_count
    query_count = 0
    keys = KeyRange(0, 0)
    for position in range(positions[0], positions[1]):
        if _is_live(problem, sample, position):
            if not (query_count and has_equal_rows):
                visible_count = min(max(position + head.params.causal_offset + 1, 0), key_count)
                keys = find_key_range(get_addends(head, position), visible_count, head.params.mask_margin)
            queries[query_count] = LiveQuery(position, keys)
            query_count += 1
    return query_count


@parallel_kernel(_bind_scratchpad)
def _compute_units(params: _Params, task: int, scratchpad: AttentionScratchpad) -> None:
    problem, plan = params
    shape = problem.shape
    first_unit, end_unit = split_range(plan.unit_count, plan.task_count, task)
    has_head_masks = get_stride(problem.bias[0]) != 0 or get_stride(problem.mask[0]) != 0
    query_count = 0
    for unit in range(first_unit, end_unit):
        block, head_index = divmod(unit, shape.head_count)
        sample, query_block = divmod(block, plan.query_block_count)
        head = _select_head(problem, sample, head_index)
        start = query_block * plan.block_queries
        end = min(start + plan.block_queries, shape.query_count)
        if unit == first_unit or head_index == 0 or has_head_masks:
            query_count = _list_live_queries(problem, sample, head, (start, end), scratchpad.live_queries)
        if query_count:
            compute_attention_block(head, query_count, plan.block_keys, _has_many_queries(problem, sample), scratchpad)
        for position in range(start, end if query_count < end - start else start):
            if not _is_live(problem, sample, position):
                fill_elements(head.y[position], shape.value_channels, 0.0)


def run_attention(runtime: Runtime, problem: AttentionProblem) -> None:
    """No dim of the problem may be 0, except `key_channels`."""
    plan = plan_attention(problem.shape, runtime.thread_count, TUNING)
    _compute_units(runtime, _Params(problem, plan), plan.task_count)
