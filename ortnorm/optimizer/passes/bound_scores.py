"""Bounds the scores of each attention, so that a mask such as -10000 is known to give its keys no weight.

A normalized row of n channels has a length of at most √n, so the weights alone bound the queries and the keys.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand, get_input, get_inputs, get_op_type
from ortnorm.optimizer.analysis.weight_matrices import WEIGHT_MATRIX
from ortnorm.optimizer.matchers.row_norms import read_row_norm
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.fused_attention import DEFAULT_MASK_MARGIN, FusedAttention
from ortnorm.schemas.linear import Linear

_UNDERFLOW_DISTANCE = 104
"""exp(-104) is 0 in float32."""
_BOUND_FACTOR = 4.04
"""Two scores differ by twice the bound, adding the mask may round each by as much again, and the scores are rounded."""
_MAX_MASK_DEPTH = 4


def _get_linear(value: Operand) -> Linear[Operand] | None:
    node = value.producer() if isinstance(value, ir.Value) else None
    return node.op if type(node) is FusedNode and isinstance(node.op, Linear) else None


def _find_norm_parameters(analysis: GraphAnalysis, op: Linear[Operand]) -> tuple[Operand, Operand] | None:
    """Return gamma and beta of the norm whose output `op` multiplies."""
    if op.input_norm:
        return op.gamma, op.beta
    if (source := _get_linear(op.x)) and source.output_norm:
        return source.output_gamma, source.output_beta
    norm = read_row_norm(analysis, op.x.producer()) if isinstance(op.x, ir.Value) else None
    return norm and (norm.gamma, norm.beta)


def _read_vector(operand: Operand, default: float, size: int) -> np.ndarray:
    return np.broadcast_to(operand if isinstance(operand, np.ndarray) else default, size)


def _bound_heads(analysis: GraphAnalysis, heads: Operand) -> float:
    """Return a bound on the length of each head of the queries or the keys, or infinity."""
    assert isinstance(heads, ir.Value)
    head_size = analysis.get_shape(heads)[-1]
    while (node := heads.producer()) and get_op_type(node) in ("Reshape", "Unsqueeze"):
        heads = get_input(node, 0)
    op = _get_linear(heads)
    if not op or op.activation or op.output_norm or op.multiplier is not None or op.residual is not None:
        return math.inf
    parameters = _find_norm_parameters(analysis, op)
    if not parameters or not is_static(head_size) or not head_size or op.columns % head_size:
        return math.inf
    assert isinstance(op.weight, ir.Value)
    weights = op.weight.meta[WEIGHT_MATRIX].read_array(analysis) * _read_vector(op.scale, 1.0, op.columns)
    channels = len(weights)
    offsets = _read_vector(parameters[1], 0.0, channels) @ weights + _read_vector(op.bias, 0.0, op.columns)
    matrices = (weights.T * _read_vector(parameters[0], 1.0, channels)).reshape(-1, head_size, channels)
    gram_matrices = matrices @ matrices.mT
    if not np.isfinite(gram_matrices).all():
        return math.inf
    spectral_norms = np.sqrt(np.abs(np.linalg.eigvalsh(gram_matrices)[:, -1]))
    return float((math.sqrt(channels) * spectral_norms + np.linalg.norm(offsets.reshape(-1, head_size), axis=1)).max())


def _has_strong_constant(analysis: GraphAnalysis, mask: ir.Value, depth: int) -> bool:
    """Return whether `mask` is made from a constant that needs no bound."""
    if isinstance(scalar := analysis.get_scalar(mask), float):
        return scalar < -DEFAULT_MASK_MARGIN
    node = mask.producer()
    return bool(depth and node and any(_has_strong_constant(analysis, value, depth - 1) for value in get_inputs(node)))


def bound_scores(rewriter: GraphRewriter) -> None:
    analysis = rewriter.analysis
    margins: dict[FusedNode, float] = {}
    for node in rewriter.iter_nodes():
        if type(node) is not FusedNode or not isinstance(op := node.op, FusedAttention) or op.bias is not None:
            continue
        if (
            isinstance(op.mask, ir.Value)
            and not analysis[op.mask].is_shape_derived
            and not _has_strong_constant(analysis, op.mask, _MAX_MASK_DEPTH)
        ):
            with np.errstate(all="ignore"):
                bound = op.score_scale * _bound_heads(analysis, op.x) * _bound_heads(analysis, op.key)
            if (margin := _BOUND_FACTOR * abs(bound) + _UNDERFLOW_DISTANCE) < DEFAULT_MASK_MARGIN:
                margins[node] = margin
    for node in margins:  # With one margin, all layers share one mask of live rows.
        with rewriter.attempt_rewrite("attention", node) as replacement:
            op = node.op
            assert isinstance(op, FusedAttention)
            [result] = replacement.add_custom_op(replace(op, mask_margin=float(math.ceil(max(margins.values())))))
            rewriter.commit_replacement(replacement, {node.outputs[0]: result}, exact=True)
            rewriter.remarks.record_successor(node, result)
