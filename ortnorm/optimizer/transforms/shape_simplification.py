"""Computes each shape argument once, from the earliest tensors that have its dims.

Exporters read the shapes of intermediate values. Each such Shape is one more consumer, which blocks a fusion.
"""

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_inputs, get_op_type, iter_subgraphs
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.dim_values import DimEmitter

_MIN_OPSET = 9
"""It has Where, and Equal for int64."""
_MAX_RANK = 8


def _is_known_shape(analysis: GraphAnalysis, value: ir.Value) -> bool:
    """Return whether `value` is a short integer or boolean vector, or a scalar, that the analysis has evaluated."""
    info = analysis[value]
    contents = info.computed_contents
    if contents is None or info.is_constant or not info.is_shape_derived or info.is_rounded:
        return False
    has_integers = info.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
    return has_integers and contents.ndim <= 1 and contents.size <= _MAX_RANK


def _find_shape_sources(analysis: GraphAnalysis, value: ir.Value) -> set[ir.Value]:
    """Return the tensors whose shapes `value` is computed from."""
    sources = set()
    visited = {value}
    pending = [value]
    while pending:
        node = pending.pop().producer()
        if node and get_op_type(node) in ("Shape", "Size"):
            sources.add(get_input(node, 0))
        elif node:
            unvisited = {operand for operand in get_inputs(node) if not analysis[operand].is_constant} - visited
            visited |= unvisited
            pending += unvisited
    return sources


def _simplify_node(rewriter: GraphRewriter, emitter: DimEmitter, node: ir.Node) -> None:
    analysis = rewriter.analysis
    value = node.outputs[0]
    if not _is_known_shape(analysis, value) or value.is_graph_output():
        return
    if all(_is_known_shape(analysis, consumer.outputs[0]) for consumer in value.consumers()):
        return
    info = analysis[value]
    assert info.computed_contents is not None and info.dtype is not None
    dims = info.computed_contents.ravel().tolist()
    if not all(map(emitter.can_emit, dims)):
        return
    if _find_shape_sources(analysis, value) <= emitter.find_sources(dims):
        return
    with rewriter.attempt_rewrite("shape", node) as replacement:
        if is_static(*dims):
            result = replacement.add_op("Constant", value=ir.tensor(info.computed_contents.astype(info.dtype.numpy())))
        else:
            result = emitter.emit_dims(replacement, dims)
            if not info.shape:
                result = replacement.add_op("Reshape", result, np.zeros(0, np.int64))
            if info.dtype != ir.DataType.INT64:
                result = replacement.add_op("Cast", result, to=info.dtype)
        rewriter.commit_replacement(replacement, {value: result}, exact=True)


def _simplify_graph(rewriter: GraphRewriter, graph: ir.Graph, parent: DimEmitter | None) -> None:
    emitter = DimEmitter(rewriter.analysis, parent)
    emitter.add_origins(graph.inputs)
    for node in list(graph):
        if node.graph is None:
            continue
        for subgraph in iter_subgraphs(node):
            _simplify_graph(rewriter, subgraph, emitter)
        emitter.add_origins(node.outputs)
        if get_op_type(node):
            _simplify_node(rewriter, emitter, node)


def simplify_shapes(rewriter: GraphRewriter) -> None:
    if rewriter.analysis.opset >= _MIN_OPSET:
        _simplify_graph(rewriter, rewriter.model.graph, None)
