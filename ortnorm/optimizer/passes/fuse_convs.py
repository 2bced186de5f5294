"""Fuses a Conv with its prologue (norm, activation, Resize and Pad) and its epilogue (residual and activation)."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import get_shape_hint
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.layout_regions import find_layout_regions
from ortnorm.optimizer.analysis.nodes import (
    Operand,
    get_input,
    get_op_type,
    get_quantized_conv,
    get_sole_consumer,
    is_conv,
)
from ortnorm.optimizer.analysis.permutations import (
    PermutedValue,
    compose_permutations,
    get_format_permutation,
    invert_permutation,
)
from ortnorm.optimizer.analysis.weights import classify_weights, is_learned
from ortnorm.optimizer.matchers.adjacent_ops import EpilogueMatch, find_addend, find_epilogue, require_conv
from ortnorm.optimizer.matchers.block_layers import is_thin_pointwise
from ortnorm.optimizer.matchers.partial_norms import reaches_partial_norm
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms import conv_selection
from ortnorm.optimizer.transforms.conv_prologue import (
    ConvBlock,
    create_prologue_norm,
    is_fused_by_runtime,
    match_conv_block,
)
from ortnorm.optimizer.transforms.norm_epilogue import attach_residual
from ortnorm.optimizer.transforms.scale_shift_forms import get_report_kind, iter_scale_shifts
from ortnorm.planning.arithmetic import to_triple
from ortnorm.planning.cost import ConvLayer, estimate_builtin_cost, estimate_custom_cost, estimate_int16_cost
from ortnorm.planning.geometry import ConvDescriptor, create_conv_descriptor
from ortnorm.planning.windows import SlidingWindow
from ortnorm.schemas.common import PadMode, Precision
from ortnorm.schemas.extended_conv import CONCAT_INPUTS, ExtendedConv
from ortnorm.schemas.quantized_conv import QuantizedConv
from ortnorm.schemas.schema import DataFormat

_REPORT_KIND = "convolution"
_MAX_BLOCK_CONVS = 3


class _ConvEpilogue(NamedTuple):
    addend: PermutedValue | None
    """A tensor that is added to the Conv's output before the residual."""
    match: EpilogueMatch
    """The residual Add and the activation after that."""


def _find_conv_epilogue(analysis: GraphAnalysis, conv: ir.Node, skipped: Collection[str] = ()) -> _ConvEpilogue:
    allow_activation = "activation" not in skipped
    allow_residual = "residual" not in skipped
    addend = None
    output: ir.Value | PermutedValue = conv.outputs[0]
    if allow_residual and (first_add := find_addend(analysis, conv.outputs[0], DataFormat.NCHW)):
        addend, output = first_add
    return _ConvEpilogue(addend, find_epilogue(analysis, output, DataFormat.NCHW, allow_activation, allow_residual))


def _has_separate_activation(analysis: GraphAnalysis, conv: ir.Node) -> bool:
    """Return whether `conv` is followed by an activation that ONNX Runtime would run as a separate node."""
    activation = _find_conv_epilogue(analysis, conv).match.activation
    return activation is not None and not is_fused_by_runtime(activation)


def _create_conv_layer(analysis: GraphAnalysis, conv: ir.Node, block: ConvBlock) -> ConvLayer:
    """Describe `block` for the cost model, with size hints for symbolic dims."""
    op = block.op
    batch_size, _, *output_shape = get_shape_hint(analysis.get_shape(conv.outputs[0]))
    _, _, *input_shape = get_shape_hint(analysis.get_shape(get_input(conv, 0)))
    spatial_rank = len(output_shape)
    weight_shape = analysis.get_shape(get_input(conv, 1))
    kernel_shape = to_triple(weight_shape[2:])
    strides = to_triple(op.strides[-spatial_rank:])
    dilations = to_triple(op.dilations[-spatial_rank:])
    crop = (0, 0, 0)
    is_upsampled_2x = False
    descriptor = create_conv_descriptor(
        weight_shape[:2], op.filter_groups, kernel_shape, strides, dilations, op.transposed, crop, is_upsampled_2x
    )
    pads_before = np.asarray(require_conv(analysis, conv).pads)[:spatial_rank]
    window = SlidingWindow(
        to_triple(input_shape),
        to_triple(output_shape),
        kernel_shape,
        strides,
        dilations,
        to_triple(pads_before.tolist(), 0),
    )
    has_separate_activation = _has_separate_activation(analysis, conv)
    return ConvLayer(descriptor, window, spatial_rank, batch_size, len(block.absorbed_nodes), has_separate_activation)


def _fits_block(block: ConvBlock, layer: ConvLayer) -> bool:
    descriptor = layer.descriptor
    has_prologue = block.norm or block.extra_inputs or block.op.activation or block.op.upsample > 1
    is_thin = is_thin_pointwise(descriptor.input_channels, descriptor.output_channels)
    has_supported_kind = descriptor.is_depthwise or (layer.is_pointwise and not (descriptor.is_transposed or is_thin))
    return has_supported_kind and descriptor.group_count == 1 and layer.spatial_rank < 3 and not has_prologue


def _mark_block_continuations(
    analysis: GraphAnalysis, blocks: Mapping[ir.Node, ConvBlock], layers: Mapping[ir.Node, ConvLayer]
) -> dict[ir.Node, ConvLayer]:
    """Predict which Convs `fuse_blocks` will join to their producers. The Convs of a gate have one pixel."""
    members = {conv: layer for conv, layer in layers.items() if _fits_block(blocks[conv], layer)}
    epilogues = {conv: _find_conv_epilogue(analysis, conv).match for conv in members}
    producers = {match.output.value: conv for conv, match in epilogues.items() if match.residual is None}
    result = dict(layers)
    chain_lengths: dict[ir.Node, int] = {}
    for conv, layer in members.items():
        block = blocks[conv]
        x = block.find_source().value
        producer = producers.get(x) if block.gate or get_sole_consumer(x) else None
        is_in_gate = set(analysis.get_shape(conv.outputs[0])[2:]) == {1} and not layer.descriptor.is_depthwise
        is_linked = producer is not None and chain_lengths[producer] < _MAX_BLOCK_CONVS
        chain_lengths[conv] = chain_lengths[producer] + 1 if producer and is_linked else 1
        result[conv] = layer._replace(continues_block=is_linked or is_in_gate)
    return result


def _describe_speedup(layer: ConvLayer) -> str:
    speedup = estimate_builtin_cost(layer) / estimate_custom_cost(layer)
    return f"estimated at {speedup:.1f}x ONNX Runtime's speed before layout copies"


def _get_zero_padded_axes(op: ExtendedConv) -> list[int]:
    if op.transposed or op.pad_mode != PadMode.constant:
        return []
    return np.flatnonzero(np.reshape(op.pads, (2, -1)).any(0)).tolist()


def _explain_required_exactness(
    analysis: GraphAnalysis,
    sensitivity: RoundingSensitivity,
    conv: ir.Node,
    op: ExtendedConv,
    descriptor: ConvDescriptor,
) -> str:
    """Return why `conv` must keep ONNX Runtime's arithmetic, or "" if it may be replaced."""
    reason = sensitivity.explain_sensitivity(_find_conv_epilogue(analysis, conv).match.output.value)
    is_pointwise = math.prod(descriptor.kernel_shape) == 1
    if not is_pointwise and not descriptor.is_depthwise:  # A fast algorithm (Toom-Cook or FFT) may be selected.
        if weight_class := classify_weights(analysis, conv):
            return f"{weight_class}, so its results may have to be exact"
        if reaches_partial_norm(analysis, conv, _get_zero_padded_axes(op)):
            return "a norm over some of its spatial axes would amplify its rounding wherever a row is constant"
    if reason and is_pointwise and is_learned(analysis, conv):
        return ""
    return reason


def _connect_inputs(replacement: ReplacementSubgraph, block: ConvBlock) -> ExtendedConv[Operand]:
    """Return the op of `block` with its data inputs and its gate connected, through Transposes where necessary."""
    to_nchw = invert_permutation(block.input.permutation)
    inputs = [replacement.add_transpose(value, to_nchw) for value in (block.input.value, *block.extra_inputs)]
    op = replace(block.op, **dict[str, Any](zip(("x", *CONCAT_INPUTS), inputs, strict=False)))
    if block.gate:
        # `gamma` may have either layout. NHWC needs no copy if a custom Conv produces the gate.
        nchw_to_nhwc = get_format_permutation(DataFormat.NCHW, DataFormat.NHWC, len(to_nchw))
        op = replace(op, gamma=replacement.add_transpose(block.gate, compose_permutations(to_nchw, nchw_to_nhwc)))
    return op


def _is_faster_in_int16(op: QuantizedConv, layer: ConvLayer) -> bool:
    """The quantizer writes the input, so the convolution itself has no prologue."""
    plain_layer = layer._replace(saved_pass_count=0)
    return op.upsample == 1 and estimate_int16_cost(plain_layer) < estimate_custom_cost(plain_layer)


def _fuse_conv(rewriter: GraphRewriter, conv: ir.Node, block: ConvBlock, layer: ConvLayer) -> None:
    addend, epilogue = _find_conv_epilogue(rewriter.analysis, conv, rewriter.skipped)
    with rewriter.attempt_rewrite(_REPORT_KIND, conv) as replacement:
        op = _connect_inputs(replacement, block)
        if isinstance(op, QuantizedConv) and op.quantizes_input and _is_faster_in_int16(op, layer):
            op = replace(op, precision=Precision.int16)
        if addend:
            op = replace(op, addend=replacement.add_transpose(addend.value, invert_permutation(addend.permutation)))
        if epilogue.activation:
            op = epilogue.activation.attach_after_conv(op)
        [y] = replacement.add_custom_op(attach_residual(replacement, op, epilogue))
        result = replacement.add_transpose(y, epilogue.output.permutation)
        rewriter.commit_replacement(replacement, {epilogue.output.value: result})

        remarks = rewriter.remarks
        if isinstance(op, QuantizedConv):
            remarks.record_successor(conv, y)
        else:
            remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, y.producer(), _describe_speedup(layer))
        if block.norm:
            remarks.record_successor(block.norm.node, y)
            if chain := block.norm.chain:
                remarks.record_fusion(get_report_kind(chain), remarks.get_original_name(chain.output), y.producer())


def fuse_convs(rewriter: GraphRewriter) -> None:
    convs = list(filter(is_conv, rewriter.iter_nodes()))
    if rewriter.target != "ortnorm" or not convs:
        return
    analysis = rewriter.analysis
    sensitivity = RoundingSensitivity(analysis)

    # Scale-shift chains that can become custom ops accept any layout, as does an absorbed Pad or Resize.
    layout_agnostic_nodes = set[ir.Node]()
    chain_starts: dict[ir.Node | None, ir.Node] = {}
    for chain in iter_scale_shifts(rewriter):
        if norm := create_prologue_norm(rewriter, sensitivity, chain):
            chain_starts[norm.output.value.producer()] = norm.node
            layout_agnostic_nodes.update(chain.nodes)
    blocks: dict[ir.Node, ConvBlock] = {}
    for conv in convs:
        if block := match_conv_block(rewriter, sensitivity, conv, chain_starts):
            blocks[conv] = block
            layout_agnostic_nodes.update(
                node for node in block.absorbed_nodes if get_op_type(node) in ("Pad", "Resize", "Upsample")
            )
    regions = list(find_layout_regions(analysis, blocks, layout_agnostic_nodes))

    candidates: dict[ir.Node, ConvLayer] = {}
    quantized_layers: dict[ir.Node, ConvLayer] = {}
    for conv, block in blocks.items():
        layer = _create_conv_layer(analysis, conv, block)
        if get_quantized_conv(conv):
            quantized_layers[conv] = layer
        elif reason := _explain_required_exactness(analysis, sensitivity, conv, block.op, layer.descriptor):
            rewriter.remarks.record_refusal(_REPORT_KIND, conv, reason)
        else:
            candidates[conv] = layer

    candidates = _mark_block_continuations(analysis, blocks, candidates)
    selected_convs = conv_selection.select_convs(candidates, regions)
    layers = candidates | quantized_layers
    for conv in filter(layers.__contains__, convs):
        layer = layers[conv]
        if conv in candidates and conv not in selected_convs:
            rewriter.remarks.record_kept(
                _REPORT_KIND, conv, f"NormConv would not pay; it is {_describe_speedup(layer)}"
            )
            continue
        # Match again, because fusing an earlier Conv may have changed this one's prologue.
        if block := match_conv_block(rewriter, sensitivity, conv, chain_starts):
            _fuse_conv(rewriter, conv, block, layer)
