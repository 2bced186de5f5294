"""Runs the graph passes in order, and then lowers the result to ONNX nodes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ortnorm import progress
from ortnorm.errors import OrtnormError
from ortnorm.io.loading import SPARSE_OUTPUTS
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_op_type, get_standard_opset, is_custom_op, mark_unknown_nodes
from ortnorm.optimizer.analysis.validity import require_well_formed
from ortnorm.optimizer.lowering.nodes import lower_fused_nodes
from ortnorm.optimizer.lowering.shape_declarations import declare_shapes
from ortnorm.optimizer.lowering.subgraph_outputs import declare_output_types, infer_output_types
from ortnorm.optimizer.lowering.transpose_barriers import insert_transpose_barriers
from ortnorm.optimizer.missed_optimizations import MIN_OPSET, report_missed_optimizations
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.optimizer.passes.bound_scores import bound_scores
from ortnorm.optimizer.passes.canonicalize import canonicalize_graph
from ortnorm.optimizer.passes.convert_linears import convert_linears
from ortnorm.optimizer.passes.convert_quantized_convs import convert_quantized_convs
from ortnorm.optimizer.passes.convert_stfts import convert_stfts
from ortnorm.optimizer.passes.fold_scale_shifts import fold_scale_shifts, merge_scale_shifts
from ortnorm.optimizer.passes.fuse_attention import fuse_attention
from ortnorm.optimizer.passes.fuse_blocks import fuse_blocks
from ortnorm.optimizer.passes.fuse_convs import fuse_convs
from ortnorm.optimizer.passes.fuse_epilogues import fuse_epilogues
from ortnorm.optimizer.passes.fuse_linears import fuse_linears, join_linears
from ortnorm.optimizer.passes.fuse_norms import fuse_norms
from ortnorm.optimizer.passes.fuse_rotaries import fuse_rotaries
from ortnorm.optimizer.passes.inline_functions import inline_functions
from ortnorm.optimizer.passes.optimize_transposes import absorb_transposes, replace_transposes
from ortnorm.optimizer.passes.prepare_attention import prepare_attention
from ortnorm.optimizer.passes.promote_float16 import promote_float16
from ortnorm.optimizer.passes.rewrite_softmaxes import rewrite_softmaxes
from ortnorm.optimizer.passes.select_layouts import select_layouts
from ortnorm.optimizer.passes.select_precision import select_precision
from ortnorm.optimizer.passes.skip_dead_rows import skip_dead_rows
from ortnorm.optimizer.passes.zero_masked_outputs import zero_masked_outputs
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.validation.differential_check import check_replacements
from ortnorm.report import MODEL_KIND, Entry, Report
from ortnorm.rewrites import Choices
from ortnorm.runtime import resolve_target
from ortnorm.schemas.schema import DOMAIN, OPSET_VERSION


class Pass(NamedTuple):
    run: Callable[[GraphRewriter], None]
    skip_name: str | None = None
    """The value of `--skip` that disables the whole pass, if there is one."""

    def format_label(self) -> str:
        """Return the text for the progress bar, such as "Fuse norms"."""
        return self.run.__name__.replace("_", " ").capitalize()


PASSES = (
    Pass(convert_quantized_convs, skip_name="conv"),
    Pass(prepare_attention, skip_name="attention"),
    Pass(fuse_norms, skip_name="norm"),
    Pass(convert_linears, skip_name="linear"),
    Pass(fuse_rotaries, skip_name="attention"),
    Pass(fuse_attention, skip_name="attention"),
    Pass(canonicalize_graph, skip_name="conv"),
    Pass(fold_scale_shifts, skip_name="fold"),
    Pass(fuse_epilogues),
    Pass(convert_stfts, skip_name="conv"),
    Pass(fuse_convs, skip_name="conv"),
    Pass(merge_scale_shifts),  # The best form of the remaining scale-shifts depends on the adjacent Convs.
    Pass(select_layouts, skip_name="layout"),
    Pass(fuse_blocks, skip_name="conv"),
    Pass(absorb_transposes, skip_name="layout"),
    Pass(fuse_linears),
    Pass(zero_masked_outputs),
    Pass(bound_scores),
    Pass(skip_dead_rows, skip_name="rows"),
    Pass(join_linears),
    Pass(select_precision),
    Pass(rewrite_softmaxes, skip_name="layout"),
    Pass(replace_transposes, skip_name="layout"),
)
"""Each pass runs once, in this order."""


def _validate_model(model: ir.Model, target: str) -> None:
    if model.opset_imports.get(DOMAIN, OPSET_VERSION) != OPSET_VERSION:
        raise OrtnormError(f"uses {DOMAIN} version {model.opset_imports[DOMAIN]}; upgrade ortnorm")
    if target == "onnx" and any(map(is_custom_op, model.graph.all_nodes())):
        raise OrtnormError(f"has {DOMAIN} ops already; for target onnx, start from the original")
    if sparse_outputs := model.meta.get(SPARSE_OUTPUTS):
        raise OrtnormError(f"its output {sparse_outputs[0]!r} is sparse, which ortnorm cannot keep")


def _count_nodes(model: ir.Model) -> int:
    """Count the nodes other than Constants, including those in subgraphs and functions."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return sum(1 for graph in graphs for node in graph.all_nodes() if get_op_type(node) != "Constant")


def _describe_node(analysis: GraphAnalysis, node: ir.Node) -> str:
    """Return the op type of `node` for the report. For a custom op, append what is fused into it."""
    op = analysis.get_custom_op(node)
    if not op:
        return node.op_type
    op_type = type(op.simplify_op()).__name__
    fusions = analysis.get_op_info(op).describe_fusions()
    return f"{op_type} ({', '.join(fusions)})" if fusions else op_type


def optimize_model(model: ir.Model, choices: Choices, checked: bool, keeps_float16_convs: bool = False) -> Report:
    """Optimize `model` in place.

    If `checked` is true, each rewrite must pass the differential check. If `keeps_float16_convs` is true, float16 Convs
    are not promoted to float32.
    """
    target = resolve_target(choices.target or "ortnorm")
    skipped = choices.skipped
    graph_name = model.graph.name or ""
    report = Report(target, _count_nodes(model))
    _validate_model(model, target)
    if any(map(is_custom_op, model.graph.all_nodes())):
        report.kept.append(Entry(MODEL_KIND, graph_name, "it has been optimized by ortnorm already"))
    inline_functions(model)
    require_well_formed(model)
    mark_unknown_nodes(model)
    output_types = infer_output_types(model)

    if target == "ortnorm" and "float16" not in skipped and get_standard_opset(model) >= MIN_OPSET:
        fuses_norms = "norm" not in skipped
        fuses_convs = "conv" not in skipped
        excluded_op_types = get_op_types(Trait.CONVOLUTION) if keeps_float16_convs else ()
        if promoted_count := promote_float16(model, fuses_norms, fuses_convs, excluded_op_types):
            report.fused.append(Entry("float16", graph_name, f"float32 arithmetic; {promoted_count} nodes"))

    rewriter = GraphRewriter(model, choices._replace(target=target), check_replacements if checked else None)
    for graph_pass in progress.track_items(PASSES, Pass.format_label):
        if graph_pass.skip_name not in skipped and rewriter.analysis.opset >= MIN_OPSET:
            graph_pass.run(rewriter)
    report_missed_optimizations(rewriter)
    rewriter.remarks.fill_report(report, partial(_describe_node, rewriter.analysis))
    if skipped and not (report.fused or report.kept or report.refused):
        report.kept.append(Entry(MODEL_KIND, graph_name, f"skipping {', '.join(skipped)} leaves nothing to rewrite"))

    if rewriter.commit_count:
        frozen_nodes, rewriter.frozen_nodes = rewriter.frozen_nodes, set()  # Lowering changes no arithmetic.
        lower_fused_nodes(rewriter)
        insert_transpose_barriers(rewriter)
        declare_output_types(output_types)
        declare_shapes(rewriter.analysis, frozen_nodes)
    report.nodes_after = _count_nodes(model)
    return report
