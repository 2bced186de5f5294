"""Partitions a convolution among tasks: its grid into blocks, and its output channels into ranges of panels.

The partition does not change any result.
"""

import math
from typing import NamedTuple

from ortnorm.planning.arithmetic import Triple, ceil_div, count_elements, split_range, unravel_index

_WIDTH_CANDIDATES = 12
_HEIGHT_CANDIDATES = 4
# The costs of a shared input transform, relative to one task's transform of its whole block.
_SHARED_TRANSFORM_COST = 1.3  # It includes the halos between the threads.
_SHARED_READ_COST = 0.3  # To fetch the result from the other threads' caches.


class Workload(NamedTuple):
    batch_size: int
    grid: Triple
    """The number of tile groups along each axis."""
    panel_count: int
    max_block_size: int
    """The largest number of tile groups in one block."""


class TaskCosts(NamedTuple):
    """The unit is the time of the multiply-adds for one tile group."""

    fixed: float
    input_element: float
    """The cost of packing one tile group's worth of input. The halo is packed too."""
    halo: tuple[float, float, float]
    """The input that a block reads beyond its own along each axis, in tile groups."""
    input_row: float
    odd_panel: float
    """More for a panel that is multiplied alone, in panels."""
    straggler_delay: float
    """How long after the others the last of many threads ends, in tasks."""
    shared_transform: float
    """The fixed cost of transforming all blocks in a parallel region of its own. Infinite if that is not possible."""


class WorkPartition(NamedTuple):
    workload: Workload
    spatial_splits: Triple
    channel_splits: int
    shares_input_transform: bool
    """If not, each task transforms the input of its block, even where another task has the same block."""


class TaskRange(NamedTuple):
    sample: int
    start: Triple
    end: Triple
    first_panel: int
    end_panel: int


class _Candidate(NamedTuple):
    cost: float
    partition: WorkPartition


def get_max_block_shape(partition: WorkPartition) -> Triple:
    grid = partition.workload.grid
    splits = partition.spatial_splits
    return ceil_div(grid[0], splits[0]), ceil_div(grid[1], splits[1]), ceil_div(grid[2], splits[2])


def count_blocks(partition: WorkPartition) -> int:
    return partition.workload.batch_size * count_elements(partition.spatial_splits)


def count_tasks(partition: WorkPartition) -> int:
    return count_blocks(partition) * partition.channel_splits


def _evaluate_partition(partition: WorkPartition, costs: TaskCosts, thread_count: int) -> _Candidate:
    """Estimate the elapsed time, with a shared input transform if that is faster. A wave is one task on each thread."""
    workload = partition.workload
    depth, height, width = get_max_block_shape(partition)
    block_count = count_blocks(partition)
    wave_count = ceil_div(count_tasks(partition), thread_count)

    mean_size = count_elements(workload.grid) / count_elements(partition.spatial_splits)
    block_size = mean_size + (depth * height * width - mean_size) * (wave_count + 1) / (2 * wave_count)
    task_panels = ceil_div(workload.panel_count, partition.channel_splits)
    costed_panels = task_panels + task_panels % 2 * costs.odd_panel
    gemm_cost = (max(block_size, costs.fixed) + costs.fixed) * costed_panels / workload.panel_count

    row_cost = costs.input_element * (width + costs.halo[2]) + costs.input_row
    input_cost = (depth + costs.halo[0]) * (height + costs.halo[1]) * row_cost
    separate_cost = wave_count * input_cost
    shared_factor = block_count / thread_count * _SHARED_TRANSFORM_COST + wave_count * _SHARED_READ_COST
    shared_cost = input_cost * shared_factor + costs.shared_transform
    # With more blocks than threads, the shared buffers would be larger than the threads' own.
    is_shared = shared_cost < separate_cost and block_count <= thread_count

    cost = wave_count * gemm_cost + (shared_cost if is_shared else separate_cost)
    cost *= 1 + costs.straggler_delay * (thread_count - 1) / (thread_count * wave_count)
    return _Candidate(cost, partition._replace(shares_input_transform=is_shared))


def _fill_waves(min_splits: int, tasks_per_split: int, thread_count: int, extra_waves: int) -> int:
    """Return the largest split count that needs only `extra_waves` more waves than `min_splits` does."""
    wave_count = ceil_div(min_splits * tasks_per_split, thread_count) + extra_waves
    return wave_count * thread_count // tasks_per_split


def _get_width_splits(min_splits: int, attempt: int, tasks_per_split: int, thread_count: int) -> int:
    """Attempt 0 is `min_splits`, attempt 1 fills its waves, and later ones are near multiples of it."""
    if attempt == 1:
        return _fill_waves(min_splits, tasks_per_split, thread_count, 0)
    return min_splits * (1 + attempt // 2) + attempt % 2


def _create_initial_candidate(workload: Workload) -> _Candidate:
    return _Candidate(math.inf, WorkPartition(workload, workload.grid, 1, False))


def _search_plane_splits(
    workload: Workload, depth_splits: int, channel_splits: int, costs: TaskCosts, thread_count: int
) -> _Candidate:
    depth, height, width = workload.grid
    max_block_area = workload.max_block_size // ceil_div(depth, depth_splits)
    tasks_per_split = workload.batch_size * depth_splits * channel_splits
    min_width_splits = ceil_div(width, max_block_area)
    best = _create_initial_candidate(workload)
    for width_attempt in range(_WIDTH_CANDIDATES):
        width_splits = min(width, _get_width_splits(min_width_splits, width_attempt, tasks_per_split, thread_count))
        if width_attempt > 1 and width_splits * 2 > width:
            break  # Blocks this narrow never win, and the search time matters for a small layer.
        min_height_splits = ceil_div(height, max_block_area // ceil_div(width, width_splits))
        for height_attempt in range(min(_HEIGHT_CANDIDATES, height + 1 - min_height_splits)):
            increment, fills_waves = divmod(height_attempt, 2)
            height_splits = min_height_splits + increment
            if fills_waves:
                height_splits = _fill_waves(min_height_splits, tasks_per_split * width_splits, thread_count, increment)
            spatial_splits = depth_splits, min(height, height_splits), width_splits
            partition = WorkPartition(workload, spatial_splits, channel_splits, False)
            candidate = _evaluate_partition(partition, costs, thread_count)
            if candidate.cost < best.cost:
                best = candidate
    return best


def partition_work(workload: Workload, costs: TaskCosts, thread_count: int) -> WorkPartition:
    """Return the partition with the lowest estimated time. Block depths and channel splits are powers of two."""
    depth = workload.grid[0]
    max_channel_splits = max(min(workload.panel_count, 2 * thread_count - 2), 1)
    best = _create_initial_candidate(workload)
    block_depth = 1
    while block_depth < 2 * depth and min(block_depth, depth) <= workload.max_block_size:
        channel_splits = 1
        while channel_splits < 2 * max_channel_splits:
            candidate = _search_plane_splits(
                workload, ceil_div(depth, block_depth), min(channel_splits, max_channel_splits), costs, thread_count
            )
            if candidate.cost < best.cost:
                best = candidate
            channel_splits *= 2
        block_depth *= 2
    return best.partition


def get_task_range(partition: WorkPartition, task: int) -> TaskRange:
    """The range is in tile groups."""
    grid = partition.workload.grid
    splits = partition.spatial_splits
    block, channel_split = divmod(task, partition.channel_splits)
    sample, sample_block = divmod(block, count_elements(splits))
    z, y, x = unravel_index(sample_block, splits)
    front, back = split_range(grid[0], splits[0], z)
    top, bottom = split_range(grid[1], splits[1], y)
    left, right = split_range(grid[2], splits[2], x)
    first_panel, end_panel = split_range(partition.workload.panel_count, partition.channel_splits, channel_split)
    return TaskRange(sample, (front, top, left), (back, bottom, right), first_panel, end_panel)
