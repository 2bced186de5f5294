"""Moments."""

import math

from custom_ops.drivers.channel_norm import compute_moments, get_all_groups
from custom_ops.dsl.link_constants import TUNING
from custom_ops.microkernels.copy import fill_elements
from custom_ops.op_kernels.parameters import read_variance_params
from custom_ops.op_kernels.shapes import allocate_output, count_tensor_elements, read_input_shape, to_norm_shape
from custom_ops.primitives.channel_norm import NormInput, merge_chunk_moments
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.norm_partition import partition_norm
from ortnorm.schemas.moments import Moments


def compute_outputs(node: Moments[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    output_shape = shape._replace(spatial_shape=(1, 1, 1))
    means = allocate_output(context, 0, output_shape)
    deviations = allocate_output(context, 1, output_shape)
    if context.has_failed():
        return
    if not node.x.size:
        fill_elements(means, count_tensor_elements(output_shape), math.nan)
        fill_elements(deviations, count_tensor_elements(output_shape), math.nan)
        return
    partition = partition_norm(to_norm_shape(shape), True, 1, TUNING)
    norm_input = NormInput(node.x.data, partition, read_variance_params(node))
    moments = compute_moments(context, norm_input, get_all_groups(partition))
    if context.has_failed():
        return
    for group in range(partition.group_count):
        group_means, group_deviations = merge_chunk_moments(norm_input, moments[group])
        for index in range(partition.moment_count):
            means[group * partition.moment_count + index] = group_means[index]
            deviations[group * partition.moment_count + index] = group_deviations[index]
