"""Rewrites the ops that exporters put between Convs into canonical forms that the fusion passes match."""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    get_sole_consumer,
    is_conv,
)
from ortnorm.optimizer.analysis.op_arguments import get_constant_pads
from ortnorm.optimizer.matchers.adjacent_ops import read_gate
from ortnorm.optimizer.matchers.views import is_identity
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter

_MIN_RANK = 3
_SUM_OPS = ("Sum", "Mean", "ReduceSum", "ReduceMean")


def _is_no_op(analysis: GraphAnalysis, node: ir.Node) -> bool:
    """Return whether the output of `node` equals its first input."""
    op_type = get_op_type(node)
    x = get_input(node, 0)
    if op_type == "Pad":
        pads = get_constant_pads(analysis, node) or []
        return set(pads) == {0}
    if op_type == "Add":
        # Adding 0 changes -0 to 0, which is harmless after a Conv: that does not guarantee the sign of a zero.
        if not is_conv(x.producer()) or analysis.get_scalar(get_input(node, 1)) != 0:
            return False
    elif op_type == "Slice":
        steps = analysis.get_argument(node, "steps", 4, [1]) or []
        if set(steps) != {1}:
            return False
    else:
        return is_identity(analysis, node)
    return analysis.get_shape(x) == analysis.get_shape(node.outputs[0])


def _get_stacked_tensors(analysis: GraphAnalysis, reduction: ir.Node) -> list[ir.Value]:
    """Return the tensors that are stacked along a new axis, if `reduction` removes exactly that axis."""
    concat = get_input(reduction, 0).producer()
    if not concat or get_op_type(concat) != "Concat" or not get_sole_consumer(concat.outputs[0]):
        return []
    if get_attribute(reduction, "keepdims", 1):
        return []
    producers = [value.producer() for value in get_inputs(concat)]
    unsqueezes = [node for node in producers if node and get_op_type(node) == "Unsqueeze"]
    if unsqueezes != producers:
        return []
    rank = len(analysis.get_shape(reduction.outputs[0])) + 1
    axis = get_attribute(concat, "axis") % rank
    if all(analysis.get_argument(node, "axes", 1) in ([axis], [axis - rank]) for node in (reduction, *unsqueezes)):
        return [get_input(unsqueeze, 0) for unsqueeze in unsqueezes]
    return []


def _is_conv_output(value: ir.Value) -> bool:
    """Return whether `value` is the output of a Conv, or of a residual Add directly after one."""
    producer = value.producer()
    if producer and get_op_type(producer) == "Add":
        return any(is_conv(operand.producer()) for operand in get_inputs(producer))
    return is_conv(producer)


def _get_conv_branches(analysis: GraphAnalysis, node: ir.Node) -> list[ir.Value]:
    """Return the tensors that `node` sums or averages, if all are Conv outputs and none is broadcast."""
    op_type = get_op_type(node)
    branches = get_inputs(node) if op_type in ("Sum", "Mean") else _get_stacked_tensors(analysis, node)
    min_branch_count = 3 if op_type == "Sum" else 2  # A Sum of two tensors already matches as a residual Add.
    if len(branches) < min_branch_count:
        return []
    shape = analysis.get_shape(node.outputs[0])
    are_fusible = all(analysis.get_shape(branch) == shape and _is_conv_output(branch) for branch in branches)
    return branches if are_fusible else []


def _match_residual_gate(analysis: GraphAnalysis, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Return `x` and `gate` if `node` computes `x + x * gate`, for a squeeze-and-excite gate in [0, 1]."""
    if get_op_type(node) != "Add":
        return None
    operands = get_inputs(node)
    for x, product in operands, operands[::-1]:
        if get_sole_consumer(product) and (match := read_gate(analysis, product.producer(), 1)):
            gated_input, gate = match
            if gated_input is x and get_op_type(gate.producer()) in ("Sigmoid", "HardSigmoid"):
                return x, gate
    return None


def _expand_branch_sum(rewriter: GraphRewriter, replacement: ReplacementSubgraph, node: ir.Node) -> None:
    """Replace a sum or mean of Conv branches with a chain of Adds, which the Convs can fuse."""
    if branches := _get_conv_branches(rewriter.analysis, node):
        result = reduce(partial(replacement.add_op, "Add"), branches)
        if get_op_type(node) in ("Mean", "ReduceMean"):
            result = replacement.add_op("Div", result, np.float32(len(branches)))
        rewriter.commit_replacement(replacement, {node.outputs[0]: result}, branches)


def _canonicalize_node(rewriter: GraphRewriter, node: ir.Node) -> None:
    analysis = rewriter.analysis
    op_type = get_op_type(node)
    output = node.outputs[0]
    with rewriter.attempt_rewrite("convolution", node) as replacement:
        if op_type in _SUM_OPS:
            _expand_branch_sum(rewriter, replacement, node)
        elif match := _match_residual_gate(analysis, node):
            x, gate = match
            product = replacement.add_op("Mul", x, replacement.add_op("Add", gate, np.float32(1)))
            rewriter.commit_replacement(replacement, {output: product}, [x, gate])
        elif _is_no_op(analysis, node):
            rewriter.commit_replacement(replacement, {output: get_input(node, 0)}, exact=True)
        elif op_type == "Pad" and get_input(node, 1) and (pads := get_constant_pads(analysis, node)):
            # Constant-fold `pads`: the Shape that they are computed from is an extra consumer, which blocks fusion.
            padded = replacement.clone_node(node, [get_input(node, 0), np.array(pads), *node.inputs[2:3]])
            if not analysis[get_input(node, 1)].is_constant:
                rewriter.commit_replacement(replacement, {output: padded}, exact=True)


def _is_candidate(rewriter: GraphRewriter, node: ir.Node) -> bool:
    output = node.outputs[0]
    if get_op_type(node) == "Identity" and output.is_graph_output():  # It gives the graph output its name.
        return False
    return (
        rewriter.is_supported_value(output)
        and len(rewriter.analysis.get_shape(output)) >= _MIN_RANK
        and not rewriter.analysis[output].is_shape_derived
    )


def canonicalize_graph(rewriter: GraphRewriter) -> None:
    if not any(map(is_conv, rewriter.iter_nodes())):
        return
    # Remove dead nodes first. Fusing them would remove them too, but only after they had blocked other rewrites.
    for node in rewriter.iter_nodes():
        rewriter.remove_if_unused(node)
    for node in rewriter.iter_nodes("Identity", "Reshape", "Slice", "Pad", "Add", *_SUM_OPS):
        if _is_candidate(rewriter, node):
            _canonicalize_node(rewriter, node)
