"""The driver of an inverted residual block."""

from typing import NamedTuple

from custom_ops.drivers.pointwise import create_pointwise_problem, run_pointwise_conv
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import Matrix, View3D, add_axis, get_stride
from custom_ops.dsl.parallel import Runtime, bind_temporary, parallel_kernel
from custom_ops.dsl.plan_cache import get_cached_plan
from custom_ops.dsl.scratchpad import Allocator, bind_nothing
from custom_ops.primitives.gate import Gate, apply_gate, compute_means, convert_logits
from custom_ops.primitives.inverted_residual import (
    BlockParams,
    BlockProblem,
    BlockScratchpad,
    bind_block_scratchpad,
    compute_block_task,
)
from ortnorm.planning.arithmetic import LANES, compute_padded_stride, count_elements, round_up, split_range
from ortnorm.planning.block_plan import BlockPlan, BlockShape, computes_hidden, count_hidden_pixels, plan_block
from ortnorm.planning.norm_partition import choose_task_count
from ortnorm.planning.row_partition import count_row_tasks, get_row_task


class _Temporaries(NamedTuple):
    hidden: Matrix
    segment_sums: View3D
    means: Matrix
    squeezed: Matrix
    factors: Matrix


class _ScalingParams(NamedTuple):
    gate: Gate
    source: Matrix
    target: Matrix
    pixel_count: int
    channels: int
    task_count: int


def _create_plan(key: tuple[BlockShape, int]) -> BlockPlan:
    return plan_block(key[0], key[1], TUNING)


def _bind_temporaries(params: tuple[BlockProblem, BlockPlan], allocator: Allocator) -> _Temporaries:
    problem, plan = params
    shape = problem.shape
    workload = plan.partition.workload
    channels = round_up(shape.hidden_channels, LANES)
    hidden_pixels = count_hidden_pixels(shape) if computes_hidden(shape) and shape.has_projection else 0
    sample_count = shape.batch_size if shape.has_gate else 0
    sum_rows = workload.row_count if shape.has_gate else 0
    return _Temporaries(
        hidden=allocator.allocate_matrix(hidden_pixels, compute_padded_stride(channels)),
        segment_sums=allocator.allocate_matrices(sum_rows, workload.segment_count * channels, channels),
        means=allocator.allocate_matrix(sample_count, channels),
        squeezed=allocator.allocate_matrix(sample_count, problem.squeeze.output_channels),
        factors=allocator.allocate_matrix(sample_count, channels),
    )


@parallel_kernel(bind_block_scratchpad)
def _compute_tasks(params: BlockParams, task: int, scratchpad: BlockScratchpad) -> None:
    compute_block_task(params, get_row_task(params.plan.partition, task), scratchpad)


@parallel_kernel(bind_nothing)
def _scale_pixels(params: _ScalingParams, task: int, _: int) -> None:
    start, end = split_range(params.pixel_count, params.task_count, task)
    apply_gate(params.gate, params.source[start:], (start, end), params.channels, params.target[start:])


def _compute_gate(runtime: Runtime, problem: BlockProblem, plan: BlockPlan, temporaries: _Temporaries) -> Gate:
    shape = problem.shape
    height = shape.window.output_shape[1]
    pixels_per_sample = count_elements(shape.window.output_shape)
    sum_count = height * plan.partition.workload.segment_count
    _, segment_sums, means, squeezed, factors = temporaries
    for sample in range(shape.batch_size):
        compute_means(segment_sums[sample * height], sum_count, pixels_per_sample, shape.hidden_channels, means[sample])
    run_pointwise_conv(runtime, create_pointwise_problem(problem.squeeze, means, squeezed, shape.batch_size))
    run_pointwise_conv(runtime, create_pointwise_problem(problem.excite, squeezed, factors, shape.batch_size))
    for sample in range(shape.batch_size):
        convert_logits(problem.gate, factors[sample], shape.hidden_channels)
    return Gate(factors, pixels_per_sample)


def run_inverted_residual(runtime: Runtime, problem: BlockProblem) -> None:
    """The output must not be empty."""
    shape = problem.shape
    plan = get_cached_plan(runtime.plan_cache, _create_plan, (shape, runtime.thread_count))
    if plan.is_fused:
        _compute_tasks(runtime, BlockParams(problem, plan, problem.y, problem.y), count_row_tasks(plan.partition))
        return

    temporaries = bind_temporary(runtime, _bind_temporaries, (problem, plan))
    y = problem.y[0]
    hidden = temporaries.hidden if shape.has_projection else y
    if not computes_hidden(shape):
        hidden = problem.x[0]
    hidden_rows = add_axis(hidden, shape.window.output_shape[2] * get_stride(hidden))
    params = BlockParams(problem, plan, hidden_rows, temporaries.segment_sums)
    _compute_tasks(runtime, params, count_row_tasks(plan.partition))
    if runtime.has_failed():
        return

    pixel_count = count_hidden_pixels(shape)
    layer = problem.projection._replace(chunk_channels=plan.projection_chunk_channels)
    projection = create_pointwise_problem(layer, hidden, y, pixel_count)
    gate = _compute_gate(runtime, problem, plan, temporaries) if shape.has_gate else projection.gate
    if shape.has_projection:
        run_pointwise_conv(runtime, projection._replace(gate=gate, residual=problem.residual[0]))
    elif shape.has_gate:
        task_count = choose_task_count(runtime.thread_count, pixel_count * shape.hidden_channels, TUNING)
        _scale_pixels(
            runtime, _ScalingParams(gate, hidden, y, pixel_count, shape.hidden_channels, task_count), task_count
        )
