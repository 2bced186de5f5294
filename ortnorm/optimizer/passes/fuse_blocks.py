"""Merges consecutive 1x1 Convs, depthwise Convs and squeeze-and-excite gates into InvertedResidual nodes."""

import re
from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import estimate_element_count
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand
from ortnorm.optimizer.matchers.block_layers import BlockLayer, LayerKind, SqueezeExcite, match_block_layers
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.inverted_residual import InvertedResidual

_REPORT_KIND = "block"
_BLOCK_PATTERN = re.compile(f"{LayerKind.POINTWISE}?{LayerKind.DEPTHWISE}?{LayerKind.GATE}?{LayerKind.POINTWISE}?")

Block = list[BlockLayer]


def _is_internal(value: ir.Value, consumer: BlockLayer) -> bool:
    """Return whether only `consumer` reads `value`. A gate reads it twice: for its mean, and to scale it."""
    use_count = 2 if consumer.kind == LayerKind.GATE else 1
    return len(value.uses()) == use_count and not value.is_graph_output() and value.graph is consumer.node.graph


def _can_concatenate(first: Block, second: Block) -> bool:
    conv = first[-1].conv
    has_inner_residual = conv is not None and conv.residual is not None
    return not has_inner_residual and bool(_BLOCK_PATTERN.fullmatch("".join(layer.kind for layer in first + second)))


def _find_blocks(rewriter: GraphRewriter) -> list[Block]:
    """Join layers across the largest tensors first, so that the tensors which remain in memory are small."""
    analysis = rewriter.analysis
    blocks = {node: layers for node in rewriter.iter_nodes() if (layers := match_block_layers(analysis, node))}
    gate_nodes = {node for first, *_ in blocks.values() if first.gate for node in first.gate.nodes}
    blocks = {node: layers for node, layers in blocks.items() if node not in gate_nodes}
    links = [first for first, *_ in blocks.values() if first.x.producer() in blocks and _is_internal(first.x, first)]

    def get_priority(layer: BlockLayer) -> tuple[float, bool]:
        """A depthwise layer is fastest when it reads a ring buffer."""
        return -estimate_element_count(analysis.get_shape(layer.x)), layer.kind != LayerKind.DEPTHWISE

    for layer in sorted(links, key=get_priority):
        producer = layer.x.producer()
        assert producer is not None
        if _can_concatenate(blocks[producer], blocks[layer.node]):
            block = blocks[producer] + blocks[layer.node]
            blocks |= {member.node: block for member in block}
    return [block for node, block in blocks.items() if block[-1].node is node and (len(block) > 1 or block[0].gate)]


def _attach_expansion(op: InvertedResidual[Operand], conv: ExtendedConv[Operand]) -> InvertedResidual[Operand]:
    return replace(
        op,
        expand_weight=conv.weight,
        expand_bias=conv.bias,
        expand_activation=conv.output_activation,
        expand_a=conv.output_a,
        expand_b=conv.output_b,
    )


def _attach_depthwise(op: InvertedResidual[Operand], conv: ExtendedConv[Operand]) -> InvertedResidual[Operand]:
    return replace(
        op,
        depthwise_weight=conv.weight,
        depthwise_bias=conv.bias,
        depthwise_activation=conv.output_activation,
        depthwise_a=conv.output_a,
        depthwise_b=conv.output_b,
        pads=conv.pads,
        stride=conv.stride,
        dilation=conv.dilation,
        height_stride=conv.height_stride,
        height_dilation=conv.height_dilation,
    )


def _attach_gate(op: InvertedResidual[Operand], gate: SqueezeExcite) -> InvertedResidual[Operand]:
    assert gate.activation.function is not None
    return replace(
        op,
        squeeze_weight=gate.squeeze.weight,
        squeeze_bias=gate.squeeze.bias,
        squeeze_activation=gate.squeeze.output_activation,
        squeeze_a=gate.squeeze.output_a,
        squeeze_b=gate.squeeze.output_b,
        excite_weight=gate.excite.weight,
        excite_bias=gate.excite.bias,
        gate=gate.activation.function,
        gate_alpha=gate.activation.alpha,
        gate_beta=gate.activation.beta,
        gate_offset=gate.activation.offset,
    )


def _attach_projection(op: InvertedResidual[Operand], conv: ExtendedConv[Operand]) -> InvertedResidual[Operand]:
    return replace(
        op,
        weight=conv.weight,
        bias=conv.bias,
        output_activation=conv.output_activation,
        output_a=conv.output_a,
        output_b=conv.output_b,
        residual=conv.residual,
        add_residual=conv.add_residual,
    )


def _create_block_op(block: Block) -> InvertedResidual[Operand]:
    op = InvertedResidual[Operand](x=block[0].x)
    for layer in block:
        if layer.gate:
            op = _attach_gate(op, layer.gate)
            continue
        assert layer.conv is not None
        if layer.kind == LayerKind.DEPTHWISE:
            op = _attach_depthwise(op, layer.conv)
        else:
            op = _attach_expansion(op, layer.conv) if layer is block[0] else _attach_projection(op, layer.conv)
    return op


def _refresh_layers(analysis: GraphAnalysis, block: Block) -> Block:
    """Match the nodes again, because fusing an earlier block replaces the values that they consume."""
    nodes = dict.fromkeys(layer.node for layer in block)
    return [layer for node in nodes for layer in match_block_layers(analysis, node)]


def fuse_blocks(rewriter: GraphRewriter) -> None:
    sensitivity = RoundingSensitivity(rewriter.analysis)
    for stale_block in _find_blocks(rewriter):
        block = _refresh_layers(rewriter.analysis, stale_block)
        last_node = block[-1].node
        if any(layer.gate for layer in block) and sensitivity.explain_sensitivity(last_node.outputs[0]):
            continue
        with rewriter.attempt_rewrite(_REPORT_KIND, last_node) as replacement:
            [y] = replacement.add_custom_op(_create_block_op(block))
            rewriter.commit_replacement(replacement, {last_node.outputs[0]: y})
            for layer in block:
                for node in (layer.node, *(layer.gate.nodes if layer.gate else ())):
                    rewriter.remarks.record_successor(node, y)
