"""A Softmax along the middle axis of three. The lanes of a vector are positions along the other two."""

import math
from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, create_view3d
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, maximum, splat, store
from custom_ops.microkernels.activations import compute_exp
from custom_ops.primitives.transpose import transpose_tile
from ortnorm.planning.arithmetic import LANES, ceil_div, split_range
from ortnorm.planning.norm_partition import choose_task_count

_ELEMENT_COST = 4
"""The time for one element, relative to a norm's."""


class SoftmaxProblem(NamedTuple):
    x: FloatPointer
    y: FloatPointer
    outer_size: int
    axis_size: int
    inner_size: int


class _Params(NamedTuple):
    problem: SoftmaxProblem
    unit_count: int
    task_count: int


def _has_short_rows(problem: SoftmaxProblem) -> bool:
    return problem.inner_size < LANES


def _bind_transposed_block(params: _Params, allocator: Allocator) -> Matrix:
    problem = params.problem
    return allocator.allocate_matrix(problem.axis_size * problem.inner_size if _has_short_rows(problem) else 0, LANES)


def _compute_vector(source: Matrix, row_count: int, target: Matrix) -> None:
    """Compute the first LANES columns. `source` and `target` may be the same."""
    maxima = splat(-math.inf)
    for row in range(row_count):
        maxima = maximum(load(source[row], 0), maxima)
    total = splat(0)
    for row in range(row_count):
        exponential = compute_exp(load(source[row], 0) - maxima)
        total += exponential
        store(target[row], 0, exponential)
    reciprocal = 1 / total
    for row in range(row_count):
        store(target[row], 0, load(target[row], 0) * reciprocal)


def _compute_samples(problem: SoftmaxProblem, first_sample: int, block: Matrix) -> None:
    """Transpose up to LANES samples into the lanes."""
    sample_size = problem.axis_size * problem.inner_size
    sample_count = min(LANES, problem.outer_size - first_sample)
    for row in range(sample_size if sample_count < LANES else 0):
        store(block[row], 0, splat(0))
    transpose_tile(add_axis(problem.x, sample_size)[first_sample:], sample_count, sample_size, block)
    for position in range(problem.inner_size):
        rows = block[position :: problem.inner_size]
        _compute_vector(rows, problem.axis_size, rows)
    transpose_tile(block, sample_size, sample_count, add_axis(problem.y, sample_size)[first_sample:])


def _compute_columns(problem: SoftmaxProblem, unit: int) -> None:
    """The last unit of a sample has the remaining columns too. Its second vector overlaps its first."""
    inner_size = problem.inner_size
    sample, index = divmod(unit, inner_size // LANES)
    strides = problem.axis_size * inner_size, inner_size
    source = create_view3d(problem.x, strides)[sample]
    target = create_view3d(problem.y, strides)[sample]
    column = index * LANES
    _compute_vector(source[:, column:], problem.axis_size, target[:, column:])
    if column + LANES < inner_size < column + 2 * LANES:
        _compute_vector(source[:, inner_size - LANES :], problem.axis_size, target[:, inner_size - LANES :])


@parallel_kernel(_bind_transposed_block)
def _compute_units(params: _Params, task: int, block: Matrix) -> None:
    start, end = split_range(params.unit_count, params.task_count, task)
    for unit in range(start, end):
        if _has_short_rows(params.problem):
            _compute_samples(params.problem, unit * LANES, block)
        else:
            _compute_columns(params.problem, unit)


def run_softmax(runtime: Runtime, problem: SoftmaxProblem) -> None:
    _, _, outer_size, axis_size, inner_size = problem
    unit_count = ceil_div(outer_size, LANES) if _has_short_rows(problem) else outer_size * (inner_size // LANES)
    cost = _ELEMENT_COST * outer_size * axis_size * inner_size
    task_count = choose_task_count(min(unit_count, 4 * runtime.thread_count), cost, TUNING)
    _compute_units(runtime, _Params(problem, unit_count, task_count), task_count)
