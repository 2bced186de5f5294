"""Recognizes a tiny model that has too little to gain, without the second that it takes to import the optimizer."""

import math

import onnx

from ortnorm.report import MODEL_KIND, Entry, Report

_REASON = "it is tiny, and optimizing it at every start would cost more than it gains"
_FUSED_OPS = {"Attention", "If", "Loop", "ReduceL2", "STFT", "Scan", "Softmax"}
"""These ops, or those in their subgraphs, may gain however small the model is."""
_ROOT_OPS = {"Pow", "Sqrt"}
_LAYER_OPS = {"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul"}
_SCALE_OPS = {"Div", "Mul"}
_MAX_FILTER_TAPS = 64
"""A layer with so few stored weights is a fixed filter, such as a resampler's."""


def _may_gain(model: onnx.ModelProto) -> bool:
    nodes = model.graph.node
    op_types = {node.op_type for node in nodes}
    has_norm = any("Norm" in op_type for op_type in op_types)
    has_reduction = any(op_type.startswith(("Global", "Reduce")) for op_type in op_types)
    if has_norm or (has_reduction and op_types & _ROOT_OPS) or op_types & _FUSED_OPS:
        return True
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    for node in nodes:
        if node.op_type == "Constant":
            sizes[node.output[0]] = math.prod(node.attribute[0].t.dims)
    for node in nodes:
        operand_size = max((sizes.get(name, 0) for name in node.input), default=0)
        is_layer = node.op_type in _LAYER_OPS and operand_size > _MAX_FILTER_TAPS
        if is_layer or (node.op_type in _SCALE_OPS and operand_size > 1) or node.domain:
            return True
    return sum(node.op_type in _LAYER_OPS for node in nodes) > 1


def report_trivial_model(data: bytes, target: str) -> Report | None:
    """Return None unless the model has no norm, no attention, no scale by channel, and at most one small layer."""
    model = onnx.ModelProto.FromString(data)
    if _may_gain(model):
        return None
    node_count = sum(node.op_type != "Constant" for node in model.graph.node)
    entry = Entry(MODEL_KIND, model.graph.name, _REASON)
    return Report(target, node_count, node_count, kept=[entry])
