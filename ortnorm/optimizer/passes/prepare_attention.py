"""Removes from a model with attention what would hide its patterns: Shapes, identities, Expands and Einsums."""

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import broadcast_shapes
from ortnorm.optimizer.analysis.nodes import get_input, get_inputs, get_op_type, parse_equation
from ortnorm.optimizer.matchers.views import is_identity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.shape_simplification import simplify_shapes

_REPORT_KIND = "attention"


def has_attention(rewriter: GraphRewriter) -> bool:
    products = rewriter.iter_nodes("MatMul", "Einsum")
    has_activation_product = any(not rewriter.analysis[get_inputs(node)[-1]].is_constant for node in products)
    return any(rewriter.iter_nodes("Attention")) or (has_activation_product and any(rewriter.iter_nodes("Softmax")))


def _convert_einsum(rewriter: GraphRewriter, node: ir.Node) -> None:
    """Replace an Einsum that is a batched matrix product with a MatMul between Transposes."""
    equation = parse_equation(node)
    if not equation or len(equation.inputs) != 2 or any(len(set(term)) < len(term) for term in equation.inputs):
        return
    terms, output = equation
    shared = set(terms[0]) & set(terms[1])
    batch = [index for index in output if index in shared]
    free = [index for index in output if index not in shared]
    summed = sorted(shared - set(output))
    if len(free) != 2 or len(summed) != 1 or {len(term) for term in terms} != {len(output)}:
        return
    operands = sorted(zip(terms, get_inputs(node), strict=True), key=lambda operand: free[0] not in operand[0])
    orders = [*batch, free[0], *summed], [*batch, *summed, free[1]]
    shapes = [(term, rewriter.analysis.get_shape(value)) for term, value in operands]
    summed_dims = {shape and shape[term.index(summed[0])] for term, shape in shapes}
    if len(summed_dims) > 1 or None in summed_dims:  # Only an Einsum broadcasts that axis.
        return
    with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
        matrices = [
            replacement.add_transpose(value, tuple(map(term.index, order)))
            for (term, value), order in zip(operands, orders, strict=True)
        ]
        product = replacement.add_op("MatMul", *matrices)
        result = replacement.add_transpose(product, tuple(map([*batch, *free].index, output)))
        rewriter.commit_replacement(replacement, {node.outputs[0]: result}, exact=True)


def _remove_expand(rewriter: GraphRewriter, node: ir.Node, input_index: int) -> None:
    """Let `node` broadcast a mask that is expanded, and perhaps cast, only to the shape of its output."""
    analysis = rewriter.analysis
    operand = get_input(node, input_index)
    expand = operand.producer()
    if get_op_type(expand) == "Cast":
        expand = get_input(expand, 0).producer()
    if get_op_type(expand) != "Expand":
        return
    inputs = get_inputs(node)
    inputs[input_index] = mask = get_input(expand, 0)
    shapes = [analysis.get_shape(value) for value in inputs]
    if None in shapes or broadcast_shapes(shapes) != analysis.get_shape(node.outputs[0]) or not analysis[operand].dtype:
        return
    with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
        if analysis[mask].dtype != analysis[operand].dtype:
            inputs[input_index] = replacement.clone_node(operand.producer(), [mask])
        rewriter.commit_replacement(replacement, {node.outputs[0]: replacement.clone_node(node, inputs)}, exact=True)


def prepare_attention(rewriter: GraphRewriter) -> None:
    if rewriter.target != "ortnorm" or not has_attention(rewriter):
        return
    simplify_shapes(rewriter)
    for node in rewriter.iter_nodes():
        if is_identity(rewriter.analysis, node) and not node.outputs[0].is_graph_output():
            with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
                rewriter.commit_replacement(replacement, {node.outputs[0]: get_input(node, 0)}, exact=True)
    for op_type, input_index in ("Mul", 0), ("Mul", 1), ("Where", 0):
        for node in rewriter.iter_nodes(op_type):
            _remove_expand(rewriter, node, input_index)
    for node in rewriter.iter_nodes("Einsum"):
        if rewriter.is_supported_value(node.outputs[0]):
            _convert_einsum(rewriter, node)
