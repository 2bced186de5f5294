"""Reads the arguments of Slice, Pad, Resize and STFT nodes, for shape inference and for the passes."""

from contextlib import suppress
from typing import Any

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type
from ortnorm.optimizer.analysis.polynomial import Expression, divide_exactly

END_OF_AXIS = 10**9
"""A Slice `end` of at least this value means the end of the axis. tf2onnx writes exactly this value."""


def get_input_shape(analysis: GraphAnalysis, node: ir.Node, index: int) -> Any:
    """Return the Shape of input `index`, or None if the input is omitted or its rank is unknown."""
    value = get_input(node, index)
    return None if value is None else analysis.get_shape(value)


def create_slice(axis_size: int, start: int, end: int, step: int) -> slice | None:
    """Return the Python slice that is equivalent to a Slice along one axis, or None if the result is ambiguous.

    With a negative `step`, ONNX Runtime interprets the largest values of `end` differently from ONNX.
    """
    if step > 0:
        return slice(start, end, step)
    if end >= END_OF_AXIS or axis_size == 0:
        return None
    return slice(max(start, -axis_size), end, step)


def get_sliced_axes(analysis: GraphAnalysis, node: ir.Node) -> list[int] | None:
    """Return the `axes` of `node`, or None unless it is a Slice with explicit, known axes."""
    return analysis.get_argument(node, "axes", 3) if get_op_type(node) == "Slice" else None


def read_pads(analysis: GraphAnalysis, node: ir.Node, rank: int) -> list[Dim]:
    """Return the pads of the Pad `node` for all `rank` axes: the begin of each axis, then the end of each."""
    listed_pads = analysis.get_argument(node, "pads", 1)
    axes = analysis.get_argument(node, "axes", 3, default=range(rank))
    begin_pads = [0] * rank
    end_pads = [0] * rank
    for index, axis in enumerate(axes):
        begin_pads[axis % rank] = listed_pads[index]
        end_pads[axis % rank] = listed_pads[index + len(axes)]
    return begin_pads + end_pads


def get_constant_pads(analysis: GraphAnalysis, node: ir.Node) -> list[int] | None:
    """Return the begin pads of all axes of the Pad `node`, then the end pads. Return None unless all are static."""
    with suppress(TypeError, IndexError):  # The pads, the axes or the rank may be unknown.
        pads = read_pads(analysis, node, len(get_input_shape(analysis, node, 0)))
        return pads if is_static(*pads) else None
    return None


def keeps_aspect_ratio(node: ir.Node) -> bool:
    return get_attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"


def get_resize_axes(node: ir.Node, rank: int) -> list[int]:
    return [axis % rank for axis in get_attribute(node, "axes", range(rank))]


def get_resize_scales(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> list[Expression]:
    """Return the scale factor of every axis of the Resize or Upsample `node`."""
    axes = get_resize_axes(node, len(input_shape))
    scales_input_index = 1 if len(node.inputs) == 2 else 2  # Opset 11 inserts `roi` before `scales`.
    scales = analysis.get_argument(node, "scales", scales_input_index, default=[])
    if scales == [] and not keeps_aspect_ratio(node):
        sizes = analysis.get_argument(node, "sizes", 3)
        scales = [divide_exactly(size, input_shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
    scales_by_axis = dict(zip(axes, scales, strict=True))
    return [scales_by_axis.get(axis, 1) for axis in range(len(input_shape))]


def get_frame_length(analysis: GraphAnalysis, stft: ir.Node) -> int | None:
    """Return the frame length of `stft`, from its `window` or its `frame_length` input, or None unless static."""
    window_shape = get_input_shape(analysis, stft, 2)
    frame_length = window_shape[0] if window_shape else analysis.get_scalar(get_input(stft, 3))
    return frame_length if is_static(frame_length) else None
