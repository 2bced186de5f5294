"""The driver of a 1x1 convolution. Each task computes some channels of some pixels."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, get_address
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.primitives.gate import Gate, apply_gate
from custom_ops.primitives.layer_epilogue import OutputTile
from custom_ops.primitives.pointwise import PointwiseLayer, compute_pointwise_tile
from ortnorm.planning.arithmetic import ceil_div, compute_padded_stride
from ortnorm.planning.row_partition import (
    MAX_GEMM_ROWS,
    RowPartition,
    count_row_parts,
    count_row_tasks,
    get_row_part,
    get_row_task,
)
from ortnorm.planning.unpacked_plan import partition_pointwise


class PointwiseProblem(NamedTuple):
    """y = epilogue((x [* gate]) @ weights). The rows of the matrices are pixels."""

    layer: PointwiseLayer
    x: Matrix
    gate: Gate
    y: Matrix
    residual: Matrix
    pixel_count: int


class _Params(NamedTuple):
    problem: PointwiseProblem
    partition: RowPartition


def create_pointwise_problem(layer: PointwiseLayer, x: Matrix, y: Matrix, pixel_count: int) -> PointwiseProblem:
    """Return a problem with no gate and no residual."""
    return PointwiseProblem(layer, x, Gate(add_axis(FloatPointer(0), 0), 1), y, y, pixel_count)


def _has_gate(problem: PointwiseProblem) -> bool:
    return get_address(problem.gate.factors[0]) != 0


def _bind_gated_input(params: _Params, allocator: Allocator) -> Matrix:
    layer = params.problem.layer
    row_count = min(MAX_GEMM_ROWS, params.problem.pixel_count) if _has_gate(params.problem) else 0
    return allocator.allocate_matrix(row_count, compute_padded_stride(layer.chunk_channels))


def _select_tile(problem: PointwiseProblem, start: int, end: int, channel_range: tuple[int, int]) -> OutputTile:
    first_channel, end_channel = channel_range
    y = problem.y[start:, first_channel:]
    return OutputTile(
        y, problem.residual[start:, first_channel:], end - start, first_channel, end_channel - first_channel
    )


def _compute_gated_tile(problem: PointwiseProblem, first_pixel: int, tile: OutputTile, gated_input: Matrix) -> None:
    layer = problem.layer
    for chunk in range(ceil_div(layer.input_channels, layer.chunk_channels)):
        start = chunk * layer.chunk_channels
        end = min(start + layer.chunk_channels, layer.input_channels)
        gate = problem.gate._replace(factors=problem.gate.factors[:, start:])
        pixel_range = first_pixel, first_pixel + tile.row_count
        apply_gate(gate, problem.x[first_pixel:, start:], pixel_range, end - start, gated_input)
        compute_pointwise_tile(layer, gated_input, (start, end), tile)


@parallel_kernel(_bind_gated_input)
def _compute_tiles(params: _Params, task_index: int, gated_input: Matrix) -> None:
    problem = params.problem
    task = get_row_task(params.partition, task_index)
    for part in range(count_row_parts(task, problem.pixel_count, MAX_GEMM_ROWS)):
        start, end = get_row_part(task, problem.pixel_count, MAX_GEMM_ROWS, part)
        tile = _select_tile(problem, start, end, (task.first_channel, task.end_channel))
        if _has_gate(problem):
            _compute_gated_tile(problem, start, tile, gated_input)
        else:
            channel_range = 0, problem.layer.input_channels
            compute_pointwise_tile(problem.layer, problem.x[start:], channel_range, tile)


def run_pointwise_conv(runtime: Runtime, problem: PointwiseProblem) -> None:
    layer = problem.layer
    partition = partition_pointwise(
        problem.pixel_count, layer.input_channels, layer.output_channels, runtime.thread_count, TUNING
    )
    _compute_tiles(runtime, _Params(problem, partition), count_row_tasks(partition))
