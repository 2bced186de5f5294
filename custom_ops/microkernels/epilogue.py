"""The elementwise microkernel that every norm and every convolution ends in. Prologues use it too.

    y = (x - center) * scale + shift
    y = y * gamma + beta                      # Only in a layer norm.
    y = y * (multiplier + multiplier_offset)  # Optional.
    y = activation(y [+ residual]) [+ residual]

Subtracting first keeps the digits that `x * scale - mean * scale` would lose. `center` is the mean rounded to float32,
and `shift` includes a correction for that rounding.

A coefficient is a pointer, with one value for each column, or a matrix, with one value for each row. The microkernel is
compiled for each combination that is used.
"""

from typing import Generic, NamedTuple, TypeVar

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import (
    FloatPointer,
    Matrix,
    get_address,
    get_element_bytes,
    prefetch_for_read,
    prefetch_for_write,
)
from custom_ops.dsl.vector import (
    NONTEMPORAL_ALIGNMENT,
    Vec,
    broadcast_to_row,
    concat_vectors,
    load,
    splat,
    split_vector,
    store,
    store_nontemporal,
)
from custom_ops.microkernels.activations import apply_activation, is_piecewise_linear
from custom_ops.microkernels.copy import store_partial_vector
from ortnorm.planning.arithmetic import LANES, align_down, align_up
from ortnorm.schemas.activations import Activation

Values = TypeVar("Values", covariant=True)  # mypy would infer that a NamedTuple's type parameter is invariant.
_PAGE_BYTES = 4096
_STEP = 2 * LANES
"""The elements of one iteration of the main loop."""


class EpilogueCoefficients(NamedTuple, Generic[Values]):  # noqa: UP046
    center: Values
    scale: Values
    shift: Values
    a: Values
    b: Values
    """With `a`, the parameters of the activation."""


class LayerAffine(NamedTuple, Generic[Values]):  # noqa: UP046
    """A layer norm's affine step, which varies along the other axis than its statistics."""

    gamma: Values
    beta: Values
    has_beta: bool


class PostOps(NamedTuple):
    """Which of the optional steps are applied."""

    activation: Activation
    has_multiplier: bool
    multiplier_offset: float
    adds_before_activation: bool
    adds_after_activation: bool
    prefetch_distance: int
    """If it is not 0, the stores are non-temporal, and the source is prefetched this many elements ahead."""


class Tile(NamedTuple):
    """`residual` and `multiplier` are read only if the post-ops use them."""

    source: Matrix
    target: Matrix
    residual: Matrix
    multiplier: Matrix
    row_count: int
    column_count: int


class _Row(NamedTuple):
    source: FloatPointer
    target: FloatPointer
    residual: FloatPointer
    multiplier: FloatPointer
    coefficients: EpilogueCoefficients[FloatPointer | Vec]
    affine: LayerAffine[FloatPointer | Vec] | None


TileCoefficients = EpilogueCoefficients[FloatPointer | Matrix]
TileAffine = LayerAffine[FloatPointer | Matrix] | None


def create_post_ops(activation: Activation) -> PostOps:
    """Return post-ops that apply only `activation`."""
    return PostOps(activation, False, 0.0, False, False, prefetch_distance=0)


@always_inline
def _select_affine_row(affine: TileAffine, row: int) -> LayerAffine[FloatPointer | Vec] | None:
    if affine is None:
        return None
    return LayerAffine(broadcast_to_row(affine.gamma, row), broadcast_to_row(affine.beta, row), affine.has_beta)


@always_inline
def _select_row(tile: Tile, coefficients: TileCoefficients, affine: TileAffine, row: int) -> _Row:
    row_coefficients = EpilogueCoefficients(
        center=broadcast_to_row(coefficients.center, row),
        scale=broadcast_to_row(coefficients.scale, row),
        shift=broadcast_to_row(coefficients.shift, row),
        a=broadcast_to_row(coefficients.a, row),
        b=broadcast_to_row(coefficients.b, row),
    )
    row_affine = _select_affine_row(affine, row)
    return _Row(
        tile.source[row], tile.target[row], tile.residual[row], tile.multiplier[row], row_coefficients, row_affine
    )


@always_inline
def _apply_affine(y: Vec, affine: LayerAffine[FloatPointer | Vec] | None, column: int, lane_count: int) -> Vec:
    if affine is None:
        return y
    scaled = y * load(affine.gamma, column, lane_count)
    return scaled + (load(affine.beta, column, lane_count) if affine.has_beta else splat(-0.0))


@always_inline
def _load_activation_inputs(row: _Row, post_ops: PostOps, column: int, lane_count: int) -> tuple[Vec, Vec, Vec]:
    """Return the activation's argument and its two parameters."""
    center, scale, shift, a, b = row.coefficients
    centered = load(row.source, column, lane_count) - load(center, column, lane_count)
    y = centered * load(scale, column, lane_count) + load(shift, column, lane_count)
    y = _apply_affine(y, row.affine, column, lane_count)
    if post_ops.has_multiplier:
        y *= load(row.multiplier, column, lane_count) + post_ops.multiplier_offset
    if post_ops.adds_before_activation:
        y += load(row.residual, column, lane_count)
    return y, load(a, column, lane_count), load(b, column, lane_count)


@always_inline
def _add_late_residual(y: Vec, row: _Row, post_ops: PostOps, column: int, lane_count: int) -> Vec:
    return y + load(row.residual, column, lane_count) if post_ops.adds_after_activation else y


@always_inline
def _run_main_loop(
    activation: Activation, row: _Row, post_ops: PostOps, start: int, end: int, is_nontemporal: bool
) -> None:
    page_distance = (get_address(row.target) - get_address(row.source)) % _PAGE_BYTES
    runs_backwards = is_nontemporal and 0 < page_distance <= TUNING.aliasing_bytes
    column = end - _STEP if runs_backwards else start
    step = -_STEP if runs_backwards else _STEP
    for _ in range((end - start) // _STEP):
        x0, a0, b0 = _load_activation_inputs(row, post_ops, column, LANES)
        x1, a1, b1 = _load_activation_inputs(row, post_ops, column + LANES, LANES)
        pair = apply_activation(activation, concat_vectors(x0, x1), concat_vectors(a0, a1), concat_vectors(b0, b1))
        y0, y1 = split_vector(pair)
        y0 = _add_late_residual(y0, row, post_ops, column, LANES)
        y1 = _add_late_residual(y1, row, post_ops, column + LANES, LANES)
        if is_nontemporal:
            prefetch_for_read(row.source, column + post_ops.prefetch_distance)
            prefetch_for_read(row.source, column + post_ops.prefetch_distance + LANES)
            store_nontemporal(row.target, column, y0)
            store_nontemporal(row.target, column + LANES, y1)
        else:
            prefetch_for_write(row.target, column + TUNING.write_prefetch_elements)
            prefetch_for_write(row.target, column + TUNING.write_prefetch_elements + LANES)
            store(row.target, column, y0)
            store(row.target, column + LANES, y1)
        column += step


def _is_aligned(address: int) -> bool:
    return address % NONTEMPORAL_ALIGNMENT == 0


@always_inline
def run_wide_epilogue(
    activation: Activation, tile: Tile, coefficients: TileCoefficients, affine: TileAffine, post_ops: PostOps
) -> None:
    """Process rows of at least LANES columns. `activation` must be a constant.

    for row:
        for two vectors at a time, from an aligned address if the row is long:
            compute and store
        for the vectors of the head and the tail:  # They overlap their neighbours, which is cheaper than a mask.
            compute and store
    """
    width = tile.column_count
    element_bytes = get_element_bytes(tile.target[0])
    is_long = width >= TUNING.min_aligned_nontemporal_row
    has_operands = post_ops.adds_before_activation or post_ops.adds_after_activation or post_ops.has_multiplier
    for index in range(tile.row_count):
        row = _select_row(tile, coefficients, affine, index)
        # Mixing non-temporal and plain stores in one cache line stalls, which only a long row can afford.
        has_aligned_ends = _is_aligned(get_address(row.target)) and _is_aligned(width * element_bytes)
        is_nontemporal = post_ops.prefetch_distance != 0 and (is_long or has_aligned_ends)
        aligns_stores = is_long if is_nontemporal else width >= TUNING.min_aligned_row
        element_address = get_address(row.target) // element_bytes
        start = align_up(element_address, LANES) - element_address if aligns_stores else 0
        end = start + align_down(width - start, _STEP)
        if is_piecewise_linear(activation) and not has_operands and not is_nontemporal:
            # The loop is so short that even predicted branches cost time, so they are folded away.
            _run_main_loop(activation, row, create_post_ops(activation), start, end, False)
        else:
            _run_main_loop(activation, row, post_ops, start, end, is_nontemporal)

        next_column = 0 if start else end
        while next_column < width:
            column = min(next_column, width - LANES)
            x, a, b = _load_activation_inputs(row, post_ops, column, LANES)
            y = _add_late_residual(apply_activation(activation, x, a, b), row, post_ops, column, LANES)
            if is_nontemporal and _is_aligned(get_address(row.target[column:])):
                store_nontemporal(row.target, column, y)
            else:
                store(row.target, column, y)
            next_column = max(end, LANES) if next_column < start else next_column + LANES


@always_inline
def run_narrow_epilogue(tile: Tile, coefficients: TileCoefficients, affine: TileAffine, post_ops: PostOps) -> None:
    """Process rows of fewer than LANES columns."""
    width = tile.column_count
    for index in range(tile.row_count):
        row = _select_row(tile, coefficients, affine, index)
        x, a, b = _load_activation_inputs(row, post_ops, 0, width)
        y = _add_late_residual(apply_activation(post_ops.activation, x, a, b), row, post_ops, 0, width)
        store_partial_vector(row.target, y, width)
