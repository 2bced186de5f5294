"""Adds a remark for each Conv and norm that remains unfused and that no pass has reported on."""

import onnx_ir as ir

from ortnorm.optimizer.analysis.nodes import get_input, get_unknown_part
from ortnorm.optimizer.matchers.adjacent_ops import QUANTIZED_REASON, require_conv
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.report import MatchFailure

MIN_OPSET = 7
"""No pass runs on a model with an older standard opset."""

_INTEGER_CONV_OPS = ("QLinearConv", "ConvInteger")
_QUANTIZED_PRODUCT_OPS = ("DynamicQuantizeMatMul", "MatMulInteger", "MatMulNBits", "QGemm", "QLinearMatMul")
_OLD_OPSET_REASON = f"the model's opset is older than {MIN_OPSET}"


def _explain_unfused_conv(rewriter: GraphRewriter, node: ir.Node) -> str:
    if rewriter.analysis.opset < MIN_OPSET:
        return _OLD_OPSET_REASON
    if node.op_type == "QLinearConv":
        return QUANTIZED_REASON
    if "conv" in rewriter.skipped:
        return "conv is skipped"
    if rewriter.target != "ortnorm":
        return "the target has only standard ops"
    try:
        require_conv(rewriter.analysis, node)
    except MatchFailure as failure:
        return str(failure)
    return "it took this form only after the convolutions were chosen"


def _explain_unfused_norm(rewriter: GraphRewriter, node: ir.Node) -> str:
    if rewriter.analysis.opset < MIN_OPSET:
        return _OLD_OPSET_REASON
    if node.domain:
        return f"{node.op_type} is of the domain {node.domain}, and runs as it is"
    if "norm" in rewriter.skipped:
        return "norm is skipped"
    if rewriter.target != "ortnorm":
        return f"it is a standard {node.op_type} already"
    input_info = rewriter.analysis[get_input(node, 0)]
    if input_info.shape is None:
        return "the rank of its input is not known"
    if input_info.dtype != ir.DataType.FLOAT:
        return "its input is not float32"
    return f"none of ortnorm's ops computes this {node.op_type}"


def report_missed_optimizations(rewriter: GraphRewriter) -> None:
    remarks = rewriter.remarks
    for node in remarks.filter_unreported(rewriter.iter_nodes()):
        if rewriter.analysis.opset >= MIN_OPSET and (unknown_part := get_unknown_part(node)):
            remarks.record_kept(node.op_type, node, f"ortnorm does not know {unknown_part}")
        elif node.op_type in (*get_op_types(Trait.CONVOLUTION), *_INTEGER_CONV_OPS):
            remarks.record_kept("convolution", node, _explain_unfused_conv(rewriter, node))
        elif node.op_type in _QUANTIZED_PRODUCT_OPS:
            remarks.record_kept("linear layer", node, "it is quantized, and ONNX Runtime's own kernel is faster")
        elif node.op_type.endswith(("Normalization", "GroupNorm")) and get_input(node, 0):
            remarks.record_kept("norm", node, _explain_unfused_norm(rewriter, node))
