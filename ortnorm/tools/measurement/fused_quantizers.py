"""Removes the quantizers inside QuantizedConvs from two models, because those cannot be synchronized from outside."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_op_type, is_custom_op
from ortnorm.optimizer.matchers.quantized_convs import match_integer_conv
from ortnorm.report import MatchFailure
from ortnorm.schemas.quantized_conv import QuantizedConv


def _replace_with_float_conv(analysis: GraphAnalysis, node: ir.Node) -> None:
    """The replaced nodes stay in the graph, unused."""
    match = match_integer_conv(analysis, node)
    tensor = analysis[match.weight].tensor
    product = match.output.producer()
    assert tensor is not None and product is not None and product.graph is not None
    weights = (read_weight(tensor).T - match.weight_zero_point) * match.weight_scale
    arrays = weights.T, np.broadcast_to(match.bias, weights.shape[-1])
    constants = [ir.node("Constant", [], {"value": ir.tensor(array.astype(np.float32, order="C"))}) for array in arrays]
    conv = ir.node("Conv", [match.x, *(constant.outputs[0] for constant in constants)], node.attributes)
    product.graph.insert_after(product, [*constants, conv])
    result = conv.outputs[0]
    result.name, match.output.name = match.output.name, result.name
    result.type = match.output.type
    match.output.replace_all_uses_with(result, replace_graph_outputs=True)
    analysis[result] = analysis[match.output]


def bypass_fused_quantizers(reference: ir.Model, candidate: ir.Model) -> None:
    """In both models, remove the input quantizer of each Conv that `candidate` has fused."""
    for node in (*reference.graph.all_nodes(), *candidate.graph.all_nodes()):
        if is_custom_op(node) and node.op_type == QuantizedConv.__name__:
            for name in "quantizes_input", "rounds_bias":
                node.attributes.add(ir.AttrInt64(name, 0))
    unfused_names = {node.outputs[0].name for node in candidate.graph.all_nodes() if node.op_type == "ConvInteger"}
    if not any(node.op_type == QuantizedConv.__name__ for node in candidate.graph.all_nodes()):
        return
    analysis = analyze_model(reference)
    for node in list(reference.graph.all_nodes()):
        if get_op_type(node) == "ConvInteger" and node.outputs[0].name not in unfused_names:
            with suppress(MatchFailure):
                _replace_with_float_conv(analysis, node)
