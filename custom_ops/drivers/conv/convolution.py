"""Resolves a convolution's prologue, plans it, and selects its driver."""

from typing import NamedTuple

from custom_ops.drivers.conv.constant_axes import find_constant_axes
from custom_ops.drivers.conv.dense import run_dense_conv
from custom_ops.drivers.conv.depthwise import run_depthwise_conv
from custom_ops.drivers.conv.indirect import run_indirect_conv
from custom_ops.drivers.conv.materialization import can_read_unpacked, get_sliding_window
from custom_ops.drivers.conv.shared_input import Schedule
from custom_ops.drivers.norm import NormProblem, compute_prologue_tables, run_norm
from custom_ops.drivers.pointwise import create_pointwise_problem, run_pointwise_conv
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Pointer, add_axis, create_view3d
from custom_ops.dsl.parallel import Runtime
from custom_ops.dsl.plan_cache import get_cached_plan
from custom_ops.primitives.conv.problem import ConvInput, ConvProblem, InputTensor, is_plain_input, is_plain_output
from custom_ops.primitives.conv.simplification import simplify_problem
from custom_ops.primitives.descriptors import Prologue, StatisticsKind, create_identity_epilogue, preserves_values
from custom_ops.primitives.layer_epilogue import LayerEpilogue
from custom_ops.primitives.padding import create_identity_padding, is_padded
from custom_ops.primitives.pointwise import create_pointwise_layer
from ortnorm.planning.arithmetic import count_elements
from ortnorm.planning.conv_plan import (
    ConvPlan,
    create_direct_plan,
    has_transform,
    partition_conv,
    select_dense_conv,
    select_plan,
)
from ortnorm.planning.geometry import ConvDescriptor
from ortnorm.planning.norm_partition import NormShape
from ortnorm.planning.unpacked_plan import is_pointwise_faster
from ortnorm.planning.windows import SlidingWindow


class _SelectionKey(NamedTuple):
    descriptor: ConvDescriptor
    window: SlidingWindow
    batch_size: int
    is_unpacked: bool
    thread_count: int


class _Selection(NamedTuple):
    is_indirect: bool
    schedule: Schedule


def _create_schedule(key: _SelectionKey, plan: ConvPlan) -> Schedule:
    partition = partition_conv(plan, key.batch_size, key.window.output_shape, key.thread_count, TUNING)
    return Schedule(plan, create_direct_plan(key.descriptor, TUNING), partition)


def _select_driver(key: _SelectionKey) -> _Selection:
    selection = select_dense_conv(key.descriptor, key.window, key.batch_size, key.is_unpacked, TUNING)
    return _Selection(selection.is_indirect, _create_schedule(key, selection.plan))


def _normalize_beforehand(
    runtime: Runtime, tensors: Pointer[InputTensor], shape: NormShape, prologue: Prologue
) -> None:
    """Replace the input with its normalized and activated values."""
    element_count = shape.batch_size * shape.spatial_size * shape.channels
    y = FloatPointer(runtime.allocate_temporary(element_count * FLOAT_BYTES))
    epilogue = create_identity_epilogue()._replace(activation=prologue.activation)
    padding = create_identity_padding((1, 1, shape.spatial_size))
    run_norm(runtime, tensors[0].data, NormProblem(y, shape, prologue.norm, epilogue, padding, prepacked_table=0))
    tensors[0] = tensors[0]._replace(data=y)


def create_conv_input(
    runtime: Runtime, tensors: Pointer[InputTensor], shape: NormShape, prologue: Prologue
) -> ConvInput:
    """If `prologue` computes statistics, there must be only one tensor, and it must have its channels last."""
    is_identity = preserves_values(prologue)
    # A table for each tiny sample would be larger than the sample, and would keep a task from taking several.
    has_tiny_samples = shape.batch_size > 1 and 0 < shape.spatial_size * shape.channels < TUNING.min_prologue_elements
    if has_tiny_samples and prologue.norm.statistics == StatisticsKind.INSTANCE:
        _normalize_beforehand(runtime, tensors, shape, prologue)
        is_identity = True
    tables, period = create_view3d(FloatPointer(0), (0, 0)), shape.channels
    if not is_identity:
        tables, period = compute_prologue_tables(runtime, tensors[0].data, shape, prologue.norm, prologue.activation)
    return ConvInput(
        tensors=tensors,
        channels=shape.channels,
        plane_stride=0 if shape.channels_last else shape.spatial_size,
        tables=tables,
        period=period,
        activation=prologue.activation.kind,
        is_identity=is_identity,
        padding=prologue.padding,
    )


def _is_plain_pointwise(problem: ConvProblem) -> bool:
    descriptor = problem.descriptor
    is_pointwise = descriptor.kernel_shape == descriptor.strides == (1, 1, 1) and is_pointwise_faster(descriptor)
    keeps_shape = not is_padded(problem.input.padding)
    return is_pointwise and keeps_shape and is_plain_input(problem.input) and is_plain_output(problem.output)


def _run_plain_pointwise(runtime: Runtime, problem: ConvProblem) -> None:
    output = problem.output
    layer = create_pointwise_layer(
        problem.descriptor, problem.packed_weights, LayerEpilogue(output.table, output.post_ops)
    )
    pointwise_problem = create_pointwise_problem(
        layer,
        x=add_axis(problem.input.tensors[0].data, problem.input.channels),
        y=add_axis(output.data, output.channels),
        pixel_count=problem.batch_size * count_elements(output.shape),
    )
    run_pointwise_conv(runtime, pointwise_problem._replace(residual=add_axis(output.residual, output.channels)))


def _run_dense(runtime: Runtime, original: ConvProblem) -> None:
    problem = simplify_problem(original)
    descriptor = problem.descriptor
    key = _SelectionKey(
        descriptor, get_sliding_window(problem), problem.batch_size, can_read_unpacked(problem), runtime.thread_count
    )
    is_indirect, schedule = get_cached_plan(runtime.plan_cache, _select_driver, key)
    constant_axes = find_constant_axes(runtime, original) if has_transform(schedule.plan) and not is_indirect else 0
    if constant_axes:
        sample_groups = problem.batch_size * descriptor.group_count
        plan = select_plan(descriptor, sample_groups, problem.output.shape, TUNING, direct_axes=constant_axes)
        schedule = _create_schedule(key, plan)
    if is_indirect:
        run_indirect_conv(runtime, problem)
    else:
        run_dense_conv(runtime, problem, schedule)


def run_convolution(runtime: Runtime, problem: ConvProblem) -> None:
    if problem.descriptor.is_depthwise:
        run_depthwise_conv(runtime, problem)
    elif _is_plain_pointwise(problem):
        _run_plain_pointwise(runtime, problem)
    else:
        _run_dense(runtime, problem)
