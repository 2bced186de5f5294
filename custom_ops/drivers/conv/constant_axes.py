"""Finds the spatial axes along which a convolution's input is constant, as on a blank page or in silence.

A direct convolution gives equal outputs along such an axis. A fast algorithm rounds differently at each position of
a tile, and a following norm, which finds no other variance, amplifies that by up to 1 / sqrt(epsilon). So these axes
run directly. An axis mask has bit 0 for the depth, bit 1 for the height and bit 2 for the width.
"""

from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Pointer, add_axis, allocate_stack
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.simplification import remove_padding
from custom_ops.primitives.conv.tensor_io import pack_input_window
from custom_ops.primitives.padding import Window, get_source_shape
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div, has_bit, replace_axis, split_range, unravel_index

_HEIGHT_BIT = 1 << 1
_WIDTH_BIT = 1 << 2
_SEGMENT_PIXELS = 24
_SEGMENT_CHANNELS = 64
_SAMPLES_PER_TASK = 64
_MAX_TASKS = 64


class _Segment(NamedTuple):
    """Some channels of consecutive pixels in one row of the input."""

    sample: int
    position: Triple
    pixel_count: int
    first_channel: int
    channel_count: int


class _Buffers(NamedTuple):
    values: FloatPointer
    reference: FloatPointer


class _Search(NamedTuple):
    problem: ConvProblem
    candidate_axes: int
    task_count: int
    results: Pointer[int]
    """An axis mask for each task."""


def _load_pixels(
    problem: ConvProblem, segment: _Segment, position: Triple, pixel_count: int, target: FloatPointer
) -> None:
    """Load the segment's channels at `position`, after the norm and the activation."""
    z, y, x = position
    rows = add_axis(add_axis(target, segment.channel_count), 0)
    window = Window(z, y, y + 1, x, x + pixel_count)
    pack_input_window(problem, segment.sample, segment.first_channel, segment.channel_count, window, rows)


def _filter_axes(problem: ConvProblem, segment: _Segment, axes: int, buffers: _Buffers) -> int:
    """Return those of `axes` along which the segment equals the input at index 0 of the axis."""
    _load_pixels(problem, segment, segment.position, segment.pixel_count, buffers.values)
    values = add_axis(buffers.values, segment.channel_count)
    for axis in range(3):
        if has_bit(axes, axis):
            is_width = axis == 2  # Then all pixels are compared with one.
            origin = replace_axis(segment.position, axis, 0)
            _load_pixels(problem, segment, origin, 1 if is_width else segment.pixel_count, buffers.reference)
            reference = add_axis(buffers.reference, 0 if is_width else segment.channel_count)
            differs = False
            for pixel in range(segment.pixel_count):
                for channel in range(segment.channel_count):
                    differs |= values[pixel][channel] != reference[pixel][channel]
            if differs:
                axes -= 1 << axis
    return axes


def _probe_centre(problem: ConvProblem, sample: int, axes: int, buffer: FloatPointer) -> int:
    """Return `axes` without the height and the width, where neighbours at the centre differ along them.

    This one load settles most images.
    """
    depth, height, width = get_source_shape(problem.input.padding)
    channel_count = min(problem.descriptor.input_channels, LANES)
    last_row = min(height - 1, 1)
    last_column = min(width - 1, 1)
    top = (height - 1) // 2
    left = (width - 1) // 2
    pixels = add_axis(add_axis(buffer, channel_count), 2 * channel_count)
    pack_input_window(
        problem,
        sample,
        0,
        channel_count,
        Window(depth // 2, top, top + last_row + 1, left, left + last_column + 1),
        pixels,
    )
    for channel in range(channel_count):
        if pixels[last_row][0][channel] != pixels[0][0][channel]:
            axes &= ~_HEIGHT_BIT
        if pixels[0][last_column][channel] != pixels[0][0][channel]:
            axes &= ~_WIDTH_BIT
    return axes


def _search_sample(problem: ConvProblem, sample: int, axes: int, buffers: _Buffers) -> int:
    """Return those of `axes` along which the sample is constant. Zeros are exact under any algorithm, and give 0."""
    depth, height, width = get_source_shape(problem.input.padding)
    channels = problem.descriptor.input_channels
    axes = _probe_centre(problem, sample, axes, buffers.values)
    if not axes:
        return 0

    grid = depth * height, ceil_div(width, _SEGMENT_PIXELS), ceil_div(channels, _SEGMENT_CHANNELS)
    segment_count = grid[0] * grid[1] * grid[2]
    has_nonzero = False
    for index in range(segment_count // 2, segment_count // 2 + segment_count):  # Margins are blank most often.
        row, column, chunk = unravel_index(index % segment_count, grid)
        x = column * _SEGMENT_PIXELS
        first_channel = chunk * _SEGMENT_CHANNELS
        pixel_count = min(_SEGMENT_PIXELS, width - x)
        channel_count = min(_SEGMENT_CHANNELS, channels - first_channel)
        segment = _Segment(sample, (row // height, row % height, x), pixel_count, first_channel, channel_count)
        axes = _filter_axes(problem, segment, axes, buffers)
        if not axes:
            return 0
        for element in range(0 if has_nonzero else pixel_count * channel_count):
            has_nonzero |= buffers.values[element] != 0
    return axes if has_nonzero else 0


def _bind_buffers(search: _Search, allocator: Allocator) -> _Buffers:
    size = _SEGMENT_PIXELS * _SEGMENT_CHANNELS
    return _Buffers(allocator.allocate_floats(size), allocator.allocate_floats(size))


@parallel_kernel(_bind_buffers)
def _search_samples(search: _Search, task: int, buffers: _Buffers) -> None:
    problem = search.problem
    first, end = split_range(problem.batch_size * problem.descriptor.group_count, search.task_count, task)
    constant_axes = 0
    for sample in range(first, end):
        if constant_axes != search.candidate_axes:
            constant_axes |= _search_sample(problem, sample, search.candidate_axes - constant_axes, buffers)
    search.results[task] = constant_axes


def find_constant_axes(runtime: Runtime, problem: ConvProblem) -> int:
    """Return the mask of the axes along which any group of any sample is constant."""
    candidate_axes = 0
    for axis in range(3):
        if problem.descriptor.kernel_shape[axis] > 1 and problem.output.shape[axis] > 1:
            candidate_axes |= 1 << axis
    if not candidate_axes or min(get_source_shape(problem.input.padding)) == 0:
        return 0
    task_count = min(ceil_div(problem.batch_size * problem.descriptor.group_count, _SAMPLES_PER_TASK), _MAX_TASKS)
    results = allocate_stack(_MAX_TASKS, 0)
    _search_samples(runtime, _Search(remove_padding(problem), candidate_axes, task_count, results), task_count)
    constant_axes = 0
    for task in range(0 if runtime.has_failed() else task_count):
        constant_axes |= results[task]
    return constant_axes
