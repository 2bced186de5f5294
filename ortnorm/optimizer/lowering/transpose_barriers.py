"""Prevents ONNX Runtime from pushing a Transpose through an op that does not support it.

Its transpose optimizer does so for the ops that `_is_transpose_unsafe` matches, and the model then fails, gives wrong
results or runs slowly. A barrier is a Flatten followed by a Reshape to the original shape. The optimizer cannot push a
Transpose through a Flatten, and neither op copies data.
"""

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_inputs, get_op_type, has_trait, is_custom_op
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter


def _is_transpose_unsafe(analysis: GraphAnalysis, node: ir.Node) -> bool:
    op_type = get_op_type(node)
    if op_type in ("Resize", "Pad"):
        # The kernels accept scales, sizes and pads of any rank, but the transpose optimizer handles only vectors.
        if any(len(analysis.get_shape(value) or ()) > 1 for value in get_inputs(node)[1:]):
            return True
        if op_type == "Resize":
            return get_attribute(node, "mode") == "cubic" or "axes" in node.attributes
        return get_input(node, 3) is not None  # Input 3 of a Pad is `axes`.
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        # A per-channel scale is six times slower along the last axis. For a constant input, it is applied only once.
        is_per_channel = analysis.get_shape(get_input(node, 1)) not in ((), (1,))
        is_constant = analysis[get_input(node, 0)].is_constant
        return (is_per_channel and not is_constant) or bool(get_attribute(node, "block_size"))
    return False


def _propagates_transposes(node: ir.Node) -> bool:
    """Return whether ONNX Runtime might push a Transpose from an input of `node` to its outputs."""
    return not (get_op_type(node) in ("Flatten", "Shape") or has_trait(node, Trait.WEIGHTED) or is_custom_op(node))


def _add_barrier(replacement: ReplacementSubgraph, value: ir.Value) -> ir.Value:
    flattened = replacement.add_op("Flatten", value)
    shape = replacement.add_op("Shape", value)
    attributes = {"allowzero": 1} if replacement.analysis.opset >= 14 else {}
    return replacement.add_op("Reshape", flattened, shape, **attributes)


def _protect_node(rewriter: GraphRewriter, node: ir.Node, needs_input_barrier: bool) -> None:
    # Some versions of ONNX Runtime also propagate a quantization past a Transpose that follows it.
    needs_output_barrier = get_op_type(node) == "DequantizeLinear" and any(
        get_op_type(consumer) == "Transpose" for consumer in node.outputs[0].consumers()
    )
    if not needs_input_barrier and not needs_output_barrier:
        return
    with rewriter.attempt_rewrite("layout", node) as replacement:
        x = get_input(node, 0)
        if needs_input_barrier:
            x = _add_barrier(replacement, x)
        y = replacement.clone_node(node, [x, *node.inputs[1:]])
        if needs_output_barrier:
            y = _add_barrier(replacement, y)
        rewriter.commit_replacement(replacement, {node.outputs[0]: y}, exact=True)


def insert_transpose_barriers(rewriter: GraphRewriter) -> None:
    reachable_values: set[ir.Value] = set()  # The values that ONNX Runtime could push a Transpose to.
    for node in rewriter.iter_nodes():
        if _is_transpose_unsafe(rewriter.analysis, node):
            _protect_node(rewriter, node, needs_input_barrier=get_input(node, 0) in reachable_values)
        elif get_op_type(node) == "Transpose" or (
            _propagates_transposes(node) and not reachable_values.isdisjoint(get_inputs(node))
        ):
            reachable_values.update(output for output in node.outputs if rewriter.analysis.get_shape(output) != ())
