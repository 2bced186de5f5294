"""Finds the nodes that decide a data-dependent shape through a quantizer, as a speech model's durations do.

A quantizer turns a difference in the last digit into one of a percent, which is enough to change such a shape.
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_inputs, has_trait, iter_subgraphs
from ortnorm.optimizer.op_traits import Trait

_SHAPE_INPUTS = {
    "Compress": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "NonZero": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unique": (0,),
}
"""The inputs whose values determine the shape of an op's output."""
_QUANTIZER_OPS = ("DynamicQuantizeLSTM", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear")


def _iter_shape_inputs(node: ir.Node) -> Iterator[ir.Value]:
    for index in _SHAPE_INPUTS.get(node.op_type, ()):
        if value := get_input(node, index):
            yield value
    if node.op_type == "Loop":  # The body's first output is the condition.
        yield from (body.outputs[0] for body in iter_subgraphs(node) if body.outputs)


def _get_sources(analysis: GraphAnalysis, value: ir.Value) -> list[ir.Value]:
    """Return the values from whose elements `value` is computed."""
    node = value.producer()
    if node is None and value.is_graph_input():
        node = analysis.subgraph_owners.get(value.graph)
    if node is None or has_trait(node, Trait.SHAPE_ONLY):
        return []
    return [*get_inputs(node), *(output for graph in iter_subgraphs(node) for output in graph.outputs)]


def _find_ancestors(analysis: GraphAnalysis, values: Iterable[ir.Value]) -> set[ir.Node]:
    visited = set(values)
    pending = list(visited)
    while pending:
        sources = set(_get_sources(analysis, pending.pop())) - visited
        visited |= sources
        pending += sources
    return {node for value in visited if (node := value.producer())}


def find_quantized_shape_sources(analysis: GraphAnalysis) -> set[ir.Node]:
    """Return the quantizers on which a shape depends, and all nodes that compute their inputs.

    That includes the shape arithmetic, because ONNX Runtime would fuse other nodes, and round differently, without it.
    """
    nodes = list(analysis.model.graph.all_nodes())
    shape_inputs = [value for node in nodes for value in _iter_shape_inputs(node)]
    quantizers = [node for node in _find_ancestors(analysis, shape_inputs) if node.op_type in _QUANTIZER_OPS]
    return _find_ancestors(analysis, (node.outputs[0] for node in quantizers))
