"""Follows the *rows* of a tensor, one for each token of each sample, back through the nodes that keep rows apart.

Only nodes that turn rows of zeros into finite values are followed, because skipped rows are filled with zeros.
"""

from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, get_broadcast_operands
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type, get_permutation, has_trait
from ortnorm.optimizer.op_traits import Trait
from ortnorm.schemas.fused_attention import CHANNEL_AXIS, FusedAttention, HeadLayout
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.rotary import Rotary
from ortnorm.schemas.schema import DataFormat

_FINITE_OPS = {"Add", "Sub", "Mul", "Neg", "Cast", "Identity", "Relu", "LeakyRelu", "Gelu", "Erf", "Tanh", "Sigmoid"}
_MERGED_AXES = (0, 0)


class Rows(NamedTuple):
    axes: tuple[int, int]
    """The batch axis and the sequence axis. Both are 0 if the first axis merges them."""
    batch_dims: frozenset[Dim]
    length_dims: frozenset[Dim]
    """The rows correspond to those where the search started if, at run time, the dims of each set are all equal."""

    def add_dims(self, batch_dim: Dim, length_dim: Dim) -> "Rows":
        batch_dims = self.batch_dims.union(get_broadcast_operands(batch_dim))
        return Rows(self.axes, batch_dims, self.length_dims.union(get_broadcast_operands(length_dim)))


def create_rows(shape: Shape, axes: tuple[int, int]) -> Rows:
    return Rows(axes, frozenset(), frozenset()).add_dims(shape[axes[0]], shape[axes[1]])


def get_token_axes(layout: HeadLayout) -> tuple[int, int]:
    return layout.axes[0], layout.axes[2]


def _find_reshaped_axes(rows: Rows, input_shape: Shape, output_shape: Shape) -> tuple[int, int] | None:
    if rows.axes == _MERGED_AXES:
        if input_shape[:1] == output_shape[:1]:
            return _MERGED_AXES
        return (0, 1) if len(input_shape) > 1 and input_shape[0] * input_shape[1] == output_shape[0] else None
    if rows.axes == (0, 1) and input_shape[:1] == (output_shape[0] * output_shape[1],) and len(input_shape) == 2:
        return _MERGED_AXES
    outer_axes = [axis for axis in range(max(rows.axes)) if axis not in rows.axes]
    is_kept = len(input_shape) > max(rows.axes) and all(input_shape[axis] == output_shape[axis] for axis in outer_axes)
    return rows.axes if is_kept else None


def _get_mixed_axes(analysis: GraphAnalysis, node: ir.Node, input_index: int) -> list[int] | None:
    """Return the axes along which `node` moves or combines elements of an input, or None if it is not followed."""
    op = analysis.get_custom_op(node)
    op_type = get_op_type(node)
    if isinstance(op, Linear) and get_input(node, input_index) is not op.live_rows:
        return [-1] if not op.input_norm or op.epsilon else None
    if type(op) is LayerNormAffine and op.epsilon and get_input(node, input_index) in (op.x, op.residual):
        return [-1 if op.data_format == DataFormat.NHWC else 1]
    if op_type == "Cast" and not (analysis[node.outputs[0]].dtype or ir.DataType.BOOL).is_floating_point():
        return None
    if op_type in _FINITE_OPS:
        return []
    if op_type in ("Concat", "Split"):
        return [get_attribute(node, "axis", 0)]
    if input_index:
        return None
    if op_type == "Slice":
        return analysis.get_argument(node, "axes", 3)
    if op_type == "Div":
        return [] if isinstance(divisor := analysis.get_scalar(get_input(node, 1)), float) and divisor else None
    is_linear = op_type == "MatMul" and len(analysis.get_shape(get_input(node, 1)) or ()) == 2
    return [-1] if is_linear else None


def _find_input_axes(analysis: GraphAnalysis, node: ir.Node, input_index: int, rows: Rows) -> tuple[int, int] | None:
    input_shape = analysis.get_shape(get_input(node, input_index))
    output_shape = analysis.get_shape(node.outputs[0])
    if input_shape is None or output_shape is None:
        return None
    if isinstance(op := analysis.get_custom_op(node), FusedAttention):
        is_query = not input_index and rows.axes == get_token_axes(op.output_layout)
        return get_token_axes(op.query_layout) if is_query else None
    if isinstance(op, Rotary) and not input_index and CHANNEL_AXIS not in rows.axes and rows.axes != _MERGED_AXES:
        return op.input_layout.axes[rows.axes[0]], op.input_layout.axes[rows.axes[1]]
    if get_op_type(node) == "Transpose":
        permutation = get_permutation(node, len(input_shape))
        return permutation[rows.axes[0]], permutation[rows.axes[1]]
    if has_trait(node, Trait.VIEW):
        return None if input_index else _find_reshaped_axes(rows, input_shape, output_shape)
    mixed_axes = _get_mixed_axes(analysis, node, input_index)
    rank = len(output_shape)
    if mixed_axes is None or len(input_shape) != rank or any(axis % rank in rows.axes for axis in mixed_axes):
        return None
    return rows.axes if rows.axes != _MERGED_AXES or input_shape[0] == output_shape[0] else None


def find_input_rows(analysis: GraphAnalysis, node: ir.Node, input_index: int, rows: Rows) -> Rows | None:
    """Return the rows of an input of `node`, if each affects only the same one of the output's `rows`."""
    axes = _find_input_axes(analysis, node, input_index, rows)
    if axes is None or axes == _MERGED_AXES:
        return axes and rows._replace(axes=axes)
    shape = analysis.get_shape(get_input(node, input_index))
    return rows._replace(axes=axes).add_dims(shape[axes[0]], shape[axes[1]])
