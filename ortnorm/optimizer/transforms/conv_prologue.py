"""Matches the prologue of a Conv. In execution order, that is a Concat, gate or norm, activation, Resize and Pad."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_input, get_op_type, get_sole_consumer, has_trait
from ortnorm.optimizer.analysis.permutations import (
    PermutedValue,
    compose_permutations,
    get_format_permutation,
    identity_permutation,
)
from ortnorm.optimizer.matchers.activations import ActivationMatch, find_input_activation
from ortnorm.optimizer.matchers.adjacent_ops import (
    PadMatch,
    find_epilogue,
    read_concat_inputs,
    read_conv,
    read_gate,
    read_pad,
    read_upsample,
)
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.matchers.scale_shift import ScaleShift, find_scale_shift
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.norm_epilogue import is_padded
from ortnorm.optimizer.transforms.scale_shift_forms import create_fused_batch_norm
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import PaddedNormOp, PadMode
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.norm_conv import Statistics
from ortnorm.schemas.schema import DataFormat

_MAX_CANCELLATION_RATIO = 64
"""The largest `|mean * scale| / max(1, |beta|)` at which a batch norm's mean is folded into its shift."""
_MIN_INPUT_SCALE = 1e-3
"""A scalar factor before an activation is absorbed if its magnitude is above this and at most 1."""
_RUNTIME_FUSED_ACTIVATIONS = (Activation.Relu, Activation.Clip, Activation.PRelu)


@dataclass(frozen=True)
class PrologueNorm:
    """A norm, with its activation, that a Conv may absorb."""

    op: PaddedNormOp[Operand]
    node: ir.Node
    output: PermutedValue
    chain: ScaleShift | None = None
    """Set if the graph still has the norm as a chain of standard ops. `node` is then the first of them."""


@dataclass(frozen=True)
class ConvBlock:
    """A Conv and the part of its prologue that has been matched so far."""

    op: ExtendedConv[Operand]
    input: PermutedValue
    """The input of the block, with its permutation relative to NCHW."""
    absorbed_nodes: tuple[ir.Node, ...] = ()
    norm: PrologueNorm | None = None
    gate: ir.Value | None = None
    """A scale for each sample and channel, in the axis order of `input`."""
    extra_inputs: tuple[ir.Value, ...] = ()
    """The inputs of an absorbed Concat after the first, in the axis order of `input`."""

    def absorb_node(self, node: ir.Node, op: ExtendedConv[Operand], node_input: PermutedValue) -> "ConvBlock":
        """Return the block extended backward over `node`. `op` computes the extended block from `node_input`."""
        return replace(self, op=op, input=node_input, absorbed_nodes=(*self.absorbed_nodes, node))

    def find_source(self) -> PermutedValue:
        """Return the input of the block before any Transposes that only the block consumes."""
        return self.input.skip_producer_transposes()


def _get_exclusive_producer(value: ir.Value) -> ir.Node | None:
    """Return the producer of `value`, if `value` has a single consumer."""
    return value.producer() if get_sole_consumer(value) else None


def _has_only_conv_consumers(value: ir.Value) -> bool:
    return all(has_trait(node, Trait.CONVOLUTION) for node in value.consumers()) and not value.is_graph_output()


def create_prologue_norm(
    rewriter: GraphRewriter, sensitivity: RoundingSensitivity, chain: ScaleShift
) -> PrologueNorm | None:
    """Return `chain` and the activation after it as a batch norm, or None if `chain` must stay unchanged."""
    op = create_fused_batch_norm(rewriter, chain)
    if not op or sensitivity.explain_scale_shift_sensitivity(chain):
        return None
    output = PermutedValue(chain.output, chain.permutation)
    if chain.permutation == identity_permutation(len(chain.permutation)):
        allow_activation = "activation" not in rewriter.skipped
        epilogue = find_epilogue(
            rewriter.analysis, chain.output, op.data_format, allow_activation, allow_residual=False
        )
        if epilogue.activation:
            op = epilogue.activation.attach_after_norm(op)
            output = epilogue.output
    return PrologueNorm(op, chain.nodes[0], output, chain)


def _read_parameter(analysis: GraphAnalysis, operand: Operand, default: float) -> np.ndarray:
    """Return `operand` as a float64 vector: `default` if it is absent, and NaN if it is not a constant."""
    if operand is None:
        return np.array([default], float)
    array = analysis.get_array(operand) if isinstance(operand, ir.Value) else operand
    return np.ravel(np.nan if array is None else array).astype(float)


def _fold_statistics(analysis: GraphAnalysis, norm: FusedBatchNorm[Operand]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and shift that equal `norm`, or None if they are not constant or would lose precision."""
    gamma = _read_parameter(analysis, norm.gamma, default=1)
    beta = _read_parameter(analysis, norm.beta, default=0)
    mean = _read_parameter(analysis, norm.mean, default=0)
    variance = _read_parameter(analysis, norm.variance, default=1)
    scale = gamma / (np.sqrt(variance + norm.epsilon) + norm.epsilon_outside)
    # NormConv has no mean input to subtract first, so values close to a large mean would suffer cancellation.
    is_accurate = (np.abs(mean * scale) <= _MAX_CANCELLATION_RATIO * np.maximum(1, np.abs(beta))).all()
    return (scale, beta - mean * scale) if is_accurate else None


def _attach_norm(
    analysis: GraphAnalysis, conv: ExtendedConv[Operand], norm: PaddedNormOp[Operand]
) -> ExtendedConv[Operand] | None:
    """Return `conv` with `norm` applied to its input, or None if it does not support `norm`."""
    conv = replace(
        conv,
        gamma=norm.gamma,
        beta=norm.beta,
        epsilon=norm.epsilon,
        epsilon_outside=norm.epsilon_outside,
        correction=norm.correction,
        centered=norm.centered,
        activation=norm.activation,
        activation_a=norm.activation_a,
        activation_b=norm.activation_b,
    )
    if isinstance(norm, InstanceNormAffine):
        return replace(conv, statistics=Statistics.instance, groups=norm.groups)
    if not isinstance(norm, FusedBatchNorm):
        return None
    if norm.is_training:
        return replace(conv, statistics=Statistics.batch)
    if coefficients := _fold_statistics(analysis, norm):
        scale, shift = coefficients
        return replace(conv, gamma=scale, beta=shift)
    return None


def _attach_pad(conv: ExtendedConv[Operand], pad: PadMatch) -> ExtendedConv[Operand] | None:
    """Return `conv` with `pad` added to its own padding, or None if the two cannot be combined."""
    conv_pads = np.asarray(conv.pads)
    mixes_pad_modes = conv_pads.any() and pad.mode != PadMode.constant
    if pad.value != 0 or conv.transposed or mixes_pad_modes:
        return None
    return replace(conv, pads=conv_pads + pad.pads, pad_mode=pad.mode)


# Each `_absorb_*` function extends `block` backward, or returns it unchanged if the pattern does not match.


def _absorb_pad(analysis: GraphAnalysis, block: ConvBlock) -> ConvBlock:
    source = block.find_source()
    node = _get_exclusive_producer(source.value)
    pad = read_pad(analysis, node, source.permutation, DataFormat.NCHW)
    if node and pad and (op := _attach_pad(block.op, pad)):
        return block.absorb_node(node, op, source.with_value(get_input(node, 0)))
    return block


def _absorb_upsample(analysis: GraphAnalysis, block: ConvBlock) -> ConvBlock:
    source = block.find_source()
    node = _get_exclusive_producer(source.value)
    if node and not block.op.transposed and (factor := read_upsample(analysis, node, source.permutation)):
        return block.absorb_node(node, replace(block.op, upsample=factor), source.with_value(get_input(node, 0)))
    return block


def _absorb_norm(analysis: GraphAnalysis, block: ConvBlock, norm: PrologueNorm) -> ConvBlock:
    source = block.find_source()
    permutation = get_format_permutation(DataFormat.NCHW, norm.op.data_format, len(source.permutation))
    has_same_channel_axis = source.permutation == compose_permutations(permutation, norm.output.permutation)
    if source.value is not norm.output.value or not has_same_channel_axis or norm.op.residual is not None:
        return block
    op: ExtendedConv[Operand] | None = block.op
    if is_padded(analysis, norm.op):
        pads = analysis.get_op_info(norm.op).pads.values
        if not pads or block.absorbed_nodes:  # The Conv pads once, directly before the convolution.
            return block
        op = _attach_pad(block.op, PadMatch(np.array(pads), norm.op.pad_mode, norm.op.pad_value))
    if not op or not (op := _attach_norm(analysis, op, norm.op)):
        return block
    assert isinstance(norm.op.x, ir.Value)
    return replace(block.absorb_node(norm.node, op, PermutedValue(norm.op.x, permutation)), norm=norm)


def _is_scalar_attenuation(chain: ScaleShift) -> bool:
    return chain.axis is None and not chain.offset.any() and _MIN_INPUT_SCALE < abs(chain.scale[0]) <= 1


def is_fused_by_runtime(activation: ActivationMatch) -> bool:
    """Return whether ONNX Runtime fuses `activation` into a preceding Conv of its own."""
    return activation.kind in _RUNTIME_FUSED_ACTIVATIONS and (activation.a is None or activation.a.size == 1)


def _is_better_as_epilogue(
    analysis: GraphAnalysis,
    conv: ExtendedConv[Operand],
    x: ir.Value,
    activation: ActivationMatch,
    activation_nodes: Set[ir.Node],
) -> bool:
    """Return whether to leave `activation` to the Conv that computes `x`.

    A prologue is free where the input is packed anyway, which it is not in a 1x1 or depthwise Conv.
    """
    if get_op_type(x.producer()) != "Conv" or x.is_graph_output() or not activation_nodes >= set(x.consumers()):
        return False
    _, input_channels, *kernel_shape = analysis.get_op_info(conv).weight.shape
    reads_unpacked = max(kernel_shape) == 1 or (input_channels == 1 and conv.filter_groups > 1)
    return reads_unpacked or is_fused_by_runtime(activation)


def _absorb_activation(analysis: GraphAnalysis, sensitivity: RoundingSensitivity, block: ConvBlock) -> ConvBlock:
    """Absorb an activation that follows no norm, and a scalar division before it, as in a mean of branches."""
    source = block.find_source()
    if not (_has_only_conv_consumers(source.value) or get_sole_consumer(source.value)):
        return block
    match = find_input_activation(analysis, source.value, source.permutation.index(1))
    if not match:
        return block
    x, activation, activation_nodes = match
    if _is_better_as_epilogue(analysis, block.op, x, activation, activation_nodes):
        return block
    op = activation.attach_after_norm(block.op)
    block = replace(block, op=op, input=source.with_value(x), absorbed_nodes=(*block.absorbed_nodes, *activation_nodes))

    producer = x.producer()
    if not producer or x.is_graph_output() or not activation_nodes.issuperset(x.consumers()):
        return block
    chain = find_scale_shift(analysis, producer, merge_nodes=False)
    if not chain or not _is_scalar_attenuation(chain) or sensitivity.explain_scale_shift_sensitivity(chain):
        return block
    return block.absorb_node(producer, replace(op, gamma=chain.scale), source.with_value(chain.x))


def _absorb_gate(analysis: GraphAnalysis, block: ConvBlock) -> ConvBlock:
    if block.op.gamma is not None:  # The gate is passed as `gamma`.
        return block
    source = block.find_source()
    node = _get_exclusive_producer(source.value)
    if node and (match := read_gate(analysis, node, source.permutation.index(1))):
        x, gate = match
        return replace(block.absorb_node(node, block.op, source.with_value(x)), gate=gate)
    return block


def _absorb_concat(analysis: GraphAnalysis, block: ConvBlock) -> ConvBlock:
    source = block.find_source()
    node = source.value.producer()
    if not node or source.value.is_graph_output() or block.op.statistics:
        return block
    has_only_absorbed_consumers = set(source.value.consumers()) <= set(block.absorbed_nodes)
    if not (has_only_absorbed_consumers or _has_only_conv_consumers(source.value)):
        return block
    if inputs := read_concat_inputs(analysis, node, source.permutation.index(1)):
        return replace(block.absorb_node(node, block.op, source.with_value(inputs[0])), extra_inputs=tuple(inputs[1:]))
    return block


def match_conv_block(
    rewriter: GraphRewriter,
    sensitivity: RoundingSensitivity,
    conv: ir.Node,
    chain_starts: Mapping[ir.Node | None, ir.Node],
) -> ConvBlock | None:
    """Return `conv` with its longest fusible prologue, or None if no custom op computes `conv`.

    `chain_starts` maps the last node of each scale-shift chain, or of its activation, to the chain's first node.
    """
    analysis = rewriter.analysis
    op = read_conv(analysis, conv)
    if not op:
        return None
    identity = identity_permutation(len(analysis.get_shape(conv.outputs[0])))
    block = ConvBlock(op, PermutedValue(get_input(conv, 0), identity))
    if "pad" not in rewriter.skipped:
        block = _absorb_pad(analysis, block)
    block = _absorb_upsample(analysis, block)

    source = block.find_source()
    producer = _get_exclusive_producer(source.value)
    if producer and isinstance(norm_op := analysis.get_custom_op(producer), PaddedNormOp):
        return _absorb_norm(analysis, block, PrologueNorm(norm_op, producer, PermutedValue(source.value, identity)))
    chain_start = chain_starts.get(producer)
    if chain_start and chain_start.graph is not None:
        chain = find_scale_shift(analysis, chain_start, "fold" not in rewriter.skipped)
        if chain and (norm := create_prologue_norm(rewriter, sensitivity, chain)):
            block = _absorb_norm(analysis, block, norm)

    if not block.norm:
        if "activation" not in rewriter.skipped:
            block = _absorb_activation(analysis, sensitivity, block)
        block = _absorb_gate(analysis, block)
    return _absorb_concat(analysis, block)
