"""Rewrites a convolution as an equivalent one that is less work. This matters on small images."""

from typing import NamedTuple

from custom_ops.dsl.memory import get_stride
from custom_ops.primitives.conv.problem import ConvProblem
from custom_ops.primitives.padding import (
    PaddedAxis,
    Padding,
    create_identity_padding,
    create_unpadded_axis,
    get_source_shape,
    is_padded,
)
from ortnorm.planning.arithmetic import ceil_div, count_elements, replace_axis
from ortnorm.schemas.common import PadMode


class _LiveTaps(NamedTuple):
    """The taps of an axis that read the input for at least one output, and the padding that they need."""

    first_tap: int
    tap_count: int
    padding: PaddedAxis


def _replace_padding(problem: ConvProblem, padding: Padding) -> ConvProblem:
    return problem._replace(input=problem.input._replace(padding=padding))


def remove_padding(problem: ConvProblem) -> ConvProblem:
    """Return a problem for reading the input in its own coordinates, with no padding and no upsampling."""
    return _replace_padding(problem, create_identity_padding(get_source_shape(problem.input.padding)))


def _extend_to_pair(axis: PaddedAxis) -> PaddedAxis:
    return axis._replace(padded_size=axis.padded_size + axis.upsample - 1)


def extend_upsampled_padding(padding: Padding) -> Padding:
    """Repeat the last padded pixel too. The algorithm for upsampled inputs relies on pairs, also in a partial tile."""
    return Padding(
        depth=_extend_to_pair(padding.depth),
        height=_extend_to_pair(padding.height),
        width=_extend_to_pair(padding.width),
        mode=padding.mode if padding.mode == PadMode.constant else PadMode.edge,
        value=0.0,
    )


def _find_live_taps(problem: ConvProblem, padding: PaddedAxis, axis: int) -> _LiveTaps:
    descriptor = problem.descriptor
    dilation = descriptor.dilations[axis]
    kernel_size = descriptor.kernel_shape[axis]
    if axis == 2 and descriptor.pixels_per_vector > 1:
        return _LiveTaps(0, kernel_size, padding)
    last_window_start = (problem.output.shape[axis] - 1) * descriptor.strides[axis]
    first_tap = ceil_div(max(padding.pad_before - last_window_start, 0), dilation)
    first_tap = min(first_tap, padding.pad_before // dilation, kernel_size - 1)
    last_tap = min((padding.pad_before + padding.size * padding.upsample - 1) // dilation, kernel_size - 1)
    trimmed = first_tap * dilation
    live_padding = padding._replace(pad_before=padding.pad_before - trimmed, padded_size=padding.padded_size - trimmed)
    return _LiveTaps(first_tap, max(last_tap + 1 - first_tap, 1), live_padding)


def _trim_padding_taps(problem: ConvProblem) -> ConvProblem:
    """Remove the taps that read only zero padding."""
    padding = problem.input.padding
    if problem.descriptor.is_transposed or problem.descriptor.is_upsampled_2x or padding.mode != PadMode.constant:
        return problem
    depth = _find_live_taps(problem, padding.depth, 0)
    height = _find_live_taps(problem, padding.height, 1)
    width = _find_live_taps(problem, padding.width, 2)
    first_tap = depth.first_tap * problem.tap_strides[0] + height.first_tap * problem.tap_strides[1] + width.first_tap
    problem = _replace_padding(
        problem, padding._replace(depth=depth.padding, height=height.padding, width=width.padding)
    )
    return problem._replace(
        descriptor=problem.descriptor._replace(kernel_shape=(depth.tap_count, height.tap_count, width.tap_count)),
        packed_weights=problem.packed_weights[:, first_tap:],
    )


def _merge_batch_into_depth(problem: ConvProblem) -> ConvProblem:
    """Treat images that share a coefficient table as one volume, so that a block can hold several."""
    padding = problem.input.padding
    descriptor = problem.descriptor
    output = problem.output
    has_trivial_kernel = descriptor.kernel_shape[0] == descriptor.strides[0] == 1 and not descriptor.crop[0]
    is_image = padding.depth == create_unpadded_axis(1) and has_trivial_kernel and output.shape[0] == 1
    if not is_image or get_stride(problem.input.tables):
        return problem
    problem = _replace_padding(problem, padding._replace(depth=create_unpadded_axis(problem.batch_size)))
    return problem._replace(
        batch_size=1, output=output._replace(shape=replace_axis(output.shape, 0, problem.batch_size))
    )


def _flatten_pointwise(problem: ConvProblem) -> ConvProblem:
    """Treat all pixels of a 1x1 convolution as one row."""
    padding = problem.input.padding
    descriptor = problem.descriptor
    output = problem.output
    is_pointwise = descriptor.kernel_shape == descriptor.strides == (1, 1, 1) and not descriptor.is_transposed
    keeps_shape = not is_padded(padding) and get_source_shape(padding) == output.shape
    if not (is_pointwise and keeps_shape) or problem.input.plane_stride or output.plane_stride:
        return problem
    shape = 1, 1, count_elements(output.shape)
    problem = _replace_padding(problem, create_identity_padding(shape)._replace(mode=padding.mode))
    return problem._replace(output=output._replace(shape=shape))


def simplify_problem(problem: ConvProblem) -> ConvProblem:
    return _flatten_pointwise(_merge_batch_into_depth(_trim_padding_taps(problem)))
