"""The driver of a convolution that sums over input channels. Each task computes some panels of one block."""

from typing import NamedTuple

from custom_ops.drivers.conv.shared_input import Schedule, SharedInput, attach_shared_input, transform_shared_input
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.primitives.conv.block import create_block, get_output_range
from custom_ops.primitives.conv.block_gemm import compute_block, compute_packed_block
from custom_ops.primitives.conv.direct_fallback import bind_fallback_scratchpad, recompute_unsafe_tiles
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.scratchpad import ConvScratchpad, bind_conv_scratchpad
from ortnorm.planning.conv_plan import has_transform
from ortnorm.planning.geometry import count_panels
from ortnorm.planning.partition import TaskRange, count_tasks, get_max_block_shape, get_task_range


class _Params(NamedTuple):
    problem: ConvProblem
    schedule: Schedule
    shared_input: SharedInput


class _Scratchpads(NamedTuple):
    main: ConvScratchpad
    fallback: ConvScratchpad


def _bind_scratchpads(params: _Params, allocator: Allocator) -> _Scratchpads:
    plan, direct_plan, partition = params.schedule
    main = bind_conv_scratchpad(plan, get_max_block_shape(partition), allocator)
    return _Scratchpads(main, bind_fallback_scratchpad(plan, direct_plan, allocator) if has_transform(plan) else main)


def _compute_range(params: _Params, task: int, tile_groups: TaskRange, scratchpads: _Scratchpads) -> None:
    problem = params.problem
    plan, direct_plan, partition = params.schedule
    block = create_block(plan, get_output_range(plan, tile_groups, problem.output.shape))
    if partition.shares_input_transform:
        scratchpad = attach_shared_input(scratchpads.main, params.shared_input, task // partition.channel_splits, block)
        compute_packed_block(problem, block, scratchpad)
    else:
        compute_block(problem, block, scratchpads.main)
    if has_transform(plan):
        recompute_unsafe_tiles(problem, block, tile_groups, scratchpads.main, direct_plan, scratchpads.fallback)


@parallel_kernel(_bind_scratchpads)
def _compute_blocks(params: _Params, task: int, scratchpads: _Scratchpads) -> None:
    """A task runs its groups in turn on the same pixels. One group for each thread would cause false sharing."""
    descriptor = params.problem.descriptor
    tile_groups = get_task_range(params.schedule.partition, task)
    if descriptor.group_count == 1:
        _compute_range(params, task, tile_groups, scratchpads)
        return
    for group in range(tile_groups.first_panel, tile_groups.end_panel):
        sample_group = tile_groups.sample * descriptor.group_count + group
        group_range = tile_groups._replace(sample=sample_group, first_panel=0, end_panel=count_panels(descriptor))
        _compute_range(params, task, group_range, scratchpads)


def run_dense_conv(runtime: Runtime, problem: ConvProblem, schedule: Schedule) -> None:
    shared_input = transform_shared_input(runtime, problem, schedule)
    _compute_blocks(runtime, _Params(problem, schedule, shared_input), count_tasks(schedule.partition))
