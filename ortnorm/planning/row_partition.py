"""Partitions a layer that reads its input in place. A task has a range of rows, a segment of them, and some panels.

The partition does not change any result.
"""

import math
from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, ceil_div, round_up, split_range
from ortnorm.planning.tuning import Tuning

GEMM_ROW_MULTIPLE = 6
"""A multiple of the GEMM's MR on every instruction set."""
MAX_GEMM_ROWS = 24 * GEMM_ROW_MULTIPLE
"""The rows of one GEMM tile."""
_WAVE_FACTORS = (1, 2, 4, 8)


class RowWorkload(NamedTuple):
    row_count: int
    max_task_rows: int
    width: int
    segment_count: int
    """The width is cut into this many segments."""
    channels: int
    can_split_channels: bool


class RowCosts(NamedTuple):
    """The costs within one task, in vector multiply-adds."""

    row_panel: float
    """For each panel of each row."""
    panel: float
    """For each panel, such as fetching its weights and computing its halo."""
    row: float
    """For each row, such as fetching an input that all panels read."""


class RowPartition(NamedTuple):
    workload: RowWorkload
    row_splits: int
    channel_splits: int
    cost: float
    """The estimated elapsed time."""


class RowTask(NamedTuple):
    first_row: int
    end_row: int
    segment: int
    first_pixel: int
    end_pixel: int
    first_channel: int
    end_channel: int


def split_aligned_range(length: int, multiple: int, part_count: int, part: int) -> tuple[int, int]:
    """Like `split_range`, but every part starts at a multiple of `multiple`."""
    start, end = split_range(ceil_div(length, multiple), part_count, part)
    return start * multiple, min(end * multiple, length)


def choose_chunk_channels(channels: int, max_channels: int) -> int:
    """Return the size of nearly equal chunks of whole panels, of which none is much larger than `max_channels`."""
    return round_up(ceil_div(channels, max(ceil_div(channels, max_channels), 1)), LANES)


def count_row_tasks(partition: RowPartition) -> int:
    return partition.row_splits * partition.workload.segment_count * partition.channel_splits


def get_row_task(partition: RowPartition, task: int) -> RowTask:
    workload = partition.workload
    block, channel_split = divmod(task, partition.channel_splits)
    row_split, segment = divmod(block, workload.segment_count)
    first_row, end_row = split_range(workload.row_count, partition.row_splits, row_split)
    first_pixel, end_pixel = split_range(workload.width, workload.segment_count, segment)
    first_channel, end_channel = split_aligned_range(workload.channels, LANES, partition.channel_splits, channel_split)
    return RowTask(first_row, end_row, segment, first_pixel, end_pixel, first_channel, end_channel)


def _count_gemm_rows(task: RowTask, total_rows: int) -> int:
    return min(task.end_row * GEMM_ROW_MULTIPLE, total_rows) - task.first_row * GEMM_ROW_MULTIPLE


def count_row_parts(task: RowTask, total_rows: int, max_rows: int) -> int:
    """For a task whose rows are GEMM_ROW_MULTIPLE rows of a matrix each, count the parts of at most `max_rows`."""
    return ceil_div(_count_gemm_rows(task, total_rows), max_rows)


def get_row_part(task: RowTask, total_rows: int, max_rows: int, part: int) -> tuple[int, int]:
    """Return the range of one of those parts, in rows of the matrix."""
    part_count = count_row_parts(task, total_rows, max_rows)
    start, end = split_aligned_range(_count_gemm_rows(task, total_rows), GEMM_ROW_MULTIPLE, part_count, part)
    return task.first_row * GEMM_ROW_MULTIPLE + start, task.first_row * GEMM_ROW_MULTIPLE + end


def _estimate_elapsed_time(partition: RowPartition, costs: RowCosts, thread_count: int, tuning: Tuning) -> float:
    workload = partition.workload
    task_count = count_row_tasks(partition)
    wave_count = ceil_div(task_count, thread_count)
    mean_rows = workload.row_count / partition.row_splits
    row_count = mean_rows + (math.ceil(mean_rows) - mean_rows) / wave_count
    panel_count = ceil_div(ceil_div(workload.channels, LANES), partition.channel_splits)
    task_cost = row_count * (panel_count * costs.row_panel + costs.row) + panel_count * costs.panel + tuning.task_cost
    if task_count == 1:
        return task_cost
    straggler_delay = tuning.straggler_delay * (thread_count - 1) / thread_count
    return task_cost * (wave_count + straggler_delay) + tuning.thread_wakeup_cost


def partition_rows(workload: RowWorkload, costs: RowCosts, thread_count: int, tuning: Tuning) -> RowPartition:
    """Return the partition with the lowest estimated time. A wave is one task on each thread."""
    min_row_splits = ceil_div(workload.row_count, workload.max_task_rows)
    best = RowPartition(workload, min_row_splits, 1, 0.0)
    best = best._replace(cost=_estimate_elapsed_time(best, costs, thread_count, tuning))
    if thread_count == 1 or best.cost < tuning.thread_wakeup_cost:
        return best
    panel_count = ceil_div(workload.channels, LANES)
    max_channel_splits = min(panel_count, 4 * thread_count) if workload.can_split_channels else 1
    for channel_splits in range(1, max_channel_splits + 1):
        if thread_count % channel_splits and channel_splits % thread_count and channel_splits < max_channel_splits:
            continue
        tasks_per_split = channel_splits * workload.segment_count
        min_wave_count = ceil_div(min_row_splits * tasks_per_split, thread_count)
        for factor in _WAVE_FACTORS:
            row_splits = min(min_wave_count * factor * thread_count // tasks_per_split, workload.row_count)
            candidate = RowPartition(workload, row_splits, channel_splits, 0.0)
            cost = _estimate_elapsed_time(candidate, costs, thread_count, tuning)
            if cost < best.cost:
                best = candidate._replace(cost=cost)
    return best
