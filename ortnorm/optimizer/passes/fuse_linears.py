"""Fuses the gate, the residual and the norms around each Linear, and joins the Linears that have the same input."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand, get_inputs, get_op_type, get_sole_consumer
from ortnorm.optimizer.matchers.row_norms import read_row_norm
from ortnorm.optimizer.passes.convert_linears import REPORT_KIND
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.linear import MAX_PROJECTIONS, Linear

type _LinearNode = tuple[FusedNode, Linear[Operand]]


def _iter_linears(rewriter: GraphRewriter) -> Iterator[_LinearNode]:
    """Yield those that this run has created."""
    for node in rewriter.iter_nodes():
        if type(node) is FusedNode and isinstance(op := node.op, Linear):
            yield node, op


def _find_operand(analysis: GraphAnalysis, product: ir.Value, op_type: str) -> tuple[ir.Value, ir.Value] | None:
    """Return the other operand and the output of the `op_type` node that is the sole consumer of `product`."""
    node = get_sole_consumer(product)
    if node is None or get_op_type(node) != op_type:
        return None
    operands = [value for value in get_inputs(node) if value is not product]
    if len(operands) != 1 or not (shape := analysis.get_shape(operands[0])):
        return None
    # The op can broadcast either side, but only by copying it.
    product_shape = analysis.get_shape(product)
    output_shape = analysis.get_shape(node.outputs[0])
    is_broadcast = any(
        1 in dims and dims != (1, 1, 1) for dims in zip(shape, product_shape, output_shape, strict=False)
    )
    is_aligned = len(shape) == len(product_shape) and shape[-1] == product_shape[-1]
    return (operands[0], node.outputs[0]) if is_aligned and not is_broadcast else None


def _fuse_epilogue(rewriter: GraphRewriter, node: FusedNode, op: Linear[Operand]) -> None:
    analysis = rewriter.analysis
    output = node.outputs[0]
    replaced_nodes: list[ir.Node] = [node]
    if not op.activation and "activation" not in rewriter.skipped and (gate := _find_operand(analysis, output, "Mul")):
        op = replace(op, multiplier=gate[0])
        output = gate[1]
    if "residual" not in rewriter.skipped and (residual := _find_operand(analysis, output, "Add")):
        op = replace(op, residual=residual[0])
        output = residual[1]
    consumer = get_sole_consumer(output)
    if consumer and (norm := read_row_norm(analysis, consumer)):
        op = replace(
            op, output_norm=norm.kind, output_epsilon=norm.epsilon, output_gamma=norm.gamma, output_beta=norm.beta
        )
        output = consumer.outputs[0]
        replaced_nodes.append(consumer)
    if output is not node.outputs[0]:
        with rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
            result = replacement.add_custom_op(op)[0]
            rewriter.commit_replacement(replacement, {output: result})
            for replaced_node in replaced_nodes:
                rewriter.remarks.record_successor(replaced_node, result)


def _feeds_only_linears(norm_output: ir.Value) -> bool:
    """Each of them then normalizes the rows that it reads, which costs less than a pass of its own."""
    return not norm_output.is_graph_output() and all(
        type(node) is FusedNode and isinstance(node.op, Linear) and not node.op.input_norm and not input_index
        for node, input_index in norm_output.uses()
    )


def _fuse_input_norm(rewriter: GraphRewriter, node: FusedNode, op: Linear[Operand]) -> None:
    assert isinstance(op.x, ir.Value)
    producer = op.x.producer()
    if producer and (norm := read_row_norm(rewriter.analysis, producer)) and _feeds_only_linears(op.x):
        with rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
            op = replace(op, x=norm.x, input_norm=norm.kind, epsilon=norm.epsilon, gamma=norm.gamma, beta=norm.beta)
            result = replacement.add_custom_op(op)[0]
            rewriter.commit_replacement(replacement, {node.outputs[0]: result})
            for replaced_node in node, producer:
                rewriter.remarks.record_successor(replaced_node, result)


def fuse_linears(rewriter: GraphRewriter) -> None:
    for node, op in _iter_linears(rewriter):
        _fuse_epilogue(rewriter, node, op)
    for node, op in _iter_linears(rewriter):
        _fuse_input_norm(rewriter, node, op)


def _get_join_key(node: FusedNode, op: Linear[Operand]) -> Hashable:
    """Linears with equal keys can be joined. The inputs of one norm are the same objects."""
    if op.activation or op.output_norm or op.multiplier is not None or op.residual is not None:
        return node
    norm = op.input_norm, op.epsilon, id(op.gamma), id(op.beta)
    return node.graph, id(op.x), id(op.live_rows), op.weight_format, norm


def _concatenate_parameters(ops: list[Linear[Operand]], name: str, default: float) -> np.ndarray | None:
    parameters = [op.inputs[name] for op in ops]
    if all(parameter is None for parameter in parameters):
        return None
    return np.concatenate(
        [
            parameter if isinstance(parameter, np.ndarray) else np.full(op.columns, default, np.float32)
            for op, parameter in zip(ops, parameters, strict=True)
        ]
    )


def _add_joined_linear(replacement: ReplacementSubgraph, ops: list[Linear[Operand]]) -> list[ir.Value]:
    joined = replace(
        ops[0],
        weight2=ops[1].weight,
        columns2=ops[1].columns,
        scale=_concatenate_parameters(ops, "scale", 1),
        bias=_concatenate_parameters(ops, "bias", 0),
    )
    if len(ops) == MAX_PROJECTIONS:
        joined = replace(joined, weight3=ops[2].weight, columns3=ops[2].columns)
    return list(replacement.add_custom_op(joined))


def join_linears(rewriter: GraphRewriter) -> None:
    groups = defaultdict[Hashable, list[_LinearNode]](list)
    for node, op in _iter_linears(rewriter):
        groups[_get_join_key(node, op)].append((node, op))
    for group in groups.values():
        for members in batched(group, MAX_PROJECTIONS, strict=False):
            if len(members) == 1:
                continue
            nodes = [node for node, _ in members]
            with rewriter.attempt_rewrite(REPORT_KIND, nodes[0]) as replacement:
                # An earlier join may have replaced the input.
                results = _add_joined_linear(replacement, [replace(op, x=node.inputs[0]) for node, op in members])
                value_map = {node.outputs[0]: result for node, result in zip(nodes, results, strict=False)}
                rewriter.commit_replacement(replacement, value_map)
                for node in nodes:
                    rewriter.remarks.record_successor(node, results[0])
