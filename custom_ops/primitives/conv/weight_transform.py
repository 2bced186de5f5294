"""Transforms packed weights to those of a plan's inner convolution.

Each task does this again. Keeping the result would take several times the memory, and sharing it is no faster.
"""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View3D, allocate_stack, get_stride, prefetch_for_read
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import load, splat, store
from custom_ops.microkernels.transforms import TransformKind
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.conv.transform_passes import (
    PASS_COUNT,
    TransformStrides,
    compute_intermediate_size,
    create_empty_pass,
    plan_passes,
    run_passes,
)
from ortnorm.planning.algorithms import ALGORITHMS
from ortnorm.planning.arithmetic import LANES, Triple, compute_padded_stride, count_elements
from ortnorm.planning.conv_plan import ConvPlan, has_transform
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.planning.tiling import count_phase_taps, get_inner_tap_counts, is_transformed

_ZERO_TAP = -1
"""It pads a kernel to the algorithm's tap count."""


class WeightScratchpad(NamedTuple):
    source_taps: Pointer[int]
    slab: FloatPointer
    """Those taps of a few input channels, gathered for the transform."""
    intermediate_buffer: FloatPointer


def allocate_transformed_weights(plan: ConvPlan, allocator: Allocator) -> View3D:
    """Allocate one chunk's weights, indexed by panel and point, with a vector for each inner tap and channel."""
    point_stride = compute_padded_stride(count_elements(get_inner_tap_counts(plan.axes)) * plan.chunk_channels * LANES)
    panel_count = plan.tile_panels if has_transform(plan) else 0
    return allocator.allocate_matrices(panel_count, plan.point_count * point_stride, point_stride)


def _get_slab_shape(plan: ConvPlan) -> Triple:
    depth, height, width = plan.axes
    return (
        ALGORITHMS[depth.algorithm].tap_count,
        ALGORITHMS[height.algorithm].tap_count,
        ALGORITHMS[width.algorithm].tap_count,
    )


def _get_slab_strides(shape: Triple, tap_length: int) -> Triple:
    return shape[1] * shape[2] * tap_length, shape[2] * tap_length, tap_length


def bind_weight_scratchpad(plan: ConvPlan, allocator: Allocator) -> WeightScratchpad:
    shape = _get_slab_shape(plan)
    tap_length = TUNING.weight_slab_channels * LANES
    intermediate_size = compute_intermediate_size(plan.axes, (1, 1, 1), _get_slab_strides(shape, tap_length))
    return WeightScratchpad(
        source_taps=allocator.allocate_array(count_elements(shape), 0),
        slab=allocator.allocate_floats(count_elements(shape) * tap_length),
        intermediate_buffer=allocator.allocate_floats(intermediate_size),
    )


def _get_source_tap(descriptor: ConvDescriptor, plan: ConvPlan, axis: int, inner_tap: int, index: int) -> int:
    """Return the kernel's tap that is input `index` of the transform for `inner_tap`, or _ZERO_TAP."""
    if not is_transformed(plan.axes[axis]):
        return inner_tap
    if descriptor.is_transposed:
        index = count_phase_taps(descriptor, axis) - 1 - index
    tap = inner_tap + descriptor.strides[axis] * index
    return tap if 0 <= tap < descriptor.kernel_shape[axis] else _ZERO_TAP


def _list_source_taps(problem: ConvProblem, plan: ConvPlan, inner_tap: Triple, source_taps: Pointer[int]) -> None:
    shape = _get_slab_shape(plan)
    index = 0
    for z in range(shape[0]):
        tap_z = _get_source_tap(problem.descriptor, plan, 0, inner_tap[0], z)
        for y in range(shape[1]):
            tap_y = _get_source_tap(problem.descriptor, plan, 1, inner_tap[1], y)
            for x in range(shape[2]):
                tap_x = _get_source_tap(problem.descriptor, plan, 2, inner_tap[2], x)
                tap = tap_z * problem.tap_strides[0] + tap_y * problem.tap_strides[1] + tap_x
                source_taps[index] = _ZERO_TAP if min(tap_z, tap_y, tap_x) == _ZERO_TAP else tap
                index += 1


def transform_inner_tap(
    problem: ConvProblem,
    plan: ConvPlan,
    inner_tap: Triple,
    packed: View3D,
    channel_count: int,
    transformed: Matrix,
    scratchpad: WeightScratchpad,
) -> None:
    """Transform one inner tap of one panel, from `packed[tap][channel]` to `transformed[point]`.

    for slab of input channels:
        gather the source taps
        transform them along each axis
    """
    shape = _get_slab_shape(plan)
    _list_source_taps(problem, plan, inner_tap, scratchpad.source_taps)
    _, inner_height, inner_width = get_inner_tap_counts(plan.axes)
    tap_index = (inner_tap[0] * inner_height + inner_tap[1]) * inner_width + inner_tap[2]
    tap_target = transformed[0][tap_index * plan.chunk_channels * LANES :]
    passes = allocate_stack(PASS_COUNT, create_empty_pass())
    planned_length = 0
    start = 0
    while start < channel_count * LANES:
        length = min(TUNING.weight_slab_channels * LANES, channel_count * LANES - start)
        if length != planned_length:
            strides = TransformStrides(_get_slab_strides(shape, length), (0, 0, 0), get_stride(transformed))
            plan_passes(plan.axes, (1, 1, 1), (1, 1, 1), strides, scratchpad.intermediate_buffer, passes)
            planned_length = length
        for index in range(count_elements(shape)):
            tap = scratchpad.source_taps[index]
            source = packed[tap][0][start:]
            target = scratchpad.slab[index * length :]
            for offset in range(0, length, LANES):
                prefetch_for_read(source, offset + length)
                store(target, offset, splat(0) if tap == _ZERO_TAP else load(source, offset))
        run_passes(passes, TransformKind.WEIGHT, scratchpad.slab, tap_target[start:])
        start += length
