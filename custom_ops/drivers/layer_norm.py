"""Layer and RMS norm. The tasks split the positions or, if there are only a few long rows, each row."""

from typing import NamedTuple

from custom_ops.drivers.channel_norm import compute_tables, get_all_groups
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Matrix, View3D, add_axis, get_stride
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator, bind_nothing
from custom_ops.microkernels.activations import count_parameters
from custom_ops.microkernels.copy import fill_elements
from custom_ops.microkernels.epilogue import LayerAffine
from custom_ops.primitives.channel_norm import NormInput, NormOutput
from custom_ops.primitives.coefficients import get_coefficients
from custom_ops.primitives.descriptors import (
    ActivationParams,
    AffineParams,
    NormParams,
    Parameter,
    create_identity_activation,
    create_identity_affine,
)
from custom_ops.primitives.epilogue import flush_nontemporal_stores, select_tile
from custom_ops.primitives.layer_norm import (
    LayerNormParams,
    LayerNormScratchpad,
    bind_layer_norm_scratchpad,
    compute_layer_norm_tile,
    write_layer_rows,
)
from ortnorm.planning.arithmetic import ceil_div, split_range
from ortnorm.planning.norm_partition import NormShape, choose_layer_block_size, choose_task_count, partition_norm


class _BlockParams(NamedTuple):
    layer: LayerNormParams
    block_size: int
    task_count: int


def _bind_scratchpad(params: _BlockParams, allocator: Allocator) -> LayerNormScratchpad:
    return bind_layer_norm_scratchpad(params.block_size, allocator)


@parallel_kernel(_bind_scratchpad)
def _normalize_blocks(params: _BlockParams, task: int, scratchpad: LayerNormScratchpad) -> None:
    shape = params.layer.shape
    blocks_per_sample = ceil_div(shape.spatial_size, params.block_size)
    first_block, end_block = split_range(shape.batch_size * blocks_per_sample, params.task_count, task)
    sample, sample_block = divmod(first_block, blocks_per_sample)
    position = sample_block * params.block_size
    for _ in range(first_block, end_block):
        position_count = min(params.block_size, shape.spatial_size - position)
        compute_layer_norm_tile(params.layer, sample, position, position_count, scratchpad)
        position += position_count
        if position == shape.spatial_size:
            sample += 1
            position = 0
    flush_nontemporal_stores(params.layer.post_ops)


class _LongRowParams(NamedTuple):
    layer: LayerNormParams
    chunk_count: int
    tables: View3D


@parallel_kernel(bind_nothing)
def _write_long_rows(params: _LongRowParams, task: int, _: int) -> None:
    layer = params.layer
    channels = layer.shape.channels
    row, chunk = divmod(task, params.chunk_count)
    start, end = split_range(channels, params.chunk_count, chunk)
    tile = select_tile(layer.operands, row * channels + start, channels, 1, end - start)
    sample = row // layer.shape.spatial_size
    write_layer_rows(layer, tile, get_coefficients(params.tables[row], 0), sample, start, layer.post_ops)
    flush_nontemporal_stores(layer.post_ops)


def _normalize_long_rows(runtime: Runtime, layer: LayerNormParams, row_count: int) -> None:
    """Reduce each row as the only plane of an instance norm."""
    partition = partition_norm(NormShape(row_count, 1, layer.shape.channels, False), True, 1, TUNING)
    norm_input = NormInput(layer.operands.source, partition, layer.variance_params)
    groups = get_all_groups(partition)
    tables = compute_tables(runtime, norm_input, create_identity_affine(), create_identity_activation(), groups)
    _write_long_rows(runtime, _LongRowParams(layer, partition.chunk_count, tables), row_count * partition.chunk_count)


def _expand_channels(runtime: Runtime, parameter: Parameter, channels: int) -> Matrix:
    """Return one contiguous value for each channel, indexed by sample."""
    if get_stride(parameter[0]) or not channels:
        return parameter[:, 0]
    values = FloatPointer(runtime.allocate_temporary(FLOAT_BYTES * channels))
    if not runtime.has_failed():
        fill_elements(values, channels, parameter[0][0][0])
    return add_axis(values, 0)


def read_layer_affine(runtime: Runtime, affine: AffineParams, channels: int) -> LayerAffine[Matrix]:
    """A `beta` that is not used must still be readable."""
    gamma = _expand_channels(runtime, affine.gamma, channels)
    beta = _expand_channels(runtime, affine.beta, channels) if affine.has_beta else gamma
    return LayerAffine(gamma, beta, affine.has_beta)


def run_layer_norm(
    runtime: Runtime, shape: NormShape, norm: NormParams, activation: ActivationParams, output: NormOutput
) -> None:
    batch_size, channels, spatial_size, channels_last = shape
    affine = read_layer_affine(runtime, norm.affine, channels)
    a = b = affine.gamma  # Parameters that are not used must still be readable.
    if count_parameters(activation.kind):
        a = _expand_channels(runtime, activation.a, channels)
        b = _expand_channels(runtime, activation.b, channels)
    position_count = batch_size * spatial_size
    if channels_last and not get_stride(affine.gamma):  # Then a block may span several samples.
        shape = NormShape(1, channels, position_count, True)
    layer = LayerNormParams(shape, output.operands, norm.variance_params, affine, a[0], b[0], output.post_ops)

    if channels_last and position_count < TUNING.min_row_parallel_count and channels >= 2 * TUNING.min_task_elements:
        _normalize_long_rows(runtime, layer, position_count)
        return
    block_size = choose_layer_block_size(shape, TUNING)
    block_count = shape.batch_size * ceil_div(shape.spatial_size, block_size)
    task_count = choose_task_count(block_count, position_count * channels, TUNING)
    _normalize_blocks(runtime, _BlockParams(layer, block_size, task_count), task_count)
