"""Transforms the input of each block once, for all tasks that compute different panels of that block.

With many threads and a small image, a task that transformed its block itself would spend most of its time on that.
"""

from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Matrix, View3D, add_axis, create_view3d
from custom_ops.dsl.parallel import Runtime, bind_temporary, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, max_nonnegative, store
from custom_ops.microkernels.copy import copy_elements
from custom_ops.primitives.conv.block import (
    Block,
    compute_input_layout,
    compute_transformed_input_size,
    create_block,
    get_output_range,
)
from custom_ops.primitives.conv.input_packing import count_layers, transform_layers
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.scratchpad import ConvScratchpad, bind_conv_scratchpad
from ortnorm.planning.arithmetic import LANES, count_elements, round_up
from ortnorm.planning.conv_plan import ConvPlan, count_chunks
from ortnorm.planning.partition import WorkPartition, count_blocks, get_max_block_shape, get_task_range


class Schedule(NamedTuple):
    plan: ConvPlan
    direct_plan: ConvPlan
    """The plan of the direct fallback."""
    partition: WorkPartition


class SharedInput(NamedTuple):
    transformed: Matrix
    """The transformed input, indexed by block."""
    magnitudes: View3D
    """The pixels' magnitudes, indexed by block and chunk."""


class _Params(NamedTuple):
    problem: ConvProblem
    plan: ConvPlan
    partition: WorkPartition
    shared: SharedInput
    task_count: int


def _bind_shared_input(schedule: Schedule, allocator: Allocator) -> SharedInput:
    block_count = count_blocks(schedule.partition)
    layout = compute_input_layout(schedule.plan, get_max_block_shape(schedule.partition))
    pixel_count = round_up(count_elements(layout.shape), LANES)
    return SharedInput(
        transformed=allocator.allocate_matrix(block_count, compute_transformed_input_size(schedule.plan, layout)),
        magnitudes=allocator.allocate_matrices(block_count, count_chunks(schedule.plan) * pixel_count, pixel_count),
    )


def _bind_scratchpad(params: _Params, allocator: Allocator) -> ConvScratchpad:
    return bind_conv_scratchpad(params.plan, get_max_block_shape(params.partition), allocator)


@parallel_kernel(_bind_scratchpad)
def _transform_blocks(params: _Params, task: int, scratchpad: ConvScratchpad) -> None:
    """Each chunk of each block is cut into `task_count` parts, and every task takes as many consecutive parts."""
    problem, plan, partition, shared, task_count = params
    parts_per_task = count_blocks(partition) * count_chunks(plan)
    part = task * parts_per_task
    end_part = part + parts_per_task
    while part < end_part:
        block_chunk, first_part = divmod(part, task_count)
        block_index, chunk = divmod(block_chunk, count_chunks(plan))
        part_count = min(task_count - first_part, end_part - part)
        tile_groups = get_task_range(partition, block_index * partition.channel_splits)
        block = create_block(plan, get_output_range(plan, tile_groups, problem.output.shape))
        first_layer = first_part * count_layers(block) // task_count
        end_layer = (first_part + part_count) * count_layers(block) // task_count
        if first_layer < end_layer:
            block_scratchpad = scratchpad._replace(transformed_input=shared.transformed[block_index])
            start, end = transform_layers(problem, block, block_scratchpad, chunk, (first_layer, end_layer), False)
            copy_elements(scratchpad.magnitudes[start:], shared.magnitudes[block_index][chunk][start:], end - start)
        part += part_count


def transform_shared_input(runtime: Runtime, problem: ConvProblem, schedule: Schedule) -> SharedInput:
    """Return null views unless the partition shares the input transform."""
    if not schedule.partition.shares_input_transform:
        return SharedInput(add_axis(FloatPointer(0), 0), create_view3d(FloatPointer(0), (0, 0)))
    shared = bind_temporary(runtime, _bind_shared_input, schedule)
    params = _Params(problem, schedule.plan, schedule.partition, shared, runtime.thread_count)
    _transform_blocks(runtime, params, runtime.thread_count)
    return shared


def attach_shared_input(
    scratchpad: ConvScratchpad, shared: SharedInput, block_index: int, block: Block
) -> ConvScratchpad:
    """Return the scratchpad as it would be after `pack_block_input`."""
    magnitudes = shared.magnitudes[block_index]
    for pixel in range(0, count_elements(block.layout.shape), LANES):
        maximum = load(magnitudes[0], pixel)
        for chunk in range(1, count_chunks(block.plan)):
            maximum = max_nonnegative(maximum, load(magnitudes[chunk], pixel))
        store(scratchpad.magnitudes, pixel, maximum)
    return scratchpad._replace(transformed_input=shared.transformed[block_index])
