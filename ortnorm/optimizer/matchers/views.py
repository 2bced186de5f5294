"""Follows a tensor's axes through the nodes that only rename or reorder them."""

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_sole_consumer, has_trait
from ortnorm.optimizer.matchers.axes import propagate_layout
from ortnorm.optimizer.matchers.norms import LayoutValue
from ortnorm.optimizer.op_traits import Trait
from ortnorm.report import MatchFailure


def is_identity(analysis: GraphAnalysis, node: ir.Node | None) -> bool:
    """Return whether the only output of `node` equals its first input."""
    if node is None or len(node.outputs) != 1:
        return False
    x = get_input(node, 0)
    match get_op_type(node):
        case "Cast" | "CastLike":
            return analysis[x].dtype == analysis[node.outputs[0]].dtype is not None
        case "Concat":
            return len(node.inputs) == 1
        case "Dropout":
            return get_input(node, 2) is None or analysis.get_scalar(get_input(node, 2)) == 0
        case "Reshape" | "Expand":
            return analysis.get_shape(x) == analysis.get_shape(node.outputs[0]) is not None
    return get_op_type(node) == "Identity"


def is_view(analysis: GraphAnalysis, node: ir.Node | None) -> bool:
    """A Transpose counts as a view."""
    return has_trait(node, Trait.VIEW) or get_op_type(node) == "Transpose" or is_identity(analysis, node)


def iter_later_views(analysis: GraphAnalysis, start: LayoutValue) -> Iterator[LayoutValue]:
    """Yield `start`, and each view that is the sole consumer of the one before."""
    view = start
    with suppress(MatchFailure):
        while True:
            yield view
            node = get_sole_consumer(view.value)
            if node is None or not is_view(analysis, node) or get_input(node, 0) is not view.value:
                return
            shape = analysis.get_shape(node.outputs[0])
            if shape is None:
                return
            view = LayoutValue(node.outputs[0], propagate_layout(view.layout, node, shape))
