"""Folds each chain of constant scales and shifts into its producer, and merges the chains that cannot be folded."""

import onnx_ir as ir

from ortnorm.optimizer.analysis.layout_regions import BLOCKED, ReorderCost, find_layout_regions
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.matchers.scale_shift import ScaleShift
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.norm_epilogue import fuse_epilogue
from ortnorm.optimizer.transforms.scale_shift_forms import (
    create_fused_batch_norm,
    emit_standard_scale_shift,
    fits_batch_normalization,
    get_report_kind,
    iter_scale_shifts,
)
from ortnorm.optimizer.transforms.weight_folding import fold_into_producer
from ortnorm.report import MatchFailure


def _replace_chain(
    rewriter: GraphRewriter,
    sensitivity: RoundingSensitivity,
    replacement: ReplacementSubgraph,
    chain: ScaleShift,
    result: ir.Value,
) -> None:
    """Replace `chain` with `result`, which has the axis order of `chain.x`. Raise MatchFailure if rounding matters."""
    removes_no_op = result is chain.x and len(chain.nodes) == 1
    if not removes_no_op and (reason := sensitivity.explain_scale_shift_sensitivity(chain)):
        raise MatchFailure(reason)
    rewriter.commit_replacement(replacement, {chain.output: replacement.add_transpose(result, chain.permutation)})


def fold_scale_shifts(rewriter: GraphRewriter) -> None:
    """Remove the chains that compute the identity, and fold others into the weights of their producers."""
    sensitivity = RoundingSensitivity(rewriter.analysis)
    for chain in iter_scale_shifts(rewriter):
        report_kind = get_report_kind(chain)
        output_name = rewriter.remarks.get_original_name(chain.output)
        with rewriter.attempt_rewrite(report_kind, chain.nodes[0]) as replacement:
            if (chain.scale == 1).all() and not chain.offset.any():
                _replace_chain(rewriter, sensitivity, replacement, chain, chain.x)
                rewriter.remarks.record_fusion(report_kind, output_name, None, "removed")
            elif folded := fold_into_producer(replacement, chain):
                _replace_chain(rewriter, sensitivity, replacement, chain, folded.output)
                rewriter.remarks.record_fusion(report_kind, output_name, None, f"folded into the {folded.op_type}")


def _find_blocked_nodes(rewriter: GraphRewriter) -> set[ir.Node]:
    """Return the nodes of the layout regions around chains that are cheapest in ONNX Runtime's blocked layout."""
    chains = (chain for chain in iter_scale_shifts(rewriter) if create_fused_batch_norm(rewriter, chain))
    chain_nodes = dict.fromkeys(node for chain in chains for node in chain.nodes)
    blocked_nodes = set[ir.Node]()
    for region in find_layout_regions(rewriter.analysis, chain_nodes, chain_nodes):
        if ReorderCost(region, region.uses).find_best_permutation() == BLOCKED:
            blocked_nodes |= region.members
    return blocked_nodes


def _merge_chain(
    rewriter: GraphRewriter, sensitivity: RoundingSensitivity, chain: ScaleShift, is_blocked: bool
) -> ir.Node | None:
    """Replace `chain` with its fastest form. Return the last new node, or None if `chain` stays."""
    first_node = chain.nodes[0]
    report_kind = get_report_kind(chain)
    output_name = rewriter.remarks.get_original_name(chain.output)
    custom_op = create_fused_batch_norm(rewriter, chain)
    prefers_standard_op = is_blocked or "norm" in rewriter.skipped
    if custom_op and len(chain.nodes) == 1:  # The chain is a standard BatchNormalization already.
        reason = sensitivity.explain_scale_shift_sensitivity(chain)
        if not reason and is_blocked:
            reason = "ONNX Runtime runs it between its Convs with no change of layout"
        if reason:
            rewriter.remarks.record_kept(report_kind, first_node, reason)
        if reason or prefers_standard_op:
            return None
    with rewriter.attempt_rewrite(report_kind, first_node) as replacement:
        result: ir.Value | None
        if not custom_op or (prefers_standard_op and fits_batch_normalization(rewriter, chain)):
            result = emit_standard_scale_shift(rewriter, replacement, chain)
        else:
            [result] = replacement.add_custom_op(custom_op)
        if result:
            _replace_chain(rewriter, sensitivity, replacement, chain, result)
            rewriter.remarks.record_successor(first_node, result)
            rewriter.remarks.record_fusion(report_kind, output_name, result.producer())
            return result.producer()
    return None


def merge_scale_shifts(rewriter: GraphRewriter) -> None:
    """Replace each remaining chain with a FusedBatchNorm, unless ONNX Runtime's BatchNormalization is faster."""
    blocked_nodes = _find_blocked_nodes(rewriter)
    sensitivity = RoundingSensitivity(rewriter.analysis)
    merged_nodes = []
    for chain in iter_scale_shifts(rewriter):
        if node := _merge_chain(rewriter, sensitivity, chain, is_blocked=chain.nodes[0] in blocked_nodes):
            merged_nodes.append(node)
    for node in merged_nodes:
        fuse_epilogue(rewriter, sensitivity, node)
