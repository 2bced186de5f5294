"""Fuses the run-time scale and shift that modulate a custom norm into a ModulatedNorm."""

import math
from dataclasses import fields, replace
from enum import Enum, auto

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand
from ortnorm.optimizer.analysis.permutations import (
    Permutation,
    PermutedValue,
    get_channel_axis,
    identity_permutation,
    invert_permutation,
)
from ortnorm.optimizer.matchers.modulation import Modulation, find_modulations
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.common import NormOp
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.modulated_norm import ModulatedNorm, NormKind
from ortnorm.schemas.schema import Op

_AXES_INPUT_OPSET = 13
"""From this opset on, Unsqueeze takes `axes` as an input instead of an attribute."""


class _Granularity(Enum):
    """The shapes of scale and shift that the kernel reads directly. It has to expand all others first."""

    PER_CHANNEL = auto()
    """One value for each sample and channel."""
    PER_ELEMENT = auto()


def _get_norm_kind(analysis: GraphAnalysis, op: Op[Operand], channel_count: Dim) -> NormKind | None:
    """Return the kind of `op`, if it is a norm without fusions whose gamma and beta are the same for all samples."""
    if not isinstance(op, NormOp):
        return None
    op_info = analysis.get_op_info(op)
    if op_info.describe_fusions() or op.inputs.get("pads") is not None:
        return None
    parameter_shapes = (info.shape for info in (op_info.gamma, op_info.beta) if info.is_present)
    if any(shape is None or math.prod(shape) not in (1, channel_count) for shape in parameter_shapes):
        return None
    if isinstance(op, FusedBatchNorm):
        return NormKind.batch if op.is_training else NormKind.stored
    return {InstanceNormAffine: NormKind.instance, LayerNormAffine: NormKind.layer}.get(type(op))


def _get_granularity(
    analysis: GraphAnalysis, operand: ir.Value, data_shape: Shape, channel_axis: int
) -> _Granularity | None:
    """Return how `operand` broadcasts against `data_shape`, or None if it is constant or has any other shape."""
    rank = len(data_shape)
    shape = analysis.get_shape(operand)
    if len(shape) > rank or analysis[operand].is_constant:
        return None
    shape = (1,) * (rank - len(shape)) + tuple(shape)
    if shape[channel_axis] != data_shape[channel_axis]:
        return None
    spatial_axes = [axis for axis in range(rank) if axis not in (0, channel_axis)]
    if all(shape[axis] == 1 for axis in spatial_axes):
        return _Granularity.PER_CHANNEL
    if all((shape[axis] == 1) == (data_shape[axis] == 1) for axis in (0, *spatial_axes)):
        return _Granularity.PER_ELEMENT
    return None


def _is_profitable(
    analysis: GraphAnalysis, modulation: Modulation, data_shape: Shape, channel_axis: int, norm_kind: NormKind
) -> bool:
    """Return whether the kernel can read the scale and shift of `modulation` without expanding them."""
    scale_granularity = _get_granularity(analysis, modulation.scale, data_shape, channel_axis)
    if scale_granularity is None:
        return False
    if scale_granularity == _Granularity.PER_CHANNEL and norm_kind not in (NormKind.instance, NormKind.layer):
        return False
    if modulation.shift is None:
        return True
    shift_granularity = _get_granularity(analysis, modulation.shift, data_shape, channel_axis)
    return shift_granularity in (_Granularity.PER_ELEMENT, scale_granularity)


def _align_operand(replacement: ReplacementSubgraph, operand: ir.Value, permutation: Permutation) -> ir.Value:
    """Return `operand` in the norm's rank and axis order. It broadcasts against the output after `permutation`."""
    missing_axis_count = len(permutation) - len(replacement.analysis.get_shape(operand))
    if missing_axis_count:
        axes = list(range(missing_axis_count))
        if replacement.analysis.opset >= _AXES_INPUT_OPSET:
            operand = replacement.add_op("Unsqueeze", operand, axes)
        else:
            operand = replacement.add_op("Unsqueeze", operand, axes=axes)
    return replacement.add_transpose(operand, invert_permutation(permutation))


def fuse_modulation(rewriter: GraphRewriter, sensitivity: RoundingSensitivity, node: ir.Node) -> ir.Node:
    """Fuse the longest profitable modulation into the norm `node`. Return the new node, or `node` if there is none."""
    analysis = rewriter.analysis
    op = analysis.get_custom_op(node)
    if op is None or not rewriter.is_supported_value(node.outputs[0]):
        return node
    rank = len(analysis.get_shape(node.outputs[0]))
    normalized = PermutedValue(node.outputs[0], identity_permutation(rank)).skip_consumer_transposes()
    permutation = normalized.permutation
    shape = analysis.get_shape(normalized.value)
    channel_axis = permutation.index(get_channel_axis(op.data_format, rank))
    norm_kind = _get_norm_kind(analysis, op, shape[channel_axis])
    if norm_kind is None:
        return node

    longest_first = reversed(find_modulations(analysis, normalized.value))
    candidates = (match for match in longest_first if _is_profitable(analysis, match, shape, channel_axis, norm_kind))
    modulation = next(candidates, None)
    if modulation is None or sensitivity.explain_sensitivity(modulation.output):
        return node

    with rewriter.attempt_rewrite("modulation", node) as replacement:
        scale = _align_operand(replacement, modulation.scale, permutation)
        shift = _align_operand(replacement, modulation.shift, permutation) if modulation.shift else None
        inherited = {field.name: getattr(op, field.name) for field in fields(ModulatedNorm) if hasattr(op, field.name)}
        modulated_op = replace(
            ModulatedNorm(**inherited), over=norm_kind, scale=scale, scale_offset=modulation.offset, residual=shift
        )
        [result] = replacement.add_custom_op(modulated_op)
        rewriter.commit_replacement(replacement, {modulation.output: replacement.add_transpose(result, permutation)})
        rewriter.remarks.record_successor(node, result)
        return result.producer() or node
    return node
