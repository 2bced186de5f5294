"""Computes a block's inner convolution as GEMM tiles.

A transposed convolution has one set of GEMMs for each *phase*: each value of the output index modulo the stride.
"""

import math
from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import Matrix, View3D, add_axis, create_view3d, get_stride
from custom_ops.dsl.vector import load, max_nonnegative, reduce_sum, splat
from custom_ops.microkernels.gemm import GemmInput, GemmParams, TapOffset, Taps
from custom_ops.microkernels.output import StoreOps, create_plain_store
from custom_ops.primitives.conv.block import Block, get_input_origin
from custom_ops.primitives.conv.block_output import store_accumulators
from custom_ops.primitives.conv.input_packing import alias_input, can_alias_input, pack_block_input
from custom_ops.primitives.conv.problem import ConvProblem, is_plain_output
from custom_ops.primitives.conv.scratchpad import ConvScratchpad, get_chunk_input
from custom_ops.primitives.conv.weight_transform import WeightScratchpad, transform_inner_tap
from custom_ops.primitives.gemm import compute_gemm_tile, compute_transformed_tile
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from custom_ops.primitives.padding import compute_valid_range
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div, compute_padded_stride, count_elements, unravel_index
from ortnorm.planning.conv_plan import ConvPlan, count_chunk_channels, count_chunks, has_transform
from ortnorm.planning.geometry import count_panels, get_tap_offset
from ortnorm.planning.tiling import (
    compute_inner_extent,
    count_rows,
    get_inner_tap_counts,
    get_phase_counts,
    is_transformed,
)

_ALL_PIXELS = -1


class _GemmTarget(NamedTuple):
    data: View3D
    """It is indexed by point and row."""
    column_count: int
    is_scratchpad: bool
    last_store_ops: StoreOps


def _target_scratchpad(problem: ConvProblem, accumulators: View3D, first_panel: int) -> _GemmTarget:
    column_count = get_stride(accumulators[0])
    used_lanes = problem.descriptor.pixels_per_vector * problem.descriptor.output_channels
    if used_lanes <= first_panel * LANES + column_count - LANES // 2:
        column_count -= LANES // 2
    return _GemmTarget(accumulators, column_count, True, create_plain_store(False))


def _fill_row_offsets(block: Block, scratchpad: ConvScratchpad) -> None:
    depth, height, width = block.plan.axes
    strides = block.layout.strides.transformed
    row = 0
    for z in range(block.grid[0] * depth.rows_per_group):
        for y in range(block.grid[1] * height.rows_per_group):
            offset = z * depth.inner.stride * strides[0] + y * height.inner.stride * strides[1]
            for x in range(block.grid[2] * width.rows_per_group):
                scratchpad.row_offsets[row] = offset + x * width.inner.stride * strides[2]
                row += 1


def _get_inner_tap_offset(plan: ConvPlan, axis: int, phase: Triple, tap: int) -> int:
    """Return a negative value if `phase` does not use `tap`."""
    if axis == 2 and plan.inner.pixels_per_vector > 1:  # The packed taps are the window's positions already.
        return tap
    return get_tap_offset(plan.inner, axis, plan.axes[axis].inner.start, phase[axis], tap)


def _get_max_sum_length(plan: ConvPlan) -> int:
    return TUNING.max_transformed_sum_length if has_transform(plan) else TUNING.max_direct_sum_length


def _list_taps(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad, phase: Triple, pixel: int) -> Taps:
    """List the inner taps of `phase`, for one of the pixels that share a vector or for _ALL_PIXELS.

    Taps that are contiguous in memory are merged into one. The result's `channel_count` is how many are merged.
    """
    plan = block.plan
    inner = plan.inner
    strides = block.layout.strides.transformed
    kernel_depth, kernel_height, kernel_width = get_inner_tap_counts(plan.axes)
    tap_strides = (kernel_height * kernel_width, kernel_width) if has_transform(plan) else problem.tap_strides
    is_ascending = (not inner.is_transposed and inner.dilations[2] == 1) or inner.pixels_per_vector > 1
    is_contiguous = pixel == _ALL_PIXELS and is_ascending and strides[2] == inner.input_channels
    merged_count = (
        kernel_width if is_contiguous and kernel_width * inner.input_channels <= _get_max_sum_length(plan) else 1
    )
    tap_count = 0
    for z in range(kernel_depth):
        for y in range(kernel_height):
            offset_z = _get_inner_tap_offset(plan, 0, phase, z)
            offset_y = _get_inner_tap_offset(plan, 1, phase, y)
            if offset_z < 0 or offset_y < 0:
                continue
            for x in range(kernel_width // merged_count if pixel == _ALL_PIXELS else inner.kernel_shape[2]):
                tap = x if pixel == _ALL_PIXELS else get_tap_offset(inner, 2, plan.axes[2].inner.start, pixel, x)
                offset_x = _get_inner_tap_offset(plan, 2, phase, tap)
                if offset_x >= 0:
                    scratchpad.tap_offsets[tap_count] = TapOffset(
                        input=offset_z * strides[0] + offset_y * strides[1] + offset_x * strides[2],
                        weights=(z * tap_strides[0] + y * tap_strides[1] + tap) * plan.chunk_channels * LANES,
                    )
                    tap_count += 1
    return Taps(scratchpad.tap_offsets, tap_count, merged_count)


def _transform_panel(
    problem: ConvProblem,
    plan: ConvPlan,
    phase: Triple,
    chunk: int,
    panel: int,
    target: Matrix,
    scratchpad: WeightScratchpad,
) -> None:
    """Transform the weights of the inner taps that `phase` uses."""
    tap_counts = get_inner_tap_counts(plan.axes)
    packed = problem.packed_weights[panel][:, chunk * plan.chunk_channels :]
    for index in range(count_elements(tap_counts)):
        tap = unravel_index(index, tap_counts)
        min_offset = min(
            _get_inner_tap_offset(plan, 0, phase, tap[0]),
            _get_inner_tap_offset(plan, 1, phase, tap[1]),
            _get_inner_tap_offset(plan, 2, phase, tap[2]),
        )
        if min_offset >= 0:
            transform_inner_tap(problem, plan, tap, packed, count_chunk_channels(plan, chunk), target, scratchpad)


def _get_valid_range(problem: ConvProblem, block: Block) -> tuple[int, int]:
    depth, height, _ = block.plan.axes
    strides = block.layout.strides.transformed
    return compute_valid_range(
        problem.input.padding,
        origin=(get_input_origin(block, 0), get_input_origin(block, 1)),
        shape=(compute_inner_extent(depth, block.grid[0]), compute_inner_extent(height, block.grid[1])),
        strides=(strides[0], strides[1]),
        is_transformed=(is_transformed(depth), is_transformed(height)),
    )


def _multiply_panels(
    problem: ConvProblem,
    block: Block,
    scratchpad: ConvScratchpad,
    phase: Triple,
    taps: Taps,
    first_panel: int,
    target: _GemmTarget,
) -> None:
    """`taps` is from `_list_taps`.

    for chunk of input channels:
        transform the weights, unless the algorithm is direct
        for as many taps as one float32 sum may have:
            compute_transformed_tile, or compute_gemm_tile if the algorithm is direct
    """
    plan = block.plan
    descriptor = problem.descriptor
    strides = block.layout.strides
    panel_count = ceil_div(target.column_count, LANES)
    row_count = count_rows(plan.axes, block.grid)
    prefetch_distance = TUNING.prefetch_rows * strides.transformed[2] if has_transform(plan) else 0
    valid_range = _get_valid_range(problem, block)
    # Pixels that share a vector have their taps at different columns. A sum that ended within a row of taps would
    # round differently for each, and a constant input would not give a constant output.
    taps_per_row = max(1, plan.axes[2].inner.tap_count // taps.channel_count) if descriptor.pixels_per_vector > 1 else 1
    first_panel += block.outputs.sample % descriptor.group_count * count_panels(descriptor)
    weights = scratchpad.transformed_weights if has_transform(plan) else problem.packed_weights[first_panel:, 0]
    for chunk in range(count_chunks(plan)):
        if has_transform(plan):
            for index in range(panel_count):
                panel = first_panel + index
                _transform_panel(problem, plan, phase, chunk, panel, weights[index], scratchpad.weight_scratchpad)
        data = add_axis(get_chunk_input(block, scratchpad, chunk), strides.point)
        channel_count = taps.channel_count * count_chunk_channels(plan, chunk)
        taps_per_sum = max(1, _get_max_sum_length(plan) // (channel_count * taps_per_row)) * taps_per_row
        part_count = max(1, ceil_div(taps.tap_count, taps_per_sum))
        for part in range(part_count):
            is_last = part == part_count - 1 and chunk == count_chunks(plan) - 1
            store_ops = target.last_store_ops if is_last else create_plain_store(False)
            first_tap = part * taps_per_sum
            params = GemmParams(
                input=GemmInput(data, scratchpad.row_offsets, row_count, prefetch_distance, valid_range),
                taps=Taps(taps.offsets[first_tap:], min(taps_per_sum, taps.tap_count - first_tap), channel_count),
                weights=weights,
                column_count=target.column_count,
                pads_half_panel=target.is_scratchpad,
                output=target.data,
                store_ops=store_ops._replace(accumulates=chunk > 0 or part > 0),
                scales=None,
            )
            if has_transform(plan):
                compute_transformed_tile(params, plan.point_count)
            else:
                compute_gemm_tile(params, 1)


def _recompute_nonfinite_sums(
    problem: ConvProblem, block: Block, scratchpad: ConvScratchpad, phase: Triple, accumulators: View3D
) -> None:
    """Pixels that share a vector multiply each other's inputs by zero, which spreads NaN and infinity among them.

    So each sum that is not finite is computed again, from its own taps alone.
    """
    sums = accumulators[0]
    row_count = count_elements(block.grid)
    maximum = splat(0)
    for row in range(row_count):
        maximum = max_nonnegative(maximum, abs(load(sums[row], 0)))
    is_finite = reduce_sum(maximum * 0) == 0
    if is_finite:
        return
    channels = problem.descriptor.output_channels
    for pixel in range(problem.descriptor.pixels_per_vector):
        taps = _list_taps(problem, block, scratchpad, phase, pixel)
        _multiply_panels(problem, block, scratchpad, phase, taps, 0, _target_scratchpad(problem, accumulators[1:], 0))
        for row in range(row_count):
            for lane in range(pixel * channels, (pixel + 1) * channels):
                if not math.isfinite(sums[row][lane]):
                    sums[row][lane] = accumulators[1][row][lane]


def _can_store_directly(problem: ConvProblem, block: Block) -> bool:
    """Return whether the GEMM's rows are consecutive pixels of the output, so that it can write them itself."""
    descriptor = problem.descriptor
    depth, height, width = block.grid
    _, output_height, output_width = problem.output.shape
    is_contiguous = (depth == 1 or height == output_height) and (depth * height == 1 or width == output_width)
    is_direct = not has_transform(block.plan) and not descriptor.is_transposed and descriptor.pixels_per_vector == 1
    has_whole_halves = descriptor.output_channels % (LANES // 2) == 0 and descriptor.group_count == 1
    return is_contiguous and is_direct and has_whole_halves and is_plain_output(problem.output)


def _compute_into_output(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad) -> None:
    output = problem.output
    sample, (z, y, x), _, first_panel, end_panel = block.outputs
    pixel = ((sample * output.shape[0] + z) * output.shape[1] + y) * output.shape[2] + x
    first_channel = first_panel * LANES
    tile = OutputTile(
        data=add_axis(output.data, output.channels)[pixel:, first_channel:],
        residual=add_axis(output.residual, output.channels)[pixel:, first_channel:],
        row_count=count_elements(block.grid),
        first_channel=first_channel,
        channel_count=min(end_panel * LANES, output.channels) - first_channel,
    )
    epilogue = LayerEpilogue(output.table, output.post_ops)
    target = _GemmTarget(add_axis(tile.data, 0), tile.channel_count, False, create_store_ops(epilogue, tile, False))
    taps = _list_taps(problem, block, scratchpad, (0, 0, 0), _ALL_PIXELS)
    _multiply_panels(problem, block, scratchpad, (0, 0, 0), taps, first_panel, target)
    finish_tile(epilogue, tile)


def compute_packed_block(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad) -> None:
    """Compute a block whose input is in `scratchpad.transformed_input`.

    for phase:
        for panels, `plan.tile_panels` at a time:
            multiply at every point
            transform back, and store
    """
    plan = block.plan
    phase_counts = get_phase_counts(plan.axes)
    _fill_row_offsets(block, scratchpad)
    if _can_store_directly(problem, block):
        _compute_into_output(problem, block, scratchpad)
        return
    for phase_index in range(count_elements(phase_counts)):
        phase = unravel_index(phase_index, phase_counts)
        taps = _list_taps(problem, block, scratchpad, phase, _ALL_PIXELS)
        panel = block.outputs.first_panel
        while panel < block.outputs.end_panel:
            row_stride = min(plan.tile_panels, block.outputs.end_panel - panel) * LANES
            point_stride = compute_padded_stride(count_rows(plan.axes, block.grid) * row_stride)
            accumulators = create_view3d(scratchpad.accumulators, (point_stride, row_stride))
            _multiply_panels(
                problem, block, scratchpad, phase, taps, panel, _target_scratchpad(problem, accumulators, panel)
            )
            # With a transform, the direct fallback handles values that are not finite.
            if problem.descriptor.pixels_per_vector > 1 and not has_transform(plan):
                _recompute_nonfinite_sums(problem, block, scratchpad, phase, accumulators)
            store_accumulators(problem, block, scratchpad, phase, accumulators, panel)
            panel += plan.tile_panels


def compute_block(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad) -> None:
    if can_alias_input(problem, block.plan):
        block, scratchpad = alias_input(problem, block, scratchpad)
    else:
        pack_block_input(problem, block, scratchpad)
    compute_packed_block(problem, block, scratchpad)
