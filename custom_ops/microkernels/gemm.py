"""The GEMM microkernel: MR rows of the input times NR panels of packed weights, accumulated in registers.

A *panel* holds the weights of 16 output channels, as one vector for each input channel. Rows are found through an
indirection buffer, so that a convolution needs no im2col copy. For int16, a "channel" is a pair of input channels.
"""

from typing import NamedTuple

from custom_ops.dsl.integer_vector import broadcast_like, convert_to_float32, create_zero_sums, multiply_add
from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, allocate_stack, prefetch_for_read
from custom_ops.dsl.vector import Vec, count_lanes, load, load_like, resize_like, store
from custom_ops.microkernels.config import get_gemm_config
from custom_ops.microkernels.output import (
    MAX_ACCUMULATORS,
    MAX_MR,
    Accumulators,
    StoreOps,
    clear_accumulators,
    prefetch_operands,
    store_accumulators,
)
from ortnorm.planning.arithmetic import LANES, Triple

ALL_OFFSETS = (-(1 << 62), 1 << 62)
"""The `valid_range` with which no tap is skipped."""
_PREFETCHED_ROWS = 6
"""The input of this many contiguous rows is prefetched while one microkernel runs."""
_STEP_SCALE = 256


class GemmInput(NamedTuple):
    data: Matrix
    """The input, indexed by batch."""
    row_offsets: Pointer[int]
    """The indirection buffer, in ascending order."""
    row_count: int
    prefetch_distance: int
    valid_range: tuple[int, int]
    """Offsets outside it hold only zero padding, so a tap that reads nothing else is skipped."""


class TapOffset(NamedTuple):
    """Where a tap's consecutive input channels start, within a row and within a panel."""

    input: int
    weights: int


class Taps(NamedTuple):
    """The reduction axis. A dense matrix product has one tap."""

    offsets: Pointer[TapOffset]
    tap_count: int
    channel_count: int
    """The number of input channels in each tap."""


class GemmScales(NamedTuple):
    """The factors that turn a sum of int16 products into a float. `columns` has whole panels."""

    rows: FloatPointer
    columns: FloatPointer


class GemmParams(NamedTuple):
    """output[batch][row][panel] = Σ input[batch][row] * weights[panel][batch], over the channels of all taps."""

    input: GemmInput
    taps: Taps
    weights: View3D
    column_count: int
    """The number of output channels."""
    pads_half_panel: bool
    """Whether to store zeros after a last panel of 8 columns, for a consumer that reads whole vectors."""
    output: View3D
    store_ops: StoreOps
    """They are the same for the whole batch."""
    scales: GemmScales | None
    """None unless the input and the weights are pairs of int16."""


class WeightPrefetch(NamedTuple):
    """While all rows pass over some panels, the microkernel prefetches the next ones, a share with each row."""

    is_enabled: bool
    """It must be a constant, so that the inner loop has no branch on it."""
    panel_distance: int
    element_distance: int
    elements_per_row: int
    """The share of one tap's weights."""
    step_per_row: int
    """The same for `k_unroll` input channels, times _STEP_SCALE."""


@always_inline
def plan_weight_prefetch(is_enabled: bool, params: GemmParams, panel_distance: int) -> WeightPrefetch:
    vector_share = LANES / max(params.input.row_count, 1)
    step_per_row = _STEP_SCALE * get_gemm_config(params.weights).k_unroll * vector_share
    elements_per_row = int(params.taps.channel_count * vector_share)
    prefetch = WeightPrefetch(is_enabled, panel_distance, 0, elements_per_row, int(step_per_row) + 1)
    if params.input.row_count <= TUNING.max_single_pass_rows:
        # Each weight is read once, so it need not be fetched early.
        return prefetch._replace(panel_distance=0, element_distance=TUNING.weight_prefetch_elements)
    return prefetch


@always_inline
def _accumulate_channel(
    mr: int, nr: int, accumulators: Accumulators, rows: Pointer[FloatPointer], offset: int, weights: Matrix
) -> None:
    for row in range(mr):
        value = broadcast_like(accumulators[row][0], rows[row], offset)
        for panel in range(nr):
            accumulators[row][panel] = multiply_add(
                accumulators[row][panel], value, load_like(value, weights[panel], 0)
            )


@always_inline
def _scale_sum(scales: GemmScales | None, total: Vec, row: int, column: int) -> Vec:
    if scales is None:
        return total
    return total * load(scales.columns, column) * scales.rows[row]


@always_inline
def run_microkernel(mr: int, nr: int, zero: Vec, params: GemmParams, start: Triple, prefetch: WeightPrefetch) -> None:
    """Compute `mr` rows of `nr` panels. Both must be constants, so that the inner loops unroll into registers.

        for tap:
            for channel:
                for row in range(mr), panel in range(nr):
                    accumulators[row][panel] += input[row][tap, channel] * weights[panel][tap, channel]

    `start` is the index in the batch, the first row and the first panel. The accumulators have as many lanes as `zero`.
    """
    batch, first_row, first_panel = start
    zero_sums = create_zero_sums(zero, params.weights)
    accumulators = clear_accumulators(mr, nr, allocate_stack(MAX_ACCUMULATORS, zero_sums), zero_sums)
    rows = allocate_stack(MAX_MR, params.input.data[0])
    row_offsets = params.input.row_offsets[first_row:]
    for row in range(mr):
        rows[row] = params.input.data[batch][row_offsets[row] :]

    output = params.output[batch]
    column = first_panel * LANES
    prefetch_operands(mr, nr, params.store_ops, output, (first_row, column))

    k_unroll = get_gemm_config(params.weights).k_unroll
    is_dense_prefetch = mr * prefetch.step_per_row > (LANES + 1) * _STEP_SCALE  # Over one vector for each step.
    min_offset = params.input.valid_range[0] - row_offsets[mr - 1]
    end_offset = params.input.valid_range[1] - row_offsets[0]
    for tap in range(params.taps.tap_count):
        offset, weight_offset = params.taps.offsets[tap]
        if not min_offset <= offset < end_offset:
            continue
        end = offset + params.taps.channel_count
        prefetched = rows[0][offset + params.input.prefetch_distance :]
        weights = params.weights[first_panel:, batch][:, weight_offset:]
        next_weights = weights[
            prefetch.panel_distance :, prefetch.element_distance + first_row * prefetch.elements_per_row :
        ]
        while offset + k_unroll <= end:
            for panel in range(nr if prefetch.is_enabled else 0):
                prefetch_for_read(next_weights[panel], 0)
            if prefetch.is_enabled and is_dense_prefetch:
                for panel in range(nr):
                    for index in range(1, k_unroll):
                        prefetch_for_read(next_weights[panel], index * LANES)
            next_weights = next_weights[:, mr * prefetch.step_per_row // _STEP_SCALE :]
            prefetch_for_read(prefetched, 0)
            prefetch_for_read(prefetched, LANES)
            for index in range(k_unroll):
                _accumulate_channel(mr, nr, accumulators, rows, offset + index, weights[:, index * LANES :])
            offset += k_unroll
            weights = weights[:, k_unroll * LANES :]
            prefetched = prefetched[k_unroll * _PREFETCHED_ROWS :]
        while offset < end:
            _accumulate_channel(mr, nr, accumulators, rows, offset, weights)
            offset += 1
            weights = weights[:, LANES:]

    sums = clear_accumulators(mr, nr, allocate_stack(MAX_ACCUMULATORS, zero), zero)
    for row in range(mr):
        for panel in range(nr):
            total = convert_to_float32(accumulators[row][panel])
            total = _scale_sum(params.scales, total, first_row + row, column + panel * LANES)
            sums[row][panel] = resize_like(total, zero)
    store_accumulators(mr, nr, sums, params.store_ops, output, (first_row, column), params.column_count)
    if count_lanes(zero) < LANES and params.pads_half_panel:
        for row in range(mr):
            store(output[first_row + row], column + count_lanes(zero), zero)
