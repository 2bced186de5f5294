"""Fuses the modulation, residual Add, activation and Pad that follow a custom norm into that norm."""

from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_sole_consumer
from ortnorm.optimizer.analysis.permutations import invert_permutation
from ortnorm.optimizer.matchers.adjacent_ops import EpilogueMatch, find_epilogue, read_pad
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.modulation import fuse_modulation
from ortnorm.schemas.common import AffineOp, NormOp, PaddedNormOp, ResidualPosition


def is_padded(analysis: GraphAnalysis, op: NormOp[Operand]) -> bool:
    """Return whether `op` has `pads` that are not known to be all zero."""
    if not isinstance(op, PaddedNormOp) or op.pads is None:
        return False
    pads = analysis.get_op_info(op).pads.values
    return not pads or any(pads)


def attach_residual[OpT: AffineOp[Operand]](replacement: ReplacementSubgraph, op: OpT, epilogue: EpilogueMatch) -> OpT:
    """Return `op` with the residual of `epilogue`, if it has one, transposed to the layout of `op`."""
    if not epilogue.residual:
        return op
    residual = replacement.add_transpose(epilogue.residual.value, invert_permutation(epilogue.residual.permutation))
    return replace(op, residual=residual, add_residual=epilogue.add_residual)


def fuse_epilogue(rewriter: GraphRewriter, sensitivity: RoundingSensitivity, node: ir.Node) -> None:
    """Fuse as much of the epilogue of `node` as its op supports. Do nothing if `node` is not a custom norm."""
    analysis = rewriter.analysis
    skipped = rewriter.skipped
    if "modulation" not in skipped:
        node = fuse_modulation(rewriter, sensitivity, node)
    op = analysis.get_custom_op(node)
    if not isinstance(op, NormOp) or is_padded(analysis, op) or not rewriter.is_supported_value(node.outputs[0]):
        return

    ends_with_residual = op.residual is not None and op.add_residual == ResidualPosition.after
    allow_activation = not op.activation and not ends_with_residual and "activation" not in skipped
    allow_residual = op.residual is None and "residual" not in skipped
    epilogue = find_epilogue(analysis, node.outputs[0], op.data_format, allow_activation, allow_residual)
    if epilogue.activation:
        op = epilogue.activation.attach_after_norm(op)
    output = epilogue.output

    if isinstance(op, PaddedNormOp) and "pad" not in skipped:
        pad_input = output.skip_consumer_transposes()
        consumer = get_sole_consumer(pad_input.value)
        if consumer and (pad := read_pad(analysis, consumer, pad_input.permutation, op.data_format)):
            op = replace(op, pads=pad.pads, pad_mode=pad.mode, pad_value=pad.value)
            output = pad_input.with_value(consumer.outputs[0])

    if output.value is node.outputs[0]:
        return
    with rewriter.attempt_rewrite("activation", node) as replacement:
        [result] = replacement.add_custom_op(attach_residual(replacement, op, epilogue))
        rewriter.commit_replacement(replacement, {output.value: replacement.add_transpose(result, output.permutation)})
        rewriter.remarks.record_successor(node, result)
