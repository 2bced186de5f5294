"""Instance and group norm on float32 planes of a few pixels, where the fixed cost of each plane would dominate.

A block of planes is transposed, and normalized as if it were one channels-last sample.
"""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, View, add_axis, create_view3d, get_address, get_stride
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import copy_elements, fill_elements
from custom_ops.microkernels.reductions import ColumnSums
from custom_ops.primitives.channel_norm import (
    GroupMoments,
    NormInput,
    NormOutput,
    allocate_moments,
    compute_chunk_moments,
    finalize_coefficients,
    write_chunk,
)
from custom_ops.primitives.coefficients import allocate_tables
from custom_ops.primitives.descriptors import ActivationParams, NormParams, Parameter
from custom_ops.primitives.epilogue import Operands
from custom_ops.primitives.statistics import bind_column_sums
from custom_ops.primitives.transpose import transpose_tile
from ortnorm.planning.arithmetic import LANES, ceil_div, round_up, split_range
from ortnorm.planning.norm_partition import NormPartition, NormShape, choose_task_count, partition_norm

_PARAMETER_COUNT = 4


class _Params(NamedTuple):
    shape: NormShape
    norm: NormParams
    activation: ActivationParams
    output: NormOutput
    block_planes: int
    task_count: int


class _Scratchpad(NamedTuple):
    transposed: Operands
    parameters: Matrix
    moments: View[GroupMoments]
    table: Matrix
    column_sums: ColumnSums


def _partition_block(params: _Params, plane_count: int) -> NormPartition:
    return partition_norm(
        NormShape(1, plane_count, params.shape.spatial_size, True), True, params.norm.group_size, TUNING
    )


def _bind_scratchpad(params: _Params, allocator: Allocator) -> _Scratchpad:
    size = params.block_planes * params.shape.spatial_size
    tensors = allocator.allocate_matrix(4, round_up(size, LANES))
    return _Scratchpad(
        transposed=Operands(tensors[0], tensors[1], tensors[2], tensors[3]),
        parameters=allocator.allocate_matrix(_PARAMETER_COUNT, params.block_planes),
        moments=allocate_moments(_partition_block(params, params.block_planes), 1, allocator),
        table=allocate_tables(1, size, allocator)[0],
        column_sums=bind_column_sums(size, allocator),
    )


def _gather_parameter(parameter: Parameter, channels: int, start: int, end: int, target: FloatPointer) -> Parameter:
    """Return the parameter for a range of planes, as if they were the channels of one sample."""
    if not get_stride(parameter) and not get_stride(parameter[0]):
        return parameter
    sample, channel = divmod(start, channels)
    plane = start
    while plane < end:
        count = min(channels - channel, end - plane)
        if get_stride(parameter[0]):
            copy_elements(parameter[sample][channel], target[plane - start :], count)
        else:
            fill_elements(target[plane - start :], count, parameter[sample][0][0])
        plane += count
        sample += 1
        channel = 0
    return create_view3d(target, (0, 1))


def _transpose_planes(data: FloatPointer, size: int, start: int, end: int, target: FloatPointer) -> None:
    transpose_tile(add_axis(data, size)[start:], end - start, size, add_axis(target, end - start))


def _normalize_block(params: _Params, start: int, end: int, scratchpad: _Scratchpad) -> None:
    channels = params.shape.channels
    size = params.shape.spatial_size
    operands, post_ops, padding = params.output
    transposed = scratchpad.transposed
    _transpose_planes(operands.source, size, start, end, transposed.source)
    if get_address(operands.residual):
        _transpose_planes(operands.residual, size, start, end, transposed.residual)
    if post_ops.has_multiplier:
        _transpose_planes(operands.multiplier, size, start, end, transposed.multiplier)
    affine = params.norm.affine._replace(
        gamma=_gather_parameter(params.norm.affine.gamma, channels, start, end, scratchpad.parameters[0]),
        beta=_gather_parameter(params.norm.affine.beta, channels, start, end, scratchpad.parameters[1]),
    )
    activation = params.activation._replace(
        a=_gather_parameter(params.activation.a, channels, start, end, scratchpad.parameters[2]),
        b=_gather_parameter(params.activation.b, channels, start, end, scratchpad.parameters[3]),
    )

    partition = _partition_block(params, end - start)
    norm_input = NormInput(transposed.source, partition, params.norm.variance_params)
    compute_chunk_moments(norm_input, 0, 0, scratchpad.moments[0], scratchpad.column_sums)
    finalize_coefficients(norm_input, affine, activation, 0, scratchpad.moments[0], scratchpad.table)
    write_chunk(
        partition, NormOutput(transposed, post_ops._replace(prefetch_distance=0), padding), 0, 0, scratchpad.table
    )
    transpose_tile(add_axis(transposed.target, end - start), size, end - start, add_axis(operands.target, size)[start:])


@parallel_kernel(_bind_scratchpad)
def _normalize_blocks(params: _Params, task: int, scratchpad: _Scratchpad) -> None:
    plane_count = params.shape.batch_size * params.shape.channels
    first_block, end_block = split_range(ceil_div(plane_count, params.block_planes), params.task_count, task)
    for block in range(first_block, end_block):
        start = block * params.block_planes
        _normalize_block(params, start, min(start + params.block_planes, plane_count), scratchpad)


def has_tiny_planes(shape: NormShape, group_size: int) -> bool:
    is_tiny = 0 < group_size * shape.spatial_size <= TUNING.max_tiny_group_elements
    return is_tiny and not shape.channels_last and shape.batch_size * shape.channels >= 2 * LANES * group_size


def run_tiny_plane_norm(
    runtime: Runtime, shape: NormShape, norm: NormParams, activation: ActivationParams, output: NormOutput
) -> None:
    """`output` must not be padded."""
    plane_count = shape.batch_size * shape.channels
    block_planes = min(round_up(TUNING.min_period, LANES * norm.group_size), plane_count)
    cost = plane_count * (shape.spatial_size + LANES)
    task_count = choose_task_count(ceil_div(plane_count, block_planes), cost, TUNING)
    _normalize_blocks(runtime, _Params(shape, norm, activation, output, block_planes, task_count), task_count)
