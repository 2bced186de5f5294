"""Finds norms that take their statistics over only some spatial axes of a Conv's output, such as one frame or band.

A norm amplifies rounding differences where its input is constant. The kernels avoid those differences when a whole
sample is constant along an axis, but not when only some of its rows are.
"""

from collections import deque
from collections.abc import Collection
from contextlib import suppress

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, has_trait
from ortnorm.optimizer.analysis.permutations import get_channel_axis
from ortnorm.optimizer.matchers.axes import Axis, Layout, create_layout, flatten_layout, propagate_layout
from ortnorm.optimizer.op_traits import Trait
from ortnorm.report import MatchFailure
from ortnorm.schemas.common import StatisticsOp
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.schema import DataFormat

_AXIS_PRESERVING_TRAITS = Trait.UNARY | Trait.BINARY | Trait.CONVOLUTION
_MAX_VISITED_VALUES = 32


def _get_reduced_factors(norm: StatisticsOp, layout: Layout) -> Axis:
    """Return the factors of `layout` that a layer norm or an instance norm reduces, and () for any other `norm`."""
    if isinstance(norm, LayerNormAffine):
        return flatten_layout([layout[get_channel_axis(norm.data_format, len(layout))]])
    if isinstance(norm, InstanceNormAffine) and not norm.groups:
        return flatten_layout(layout[2:] if norm.data_format == DataFormat.NCHW else layout[1:-1])
    return ()


def _is_partial_reduction(reduced_factors: Axis, conv_layout: Layout, zero_padded_axes: Collection[int]) -> bool:
    """Return whether `reduced_factors` is a proper, non-empty subset of the spatial factors, with none zero-padded."""
    spatial_axes = conv_layout[2:]
    padded_factors = flatten_layout(spatial_axes[axis] for axis in zero_padded_axes)
    factors = set(reduced_factors)
    return bool(factors) and factors < set(flatten_layout(spatial_axes)) and factors.isdisjoint(padded_factors)


def reaches_partial_norm(analysis: GraphAnalysis, conv: ir.Node, zero_padded_axes: Collection[int]) -> bool:
    """Return whether the output of `conv` reaches a centered norm over only some of its spatial axes.

    A norm over any of `zero_padded_axes` does not count, since the output is never constant along those axes. They
    are numbered from 0 at the first spatial axis.
    """
    conv_output = conv.outputs[0]
    conv_layout = create_layout(analysis.get_shape(conv_output))
    pending = deque([(conv_output, conv_layout)])
    visited = {conv_output}
    while pending and len(visited) <= _MAX_VISITED_VALUES:
        value, layout = pending.popleft()
        for node in value.consumers():
            op = analysis.get_custom_op(node)
            if isinstance(op, StatisticsOp):
                reduced_factors = _get_reduced_factors(op, layout) if op.x is value and op.centered else ()
                if _is_partial_reduction(reduced_factors, conv_layout, zero_padded_axes):
                    return True
                continue
            output = node.outputs[0]
            shape = analysis.get_shape(output)
            is_data_input = has_trait(node, Trait.BINARY) or get_input(node, 0) is value
            if output in visited or shape is None or not is_data_input:
                continue
            preserves_axes = has_trait(node, _AXIS_PRESERVING_TRAITS) or get_op_type(node) == "Pad"
            with suppress(MatchFailure):
                if has_trait(node, Trait.VIEW) or get_op_type(node) == "Transpose":
                    pending.append((output, propagate_layout(layout, node, shape)))
                elif preserves_axes and len(shape) == len(layout):
                    pending.append((output, layout))
                visited.add(output)
    return False
