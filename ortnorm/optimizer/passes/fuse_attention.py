"""Replaces each attention with a FusedAttention, and makes the layers share equal masks."""

from collections.abc import Hashable

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_inputs, get_op_type, has_trait
from ortnorm.optimizer.matchers.attention_scores import find_scores, find_weighted_sum
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.attention_forms import (
    AttentionRewrite,
    emit_decomposed_attention,
    emit_standard_attention,
)

REPORT_KIND = "attention"
_MAX_MASK_DEPTH = 6
_MAX_COMPARED_ELEMENTS = 16
_FIRST_MASK_INPUT = 3
_PURE_TRAITS = Trait.DATA_MOVEMENT | Trait.ELEMENTWISE | Trait.COMPARISON


def _emit_attention(replacement: ReplacementSubgraph, node: ir.Node) -> AttentionRewrite | None:
    if get_op_type(node) == "Attention":
        return emit_standard_attention(replacement, node)
    scores = find_scores(replacement.analysis, node)
    return scores and emit_decomposed_attention(replacement, scores, find_weighted_sum(replacement.analysis, node))


def _describe_computation(analysis: GraphAnalysis, value: ir.Value, depth: int) -> Hashable:
    """Values that have equal descriptions are equal."""
    tensor = analysis[value].tensor
    if tensor is not None and tensor.size <= _MAX_COMPARED_ELEMENTS and tensor.dtype != ir.DataType.STRING:
        return tensor.dtype, analysis.get_shape(value), tensor.tobytes()
    node = value.producer()
    if not depth or not node or len(node.outputs) > 1 or None in node.inputs or has_trait(node, Trait.NEVER_CONSTANT):
        return value
    if not has_trait(node, _PURE_TRAITS) and get_op_type(node) not in ("Not", "And", "Or", "Shape"):
        return value
    attributes = tuple(repr(attribute) for attribute in node.attributes.values())
    return (
        node.op_type,
        attributes,
        *(_describe_computation(analysis, source, depth - 1) for source in get_inputs(node)),
    )


def _share_masks(rewriter: GraphRewriter, node: ir.Node, masks: dict[Hashable, ir.Value]) -> None:
    for index, mask in enumerate(get_inputs(node)[_FIRST_MASK_INPUT:], _FIRST_MASK_INPUT):
        key = node.graph, _describe_computation(rewriter.analysis, mask, _MAX_MASK_DEPTH)
        shared = masks.setdefault(key, mask)
        producer = shared.producer()
        order = rewriter.analysis.node_order
        if shared is not mask and shared.graph is not None and (not producer or order[producer] < order[node]):
            node.replace_input_with(index, shared)
            if old_producer := mask.producer():
                rewriter.remove_if_unused(old_producer)


def fuse_attention(rewriter: GraphRewriter) -> None:
    sensitivity = RoundingSensitivity(rewriter.analysis)
    masks: dict[Hashable, ir.Value] = {}
    for node in rewriter.iter_nodes("Softmax", "Attention"):
        if not rewriter.is_supported_value(get_inputs(node)[0]) or rewriter.analysis[node.outputs[0]].is_shape_derived:
            continue
        with rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
            if not (rewrite := _emit_attention(replacement, node)):
                continue
            output = next(iter(rewrite.value_map))
            is_quantized = get_op_type(sensitivity.find_discontinuity(output)) == "QuantizeLinear"
            if not is_quantized and (reason := sensitivity.explain_sensitivity(output)):
                rewriter.remarks.record_kept(REPORT_KIND, node, reason)
                continue
            rewriter.commit_replacement(replacement, rewrite.value_map, rewrite.inputs)
            rewriter.remarks.record_fusion(REPORT_KIND, replacement.name_prefix, rewrite.node)
            assert rewrite.node is not None
            _share_masks(rewriter, rewrite.node, masks)
