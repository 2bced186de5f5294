"""Layer and RMS norm of one block of positions. The statistics are over the channels of each position."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import DoublePointer, FloatPointer, Matrix, add_axis
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.epilogue import EpilogueCoefficients, LayerAffine, PostOps, Tile, TileCoefficients
from custom_ops.microkernels.reductions import ColumnBlock, ColumnSums
from custom_ops.primitives.coefficients import allocate_tables, get_coefficients, set_coefficients
from custom_ops.primitives.epilogue import Coefficients, Operands, apply_epilogue, select_tile, set_prefetch_distance
from custom_ops.primitives.statistics import (
    VarianceParams,
    bind_column_sums,
    compute_column_moments,
    compute_deviation,
    compute_row_moments,
)
from ortnorm.planning.norm_partition import NormShape


class LayerNormParams(NamedTuple):
    """Every parameter that is used has one contiguous value for each channel."""

    shape: NormShape
    operands: Operands
    variance_params: VarianceParams
    affine: LayerAffine[Matrix]
    """Its gamma and beta are indexed by sample."""
    activation_a: FloatPointer
    activation_b: FloatPointer
    post_ops: PostOps


class LayerNormScratchpad(NamedTuple):
    """Each buffer has one value for each position of a block."""

    means: DoublePointer
    m2s: DoublePointer
    coefficients: Coefficients
    column_sums: ColumnSums


def bind_layer_norm_scratchpad(block_size: int, allocator: Allocator) -> LayerNormScratchpad:
    return LayerNormScratchpad(
        means=allocator.allocate_doubles(block_size),
        m2s=allocator.allocate_doubles(block_size),
        coefficients=get_coefficients(allocate_tables(1, block_size, allocator)[0], 0),
        column_sums=bind_column_sums(block_size, allocator),
    )


@always_inline
def write_layer_rows(
    params: LayerNormParams, tile: Tile, statistics: Coefficients, sample: int, first_channel: int, post_ops: PostOps
) -> None:
    """Each row of the tile is a position, and its columns start at `first_channel`."""
    coefficients: TileCoefficients = EpilogueCoefficients(
        center=add_axis(statistics.center, 1),
        scale=add_axis(statistics.scale, 1),
        shift=add_axis(statistics.shift, 1),
        a=params.activation_a[first_channel:],
        b=params.activation_b[first_channel:],
    )
    gamma, beta, has_beta = params.affine
    affine = LayerAffine(gamma[sample][first_channel:], beta[sample][first_channel:], has_beta)
    apply_epilogue(tile, coefficients, affine, post_ops)


@always_inline
def _write_layer_columns(params: LayerNormParams, tile: Tile, statistics: Coefficients, sample: int) -> None:
    """Each column of the tile is a position."""
    coefficients: TileCoefficients = EpilogueCoefficients(
        center=statistics.center,
        scale=statistics.scale,
        shift=statistics.shift,
        a=add_axis(params.activation_a, 1),
        b=add_axis(params.activation_b, 1),
    )
    gamma, beta, has_beta = params.affine
    affine = LayerAffine(add_axis(gamma[sample], 1), add_axis(beta[sample], 1), has_beta)
    apply_epilogue(tile, coefficients, affine, params.post_ops)


@always_inline
def compute_layer_norm_tile(
    params: LayerNormParams, sample: int, first_position: int, position_count: int, scratchpad: LayerNormScratchpad
) -> None:
    """Compute the statistics of all positions first, and write them while they are still in cache."""
    _, channels, spatial_size, channels_last = params.shape
    means, m2s, statistics, column_sums = scratchpad
    is_centered = params.variance_params.is_centered
    offset = sample * spatial_size * channels
    if channels_last:
        tile = select_tile(params.operands, offset + first_position * channels, channels, position_count, channels)
        for position in range(position_count):
            means[position], m2s[position] = compute_row_moments(tile.source[position:], 1, channels, is_centered)
    else:
        tile = select_tile(params.operands, offset + first_position, spatial_size, channels, position_count)
        block = ColumnBlock(tile.source, channels, position_count, last_row_length=0, channels=position_count)
        compute_column_moments(block, is_centered, means, m2s, column_sums)
    for position in range(position_count):
        deviation = compute_deviation(params.variance_params, m2s[position], float(channels))
        set_coefficients(statistics, position, means[position], 1 / deviation, -0.0)
    if channels_last:
        post_ops = set_prefetch_distance(params.post_ops, position_count * channels)
        write_layer_rows(params, tile, statistics, sample, 0, post_ops)
    else:
        _write_layer_columns(params, tile, statistics, sample)
