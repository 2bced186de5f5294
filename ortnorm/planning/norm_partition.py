"""Partitions the input of a norm.

For batch, instance and group norm, the input consists of independent *reduction groups*. A reduction group consists of
contiguous *slices*, and is processed in *chunks*.

| Layout, statistics       | Reduction group                 | Slice                   |
|--------------------------|---------------------------------|-------------------------|
| channels first, instance | one channel group of one sample | one channel's plane     |
| channels first, batch    | one channel                     | its plane in one sample |
| channels first, stored   | one sample                      | one channel's plane     |
| channels last, instance  | one sample                      | that sample             |
| channels last, otherwise | the whole batch                 | one sample              |

The chunks depend on the shape alone, so results are the same at any thread count.
"""

import math
from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, ceil_div, round_up, split_range
from ortnorm.planning.tuning import Tuning


class NormShape(NamedTuple):
    batch_size: int
    channels: int
    spatial_size: int
    channels_last: bool


class NormPartition(NamedTuple):
    shape: NormShape
    group_size: int
    """The number of channels that share statistics within a sample, or 0 if the statistics span the batch."""
    group_count: int
    """The number of reduction groups."""
    slice_count: int
    """The number of slices in each reduction group."""
    group_stride: int
    slice_stride: int
    """Both strides are in slices."""
    slice_size: int
    chunk_count: int
    """The number of chunks in each reduction group."""
    chunks_per_slice: int
    """If it is 1, a chunk is one or more whole slices."""
    table_channels: int
    """The number of channels in a reduction group's coefficient table."""
    table_width: int
    """The length of that table's rows."""
    moment_count: int
    """The number of means that a chunk yields."""


class Chunk(NamedTuple):
    first_slice: int
    slice_count: int
    start: int
    end: int


def simplify_shape(shape: NormShape) -> NormShape:
    """Where both layouts are the same in memory, choose the one with the longer contiguous rows."""
    channels_last = shape.spatial_size == 1 or (shape.channels_last and shape.channels > 1)
    return shape._replace(channels_last=channels_last)


def compute_period(channels: int, tuning: Tuning) -> int:
    """Return the length to which channels-last coefficients are repeated, so that rows are long and whole vectors."""
    alignment = 2 * LANES if channels % 2 == 0 else LANES
    if channels > tuning.max_vector_period_channels:
        alignment = 4
    return round_up(tuning.min_period, channels * alignment // math.gcd(channels, alignment))


def compute_sample_period(shape: NormShape, tuning: Tuning) -> int:
    """Like `compute_period`, for a table that serves only one sample."""
    return min(compute_period(shape.channels, tuning), shape.channels * max(shape.spatial_size, 1))


def _count_chunks(group_elements: int, min_chunk_elements: int, tuning: Tuning) -> int:
    large_chunk_count = group_elements // (tuning.large_chunk_tasks * tuning.min_task_elements)
    max_count = min(max(tuning.base_chunk_count, large_chunk_count), tuning.max_chunk_count)
    count = max(1, min(group_elements // min_chunk_elements, max_count))
    return count - count % 2 if count > 2 else count


def partition_norm(shape: NormShape, computes_statistics: bool, group_size: int, tuning: Tuning) -> NormPartition:
    batch_size, channels, spatial_size, channels_last = shape
    group_stride = slice_stride = 1
    if channels_last:
        group_count = batch_size if group_size else 1
        slice_count = 1 if group_size else batch_size
        table_channels = channels
    elif computes_statistics and not group_size:
        group_count = slice_stride = channels
        slice_count = batch_size
        table_channels = 1
    else:
        slice_count = table_channels = group_stride = group_size or channels
        group_count = batch_size * channels // slice_count

    slice_size = spatial_size * channels if channels_last else spatial_size
    min_chunk_elements = tuning.min_task_elements
    if channels_last and computes_statistics:
        min_chunk_elements = max(min_chunk_elements, tuning.min_chunk_pixels * channels)
    chunk_count = _count_chunks(slice_count * slice_size, min_chunk_elements, tuning)
    chunks_per_slice = min(ceil_div(chunk_count, slice_count), spatial_size)
    table_width = compute_period(channels, tuning) if channels_last or not computes_statistics else table_channels
    if channels_last and group_size:
        table_width = compute_sample_period(shape, tuning)
    return NormPartition(
        shape=shape,
        group_size=group_size,
        group_count=group_count,
        slice_count=slice_count,
        group_stride=group_stride,
        slice_stride=slice_stride,
        slice_size=slice_size,
        chunk_count=slice_count * chunks_per_slice if chunks_per_slice > 1 else min(chunk_count, slice_count),
        chunks_per_slice=chunks_per_slice,
        table_channels=table_channels,
        table_width=table_width,
        moment_count=channels if channels_last else 1,
    )


def count_group_elements(partition: NormPartition) -> int:
    return partition.slice_count * partition.slice_size


def get_chunk(partition: NormPartition, index: int, slice_length: int) -> Chunk:
    """The chunk's `start` and `end` have the same unit as `slice_length`, such as pixels or rows."""
    if partition.chunk_count == 1:
        return Chunk(0, partition.slice_count, 0, slice_length)
    if partition.chunks_per_slice == 1:
        first_slice, end_slice = split_range(partition.slice_count, partition.chunk_count, index)
        return Chunk(first_slice, end_slice - first_slice, 0, slice_length)
    slice_index, part = divmod(index, partition.chunks_per_slice)
    alignment = LANES if slice_length >= LANES * LANES * partition.chunks_per_slice else 1
    start, end = split_range(ceil_div(slice_length, alignment), partition.chunks_per_slice, part)
    return Chunk(slice_index, 1, start * alignment, min(end * alignment, slice_length))


def choose_task_count(max_task_count: int, element_count: int, tuning: Tuning) -> int:
    return max(1, min(max_task_count, element_count // tuning.min_task_elements))


def count_shared_groups(partition: NormPartition, thread_count: int, tuning: Tuning) -> int:
    """Return how many reduction groups all threads should process together; 0 if each should take whole groups."""
    group_elements = count_group_elements(partition)
    is_balanced = partition.group_count >= 4 * thread_count or partition.group_count % thread_count == 0
    if partition.chunk_count == 1 or (is_balanced and group_elements <= tuning.cache_elements):
        return 0
    return max(1, min(partition.group_count, tuning.cache_elements // group_elements))


def count_batched_groups(partition: NormPartition, tuning: Tuning) -> int:
    """Return how many reduction groups one thread should process together. A tiny one alone is bound by latency."""
    return tuning.tiny_group_batch_size if count_group_elements(partition) <= tuning.group_overhead_elements else 1


def choose_layer_block_size(shape: NormShape, tuning: Tuning) -> int:
    """Return the number of positions that a layer norm processes at a time."""
    if shape.channels_last:
        block_size = max(1, tuning.row_block_elements // shape.channels)
    else:
        block_size = max(tuning.column_block_elements // shape.channels, tuning.min_block_columns)
        block_count = ceil_div(shape.spatial_size, min(block_size, tuning.max_block_positions))
        if shape.batch_size % 2:  # An even number of blocks balances two threads.
            block_count = round_up(block_count, 2)
        block_size = round_up(ceil_div(shape.spatial_size, block_count), LANES)
    return min(block_size, shape.spatial_size, tuning.max_block_positions)
