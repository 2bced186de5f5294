"""Merges a chain of constant scales and shifts into a FusedBatchNorm, or into fewer standard ops."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_input, get_inputs, get_op_type, has_trait
from ortnorm.optimizer.matchers.scale_shift import FLOAT_DTYPES, SCALE_SHIFT_OPS, ScaleShift, find_scale_shifts
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.schema import MAX_RANK, MIN_RANK, DataFormat

_EPSILON = 2.0**-10
"""Some runtimes reject an epsilon of 0. This value and 1 minus it are exact in every float dtype."""


class _Coefficients(NamedTuple):
    """The constants of `(x - center) * scale + shift`."""

    center: np.ndarray
    scale: np.ndarray
    shift: np.ndarray


def iter_scale_shifts(rewriter: GraphRewriter) -> Iterator[ScaleShift]:
    """Yield the model's scale-shift chains. If "fold" is skipped, every node is a chain of its own."""
    return find_scale_shifts(rewriter.analysis, rewriter.iter_nodes(*SCALE_SHIFT_OPS), "fold" not in rewriter.skipped)


def get_report_kind(chain: ScaleShift) -> str:
    op_types = [get_op_type(node) for node in chain.nodes]
    if "BatchNormalization" in op_types:
        return "batch norm"
    if len(op_types) > 1:
        return "scale and shift"
    return "bias" if op_types[0] in ("Add", "Sub") else "scale"


def _is_cast_mask(analysis: GraphAnalysis, value: ir.Value) -> bool:
    """Return whether `value` is a Cast from a non-float dtype, or a view of one."""
    producer = value.producer()
    while producer and has_trait(producer, Trait.VIEW):
        producer = get_input(producer, 0).producer()
    if producer is None or get_op_type(producer) != "Cast":
        return False
    return analysis[get_input(producer, 0)].dtype not in FLOAT_DTYPES


def _may_belong_to_gelu(analysis: GraphAnalysis, node: ir.Node) -> bool:
    if get_op_type(node) == "Mul":
        return not any(analysis[value].is_constant for value in get_inputs(node))
    return get_op_type(node) in ("Tanh", "Erf")


def _belongs_to_runtime_pattern(analysis: GraphAnalysis, chain: ScaleShift) -> bool:
    """Return whether `chain` is a scalar part of a Gelu or attention mask, which ONNX Runtime fuses only as is."""
    if chain.axis is not None:
        return False
    consumers = chain.output.consumers()
    return _is_cast_mask(analysis, chain.x) or any(_may_belong_to_gelu(analysis, node) for node in consumers)


def _merge_coefficients(analysis: GraphAnalysis, chain: ScaleShift) -> _Coefficients | None:
    """Return the coefficients of `chain` in its input's dtype, if it has several nodes that can be merged."""
    dtype = analysis[chain.x].dtype
    if len(chain.nodes) == 1 or dtype is None or _belongs_to_runtime_pattern(analysis, chain):
        return None
    with np.errstate(all="ignore"):
        center = chain.center.astype(dtype.numpy())
        scale = chain.scale.astype(dtype.numpy())
        shift = chain.shift.astype(dtype.numpy())
        offset = chain.offset.astype(dtype.numpy())
    has_overflow = not np.isfinite([center, scale, shift, offset]).all()
    has_underflow = ((np.abs(scale) < np.finfo(scale.dtype).tiny) & (chain.scale != 0)).any()
    return None if has_overflow or has_underflow else _Coefficients(center, scale, shift)


def fits_batch_normalization(rewriter: GraphRewriter, chain: ScaleShift) -> bool:
    """Return whether a standard BatchNormalization is an efficient form of `chain`."""
    shape = rewriter.analysis.get_shape(chain.x)
    if chain.axis is None:
        return rewriter.is_supported_value(chain.x) and len(shape) == 4 and is_static(shape[1])
    return chain.axis == 1 and len(shape) > 2


def create_fused_batch_norm(rewriter: GraphRewriter, chain: ScaleShift) -> FusedBatchNorm[Operand] | None:
    """Return a FusedBatchNorm that computes `chain`, if that is a BatchNormalization or several mergeable nodes."""
    rank = len(rewriter.analysis.get_shape(chain.x))
    if not (rewriter.is_supported_value(chain.x) and MIN_RANK <= rank <= MAX_RANK):
        return None
    if chain.axis not in (None, 1, rank - 1):
        return None
    is_batch_norm = [get_op_type(node) for node in chain.nodes] == ["BatchNormalization"]
    if not is_batch_norm and not _merge_coefficients(rewriter.analysis, chain):
        return None
    is_channels_first = chain.axis == 1 or fits_batch_normalization(rewriter, chain)
    return FusedBatchNorm(
        x=chain.x,
        data_format=DataFormat.NCHW if is_channels_first else DataFormat.NHWC,
        gamma=chain.scale,
        beta=chain.shift,
        mean=chain.center,
        variance=np.ones(1),
        epsilon=0,
    )


def emit_standard_scale_shift(
    rewriter: GraphRewriter, replacement: ReplacementSubgraph, chain: ScaleShift
) -> ir.Value | None:
    """Add standard ops that compute `chain` and return their result, or None if that would save no nodes."""
    coefficients = _merge_coefficients(rewriter.analysis, chain)
    if coefficients is None:
        return None
    center, scale, shift = coefficients
    shape = rewriter.analysis.get_shape(chain.x)
    if fits_batch_normalization(rewriter, chain):
        channel_count = shape[1] if chain.axis is None else len(scale)
        variance = scale.dtype.type(1 - _EPSILON)
        parameters = (np.broadcast_to(array, channel_count) for array in (scale, shift, center, variance))
        return replacement.add_op("BatchNormalization", chain.x, *parameters, epsilon=_EPSILON)

    # Subtracting first preserves the precision of values that are close to a large `center`.
    all_steps = [("Sub", center, 0), ("Mul", scale, 1), ("Add", shift, 0)]
    steps = [(op_type, constant) for op_type, constant, identity in all_steps if (constant != identity).any()]
    constant_shape = [] if chain.axis is None else [-1] + [1] * (len(shape) - 1 - chain.axis)
    result = chain.x
    for op_type, constant in steps:
        result = replacement.add_op(op_type, result, constant.reshape(constant_shape))
    return result if 0 < len(steps) < len(chain.nodes) else None
