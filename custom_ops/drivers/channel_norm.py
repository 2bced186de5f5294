"""Batch, instance and group norm.

With enough reduction groups, each task takes whole groups through all three steps of `primitives.channel_norm`.
Otherwise the tasks split the chunks, and each step is a parallel region of its own.
"""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import View, View3D
from custom_ops.dsl.parallel import Runtime, bind_temporary, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator, bind_nothing
from custom_ops.microkernels.reductions import ColumnSums
from custom_ops.primitives.channel_norm import (
    GroupMoments,
    NormInput,
    NormOutput,
    allocate_column_sums,
    allocate_moments,
    compute_chunk_moments,
    finalize_coefficients,
    write_chunk,
)
from custom_ops.primitives.coefficients import allocate_tables
from custom_ops.primitives.descriptors import ActivationParams, AffineParams
from custom_ops.primitives.epilogue import flush_nontemporal_stores, set_prefetch_distance
from ortnorm.planning.arithmetic import ceil_div, split_range
from ortnorm.planning.norm_partition import (
    NormPartition,
    choose_task_count,
    count_batched_groups,
    count_group_elements,
    count_shared_groups,
)


class GroupRange(NamedTuple):
    """Consecutive reduction groups."""

    partition: NormPartition
    first_group: int
    group_count: int


def get_all_groups(partition: NormPartition) -> GroupRange:
    return GroupRange(partition, 0, partition.group_count)


def bind_group_tables(groups: GroupRange, allocator: Allocator) -> View3D:
    return allocate_tables(groups.group_count, groups.partition.table_width, allocator)


def _bind_group_moments(groups: GroupRange, allocator: Allocator) -> View[GroupMoments]:
    return allocate_moments(groups.partition, groups.group_count, allocator)


def _count_tasks(groups: GroupRange, max_tasks_per_group: int) -> int:
    group_cost = count_group_elements(groups.partition) + TUNING.group_overhead_elements
    return choose_task_count(groups.group_count * max_tasks_per_group, groups.group_count * group_cost, TUNING)


def _count_chunk_tasks(groups: GroupRange) -> int:
    return _count_tasks(groups, groups.partition.chunk_count)


def _get_task_chunks(groups: GroupRange, task: int) -> tuple[int, int]:
    return split_range(groups.group_count * groups.partition.chunk_count, _count_chunk_tasks(groups), task)


class _MomentParams(NamedTuple):
    norm_input: NormInput
    groups: GroupRange
    moments: View[GroupMoments]


def _bind_moment_scratchpad(params: _MomentParams, allocator: Allocator) -> ColumnSums:
    return allocate_column_sums(params.groups.partition, allocator)


@parallel_kernel(_bind_moment_scratchpad)
def _reduce_chunks(params: _MomentParams, task: int, scratchpad: ColumnSums) -> None:
    start, end = _get_task_chunks(params.groups, task)
    for index in range(start, end):
        group, chunk = divmod(index, params.groups.partition.chunk_count)
        moments = params.moments[group]
        compute_chunk_moments(params.norm_input, params.groups.first_group + group, chunk, moments, scratchpad)


def compute_moments(runtime: Runtime, norm_input: NormInput, groups: GroupRange) -> View[GroupMoments]:
    moments = bind_temporary(runtime, _bind_group_moments, groups)
    _reduce_chunks(runtime, _MomentParams(norm_input, groups, moments), _count_chunk_tasks(groups))
    return moments


def compute_tables(
    runtime: Runtime, norm_input: NormInput, affine: AffineParams, activation: ActivationParams, groups: GroupRange
) -> View3D:
    """Return a coefficient table for each of `groups`."""
    tables = bind_temporary(runtime, bind_group_tables, groups)
    moments = compute_moments(runtime, norm_input, groups)
    if not runtime.has_failed():
        for index in range(groups.group_count):
            group = groups.first_group + index
            finalize_coefficients(norm_input, affine, activation, group, moments[index], tables[index])
    return tables


class _WriteParams(NamedTuple):
    groups: GroupRange
    output: NormOutput
    tables: View3D


@parallel_kernel(bind_nothing)
def _write_chunks(params: _WriteParams, task: int, _: int) -> None:
    partition = params.groups.partition
    start, end = _get_task_chunks(params.groups, task)
    for index in range(start, end):
        group, chunk = divmod(index, partition.chunk_count)
        write_chunk(partition, params.output, params.groups.first_group + group, chunk, params.tables[group])
    flush_nontemporal_stores(params.output.post_ops)


def apply_tables(runtime: Runtime, groups: GroupRange, output: NormOutput, tables: View3D) -> None:
    _write_chunks(runtime, _WriteParams(groups, output, tables), _count_chunk_tasks(groups))


class _WholeGroupParams(NamedTuple):
    norm_input: NormInput
    affine: AffineParams
    activation: ActivationParams
    output: NormOutput
    task_count: int


class _WholeGroupScratchpad(NamedTuple):
    moments: View[GroupMoments]
    tables: View3D
    column_sums: ColumnSums


def _bind_whole_group_scratchpad(params: _WholeGroupParams, allocator: Allocator) -> _WholeGroupScratchpad:
    partition = params.norm_input.partition
    group_count = count_batched_groups(partition, TUNING)
    return _WholeGroupScratchpad(
        moments=allocate_moments(partition, group_count, allocator),
        tables=allocate_tables(group_count, partition.table_width, allocator),
        column_sums=allocate_column_sums(partition, allocator),
    )


@parallel_kernel(_bind_whole_group_scratchpad)
def _normalize_whole_groups(params: _WholeGroupParams, task: int, scratchpad: _WholeGroupScratchpad) -> None:
    norm_input = params.norm_input
    partition = norm_input.partition
    moments, tables, column_sums = scratchpad
    output = params.output
    group_distance = partition.group_stride * partition.slice_size
    if group_distance <= TUNING.max_prefetch_elements and partition.slice_stride == 1:
        # Prefetch the next group while this one is written.
        output = output._replace(post_ops=set_prefetch_distance(output.post_ops, group_distance))
    group, end_group = split_range(partition.group_count, params.task_count, task)
    while group < end_group:
        count = min(count_batched_groups(partition, TUNING), end_group - group)
        for index in range(count):
            for chunk in range(partition.chunk_count):
                compute_chunk_moments(norm_input, group + index, chunk, moments[index], column_sums)
        for index in range(count):
            finalize_coefficients(
                norm_input, params.affine, params.activation, group + index, moments[index], tables[index]
            )
        for index in range(count):
            for chunk in range(partition.chunk_count):
                write_chunk(partition, output, group + index, chunk, tables[index])
        group += count
    flush_nontemporal_stores(output.post_ops)


def run_channel_norm(
    runtime: Runtime, norm_input: NormInput, affine: AffineParams, activation: ActivationParams, output: NormOutput
) -> None:
    partition = norm_input.partition
    shared_count = count_shared_groups(partition, runtime.thread_count, TUNING)
    if not shared_count:
        task_count = _count_tasks(get_all_groups(partition), 1)
        params = _WholeGroupParams(norm_input, affine, activation, output, task_count)
        _normalize_whole_groups(runtime, params, task_count)
        return
    for step in range(ceil_div(partition.group_count, shared_count)):
        first_group = step * shared_count
        groups = GroupRange(partition, first_group, min(shared_count, partition.group_count - first_group))
        apply_tables(runtime, groups, output, compute_tables(runtime, norm_input, affine, activation, groups))
