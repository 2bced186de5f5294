"""The matrix product of one tile, on one thread. The caller sizes the tile so that its input stays in cache."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, add_axis, copy_to_stack
from custom_ops.dsl.vector import Vec, create_half_vector, splat
from custom_ops.microkernels.config import get_gemm_config
from custom_ops.microkernels.gemm import (
    GemmInput,
    GemmParams,
    GemmScales,
    TapOffset,
    Taps,
    WeightPrefetch,
    plan_weight_prefetch,
    run_microkernel,
)
from custom_ops.microkernels.output import StoreOps, create_plain_store
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div
from ortnorm.planning.row_partition import choose_chunk_channels


def pack_weights(weights: View3D, input_channels: int, output_channels: int, panel: Matrix) -> None:
    """Copy `weights[input][output][0]`, which may have any strides, to `panel[input][output]`.

    `output_channels` is at most 16. The panel's other lanes stay as they are.
    """
    for input_channel in range(input_channels):
        for output_channel in range(output_channels):
            panel[input_channel][output_channel] = weights[input_channel][output_channel][0]


@always_inline
def _run_steps(
    mr: int, nr: int, zero: Vec, params: GemmParams, start: Triple, count: int, prefetch: WeightPrefetch
) -> None:
    batch, row, panel = start
    for step in range(count):
        run_microkernel(mr, nr, zero, params, (batch, row, panel + step * nr), prefetch)


@always_inline
def _compute_panel_block(
    nr: int, zero: Vec, params: GemmParams, start: tuple[int, int], step_count: int, prefetches_weights: bool
) -> None:
    """Compute all rows of `step_count * nr` panels. `start` is the index in the batch and the first panel."""
    batch, panel = start
    config = get_gemm_config(params.weights)
    prefetch = plan_weight_prefetch(prefetches_weights, params, step_count * nr)
    row = 0
    while row < params.input.row_count:
        remaining = params.input.row_count - row
        # Fewer than four rows leave the FMA units idle, so 7 to 9 are split evenly.
        if config.mr >= 6 and (remaining == 6 or remaining > 9):
            _run_steps(6, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 6
        elif config.mr >= 6 and (remaining == 5 or remaining == 9):
            _run_steps(5, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 5
        elif config.mr >= 4 and remaining >= 4:
            _run_steps(4, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 4
        elif config.mr >= 4 and remaining == 3:
            _run_steps(3, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 3
        elif remaining >= 2:
            _run_steps(2, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 2
        else:
            _run_steps(1, nr, zero, params, (batch, row, panel), step_count, prefetch)
            row += 1


def _compute_l2_blocks(params: GemmParams) -> int:
    """Compute the leading panels in blocks whose weights stay in L2. Return how many panels that covers.

    for block of panels:
        for rows, MR at a time:  # They stay in L1.
            for panels, NR at a time:
                run_microkernel
    """
    nr = get_gemm_config(params.weights).nr
    step_vectors = nr * max(params.taps.tap_count * params.taps.channel_count, 1)
    if step_vectors <= TUNING.l1_weight_vectors or params.input.row_count <= TUNING.max_streaming_rows:
        return 0
    panel = 0
    while True:
        step_count = min(TUNING.gemm_block_vectors // step_vectors, (params.column_count // LANES - panel) // nr)
        if step_count < TUNING.min_gemm_block_steps:
            return panel
        _compute_panel_block(nr, splat(0), params, (0, panel), step_count, True)
        panel += step_count * nr


def _compute_thin_panels(params: GemmParams, batch: int) -> int:
    """Compute the leading panels of one or two rows, several at a time. Return how many panels that covers."""
    config = get_gemm_config(params.weights)
    row_count = params.input.row_count
    nr = config.single_row_nr // row_count
    if nr <= config.nr:
        return 0
    step_count = params.column_count // (nr * LANES)
    prefetch = plan_weight_prefetch(True, params, nr)
    if row_count == 1:
        _run_steps(1, config.single_row_nr, splat(0), params, (batch, 0, 0), step_count, prefetch)
    else:
        _run_steps(2, config.single_row_nr // 2, splat(0), params, (batch, 0, 0), step_count, prefetch)
    return step_count * nr


@always_inline
def _compute_panels(params: GemmParams, batch: int, first_panel: int, prefetches_weights: bool) -> None:
    """Compute one product from `first_panel` on.

    for panels, NR at a time:    # Their weights stay in L1.
        for rows, MR at a time:  # They stream from L2.
            run_microkernel
    """
    config = get_gemm_config(params.weights)
    panel = _compute_thin_panels(params, batch) if 0 < params.input.row_count <= 2 else first_panel
    while panel * LANES < params.column_count:
        remaining = params.column_count - panel * LANES
        if config.nr >= 4 and remaining >= 4 * LANES:
            _compute_panel_block(4, splat(0), params, (batch, panel), 1, prefetches_weights)
            panel += 4
        elif config.nr >= 2 and remaining >= 2 * LANES:
            _compute_panel_block(2, splat(0), params, (batch, panel), 1, prefetches_weights)
            panel += 2
        elif remaining > LANES // 2:
            _compute_panel_block(1, splat(0), params, (batch, panel), 1, prefetches_weights)
            panel += 1
        else:
            _compute_panel_block(1, create_half_vector(), params, (batch, panel), 1, prefetches_weights)
            panel += 1


def compute_gemm_tile(params: GemmParams, batch_size: int) -> None:
    """Compute `batch_size` independent products, such as one for each group of a convolution.

    A single product with many long panels is faster in the order of `_compute_l2_blocks`, which leaves a remainder.
    """
    first_panel = _compute_l2_blocks(params) if batch_size == 1 else 0
    for batch in range(batch_size):
        _compute_panels(params, batch, first_panel, True)


def compute_transformed_tile(params: GemmParams, point_count: int) -> None:
    """Compute one product for each point of a transform. Of `params.store_ops`, only `accumulates` applies.

    Its weights are in cache and its sums are short, so it is compiled without weight prefetches and other store ops.
    """
    plain_params = params._replace(store_ops=create_plain_store(params.store_ops.accumulates))
    for point in range(point_count):
        _compute_panels(plain_params, point, 0, False)


def compute_split_gemm(params: GemmParams, batch_size: int, max_sum_length: int) -> None:
    """Like `compute_gemm_tile`, but each sum has about `max_sum_length` terms at most. The last applies `store_ops`."""
    offsets, tap_count, channels = params.taps
    chunk_channels = choose_chunk_channels(channels, max_sum_length)
    for chunk in range(ceil_div(channels, chunk_channels)):
        channel = chunk * chunk_channels
        channel_count = min(chunk_channels, channels - channel)
        taps_per_sum = max(max_sum_length // channel_count, 1)
        for part in range(max(ceil_div(tap_count, taps_per_sum), 1)):
            first_tap = part * taps_per_sum
            is_last = channel + channel_count == channels and first_tap + taps_per_sum >= tap_count
            part_params = params._replace(
                input=params.input._replace(data=params.input.data[:, channel:]),
                taps=Taps(offsets[first_tap:], min(taps_per_sum, tap_count - first_tap), channel_count),
                weights=params.weights[..., channel * LANES :],
                store_ops=select_store_ops(params.store_ops, chunk == 0 and part == 0, is_last),
            )
            compute_gemm_tile(part_params, batch_size)


def select_store_ops(store_ops: StoreOps, is_first: bool, is_last: bool) -> StoreOps:
    """Return those for one part of a sum."""
    accumulates = store_ops.accumulates or not is_first
    return store_ops._replace(accumulates=accumulates) if is_last else create_plain_store(accumulates)


class MatrixRows(NamedTuple):
    """Row `i` starts at `data[offsets[i]:]`. The offsets are in ascending order."""

    data: FloatPointer
    offsets: Pointer[int]
    row_count: int
    prefetch_distance: int


def multiply_rows(
    rows: MatrixRows,
    weights: View3D,
    shape: tuple[int, int],
    output: Matrix,
    store_ops: StoreOps,
    scales: GemmScales | None,
) -> None:
    """Compute a plain matrix product. `weights` are indexed by panel and input channel, and have `shape` unpacked."""
    input_channels, output_channels = shape
    valid_range = 0, rows.offsets[rows.row_count - 1] + 1
    params = GemmParams(
        input=GemmInput(add_axis(rows.data, 0), rows.offsets, rows.row_count, rows.prefetch_distance, valid_range),
        taps=Taps(copy_to_stack(TapOffset(0, 0)), 1, input_channels),
        weights=weights,
        column_count=output_channels,
        pads_half_panel=False,
        output=add_axis(output, 0),
        store_ops=store_ops,
        scales=scales,
    )
    compute_gemm_tile(params, 1)


def multiply_chunks(
    rows: MatrixRows, weights: View3D, shape: tuple[int, int], chunk_channels: int, output: Matrix, store_ops: StoreOps
) -> None:
    """Like `multiply_rows`, but each sum has at most `chunk_channels` terms. The last chunk applies `store_ops`."""
    input_channels, output_channels = shape
    start = 0
    while start < input_channels:
        end = min(start + chunk_channels, input_channels)
        chunk_ops = select_store_ops(store_ops, start == 0, end == input_channels)
        chunk_rows = rows._replace(data=rows.data[start:])
        multiply_rows(chunk_rows, weights[:, start:], (end - start, output_channels), output, chunk_ops, None)
        start = end
