"""A rotary position embedding. A task has a range of rows, each one head of one token."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, View4D
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import bind_nothing
from custom_ops.dsl.vector import Vec, load, store
from custom_ops.microkernels.copy import store_partial_vector
from ortnorm.planning.arithmetic import LANES, Triple, count_elements, split_range, unravel_index
from ortnorm.planning.norm_partition import choose_task_count


class RotaryProblem(NamedTuple):
    """The views are indexed by sample, head and position, whose sizes are `row_shape`."""

    x: View4D
    cosine: View4D
    sine: View4D
    y: FloatPointer
    row_shape: Triple
    channels: int


def _count_tasks(problem: RotaryProblem) -> int:
    row_count = count_elements(problem.row_shape)
    return choose_task_count(row_count, row_count * problem.channels, TUNING)


@parallel_kernel(bind_nothing)
def _rotate_rows(problem: RotaryProblem, task: int, _: int) -> None:
    half = problem.channels // 2
    start, end = split_range(count_elements(problem.row_shape), _count_tasks(problem), task)
    for row in range(start, end):
        sample, head, position = unravel_index(row, problem.row_shape)
        x = problem.x[sample][head][position]
        cosine = problem.cosine[sample][head][position]
        sine = problem.sine[sample][head][position]
        y = problem.y[row * problem.channels :]
        for low in range(0, half, LANES):
            high = low + half
            lane_count = min(half - low, LANES)
            first = load(x, low, lane_count)
            second = load(x, high, lane_count)
            _store_lanes(
                y[low:], first * load(cosine, low, lane_count) - second * load(sine, low, lane_count), lane_count
            )
            _store_lanes(
                y[high:], second * load(cosine, high, lane_count) + first * load(sine, high, lane_count), lane_count
            )


@always_inline
def _store_lanes(target: FloatPointer, value: Vec, lane_count: int) -> None:
    if lane_count == LANES:
        store(target, 0, value)
    else:
        store_partial_vector(target, value, lane_count)


def run_rotary(runtime: Runtime, problem: RotaryProblem) -> None:
    _rotate_rows(runtime, problem, _count_tasks(problem))
