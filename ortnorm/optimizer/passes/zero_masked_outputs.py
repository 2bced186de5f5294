"""For `masked_outputs="zero"`: multiplies the padded positions of each output by 0, which makes those rows dead."""

import json

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.live_rows import VisibleKey, describe_visible_keys
from ortnorm.optimizer.analysis.nodes import get_inputs
from ortnorm.optimizer.analysis.token_rows import create_rows, find_input_rows, get_token_axes
from ortnorm.optimizer.passes.skip_dead_rows import MIN_OPSET
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.row_masks import add_keys_above, add_mask_sums
from ortnorm.rewrites import ZEROED_OUTPUTS_KEY
from ortnorm.schemas.fused_attention import FusedAttention

_REPORT_KIND = "masked outputs"
_PADDING_THRESHOLD = np.float32(-1000)
"""Exporters mask padding with -10000 or less."""
_OUTPUT_RANK = 3


def _find_padding_mask(analysis: GraphAnalysis, output: ir.Value) -> VisibleKey | None:
    """Return the mask of the last self-attention whose queries are the rows of `output`."""
    pending = [(output, create_rows(analysis.get_shape(output), (0, 1)))]
    visited = {output}
    for value, rows in pending:
        if not (node := value.producer()):
            continue
        op = analysis.get_custom_op(node)
        if isinstance(op, FusedAttention) and rows.axes == get_token_axes(op.output_layout):
            info = analysis.get_op_info(op)
            is_self_attention = info.x.shape[op.query_layout.axes[2]] == info.key.shape[op.key_layout.axes[2]]
            key = describe_visible_keys(analysis, op)
            if key and is_self_attention:
                return key
        for index, source in enumerate(node.inputs):
            if source and source not in visited and (source_rows := find_input_rows(analysis, node, index, rows)):
                visited.add(source)
                pending.append((source, source_rows))
    return None


def _list_source_inputs(analysis: GraphAnalysis, key: VisibleKey) -> list[str]:
    """Return the names of the graph inputs whose values the bias and the mask depend on."""
    values = {key.mask, key.bias}
    for node in reversed(analysis.model.graph):
        if not values.isdisjoint(node.outputs):
            values.update(value for value in get_inputs(node) if not analysis[value].is_shape_derived)
    return [str(value.name) for value in analysis.model.graph.inputs if value in values]


def zero_masked_outputs(rewriter: GraphRewriter) -> None:
    analysis = rewriter.analysis
    if not rewriter.zeroes_masked_outputs or analysis.opset < MIN_OPSET:
        return
    mask_inputs = {}
    for output in dict.fromkeys(rewriter.model.graph.outputs):
        dtype = analysis[output].dtype
        has_rows = len(analysis.get_shape(output) or ()) == _OUTPUT_RANK and dtype and dtype.is_floating_point()
        node = output.producer()
        if not (node and has_rows and (key := _find_padding_mask(analysis, output))):
            continue
        name = str(output.name)
        with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
            is_real = add_keys_above(replacement, add_mask_sums(replacement, key), _PADDING_THRESHOLD)
            factor = replacement.add_op("Cast", replacement.add_axes_op("Unsqueeze", is_real, [2]), to=dtype)
            rewriter.append_to_output(replacement, output, replacement.add_op("Mul", output, factor))
            rewriter.remarks.record_fusion(_REPORT_KIND, name, None, "zeros at the padded positions")
            mask_inputs[name] = _list_source_inputs(analysis, key)
    if mask_inputs:
        rewriter.model.metadata_props[ZEROED_OUTPUTS_KEY] = json.dumps(mask_inputs)
    else:
        rewriter.remarks.record_model_remark(_REPORT_KIND, "no output has a row for each token of a masked attention")
