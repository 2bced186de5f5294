"""The epilogue of a layer whose microkernel writes the output itself.

The bias, a residual and a clamp are applied in registers. Any other activation is a second pass, while the tile is in
cache.
"""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline, call_specialized
from custom_ops.dsl.memory import FloatPointer, Matrix
from custom_ops.dsl.vector import concat_vectors, load, split_vector, store
from custom_ops.microkernels.activations import apply_activation
from custom_ops.microkernels.copy import store_partial_vector
from custom_ops.microkernels.epilogue import PostOps
from custom_ops.microkernels.output import StoreOps, create_plain_store, is_register_activation
from custom_ops.primitives.coefficients import get_coefficients
from ortnorm.planning.arithmetic import LANES, align_down
from ortnorm.schemas.activations import Activation


class LayerEpilogue(NamedTuple):
    """y = activation(sum + bias [+ residual]) [+ residual]"""

    table: Matrix
    """A coefficient table, whose shift is the bias."""
    post_ops: PostOps


class OutputTile(NamedTuple):
    """`data` and `residual` start at the tile's first row and at `first_channel`."""

    data: Matrix
    residual: Matrix
    row_count: int
    first_channel: int
    channel_count: int


def _has_second_pass(post_ops: PostOps) -> bool:
    has_late_residual = post_ops.adds_after_activation and post_ops.activation != Activation.None_
    return has_late_residual or not is_register_activation(post_ops.activation)


def create_store_ops(epilogue: LayerEpilogue, tile: OutputTile, accumulates: bool) -> StoreOps:
    post_ops = epilogue.post_ops
    coefficients = get_coefficients(epilogue.table, tile.first_channel)
    has_second_pass = _has_second_pass(post_ops)
    return create_plain_store(accumulates)._replace(
        bias=coefficients.shift,
        residual=tile.residual,
        has_residual=post_ops.adds_before_activation or (post_ops.adds_after_activation and not has_second_pass),
        activation=Activation.None_ if has_second_pass else post_ops.activation,
        low=coefficients.a,
        high=coefficients.b,
    )


@always_inline
def _activate_whole_vectors(
    activation: Activation, tile: OutputTile, a: FloatPointer, b: FloatPointer, adds_residual: bool
) -> None:
    """Two rows run together, to hide the latency. An odd last row is paired with itself."""
    for upper in range(0, tile.row_count, 2):
        lower = min(upper + 1, tile.row_count - 1)
        for column in range(0, align_down(tile.channel_count, LANES), LANES):
            x = concat_vectors(load(tile.data[upper], column), load(tile.data[lower], column))
            a_pair = concat_vectors(load(a, column), load(a, column))
            b_pair = concat_vectors(load(b, column), load(b, column))
            y = apply_activation(activation, x, a_pair, b_pair)
            if adds_residual:
                y += concat_vectors(load(tile.residual[upper], column), load(tile.residual[lower], column))
            upper_y, lower_y = split_vector(y)
            store(tile.data[upper], column, upper_y)
            store(tile.data[lower], column, lower_y)


def finish_tile(epilogue: LayerEpilogue, tile: OutputTile) -> None:
    """Apply, in place, what `create_store_ops` left out."""
    post_ops = epilogue.post_ops
    if not _has_second_pass(post_ops):
        return
    coefficients = get_coefficients(epilogue.table, tile.first_channel)
    arguments = tile, coefficients.a, coefficients.b, post_ops.adds_after_activation
    call_specialized(_activate_whole_vectors, post_ops.activation, arguments)
    column = align_down(tile.channel_count, LANES)
    lane_count = tile.channel_count - column
    for row in range(tile.row_count if lane_count else 0):
        a = load(coefficients.a, column, lane_count)
        b = load(coefficients.b, column, lane_count)
        y = apply_activation(post_ops.activation, load(tile.data[row], column, lane_count), a, b)
        if post_ops.adds_after_activation:
            y += load(tile.residual[row], column, lane_count)
        store_partial_vector(tile.data[row][column:], y, lane_count)
