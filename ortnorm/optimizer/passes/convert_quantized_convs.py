"""Replaces each convolution that has 8-bit weights with a QuantizedConv, which `fuse_convs` extends later.

Built-in nodes would quantize, unfold, convert and scale in separate passes, so no cost model is asked.
"""

from dataclasses import fields
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import read_weight
from ortnorm.optimizer.analysis.nodes import Operand, get_input, get_op_type
from ortnorm.optimizer.matchers.adjacent_ops import read_conv_geometry
from ortnorm.optimizer.matchers.quantized_convs import (
    QuantizedConvMatch,
    has_only_quantized_weights,
    match_dequantizing_conv,
    match_integer_conv,
)
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.optimizer.replacement import IS_GLOBAL, ReplacementSubgraph, ValueCache
from ortnorm.optimizer.rewriter import FROZEN_REASON, GraphRewriter
from ortnorm.report import MatchFailure
from ortnorm.schemas.quantized_conv import QuantizedConv
from ortnorm.small_models import create_plain_session, create_small_model

_REPORT_KIND = "convolution"
_INT8_OFFSET = 128


def _add_unsigned_weights(replacement: ReplacementSubgraph, tensor: ir.TensorProtocol) -> ir.Value:
    def convert_weights() -> ir.Tensor:
        return ir.Tensor(read_weight(tensor).view(np.uint8) ^ np.uint8(_INT8_OFFSET))

    value = replacement.add_constant(
        ir.LazyTensor(convert_weights, ir.DataType.UINT8, ir.Shape(tensor.shape.numpy()), cache=False), "weight"
    )
    value.meta[IS_GLOBAL] = True
    return value


def _create_op(
    replacement: ReplacementSubgraph, node: ir.Node, match: QuantizedConvMatch, unsigned_weights: ValueCache
) -> QuantizedConv[Operand]:
    conv = read_conv_geometry(replacement.analysis, node, match.x)
    weight = match.weight
    zero_point = match.weight_zero_point
    tensor = replacement.analysis[weight].tensor
    if tensor is not None and tensor.dtype == ir.DataType.INT8:
        weight = unsigned_weights.get_value(replacement, weight, lambda: _add_unsigned_weights(replacement, tensor))
        zero_point = zero_point + _INT8_OFFSET
    with np.errstate(over="ignore"):
        scale, bias = match.weight_scale.astype(np.float32), match.bias.astype(np.float32)
    if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
        raise MatchFailure("its scale or bias is not finite")
    arguments = dict[str, Any]((field.name, getattr(conv, field.name)) for field in fields(conv))
    arguments.update(weight=weight, bias=bias)
    return QuantizedConv(
        **arguments,
        weight_scale=scale,
        weight_zero_point=zero_point.astype(np.float32),
        quantizes_input=match.quantizes_input,
        rounds_bias=match.rounds_bias,
    )


def _match_conv(rewriter: GraphRewriter, sensitivity: RoundingSensitivity, node: ir.Node) -> QuantizedConvMatch:
    is_integer = get_op_type(node) == "ConvInteger"
    if is_integer and get_input(node, 0).producer() in rewriter.frozen_nodes:
        raise MatchFailure(FROZEN_REASON)  # Its prologue would change the arithmetic before the quantizer.
    match = (match_integer_conv if is_integer else match_dequantizing_conv)(rewriter.analysis, node)
    if not match.rounds_bias and get_op_type(node) != "ConvTranspose":
        while chain := sensitivity.find_mergeable_chain(match.output, 1, "fold" not in rewriter.skipped):
            match = match.append_chain(chain)
    if not is_integer and (reason := sensitivity.explain_sensitivity(match.output)):
        raise MatchFailure(reason)
    return match


def _fold_weight_quantizer(rewriter: GraphRewriter, quantizer: ir.Node) -> None:
    """`quantize_dynamic` takes a weight in a Constant node, as Paddle exports it, for an activation."""
    is_weight = any(get_op_type(use.node) == "ConvInteger" and use.idx == 1 for use in quantizer.outputs[0].uses())
    if not is_weight or (weights := rewriter.analysis.get_array(get_input(quantizer, 0))) is None:
        return
    names = ["y", "scale", "zero_point"]
    node = onnx.helper.make_node("DynamicQuantizeLinear", ["x"], names)
    model = create_small_model([node], [], names, [onnx.numpy_helper.from_array(weights, "x")])
    with rewriter.attempt_rewrite(_REPORT_KIND, quantizer) as replacement:
        arrays = create_plain_session(model).run(names, {})
        constants = [replacement.add_op("Constant", value=ir.tensor(array)) for array in arrays]
        rewriter.commit_replacement(replacement, dict(zip(quantizer.outputs, constants, strict=False)), exact=True)


def convert_quantized_convs(rewriter: GraphRewriter) -> None:
    if rewriter.target != "ortnorm":
        return
    for quantizer in rewriter.iter_nodes("DynamicQuantizeLinear"):
        if quantizer not in rewriter.frozen_nodes:
            _fold_weight_quantizer(rewriter, quantizer)
    sensitivity = RoundingSensitivity(rewriter.analysis)
    unsigned_weights = ValueCache()
    for node in rewriter.iter_nodes("ConvInteger", *get_op_types(Trait.CONVOLUTION)):
        if not (get_op_type(node) == "ConvInteger" or has_only_quantized_weights(node)):
            continue
        with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
            match = _match_conv(rewriter, sensitivity, node)
            [result] = replacement.add_custom_op(_create_op(replacement, node, match, unsigned_weights))
            rewriter.commit_replacement(replacement, {match.output: result}, [match.x])
            rewriter.remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, result.producer())
