"""Absorbs the Transposes between NCHW and NHWC into adjacent Convs, and replaces the remaining ones with Reformat."""

import itertools
from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    FusedNode,
    get_attribute,
    get_input,
    get_op_type,
    get_permutation,
    get_sole_consumer,
    has_trait,
    is_custom_op,
)
from ortnorm.optimizer.analysis.permutations import get_format_permutation
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.reformat import Reformat
from ortnorm.schemas.schema import MAX_RANK, DataFormat

MAX_PLANAR_CHANNELS = 4
"""The Conv kernel accesses planar data one element at a time, so Reformat is faster for more channels."""
_TRANSPOSE_FUSING_OPS = ("MatMul", "Gemm")
"""ONNX Runtime fuses the Transpose of an input into these ops."""
_CHANNEL_BLOCK_SIZE = 8
"""The number of channels per block in ONNX Runtime's blocked (NCHWc) layout."""


def _converts_format(node: ir.Node, source_format: DataFormat, target_format: DataFormat, rank: int) -> bool:
    if get_op_type(node) != "Transpose":
        return False
    return get_permutation(node, rank) == get_format_permutation(source_format, target_format, rank)


def _is_absorbable(
    analysis: GraphAnalysis, node: ir.Node, nhwc_value: ir.Value, source_format: DataFormat, target_format: DataFormat
) -> bool:
    """Return whether `node` converts between the formats, and its NHWC side, `nhwc_value`, has few channels."""
    shape = analysis.get_shape(nhwc_value)
    has_few_channels = is_static(shape[-1]) and 1 < shape[-1] <= MAX_PLANAR_CHANNELS
    return has_few_channels and _converts_format(node, source_format, target_format, len(shape))


def absorb_transposes(rewriter: GraphRewriter) -> None:
    """Make custom Convs read and write NCHW tensors with few channels directly, instead of through Transposes."""
    analysis = rewriter.analysis
    for node in rewriter.iter_nodes():
        op = node.op if type(node) is FusedNode else None
        if not isinstance(op, ExtendedConv) or op.data_format != DataFormat.NHWC or not isinstance(op.x, ir.Value):
            continue
        # A pointwise Conv processes all pixels as one contiguous row, which a planar layout would prevent.
        if max(analysis.get_op_info(op).weight.shape[2:]) == 1:
            continue
        new_op = op
        producer = op.x.producer()
        supports_planar_input = not op.statistics and op.x2 is None
        if (
            producer
            and supports_planar_input
            and _is_absorbable(analysis, producer, op.x, DataFormat.NCHW, DataFormat.NHWC)
        ):
            new_op = replace(new_op, x=get_input(producer, 0), planar_input=True)
        output = node.outputs[0]
        consumer = get_sole_consumer(output)
        if consumer and _is_absorbable(analysis, consumer, output, DataFormat.NHWC, DataFormat.NCHW):
            new_op = replace(new_op, planar_output=True)
            output = consumer.outputs[0]
        if new_op is not op:
            with rewriter.attempt_rewrite("layout", node) as replacement:
                [result] = replacement.add_custom_op(new_op)
                rewriter.commit_replacement(replacement, {output: result})
                rewriter.remarks.record_successor(node, result)


def _fuses_transpose(analysis: GraphAnalysis, node: ir.Node | None, nchw_value: ir.Value) -> bool:
    """Return whether ONNX Runtime fuses a Transpose into `node`, where `nchw_value` connects the two."""
    _, channel_count, *spatial_shape = analysis.get_shape(nchw_value)
    is_image = len(spatial_shape) == 2 and is_static(channel_count)
    if node is None or not has_trait(node, Trait.BLOCKED_LAYOUT) or not is_image:
        return get_op_type(node) in _TRANSPOSE_FUSING_OPS
    if channel_count % (_CHANNEL_BLOCK_SIZE // 2) != 0:
        return False
    group_count = get_attribute(node, "group", 1)
    return group_count in (1, channel_count) or channel_count % (group_count * _CHANNEL_BLOCK_SIZE) == 0


def _is_fused_by_runtime(analysis: GraphAnalysis, transpose: ir.Node, target_format: DataFormat) -> bool:
    """Return whether ONNX Runtime fuses `transpose`, which converts to `target_format`, into an adjacent node."""
    y = transpose.outputs[0]
    if not y.is_graph_output() and all(get_op_type(consumer) == "Shape" for consumer in y.consumers()):
        return True
    if target_format == DataFormat.NCHW:
        return any(_fuses_transpose(analysis, consumer, y) for consumer in y.consumers())
    x = get_input(transpose, 0)
    producer = x.producer()
    if producer and has_trait(producer, Trait.UNARY):  # ONNX Runtime may fuse a unary op into its producer.
        producer = get_input(producer, 0).producer()
    return has_trait(producer, Trait.BLOCKED_LAYOUT) and _fuses_transpose(analysis, producer, x)


def replace_transposes(rewriter: GraphRewriter) -> None:
    """Replace the Transposes that earlier passes created with Reformat, if the model has custom ops already."""
    if not any(map(is_custom_op, rewriter.iter_nodes())):
        return
    analysis = rewriter.analysis
    for node in rewriter.iter_nodes("Transpose"):
        x = get_input(node, 0)
        rank = len(analysis.get_shape(x) or ())
        if not (node in rewriter.created_nodes and 3 <= rank <= MAX_RANK and analysis[x].dtype == ir.DataType.FLOAT):
            continue
        # At rank 3, both directions have the same permutation.
        target_formats = [
            target_format
            for source_format, target_format in itertools.permutations(DataFormat)
            if _converts_format(node, source_format, target_format, rank)
        ]
        if not target_formats or any(_is_fused_by_runtime(analysis, node, target) for target in target_formats):
            continue
        with rewriter.attempt_rewrite("layout", node) as replacement:
            [result] = replacement.add_custom_op(Reformat(x=x, to=target_formats[0]))
            rewriter.commit_replacement(replacement, {node.outputs[0]: result}, exact=True)
