"""Gives each Linear and attention a mask of the rows that can reach an output, so that it skips the others."""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.live_rows import (
    AtPosition,
    Condition,
    LiveRowAnalysis,
    LiveRows,
    NonzeroFactor,
    find_early_values,
)
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand
from ortnorm.optimizer.analysis.token_rows import get_token_axes
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.dim_values import DimEmitter
from ortnorm.optimizer.transforms.row_masks import RowMaskEmitter
from ortnorm.schemas.fused_attention import FusedAttention
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.schema import Op

REPORT_KIND = "dead rows"
MIN_OPSET = 11
"""It has Range."""


def _can_skip_rows(analysis: GraphAnalysis, node: FusedNode, live_rows: LiveRows) -> bool:
    op: Op[Operand] = node.op
    if isinstance(op, FusedAttention):
        return live_rows.rows.axes == get_token_axes(op.output_layout)
    rank = len(analysis.get_shape(node.outputs[0]))
    return isinstance(op, Linear) and (live_rows.rows.axes, rank) in (((0, 1), 3), ((0, 0), 2))


def _merge_dim_sets(dim_sets: Iterable[frozenset[Dim]], emitter: DimEmitter) -> dict[Dim, tuple[Dim, ...]]:
    """Map each dim to all those that it is connected with, so that the layers can share one mask."""
    classes: dict[Dim, frozenset[Dim]] = {}
    for dims in dim_sets:
        merged = dims.union(*(classes.get(dim, ()) for dim in dims))
        classes.update(dict.fromkeys(merged, merged))
    return {dim: tuple(sorted(dims, key=emitter.get_sort_key)) for dim, dims in classes.items()}


def _sort_conditions(conditions: Iterable[Condition]) -> list[Condition]:
    """The order of a set differs between runs, and the optimized model must not."""

    def describe_condition(condition: Condition) -> list[str]:
        return [str(field.name if isinstance(field, ir.Value) else field) for field in vars(condition).values()]

    return sorted(conditions, key=describe_condition)


def _describe_conditions(conditions: Iterable[Condition]) -> str:
    names = {AtPosition: "the selected token", NonzeroFactor: "rows with a nonzero factor"}
    return ", ".join(sorted({names.get(type(condition), "visible keys") for condition in conditions}))


def skip_dead_rows(rewriter: GraphRewriter) -> None:
    analysis = rewriter.analysis
    graph = rewriter.model.graph
    nodes = [node for node in graph if type(node) is FusedNode and isinstance(node.op, Linear | FusedAttention)]
    if not nodes or analysis.opset < MIN_OPSET:
        return
    early_values = find_early_values(analysis, graph)
    dim_emitter = DimEmitter(analysis)
    dim_emitter.add_origins(early_values)
    liveness = LiveRowAnalysis(analysis, early_values.keys(), dim_emitter.can_emit)
    liveness.analyze_graph(graph)
    candidates = ((node, liveness.results.get(node.outputs[0])) for node in nodes)
    results = {node: result for node, result in candidates if result and _can_skip_rows(analysis, node, result)}
    if not results:
        return

    rewriter.move_to_front(node for node in graph if node.outputs and node.outputs[0] in early_values)
    batch_classes = _merge_dim_sets((result.rows.batch_dims for result in results.values()), dim_emitter)
    length_classes = _merge_dim_sets((result.rows.length_dims for result in results.values()), dim_emitter)
    mask_emitter = RowMaskEmitter(dim_emitter)
    for node, (rows, conditions) in results.items():
        dim_sets = batch_classes[next(iter(rows.batch_dims))], length_classes[next(iter(rows.length_dims))]
        with rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
            mask = mask_emitter.add_row_mask(replacement, _sort_conditions(conditions), dim_sets)
            op = node.op
            assert isinstance(op, Linear | FusedAttention)
            result = replacement.add_custom_op(replace(op, live_rows=mask))[0]
            # The check cannot apply, because the dead rows do change.
            rewriter.commit_replacement(replacement, {node.outputs[0]: result}, exact=True)
            rewriter.remarks.record_successor(node, result)
            outcome = f"skipped, except {_describe_conditions(conditions)}"
            rewriter.remarks.record_fusion(REPORT_KIND, replacement.name_prefix, None, outcome)
