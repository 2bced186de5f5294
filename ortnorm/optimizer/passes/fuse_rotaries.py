"""Replaces `x * cosine + concat(-x[second half], x[first half]) * sine`, and a Transpose before it, with a Rotary."""

from collections.abc import Iterator
from itertools import permutations

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_inputs, get_op_type, get_permutation
from ortnorm.optimizer.matchers.linear import read_selected_ranges
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.fused_attention import CHANNEL_AXIS, RANK, HeadLayout
from ortnorm.schemas.rotary import Rotary

_REPORT_KIND = "rotary embedding"


def _iter_operand_orders(value: ir.Value, op_type: str) -> Iterator[tuple[ir.Value, ...]]:
    if (node := value.producer()) and get_op_type(node) == op_type:
        yield from permutations(get_inputs(node))


def _is_channel_range(analysis: GraphAnalysis, value: ir.Value, x: ir.Value, channels: range) -> bool:
    node = value.producer()
    if node is None or get_input(node, 0) is not x or get_op_type(node) not in ("Slice", "Split"):
        return False
    ranges = read_selected_ranges(analysis, node, CHANNEL_AXIS)
    return ranges is not None and ranges[value.index() or 0] == channels


def _is_rotation(analysis: GraphAnalysis, value: ir.Value, x: ir.Value) -> bool:
    concat = value.producer()
    shape: Shape = analysis.get_shape(x) or ()
    if not concat or get_op_type(concat) != "Concat" or len(concat.inputs) != 2:
        return False
    if (
        len(shape) != RANK
        or not is_static(shape[-1])
        or shape[-1] % 2
        or get_attribute(concat, "axis") % RANK != CHANNEL_AXIS
    ):
        return False
    negated, first_half = get_inputs(concat)
    half = shape[-1] // 2
    return _is_channel_range(analysis, first_half, x, range(half)) and any(
        _is_channel_range(analysis, second_half, x, range(half, 2 * half))
        for (second_half,) in _iter_operand_orders(negated, "Neg")
    )


def _find_rotary(analysis: GraphAnalysis, output: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Return `x`, the cosine and the sine."""
    for direct_term, rotated_term in _iter_operand_orders(output, "Add"):
        for x, cosine in _iter_operand_orders(direct_term, "Mul"):
            for rotated, sine in _iter_operand_orders(rotated_term, "Mul"):
                shapes = [analysis.get_shape(table) or (None,) for table in (cosine, sine)]
                if _is_rotation(analysis, rotated, x) and all(
                    shape[-1] == analysis.get_shape(x)[-1] for shape in shapes
                ):
                    return x, cosine, sine
    return None


def _skip_transpose(x: ir.Value) -> tuple[ir.Value, HeadLayout]:
    if (node := x.producer()) and get_op_type(node) == "Transpose":
        for layout in HeadLayout:
            if get_permutation(node, RANK) == layout.axes:
                return get_input(node, 0), layout
    return x, HeadLayout.BHSD


def fuse_rotaries(rewriter: GraphRewriter) -> None:
    analysis = rewriter.analysis
    sensitivity = RoundingSensitivity(analysis)
    for node in rewriter.iter_nodes("Add"):
        output = node.outputs[0]
        if not rewriter.is_supported_value(output) or len(analysis.get_shape(output)) != RANK:
            continue
        if not (match := _find_rotary(analysis, output)) or sensitivity.explain_sensitivity(output):
            continue
        x, layout = _skip_transpose(match[0])
        with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
            cosine, sine = (
                replacement.add_axes_op("Unsqueeze", table, range(RANK - len(analysis.get_shape(table))))
                for table in match[1:]
            )
            [result] = replacement.add_custom_op(Rotary(x=x, input_layout=layout, cosine=cosine, sine=sine))
            rewriter.commit_replacement(replacement, {output: result}, [x, *match[1:]])
            rewriter.remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, result.producer())
