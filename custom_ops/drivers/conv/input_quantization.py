"""Quantizes a convolution's input in two parallel passes, because the scale depends on the whole tensor.

for block of pixels: apply the prologue, and take the range while the block is in cache
for block of pixels: quantize, to floats or to padded int16
"""

from typing import NamedTuple

from custom_ops.drivers.conv.materialization import count_padded_pixels, write_input_pixels
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Int16PairPointer, Pointer, allocate_stack, view_pixels
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import Allocator, bind_nothing
from custom_ops.microkernels.copy import fill_elements
from custom_ops.microkernels.dynamic_quantization import (
    Quantizer,
    ValueRange,
    create_quantizer,
    create_zero_range,
    find_range,
    merge_ranges,
    quantize_elements,
    store_dequantized,
    store_quantized,
)
from custom_ops.primitives.conv.problem import ConvProblem, InputTensor, is_plain_input, merge_groups
from custom_ops.primitives.conv.simplification import remove_padding
from custom_ops.primitives.padding import get_padded_shape, is_padded
from ortnorm.planning.arithmetic import LANES, align_up, ceil_div
from ortnorm.planning.norm_partition import choose_task_count
from ortnorm.planning.row_partition import split_aligned_range
from ortnorm.schemas.activations import Activation

_BLOCK_ELEMENTS = 4096
_MAX_TASKS_PER_THREAD = 2
_MAX_TASKS = 128


class MeasuredInput(NamedTuple):
    problem: ConvProblem
    """Its input is one tensor, which the prologue only pads."""
    quantizer: Quantizer
    is_temporary: bool
    """Whether that tensor may be overwritten."""


class _Pass(NamedTuple):
    problem: ConvProblem
    task_count: int
    target: FloatPointer


class _RangePass(NamedTuple):
    work: _Pass
    ranges: Pointer[ValueRange]


class _RoundingPass(NamedTuple):
    work: _Pass
    quantizer: Quantizer


def _plan_pass(runtime: Runtime, problem: ConvProblem, target: FloatPointer) -> _Pass:
    pixel_count = count_padded_pixels(problem)
    max_task_count = min(ceil_div(pixel_count, LANES), _MAX_TASKS_PER_THREAD * runtime.thread_count, _MAX_TASKS)
    return _Pass(
        merge_groups(problem), choose_task_count(max_task_count, pixel_count * problem.input.channels, TUNING), target
    )


def _get_pixel_range(work: _Pass, task: int) -> tuple[int, int]:
    """It starts at a multiple of LANES, so that the tasks may store whole vectors."""
    return split_aligned_range(count_padded_pixels(work.problem), LANES, work.task_count, task)


def _count_block_pixels(problem: ConvProblem) -> int:
    return align_up(ceil_div(_BLOCK_ELEMENTS, problem.input.channels), LANES)


def _allocate_floats(runtime: Runtime, problem: ConvProblem) -> FloatPointer:
    element_count = count_padded_pixels(remove_padding(problem)) * problem.input.channels
    return FloatPointer(runtime.allocate_temporary(FLOAT_BYTES * align_up(element_count, LANES)))


def _replace_input(problem: ConvProblem, data: FloatPointer) -> ConvProblem:
    problem.input.tensors[0] = InputTensor(data, 0, problem.input.channels)
    return problem._replace(input=problem.input._replace(plane_stride=0, activation=Activation.None_, is_identity=True))


@parallel_kernel(bind_nothing)
def _measure_pixels(params: _RangePass, task: int, _: int) -> None:
    problem, _task_count, values = params.work
    channels = problem.input.channels
    pixels = view_pixels(values, get_padded_shape(problem.input.padding), channels)
    start, task_end = _get_pixel_range(params.work, task)
    value_range = create_zero_range()
    while start < task_end:
        end = min(start + _count_block_pixels(problem), task_end)
        if not is_plain_input(problem.input):
            write_input_pixels(problem, start, end, pixels)
        value_range = merge_ranges(value_range, find_range(values[start * channels :], (end - start) * channels))
        start = end
    params.ranges[task] = value_range


def measure_input(runtime: Runtime, problem: ConvProblem) -> MeasuredInput:
    """Padding and upsampling do not change the range, so they are left to the convolution."""
    is_temporary = not is_plain_input(problem.input)
    values = _allocate_floats(runtime, problem) if is_temporary else problem.input.tensors[0].data
    work = _plan_pass(runtime, remove_padding(problem), values)
    value_range = create_zero_range()
    ranges = allocate_stack(_MAX_TASKS, value_range)
    _measure_pixels(runtime, _RangePass(work, ranges), work.task_count)
    for task in range(0 if runtime.has_failed() else work.task_count):
        value_range = merge_ranges(value_range, ranges[task])
    return MeasuredInput(_replace_input(problem, values), create_quantizer(value_range), is_temporary)


@parallel_kernel(bind_nothing)
def _round_to_floats(params: _RoundingPass, task: int, _: int) -> None:
    conv_input = params.work.problem.input
    start, end = _get_pixel_range(params.work, task)
    offset = start * conv_input.channels
    count = (end - start) * conv_input.channels
    source = conv_input.tensors[0].data[offset:]
    quantize_elements(source, count, params.quantizer, store_dequantized, params.work.target[offset:])


def quantize_input_to_floats(runtime: Runtime, measured: MeasuredInput) -> ConvProblem:
    """Return a problem whose input has the dequantized values."""
    problem = measured.problem
    target = problem.input.tensors[0].data if measured.is_temporary else _allocate_floats(runtime, problem)
    work = _plan_pass(runtime, remove_padding(problem), target)
    _round_to_floats(runtime, _RoundingPass(work, measured.quantizer), work.task_count)
    return _replace_input(problem, target)


def _needs_staging(problem: ConvProblem) -> bool:
    return is_padded(problem.input.padding) or problem.input.channels % 2 != 0


def _bind_staging_block(params: _RoundingPass, allocator: Allocator) -> FloatPointer:
    problem = params.work.problem
    return allocator.allocate_floats(
        _needs_staging(problem) * _count_block_pixels(problem) * (problem.input.channels + 1)
    )


@parallel_kernel(_bind_staging_block)
def _round_to_int16(params: _RoundingPass, task: int, block: FloatPointer) -> None:
    problem = params.work.problem
    channels = align_up(problem.input.channels, 2)
    if channels != problem.input.channels:
        fill_elements(block, _count_block_pixels(problem) * channels, 0.0)
    start, task_end = _get_pixel_range(params.work, task)
    while start < task_end:
        end = min(start + _count_block_pixels(problem), task_end)
        source = block if _needs_staging(problem) else problem.input.tensors[0].data[start * channels :]
        if _needs_staging(problem):
            pixels = view_pixels(block[-start * channels :], get_padded_shape(problem.input.padding), channels)
            write_input_pixels(problem, start, end, pixels)
        target = Int16PairPointer(params.work.target[start * channels // 2 :])
        quantize_elements(source, (end - start) * channels, params.quantizer, store_quantized, target)
        start = end


def quantize_input_to_int16(runtime: Runtime, measured: MeasuredInput) -> Int16PairPointer:
    """Return the padded input, with an even number of channels."""
    problem = measured.problem
    pair_count = count_padded_pixels(problem) * ceil_div(problem.input.channels, 2)
    pairs = FloatPointer(runtime.allocate_temporary(FLOAT_BYTES * align_up(pair_count, LANES)))
    work = _plan_pass(runtime, problem, pairs)
    _round_to_int16(runtime, _RoundingPass(work, measured.quantizer), work.task_count)
    return Int16PairPointer(pairs)
