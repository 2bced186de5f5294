"""Applies the epilogue microkernel to a tile in either layout."""

from typing import NamedTuple

from custom_ops.dsl.jit import call_specialized
from custom_ops.dsl.link_constants import store_fence
from custom_ops.dsl.memory import FloatPointer, Matrix, add_axis, get_stride
from custom_ops.microkernels.epilogue import (
    EpilogueCoefficients,
    PostOps,
    Tile,
    TileAffine,
    TileCoefficients,
    run_narrow_epilogue,
    run_wide_epilogue,
)
from ortnorm.planning.arithmetic import LANES

Coefficients = EpilogueCoefficients[FloatPointer]
"""Coefficients that have one value for each channel."""


class Operands(NamedTuple):
    """Tensors that have the same layout."""

    source: FloatPointer
    target: FloatPointer
    residual: FloatPointer
    multiplier: FloatPointer


def select_tile(operands: Operands, offset: int, row_stride: int, row_count: int, column_count: int) -> Tile:
    return Tile(
        source=add_axis(operands.source[offset:], row_stride),
        target=add_axis(operands.target[offset:], row_stride),
        residual=add_axis(operands.residual[offset:], row_stride),
        multiplier=add_axis(operands.multiplier[offset:], row_stride),
        row_count=row_count,
        column_count=column_count,
    )


def create_tile(source: Matrix, target: Matrix, residual: Matrix, row_count: int, column_count: int) -> Tile:
    """Return a tile for post-ops that have no multiplier."""
    return Tile(source, target, residual, residual, row_count, column_count)


def apply_epilogue(tile: Tile, coefficients: TileCoefficients, affine: TileAffine, post_ops: PostOps) -> None:
    if tile.column_count >= LANES:
        call_specialized(run_wide_epilogue, post_ops.activation, (tile, coefficients, affine, post_ops))
    else:
        run_narrow_epilogue(tile, coefficients, affine, post_ops)


def apply_epilogue_to_planes(tile: Tile, coefficients: Coefficients, channel_stride: int, post_ops: PostOps) -> None:
    """Row `i` of the tile belongs to channel `i * channel_stride`."""
    row_coefficients = EpilogueCoefficients(
        center=add_axis(coefficients.center, channel_stride),
        scale=add_axis(coefficients.scale, channel_stride),
        shift=add_axis(coefficients.shift, channel_stride),
        a=add_axis(coefficients.a, channel_stride),
        b=add_axis(coefficients.b, channel_stride),
    )
    apply_epilogue(tile, row_coefficients, None, post_ops)


def apply_epilogue_to_pixels(tile: Tile, coefficients: Coefficients, period: int, post_ops: PostOps) -> None:
    """Each row of the tile is one pixel. Contiguous pixels run as rows of `period`, to which `coefficients` repeat."""
    channels = tile.column_count
    is_contiguous = get_stride(tile.source) == get_stride(tile.target) == get_stride(tile.residual) == channels
    if period == channels or not is_contiguous:
        apply_epilogue(tile, coefficients, None, post_ops)
        return
    operands = Operands(tile.source[0], tile.target[0], tile.residual[0], tile.multiplier[0])
    row_count, tail_length = divmod(tile.row_count * channels, period)
    apply_epilogue(select_tile(operands, 0, period, row_count, period), coefficients, None, post_ops)
    if tail_length:
        apply_epilogue(select_tile(operands, row_count * period, period, 1, tail_length), coefficients, None, post_ops)


def set_prefetch_distance(post_ops: PostOps, distance: int) -> PostOps:
    """Return `post_ops` unchanged if its stores are not non-temporal."""
    return post_ops._replace(prefetch_distance=distance if post_ops.prefetch_distance else 0)


def flush_nontemporal_stores(post_ops: PostOps) -> None:
    """A task must call this before it ends."""
    if post_ops.prefetch_distance:
        store_fence()
