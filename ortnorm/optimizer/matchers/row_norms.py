"""Matches the custom norms that a Linear can compute."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import FusedNode
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.linear import RowNormKind
from ortnorm.schemas.schema import DataFormat


class RowNorm(NamedTuple):
    x: ir.Value
    kind: RowNormKind
    epsilon: float
    gamma: np.ndarray | None
    beta: np.ndarray | None


def read_row_norm(analysis: GraphAnalysis, node: ir.Node | None) -> RowNorm | None:
    """Match a layer or RMS norm over the last axis, which has constant parameters and nothing fused into it."""
    op = node.op if type(node) is FusedNode else None
    if type(op) is not LayerNormAffine or not isinstance(op.x, ir.Value):
        return None
    if op.activation or op.residual is not None or op.correction or op.epsilon_outside:
        return None
    if op.data_format != DataFormat.NHWC and len(analysis.get_shape(op.x)) > 2:
        return None
    if isinstance(op.gamma, ir.Value) or isinstance(op.beta, ir.Value):
        return None
    if any(parameter is not None and parameter.ndim > 1 for parameter in (op.gamma, op.beta)):  # It varies by sample.
        return None
    return RowNorm(op.x, RowNormKind.layer if op.centered else RowNormKind.rms, op.epsilon, op.gamma, op.beta)
