"""The driver of a linear layer. A task has some of the live rows, and some panels of the projections side by side."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import WORD_BYTES, FloatPointer, Pointer, WordPointer, get_address
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import fill_elements
from custom_ops.primitives.linear import (
    LinearLayer,
    LinearScratchpad,
    Projection,
    RowList,
    bind_linear_scratchpad,
    compute_linear_tile,
    normalize_output,
    prepare_input,
)
from ortnorm.planning.arithmetic import LANES, align_up, split_range
from ortnorm.planning.norm_partition import choose_task_count
from ortnorm.planning.row_partition import RowPartition, count_row_parts, count_row_tasks, get_row_part, get_row_task
from ortnorm.planning.unpacked_plan import partition_pointwise


class LinearProblem(NamedTuple):
    layer: LinearLayer
    projections: Pointer[Projection]
    projection_count: int
    row_count: int
    live_rows: FloatPointer
    """One value for each row, or null if all are live."""


class _Params(NamedTuple):
    problem: LinearProblem
    rows: RowList
    partition: RowPartition


def _bind_scratchpad(params: _Params, allocator: Allocator) -> LinearScratchpad:
    tile_shape = min(params.rows.row_count, TUNING.linear_tile_rows), params.partition.workload.channels
    return bind_linear_scratchpad(params.problem.layer, tile_shape, allocator)


def _select_rows(rows: RowList, start: int, end: int) -> RowList:
    return RowList(rows.indices[start:], end - start, rows.has_gaps)


def _clear_dead_rows(params: _Params, projection: Projection, part: tuple[int, int], columns: tuple[int, int]) -> None:
    """Clear those before each live row of `part`, and after the last of all."""
    start, end = part
    indices = params.rows.indices
    first_row = indices[start - 1] + 1 if start else 0
    end_row = indices[end - 1] if end < params.rows.row_count else params.problem.row_count
    for row in range(first_row, end_row):
        if params.problem.live_rows[row] == 0:
            fill_elements(projection.y[row][columns[0] :], columns[1] - columns[0], 0.0)


def _compute_rows(
    params: _Params, part: tuple[int, int], columns: tuple[int, int], scratchpad: LinearScratchpad
) -> None:
    problem = params.problem
    rows = _select_rows(params.rows, part[0], part[1])
    x = prepare_input(problem.layer, rows, scratchpad)
    first_column, end_column = columns
    for index in range(problem.projection_count):
        projection = problem.projections[index]
        own_columns = max(first_column, 0), min(end_column, projection.column_count)
        if own_columns[0] < own_columns[1]:
            compute_linear_tile(problem.layer, projection, x, rows, own_columns, scratchpad)
            if rows.has_gaps:
                _clear_dead_rows(params, projection, part, own_columns)
        first_column -= align_up(projection.column_count, LANES)
        end_column -= align_up(projection.column_count, LANES)
    if problem.layer.output_norm.is_present and params.partition.channel_splits == 1:
        normalize_output(problem.layer, problem.projections[0], rows, scratchpad)


@parallel_kernel(_bind_scratchpad)
def _compute_tiles(params: _Params, task_index: int, scratchpad: LinearScratchpad) -> None:
    task = get_row_task(params.partition, task_index)
    for part in range(count_row_parts(task, params.rows.row_count, TUNING.linear_tile_rows)):
        rows = get_row_part(task, params.rows.row_count, TUNING.linear_tile_rows, part)
        _compute_rows(params, rows, (task.first_channel, task.end_channel), scratchpad)


def _count_norm_tasks(params: _Params) -> int:
    row_count = params.rows.row_count
    return choose_task_count(row_count, row_count * params.partition.workload.channels, TUNING)


@parallel_kernel(_bind_scratchpad)
def _normalize_outputs(params: _Params, task: int, scratchpad: LinearScratchpad) -> None:
    start, end = split_range(params.rows.row_count, _count_norm_tasks(params), task)
    rows = _select_rows(params.rows, start, end)
    normalize_output(params.problem.layer, params.problem.projections[0], rows, scratchpad)


def _list_live_rows(runtime: Runtime, problem: LinearProblem) -> RowList:
    indices = WordPointer(runtime.allocate_temporary(WORD_BYTES * problem.row_count))
    live_count = 0
    for row in range(0 if runtime.has_failed() else problem.row_count):
        indices[live_count] = row
        live_count += get_address(problem.live_rows) == 0 or problem.live_rows[row] != 0
    return RowList(indices, live_count, live_count < problem.row_count)


def run_linear(runtime: Runtime, problem: LinearProblem) -> None:
    rows = _list_live_rows(runtime, problem)
    column_count = 0
    for index in range(problem.projection_count):
        projection = problem.projections[index]
        column_count += align_up(projection.column_count, LANES)
        if not rows.row_count:
            fill_elements(projection.y[0], problem.row_count * projection.column_count, 0.0)
    if not rows.row_count:
        return
    layer = problem.layer
    partition = partition_pointwise(rows.row_count, layer.input_channels, column_count, runtime.thread_count, TUNING)
    params = _Params(problem, rows, partition)
    _compute_tiles(runtime, params, count_row_tasks(partition))
    if layer.output_norm.is_present and partition.channel_splits > 1:
        _normalize_outputs(runtime, params, _count_norm_tasks(params))
