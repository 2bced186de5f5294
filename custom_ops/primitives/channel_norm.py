"""The steps of batch, instance and group norm, which give each channel one scale and one shift.

A reduction group of `planning.norm_partition` takes three steps: compute the moments of each chunk, merge them into a
coefficient table, and write each chunk.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import DoublePointer, FloatPointer, Matrix, View, add_axis, view_pixels
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.epilogue import PostOps
from custom_ops.microkernels.reductions import ColumnBlock, ColumnSums
from custom_ops.primitives.coefficients import complete_table, get_coefficients, set_coefficients
from custom_ops.primitives.descriptors import ActivationParams, AffineParams
from custom_ops.primitives.epilogue import Operands, apply_epilogue_to_pixels, apply_epilogue_to_planes, select_tile
from custom_ops.primitives.padding import (
    Padding,
    Window,
    WindowSource,
    get_padded_shape,
    get_source_shape,
    is_padded,
    write_window,
)
from custom_ops.primitives.statistics import (
    VarianceParams,
    bind_column_sums,
    compute_column_moments,
    compute_deviation,
    compute_row_moments,
    merge_moments,
)
from ortnorm.planning.arithmetic import ceil_div, count_elements
from ortnorm.planning.norm_partition import NormPartition, get_chunk

GroupMoments = View[View[DoublePointer]]
"""For each chunk of a reduction group: its means, its M2s, and the number of values behind each."""
_MEANS, _M2S, _COUNT = range(3)


class NormInput(NamedTuple):
    x: FloatPointer
    partition: NormPartition
    variance_params: VarianceParams


class NormOutput(NamedTuple):
    operands: Operands
    """With padding, the target has the padded shape, and there is no multiplier."""
    post_ops: PostOps
    padding: Padding


def allocate_moments(partition: NormPartition, group_count: int, allocator: Allocator) -> View[GroupMoments]:
    chunk_stride = _COUNT * partition.moment_count + 1
    group_stride = partition.chunk_count * chunk_stride
    data = allocator.allocate_doubles(group_count * group_stride)
    return add_axis(add_axis(add_axis(data, partition.moment_count), chunk_stride), group_stride)


def allocate_column_sums(partition: NormPartition, allocator: Allocator) -> ColumnSums:
    return bind_column_sums(partition.table_width if partition.shape.channels_last else 0, allocator)


def _get_slice_index(partition: NormPartition, group: int, index: int) -> int:
    """Return the index in the whole tensor of a reduction group's slice."""
    return group * partition.group_stride + index * partition.slice_stride


@always_inline
def compute_chunk_moments(
    norm_input: NormInput, group: int, chunk_index: int, moments: GroupMoments, scratchpad: ColumnSums
) -> None:
    partition = norm_input.partition
    shape = partition.shape
    is_centered = norm_input.variance_params.is_centered
    chunk = get_chunk(partition, chunk_index, shape.spatial_size)
    x = norm_input.x[_get_slice_index(partition, group, chunk.first_slice) * partition.slice_size :]
    pixel_count = chunk.slice_count * (chunk.end - chunk.start)
    result = moments[chunk_index]
    result[_COUNT][0] = pixel_count
    if shape.channels_last:
        row_count, last_row_length = divmod(pixel_count * shape.channels, partition.table_width)
        rows = add_axis(x[chunk.start * shape.channels :], partition.table_width)
        block = ColumnBlock(rows, row_count, partition.table_width, last_row_length, shape.channels)
        compute_column_moments(block, is_centered, result[_MEANS], result[_M2S], scratchpad)
    else:
        is_contiguous = partition.slice_stride == 1
        rows = add_axis(x[chunk.start :], partition.slice_stride * partition.slice_size)
        row_count = 1 if is_contiguous else chunk.slice_count
        row_length = pixel_count if is_contiguous else chunk.end - chunk.start
        result[_MEANS][0], result[_M2S][0] = compute_row_moments(rows, row_count, row_length, is_centered)


@always_inline
def _merge_channel_groups(
    means: DoublePointer, m2s: DoublePointer, channels: int, group_size: int, count: float
) -> None:
    """Give each channel the moments of its group. `count` is the number of values in one channel."""
    for group in range(channels // group_size):
        members = range(group * group_size, (group + 1) * group_size)
        mean = 0.0
        for channel in members:
            mean += means[channel]
        mean /= group_size
        m2 = 0.0
        for channel in members:
            m2 += m2s[channel] + count * (means[channel] - mean) * (means[channel] - mean)
        for channel in members:
            means[channel] = mean
            m2s[channel] = m2


@always_inline
def merge_chunk_moments(norm_input: NormInput, moments: GroupMoments) -> tuple[DoublePointer, DoublePointer]:
    """Return the means and the deviations of a reduction group. They overwrite the moments of its first chunk."""
    partition = norm_input.partition
    means = moments[0][_MEANS]
    m2s = moments[0][_M2S]
    count = moments[0][_COUNT][0]
    for chunk in range(1, partition.chunk_count):
        other = moments[chunk]
        other_count = other[_COUNT][0]
        for index in range(partition.moment_count):
            means[index], m2s[index] = merge_moments(
                count, means[index], m2s[index], other_count, other[_MEANS][index], other[_M2S][index]
            )
        count += other_count
    if partition.shape.channels_last and partition.group_size > 1:
        _merge_channel_groups(means, m2s, partition.moment_count, partition.group_size, count)
        count *= partition.group_size
    for index in range(partition.moment_count):
        m2s[index] = compute_deviation(norm_input.variance_params, m2s[index], count)
    return means, m2s


@always_inline
def finalize_coefficients(
    norm_input: NormInput,
    affine: AffineParams,
    activation: ActivationParams,
    group: int,
    moments: GroupMoments,
    table: Matrix,
) -> None:
    partition = norm_input.partition
    channels_last = partition.shape.channels_last
    means, deviations = merge_chunk_moments(norm_input, moments)
    sample, first_channel = (
        (group, 0) if channels_last else divmod(group * partition.table_channels, partition.shape.channels)
    )
    gamma = affine.gamma[sample][first_channel:]
    beta = affine.beta[sample][first_channel:]
    coefficients = get_coefficients(table, 0)
    for channel in range(partition.table_channels):
        moment = channel if channels_last else 0
        set_coefficients(coefficients, channel, means[moment], gamma[channel][0] / deviations[moment], beta[channel][0])
    complete_table(table, activation, first_channel, partition.table_channels, partition.table_width)


def _write_padded_chunk(
    partition: NormPartition, output: NormOutput, group: int, chunk_index: int, table: Matrix
) -> None:
    """A chunk is a range of padded rows or, if there is only one row, of its pixels."""
    channels_last = partition.shape.channels_last
    channels = partition.shape.channels if channels_last else 1
    source_shape = get_source_shape(output.padding)
    depth, height, width = padded_shape = get_padded_shape(output.padding)
    splits_rows = depth * height > 1
    chunk = get_chunk(partition, chunk_index, depth * height if splits_rows else width)
    first_row, end_row = (chunk.start, chunk.end) if splits_rows else (0, 1)
    left, right = (0, width) if splits_rows else (chunk.start, chunk.end)
    for index in range(chunk.first_slice, chunk.first_slice + chunk.slice_count):
        slice_index = _get_slice_index(partition, group, index)
        offset = slice_index * partition.slice_size
        source = WindowSource(
            x=view_pixels(output.operands.source[offset:], source_shape, channels),
            residual=view_pixels(output.operands.residual[offset:], source_shape, channels),
            channels=channels,
            coefficients=get_coefficients(table, index if not channels_last and partition.table_channels > 1 else 0),
            period=partition.table_width if channels_last else 0,
            post_ops=output.post_ops,
            plane_stride=0,
            is_identity=False,
        )
        target_offset = slice_index * count_elements(padded_shape) * channels
        target = view_pixels(output.operands.target[target_offset:], padded_shape, channels)
        for z in range(first_row // height, ceil_div(end_row, height)):
            top = max(first_row - z * height, 0)
            bottom = min(end_row - z * height, height)
            write_window(source, output.padding, Window(z, top, bottom, left, right), target[z][top:, left:])


@always_inline
def write_chunk(partition: NormPartition, output: NormOutput, group: int, chunk_index: int, table: Matrix) -> None:
    if is_padded(output.padding):
        _write_padded_chunk(partition, output, group, chunk_index, table)
        return
    shape = partition.shape
    chunk = get_chunk(partition, chunk_index, shape.spatial_size)
    offset = _get_slice_index(partition, group, chunk.first_slice) * partition.slice_size
    length = chunk.end - chunk.start
    if shape.channels_last:
        offset += chunk.start * shape.channels
        tile = select_tile(output.operands, offset, shape.channels, chunk.slice_count * length, shape.channels)
        apply_epilogue_to_pixels(tile, get_coefficients(table, 0), partition.table_width, output.post_ops)
    else:
        row_stride = partition.slice_stride * partition.slice_size
        tile = select_tile(output.operands, offset + chunk.start, row_stride, chunk.slice_count, length)
        channel_stride = 1 if partition.table_channels > 1 else 0
        coefficients = get_coefficients(table, chunk.first_slice * channel_stride)
        apply_epilogue_to_planes(tile, coefficients, channel_stride, output.post_ops)
