"""On request, lets the linear layers, the attentions and the 1x1 Convs multiply in int16."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand
from ortnorm.optimizer.analysis.weight_matrices import WEIGHT_MATRIX
from ortnorm.optimizer.analysis.weights import classify_filters
from ortnorm.optimizer.matchers.block_layers import LayerKind, match_block_layers
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.report import MatchFailure
from ortnorm.schemas.common import Precision
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.fused_attention import FusedAttention
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.packed_weights import choose_weight_format, pack_weights

_REPORT_KIND = "int16"
_MIN_CHANNELS = 64
"""With fewer input or output channels, scaling the operands costs as much as the product saves."""
_MIN_HEAD_CHANNELS = 64


def _require_learned(matrices: list[np.ndarray]) -> None:
    for matrix in matrices:
        if weight_class := classify_filters(matrix.T[..., None]):
            raise MatchFailure(f"{weight_class}, so its results may have to be exact")


def _is_wide(input_channels: int, output_channels: int) -> bool:
    return min(input_channels, output_channels) >= _MIN_CHANNELS


def _convert_pointwise_conv(
    analysis: GraphAnalysis, node: FusedNode, conv: ExtendedConv[Operand]
) -> Linear[Operand] | None:
    """With its channels last, a plain 1x1 Conv is a linear layer."""
    is_pointwise = [layer.kind for layer in match_block_layers(analysis, node)] == [LayerKind.POINTWISE]
    weights = conv.weight if isinstance(conv.weight, np.ndarray) else analysis.get_array(conv.weight)
    if not is_pointwise or weights is None or not _is_wide(*weights.shape[:2]):
        return None
    matrix = weights.reshape(weights.shape[:2]).T
    _require_learned([matrix])
    weight_format = choose_weight_format(matrix)
    return Linear(
        x=conv.x,
        weight=pack_weights(matrix, weight_format),
        weight_format=weight_format,
        columns=len(weights),
        bias=conv.bias,
        activation=conv.output_activation,
        activation_a=conv.output_a,
        activation_b=conv.output_b,
        residual=conv.residual,
        add_residual=conv.add_residual,
    )


def _find_float32_op(analysis: GraphAnalysis, node: FusedNode) -> Linear[Operand] | FusedAttention[Operand] | None:
    """Return an op that computes `node` and would be faster in int16, if there is one."""
    op = node.op
    if isinstance(op, FusedAttention):
        info = analysis.get_op_info(op)
        channels = info.x.shape[-1], info.value.shape[-1]
        return op if is_static(*channels) and min(channels) >= _MIN_HEAD_CHANNELS else None
    if isinstance(op, Linear):
        weights = [
            value.meta[WEIGHT_MATRIX] for value in (op.weight, op.weight2, op.weight3) if isinstance(value, ir.Value)
        ]
        if not _is_wide(weights[0].input_channels, sum(op.column_counts)):
            return None
        _require_learned([matrix.read_array(analysis) for matrix in weights])
        return op
    return _convert_pointwise_conv(analysis, node, op) if isinstance(op, ExtendedConv) else None


def select_precision(rewriter: GraphRewriter) -> None:
    if not rewriter.allows_int16:
        return
    sensitivity = RoundingSensitivity(rewriter.analysis)
    initial_commit_count = rewriter.commit_count
    for node in rewriter.iter_nodes():
        if type(node) is not FusedNode:
            continue
        with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
            if not (op := _find_float32_op(rewriter.analysis, node)):
                continue
            for output in node.outputs:
                if reason := sensitivity.explain_approximation_sensitivity(output):
                    raise MatchFailure(reason)
            results = replacement.add_custom_op(replace(op, precision=Precision.int16))
            # Only the rounding changes, and by design by more than the check allows.
            rewriter.commit_replacement(replacement, dict(zip(node.outputs, results, strict=False)), exact=True)
            rewriter.remarks.record_successor(node, results[0])
            rewriter.remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, None, "products in int16")
    if rewriter.commit_count == initial_commit_count:
        rewriter.remarks.record_model_remark(_REPORT_KIND, "this run has created no layer that gains from int16")
