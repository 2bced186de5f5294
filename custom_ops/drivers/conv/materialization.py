"""Applies a convolution's prologue to its whole input, for the drivers that read the input in place."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, View4D, view_pixels
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import bind_nothing
from custom_ops.primitives.conv.problem import ConvProblem, is_plain_input, merge_groups
from custom_ops.primitives.conv.simplification import remove_padding
from custom_ops.primitives.conv.tensor_io import pack_input_window
from custom_ops.primitives.padding import Padding, Window, get_padded_shape, get_source_shape
from ortnorm.planning.arithmetic import count_elements, split_range
from ortnorm.planning.norm_partition import choose_task_count
from ortnorm.planning.windows import SlidingWindow
from ortnorm.schemas.common import PadMode


class _Params(NamedTuple):
    problem: ConvProblem
    target: View4D
    task_count: int


def _is_zero_padding(padding: Padding) -> bool:
    is_upsampled = max(padding.depth.upsample, padding.height.upsample, padding.width.upsample) > 1
    return padding.mode == PadMode.constant and not is_upsampled


def can_read_unpacked(problem: ConvProblem) -> bool:
    return is_plain_input(problem.input) and _is_zero_padding(problem.input.padding)


def get_sliding_window(problem: ConvProblem) -> SlidingWindow:
    """Return the window over the result of `materialize_input`."""
    padding = problem.input.padding
    descriptor = problem.descriptor
    window = SlidingWindow(
        input_shape=get_source_shape(padding),
        output_shape=problem.output.shape,
        kernel_shape=descriptor.kernel_shape,
        strides=descriptor.strides,
        dilations=descriptor.dilations,
        pads_before=(padding.depth.pad_before, padding.height.pad_before, padding.width.pad_before),
    )
    if _is_zero_padding(padding):
        return window
    return window._replace(input_shape=get_padded_shape(padding), pads_before=(0, 0, 0))


def write_input_pixels(problem: ConvProblem, pixel: int, end_pixel: int, target: View4D) -> None:
    """Write a range of the padded input's pixels, numbered through the whole batch, to their indices in `target`."""
    depth, height, width = get_padded_shape(problem.input.padding)
    while pixel < end_pixel:
        row, left = divmod(pixel, width)
        input_slice, y = divmod(row, height)
        sample, z = divmod(input_slice, depth)
        right = min(width, left + end_pixel - pixel)
        window = Window(z, y, y + 1, left, right)
        pack_input_window(problem, sample, 0, problem.input.channels, window, target[input_slice][y:, left:])
        pixel += right - left


def count_padded_pixels(problem: ConvProblem) -> int:
    return problem.batch_size * count_elements(get_padded_shape(problem.input.padding))


@parallel_kernel(bind_nothing)
def _write_pixels(params: _Params, task: int, _: int) -> None:
    start, end = split_range(count_padded_pixels(params.problem), params.task_count, task)
    write_input_pixels(params.problem, start, end, params.target)


def materialize_input(runtime: Runtime, problem: ConvProblem) -> FloatPointer:
    """Return the result of the prologue, without any zero padding. It is the input itself if that is possible."""
    if can_read_unpacked(problem):
        return problem.input.tensors[0].data
    if _is_zero_padding(problem.input.padding):
        problem = remove_padding(problem)
    shape = get_padded_shape(problem.input.padding)
    pixel_count = count_padded_pixels(problem)
    element_count = pixel_count * problem.input.channels
    data = FloatPointer(runtime.allocate_temporary(element_count * FLOAT_BYTES))
    ungrouped = merge_groups(problem)
    task_count = choose_task_count(pixel_count, element_count, TUNING)
    _write_pixels(runtime, _Params(ungrouped, view_pixels(data, shape, problem.input.channels), task_count), task_count)
    return data
