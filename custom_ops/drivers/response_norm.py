"""Global response normalization. A channel's scale is its L2 norm, divided by the mean L2 norm of all channels."""

import math
from typing import NamedTuple

from custom_ops.drivers.channel_norm import GroupRange, apply_tables, bind_group_tables, compute_moments
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import Matrix, View
from custom_ops.dsl.parallel import Runtime, bind_temporary
from custom_ops.primitives.channel_norm import GroupMoments, NormInput, NormOutput, merge_chunk_moments
from custom_ops.primitives.coefficients import complete_table, get_coefficients, set_coefficients
from custom_ops.primitives.descriptors import AffineParams, create_identity_activation
from custom_ops.primitives.statistics import create_variance_params
from ortnorm.planning.arithmetic import ceil_div
from ortnorm.planning.norm_partition import NormShape, partition_norm

_TABLE_SIZE_FACTOR = 32
"""A sample counts as at least this many rows of its table, so that the tables and moments of a step stay small."""


class ResponseParams(NamedTuple):
    affine: AffineParams
    epsilon: float
    identity_weight: float
    """The factor of the term in which `x` passes through unchanged."""


def _fill_sample_table(
    norm_input: NormInput, moments: View[GroupMoments], params: ResponseParams, table: Matrix, table_width: int
) -> None:
    channels = norm_input.partition.shape.channels
    group_channels = norm_input.partition.moment_count
    coefficients = get_coefficients(table, 0)
    rms_values = coefficients.scale
    rms_sum = 0.0
    for group in range(channels // group_channels):
        _, deviations = merge_chunk_moments(norm_input, moments[group])
        for index in range(group_channels):
            rms_values[group * group_channels + index] = deviations[index]
            rms_sum += deviations[index]
    rms_to_l2 = math.sqrt(norm_input.partition.shape.spatial_size)
    rms_to_response = rms_to_l2 / (rms_sum * rms_to_l2 / channels + params.epsilon)
    for channel in range(channels):
        scale = rms_values[channel] * rms_to_response * params.affine.gamma[0][channel][0] + params.identity_weight
        set_coefficients(coefficients, channel, 0.0, scale, params.affine.beta[0][channel][0])
    complete_table(table, create_identity_activation(), 0, channels, table_width)


def run_response_norm(runtime: Runtime, shape: NormShape, params: ResponseParams, output: NormOutput) -> None:
    """Reduce by channel and write by sample, for as many samples at a time as stay in cache."""
    read_partition = partition_norm(shape, True, 1, TUNING)
    write_partition = partition_norm(shape, shape.channels_last, 1 if shape.channels_last else 0, TUNING)
    if not shape.channels_last:
        write_partition = write_partition._replace(table_width=shape.channels)
    norm_input = NormInput(output.operands.source, read_partition, create_variance_params(False, 0.0, 0.0))
    groups_per_sample = read_partition.group_count // shape.batch_size
    sample_elements = max(shape.channels * shape.spatial_size, _TABLE_SIZE_FACTOR * write_partition.table_width)
    samples_per_step = max(1, TUNING.cache_elements // sample_elements)
    marker = runtime.last_temporary
    for step in range(ceil_div(shape.batch_size, samples_per_step)):
        first_sample = step * samples_per_step
        sample_count = min(samples_per_step, shape.batch_size - first_sample)
        read_groups = GroupRange(read_partition, first_sample * groups_per_sample, sample_count * groups_per_sample)
        moments = compute_moments(runtime, norm_input, read_groups)
        write_groups = GroupRange(write_partition, first_sample, sample_count)
        tables = bind_temporary(runtime, bind_group_tables, write_groups)
        if not runtime.has_failed():
            for sample in range(sample_count):
                sample_moments = moments[sample * groups_per_sample :]
                _fill_sample_table(norm_input, sample_moments, params, tables[sample], write_partition.table_width)
        apply_tables(runtime, write_groups, output, tables)
        runtime.free_temporaries(marker)
