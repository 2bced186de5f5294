"""Find norms that remain decomposed in a model.

This module shares no code with the optimizer, so that it can detect the norms that the optimizer misses.
"""

import onnx_ir as ir

from ortnorm.io.traversal import list_all_nodes

_REDUCTION_OPS = {"GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_INTERMEDIATE_OPS = {
    *("Add", "Clip", "Div", "Max", "Mul", "Relu", "Sub"),
    *("Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
}
"""The op types that may lie between a reduction and its square root."""
_MAX_SEARCH_DEPTH = 8


def find_norm_chains(model: ir.Model) -> list[str]:
    """Return the output name of each square root of a reduction. Every decomposed standard deviation has one."""
    nodes = list_all_nodes(model)
    return [str(node.outputs[0].name) for node in nodes if _is_square_root(node) and _depends_on_reduction(node)]


def _is_square_root(node: ir.Node) -> bool:
    """Return whether `node` is a Sqrt, or a Pow with a constant exponent of 0.5 or -0.5."""
    if node.op_type != "Pow" or len(node.inputs) != 2 or node.inputs[1] is None:
        return node.op_type == "Sqrt"
    exponent = ir.convenience.get_const_tensor(node.inputs[1])
    return exponent is not None and exponent.size == 1 and abs(exponent.numpy().item()) == 0.5


def _depends_on_reduction(square_root: ir.Node) -> bool:
    frontier = {square_root}
    for _ in range(_MAX_SEARCH_DEPTH):
        producers = {producer for node in frontier for producer in node.predecessors()}
        if any(producer.op_type in _REDUCTION_OPS for producer in producers):
            return True
        frontier = {producer for producer in producers if producer.op_type in _INTERMEDIATE_OPS}
    return False
