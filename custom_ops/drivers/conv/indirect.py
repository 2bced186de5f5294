"""The driver of a direct convolution whose GEMM reads the input in place, and skips the taps in the padding.

It serves where packing would cost more than it saves: with a large dilation or stride, and with small groups. A task
sorts its pixels into *boxes*: sets of rows and a range of columns, within which the same taps read the input.
"""

from typing import NamedTuple

from custom_ops.drivers.conv.materialization import get_sliding_window, materialize_input
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, add_axis, create_view3d, get_stride, view_rows
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import copy_elements
from custom_ops.microkernels.gemm import ALL_OFFSETS, GemmInput, GemmParams, TapOffset, Taps
from custom_ops.microkernels.output import create_plain_store
from custom_ops.primitives.conv.problem import ConvProblem, merge_groups
from custom_ops.primitives.conv.tensor_io import OutputRow, store_output_row
from custom_ops.primitives.gemm import compute_split_gemm
from ortnorm.planning.arithmetic import LANES, compute_padded_stride, count_elements
from ortnorm.planning.geometry import count_panels
from ortnorm.planning.row_partition import MAX_GEMM_ROWS, RowPartition, RowTask, count_row_tasks, get_row_task
from ortnorm.planning.unpacked_plan import partition_indirect
from ortnorm.planning.windows import SlidingWindow, find_valid_taps, get_input_position, unravel_row


class _Params(NamedTuple):
    problem: ConvProblem
    window: SlidingWindow
    x: FloatPointer
    partition: RowPartition


class _Box(NamedTuple):
    rows: Pointer[int]
    row_count: int
    left: int
    right: int


class _Scratchpad(NamedTuple):
    rows: Pointer[int]
    row_offsets: Pointer[int]
    tap_offsets: Pointer[TapOffset]
    box_sums: Matrix
    sums: FloatPointer
    """Those of the whole task, in the order of the output."""


def _bind_scratchpad(params: _Params, allocator: Allocator) -> _Scratchpad:
    pixel_stride = compute_padded_stride(params.problem.output.channels)
    return _Scratchpad(
        rows=allocator.allocate_array(MAX_GEMM_ROWS, 0),
        row_offsets=allocator.allocate_array(MAX_GEMM_ROWS, 0),
        tap_offsets=allocator.allocate_array(count_elements(params.window.kernel_shape), TapOffset(0, 0)),
        box_sums=allocator.allocate_matrix(MAX_GEMM_ROWS, pixel_stride),
        sums=allocator.allocate_floats(MAX_GEMM_ROWS * pixel_stride),
    )


def _get_input_offset(params: _Params, z: int, y: int, x: int) -> int:
    _, height, width = params.window.input_shape
    return ((z * height + y) * width + x) * params.problem.input.channels


def _find_row_taps(window: SlidingWindow, row: int) -> tuple[tuple[int, int], tuple[int, int]]:
    _, z, y = unravel_row(window, row)
    return find_valid_taps(window, 0, z), find_valid_taps(window, 1, y)


def _list_taps(params: _Params, box: _Box, tap_offsets: Pointer[TapOffset]) -> int:
    """Return their count."""
    window = params.window
    tap_strides = params.problem.tap_strides
    z_taps, y_taps = _find_row_taps(window, box.rows[0])
    x_taps = find_valid_taps(window, 2, box.left)
    dilations = window.dilations
    count = 0
    for z in range(z_taps[0], z_taps[1]):
        for y in range(y_taps[0], y_taps[1]):
            for x in range(x_taps[0], x_taps[1]):
                tap_offsets[count] = TapOffset(
                    input=_get_input_offset(params, z * dilations[0], y * dilations[1], x * dilations[2]),
                    weights=(z * tap_strides[0] + y * tap_strides[1] + x)
                    * get_stride(params.problem.packed_weights[0]),
                )
                count += 1
    return count


def _list_pixels(params: _Params, box: _Box, row_offsets: Pointer[int]) -> int:
    """Return their count."""
    window = params.window
    count = 0
    for index in range(box.row_count):
        sample, z, y = unravel_row(window, box.rows[index])
        input_slice = sample * window.input_shape[0] + get_input_position(window, 0, z, 0)
        top = get_input_position(window, 1, y, 0)
        for x in range(box.left, box.right):
            row_offsets[count] = _get_input_offset(params, input_slice, top, get_input_position(window, 2, x, 0))
            count += 1
    return count


def _multiply_box(params: _Params, task: RowTask, box: _Box, scratchpad: _Scratchpad) -> None:
    """The groups are the GEMM's batch."""
    descriptor = params.problem.descriptor
    packed_weights = params.problem.packed_weights
    pixel_count = _list_pixels(params, box, scratchpad.row_offsets)
    tap_count = _list_taps(params, box, scratchpad.tap_offsets)
    panel_stride = get_stride(packed_weights)
    weight_strides = panel_stride, count_panels(descriptor) * panel_stride
    groups = add_axis(params.x, descriptor.input_channels)
    gemm_params = GemmParams(
        input=GemmInput(groups, scratchpad.row_offsets, pixel_count, 0, ALL_OFFSETS),
        taps=Taps(scratchpad.tap_offsets, tap_count, descriptor.input_channels),
        weights=create_view3d(packed_weights[task.first_channel // LANES][0][0], weight_strides),
        column_count=(task.end_channel - task.first_channel) // descriptor.group_count,
        pads_half_panel=False,
        output=add_axis(scratchpad.box_sums, descriptor.output_channels),
        store_ops=create_plain_store(False),
        scales=None,
    )
    compute_split_gemm(gemm_params, descriptor.group_count, TUNING.pointwise_chunk_channels)


def _scatter_box(task: RowTask, box: _Box, box_sums: Matrix, sums: View3D) -> None:
    source = box_sums
    for index in range(box.row_count):
        target = sums[box.rows[index] - task.first_row][-task.first_pixel :]
        for x in range(box.left, box.right):
            copy_elements(source[0], target[x], task.end_channel - task.first_channel)
            source = source[1:]


def _store_sums(params: _Params, task: RowTask, sums: View3D) -> None:
    problem = params.problem
    ungrouped = merge_groups(problem)
    row_count = task.end_row - task.first_row
    pixel_count = task.end_pixel - task.first_pixel
    if pixel_count == params.window.output_shape[2] and not problem.output.plane_stride:  # The rows are contiguous.
        row_count, pixel_count = 1, row_count * pixel_count
    for index in range(row_count):
        sample, z, y = unravel_row(params.window, task.first_row + index)
        output_row = OutputRow(sample, (z, y, task.first_pixel), pixel_count, pixel_stride=1)
        store_output_row(ungrouped, sums[index], output_row, task.first_channel, task.end_channel - task.first_channel)


def _move_equal_rows_to_front(window: SlidingWindow, rows: Pointer[int], row_count: int) -> int:
    """Return how many have the same taps as the first. They stay in ascending order."""
    taps = _find_row_taps(window, rows[0])
    count = 1
    for index in range(1, row_count):
        row = rows[index]
        if _find_row_taps(window, row) == taps:
            for position in range(index, count, -1):
                rows[position] = rows[position - 1]
            rows[count] = row
            count += 1
    return count


@parallel_kernel(_bind_scratchpad)
def _compute_boxes(params: _Params, task_index: int, scratchpad: _Scratchpad) -> None:
    window = params.window
    task = get_row_task(params.partition, task_index)
    sums = view_rows(scratchpad.sums, task.end_pixel - task.first_pixel, task.end_channel - task.first_channel)
    rows = scratchpad.rows
    remaining = task.end_row - task.first_row
    for index in range(remaining):
        rows[index] = task.first_row + index
    while remaining:
        row_count = _move_equal_rows_to_front(window, rows, remaining)
        left = task.first_pixel
        while left < task.end_pixel:
            taps = find_valid_taps(window, 2, left)
            right = left + 1
            while right < task.end_pixel and find_valid_taps(window, 2, right) == taps:
                right += 1
            box = _Box(rows, row_count, left, right)
            _multiply_box(params, task, box, scratchpad)
            _scatter_box(task, box, scratchpad.box_sums, sums)
            left = right
        rows = rows[row_count:]
        remaining -= row_count
    _store_sums(params, task, sums)


def run_indirect_conv(runtime: Runtime, problem: ConvProblem) -> None:
    window = get_sliding_window(problem)
    partition = partition_indirect(problem.descriptor, window, problem.batch_size, runtime.thread_count, TUNING)
    params = _Params(problem, window, materialize_input(runtime, problem), partition)
    _compute_boxes(runtime, params, count_row_tasks(partition))
