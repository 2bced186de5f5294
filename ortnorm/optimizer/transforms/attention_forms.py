"""Builds a FusedAttention from a decomposed attention, or from the standard Attention op."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_attribute, get_input, get_inputs, get_op_type, is_used
from ortnorm.optimizer.matchers.attention_heads import Heads, find_output_heads, list_input_heads, split_batch_dim
from ortnorm.optimizer.matchers.attention_scores import MaskStep, ScoreMatch, WeightedSumMatch
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.report import MatchFailure
from ortnorm.schemas.fused_attention import LOWEST, RANK, Causality, FusedAttention, HeadLayout, RowGuard

_ABSORBING_MASK = -1e38
"""Adding this replaces any score below 1e30."""
_ADDITIVE_LOWEST_OPSET = 25
"""Before this opset, ONNX Runtime's Attention treats the lowest float32 in a mask as -inf."""
_UNSUPPORTED_ATTRIBUTES = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}


class AttentionRewrite(NamedTuple):
    value_map: dict[ir.Value, ir.Value]
    inputs: list[ir.Value]
    """The values come first: the check varies its first input the most, and the result is linear in them."""
    node: ir.Node | None


def _resize_axes(
    replacement: ReplacementSubgraph, value: ir.Value, axis: int, op_type: str, head_count: int
) -> ir.Value:
    """Move the factor `head_count` out of `axis` into the next axis with "Div", or back with "Mul"."""
    if head_count == 1:
        return value
    shape = list(replacement.analysis.get_shape(value))
    size = replacement.add_op("Gather", replacement.add_op("Shape", value), np.array([axis]))
    # A dim of 0 copies the input's, so this holds for empty tensors too.
    inner_dims = [head_count if op_type == "Div" else 1] + [0] * (RANK - 2 - axis)
    parts = [np.zeros(axis, np.int64), replacement.add_op(op_type, size, np.array([head_count])), np.array(inner_dims)]
    result = replacement.add_op("Reshape", value, replacement.add_op("Concat", *parts[not axis :], axis=0))
    shape[axis] = split_batch_dim(shape[axis], head_count) if op_type == "Div" else shape[axis] * head_count
    shape[axis + 1] = inner_dims[0]
    replacement.analysis[result].shape = tuple(shape)
    return result


def _split_heads(replacement: ReplacementSubgraph, heads: Heads) -> ir.Value:
    """Return the value of `heads` with rank 4."""
    rank = len(replacement.analysis.get_shape(heads.value))
    if rank != RANK - 1:
        return replacement.add_axes_op("Unsqueeze", heads.value, range(RANK - rank))
    batch_axis = heads.layout.axes[0]
    value = replacement.add_axes_op("Unsqueeze", heads.value, [batch_axis + 1])
    return _resize_axes(replacement, value, batch_axis, "Div", heads.merged_count)


def _merge_heads(replacement: ReplacementSubgraph, value: ir.Value, heads: Heads) -> ir.Value:
    """Return `value`, of rank 4, with the rank of `heads`."""
    rank = len(replacement.analysis.get_shape(heads.value))
    if rank != RANK - 1:
        return replacement.add_axes_op("Squeeze", value, range(RANK - rank))
    batch_axis = heads.layout.axes[0]
    value = _resize_axes(replacement, value, batch_axis, "Mul", heads.merged_count)
    return replacement.add_axes_op("Squeeze", value, [batch_axis + 1])


def _validate_score_shapes(product_shape: Shape, shapes: Sequence[Shape]) -> None:
    """Only the merging of samples and heads may change. Then no mask before the Reshape has enlarged the scores."""
    for shape in shapes:
        is_split = (
            len(product_shape) == RANK - 1 and len(shape) == RANK and (shape[0] * shape[1], *shape[2:]) == product_shape
        )
        if shape != product_shape and not is_split:
            raise MatchFailure("its scores are reshaped in a way that cannot be followed")


def _find_head_count(analysis: GraphAnalysis, scores: ScoreMatch, weighted_sum: WeightedSumMatch) -> int:
    """Return the number of heads that the first axis of tensors of rank 3 merges with the samples."""
    query = get_input(scores.product, 0)
    products = scores.product, weighted_sum.product
    ranks = {len(analysis.get_shape(value) or ()) for product in products for value in get_inputs(product)}
    if len(ranks) > 1:
        raise MatchFailure("its queries, keys, values and scores differ in rank")
    shapes = scores.shapes + weighted_sum.shapes
    _validate_score_shapes(analysis.get_shape(scores.product.outputs[0]) or (), shapes)
    if ranks != {RANK - 1}:
        return 1
    if score_heads := {shape[1] for shape in shapes if len(shape) == RANK}:
        if len(score_heads) > 1 or not is_static(*score_heads) or 0 in score_heads:
            raise MatchFailure("the number of its heads is not known")
        return score_heads.pop()
    source = list_input_heads(analysis, query, 1)[-1].value.producer()
    shape = analysis.get_shape(get_input(source, 0)) if source and get_op_type(source) == "Reshape" else None
    is_split = shape and len(shape) == RANK and is_static(shape[1]) and shape[2:] == analysis.get_shape(query)[1:]
    merged_dims = {analysis.get_shape(value)[0] for product in products for value in get_inputs(product)}
    return shape[1] if shape and is_split and merged_dims == {shape[0] * shape[1]} else 1


def _select_key_and_value(keys: Sequence[Heads], values: Sequence[Heads]) -> tuple[Heads, Heads]:
    """Both must repeat their heads in the same way."""
    pairs = ((key, value) for key in reversed(keys) for value in reversed(values))
    return next((key, value) for key, value in pairs if (key.repeats, key.order) == (value.repeats, value.order))


def _list_key_heads(replacement: ReplacementSubgraph, operand: ir.Value, head_count: int) -> list[Heads]:
    """Add a Transpose if no source of `operand` has unrepeated heads with contiguous channels."""
    analysis = replacement.analysis
    keys = list_input_heads(analysis, operand, head_count, is_transposed=True)
    if any(key.repeats == 1 for key in keys):
        return keys
    rank = len(analysis.get_shape(operand))
    transposed = replacement.add_op("Transpose", operand, perm=[*range(rank - 2), rank - 1, rank - 2])
    return [Heads(transposed, HeadLayout.BHSD, head_count), *keys]


def _add_mask(replacement: ReplacementSubgraph, step: MaskStep, head_count: int) -> ir.Value:
    mask = step.operand
    if step.condition is not None:
        branches = np.float32(0), mask
        mask = replacement.add_op("Where", step.condition, *branches[:: 1 if step.keeps_if_true else -1])
    if step.scale != 1:
        mask = replacement.add_op("Mul", mask, np.float32(step.scale))
    shape = replacement.analysis.get_shape(mask)
    if shape is None:
        raise MatchFailure("the rank of its mask is not known")
    if len(shape) == step.rank == RANK - 1 and shape[0] != 1:
        return _split_heads(replacement, Heads(mask, HeadLayout.BHSD, head_count))
    return replacement.add_axes_op("Unsqueeze", mask, range(RANK - len(shape)))


def _attach_masks(
    replacement: ReplacementSubgraph, op: FusedAttention[Operand], steps: Sequence[MaskStep], head_count: int
) -> FusedAttention[Operand]:
    if len(steps) > 2:
        raise MatchFailure("it has more than a bias and a mask")
    for step in steps[:-1]:
        if step.condition is not None and replacement.analysis.get_scalar(step.operand) > _ABSORBING_MASK:
            raise MatchFailure("it adds a bias after replacing scores with a small constant")
        op = replace(op, bias=_add_mask(replacement, step, head_count))
    for step in steps[-1:]:
        op = replace(op, mask=_add_mask(replacement, step, head_count), mask_replaces=step.condition is not None)
    return op


def _create_op(
    replacement: ReplacementSubgraph, operands: tuple[Heads, Heads, Heads], scale: float
) -> FusedAttention[Operand]:
    query, key, value = operands
    return FusedAttention(
        x=_split_heads(replacement, query),
        key=_split_heads(replacement, key),
        value=_split_heads(replacement, value),
        query_layout=query.layout,
        key_layout=key.layout,
        value_layout=value.layout,
        head_repeats=key.repeats,
        head_order=key.order,
        score_scale=scale * query.scale * key.scale,
    )


def _find_query(analysis: GraphAnalysis, operand: ir.Value, head_count: int) -> Heads:
    return [heads for heads in list_input_heads(analysis, operand, head_count) if heads.repeats == 1][-1]


def emit_decomposed_attention(
    replacement: ReplacementSubgraph, scores: ScoreMatch, weighted_sum: WeightedSumMatch
) -> AttentionRewrite:
    analysis = replacement.analysis
    head_count = _find_head_count(analysis, scores, weighted_sum)
    query_operand, key_operand = get_inputs(scores.product)
    query = _find_query(analysis, query_operand, head_count)
    values = list_input_heads(analysis, get_input(weighted_sum.product, 1), head_count, has_scale=False)
    key, value = _select_key_and_value(_list_key_heads(replacement, key_operand, head_count), values)
    output = find_output_heads(analysis, weighted_sum.product.outputs[0], head_count)

    op = _create_op(replacement, (query, key, value), scores.scale)
    op = _attach_masks(replacement, op, scores.masks, head_count)
    guard = RowGuard.nan if weighted_sum.has_nan_guard else RowGuard.none
    [result] = replacement.add_custom_op(replace(op, output_layout=output.layout, row_guard=guard))
    key_source = key_operand if key.value.producer() in replacement.nodes else key.value
    masks = [step.condition or step.operand for step in scores.masks]
    analysis.attention_masks.update(masks)
    inputs = [value.value, query.value, key_source, *masks]
    return AttentionRewrite({output.value: _merge_heads(replacement, result, output)}, inputs, result.producer())


def _validate_standard_attention(analysis: GraphAnalysis, node: ir.Node) -> None:
    for name, default in _UNSUPPORTED_ATTRIBUTES.items():
        if get_attribute(node, name, default) != default:
            raise MatchFailure(f"ortnorm's attention has no {name}")
    if get_input(node, 6) is not None or any(map(is_used, node.outputs[3:])):
        raise MatchFailure("ortnorm's attention has no nonpad_kv_seqlen or qk_matmul_output")
    shapes = [analysis.get_shape(value) for value in get_inputs(node)]
    if None in shapes or not all(is_static(shape[-1]) and shape[-1] for shape in shapes[:3]):
        raise MatchFailure("the size of its heads is not known")


def _read_standard_operand(replacement: ReplacementSubgraph, node: ir.Node, index: int) -> Heads:
    """Return the query, the key or the value, with its past."""
    analysis = replacement.analysis
    operand = get_input(node, index)
    shape = analysis.get_shape(operand)
    if len(shape) == RANK:
        heads = Heads(operand, HeadLayout.BHSD)
    else:
        head_count = get_attribute(node, "kv_num_heads" if index else "q_num_heads") or 1
        dims = np.array([0, 0, head_count, shape[-1] // head_count])
        heads = Heads(replacement.add_op("Reshape", operand, dims), HeadLayout.BSHD)
    past = get_input(node, 3 + index) if index else None
    has_present = 0 < index < len(node.outputs) and is_used(node.outputs[index])
    if past is not None or has_present:
        present = replacement.add_transpose(heads.value, heads.layout.axes)
        parts = [present] if past is None else [past, present]
        return Heads(replacement.add_op("Concat", *parts, axis=2), HeadLayout.BHSD)
    if len(shape) < RANK:
        return heads
    candidates = list_input_heads(analysis, operand, 1, has_scale=index < 2)
    return [heads for heads in candidates if heads.repeats == 1 and len(analysis.get_shape(heads.value)) == RANK][-1]


def _add_standard_mask(replacement: ReplacementSubgraph, mask: ir.Value) -> ir.Value:
    analysis = replacement.analysis
    if analysis[mask].dtype == ir.DataType.BOOL:
        mask = replacement.add_op("Where", mask, np.float32(0), np.float32(-np.inf))
    elif analysis.opset < _ADDITIVE_LOWEST_OPSET:
        is_masked = replacement.add_op("LessOrEqual", mask, np.float32(LOWEST))
        mask = replacement.add_op("Where", is_masked, np.float32(-np.inf), mask)
    return replacement.add_axes_op("Unsqueeze", mask, range(RANK - len(analysis.get_shape(mask))))


def _read_causality(analysis: GraphAnalysis, node: ir.Node) -> Causality:
    """The first query is aligned with the first key after the past."""
    if not get_attribute(node, "is_causal"):
        return Causality.none
    if get_input(node, 4) is None:
        return Causality.first
    if analysis.get_shape(get_input(node, 0))[-2] != analysis.get_shape(get_input(node, 1))[-2]:
        raise MatchFailure("it is causal, and its new keys are not known to be as many as its queries")
    return Causality.last


def emit_standard_attention(replacement: ReplacementSubgraph, node: ir.Node) -> AttentionRewrite:
    analysis = replacement.analysis
    _validate_standard_attention(analysis, node)
    query, key, value = (_read_standard_operand(replacement, node, index) for index in range(3))
    query_heads, key_heads = (analysis.get_shape(heads.value)[heads.layout.axes[1]] for heads in (query, key))
    if is_static(query_heads, key_heads) and key_heads:
        key = key._replace(repeats=max(query_heads // key_heads, 1))
    elif not _have_equal_head_counts(analysis, query, key):
        raise MatchFailure("it is not known whether its heads are grouped")
    scale = get_attribute(node, "scale") or 1 / math.sqrt(analysis.get_shape(query.value)[-1])
    op = _create_op(replacement, (query, key, value), scale)
    op = replace(op, causal=_read_causality(analysis, node), row_guard=RowGuard.masked)
    if (mask := get_input(node, 3)) is not None:
        analysis.attention_masks.add(mask)
        op = replace(op, mask=_add_standard_mask(replacement, mask))

    output = node.outputs[0]
    if len(analysis.get_shape(get_input(node, 0))) == RANK:
        heads = find_output_heads(analysis, output, 1)
        heads = heads if len(analysis.get_shape(heads.value)) == RANK else Heads(output, HeadLayout.BHSD)
        [result] = replacement.add_custom_op(replace(op, output_layout=heads.layout))
        value_map = {heads.value: result}
    else:
        [result] = replacement.add_custom_op(replace(op, output_layout=HeadLayout.BSHD))
        dims = np.array([0, 0, math.prod(analysis.get_shape(result)[2:])])
        value_map = {output: replacement.add_op("Reshape", result, dims)}
    presents = zip(node.outputs[1:], (key.value, value.value), strict=False)
    value_map |= {old: new for old, new in presents if is_used(old)}
    operands = [(value, 2), (query, 0), (key, 1)]
    inputs = [get_input(node, index) if heads.value.graph is None else heads.value for heads, index in operands]
    return AttentionRewrite(value_map, inputs + get_inputs(node)[3:], result.producer())


def _have_equal_head_counts(analysis: GraphAnalysis, query: Heads, key: Heads) -> bool:
    """A Reshape may infer the count from sizes that are unknown, but equal for both."""

    def describe_heads(heads: Heads) -> object:
        node = heads.value.producer()
        if node is None or get_op_type(node) != "Reshape":
            return analysis.get_shape(heads.value)[heads.layout.axes[1]]
        return heads.layout, analysis.get_shape(get_input(node, 0)), get_input(node, 1)

    return describe_heads(query) == describe_heads(key)
