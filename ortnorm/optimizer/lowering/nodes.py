"""Lowers each `FusedNode` to an ONNX node in the custom domain."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand, get_input, get_op_type, get_sole_consumer
from ortnorm.optimizer.analysis.permutations import get_format_permutation
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.layout_conversion import convert_data_format
from ortnorm.schemas.dtypes import FLOAT32_BINDING, MIXED_BINDING
from ortnorm.schemas.schema import DOMAIN, Op


def _lower_in_default_format(replacement: ReplacementSubgraph, op: Op[Operand]) -> list[ir.Value]:
    """Lower `op` in its first supported data format, and transpose the outputs back to `op.data_format`."""
    default_format = op.FORMATS[0]
    outputs = []
    for output in lower_op(replacement, convert_data_format(replacement, op, default_format)):
        rank = len(replacement.analysis.get_shape(output))
        outputs.append(replacement.add_transpose(output, get_format_permutation(default_format, op.data_format, rank)))
    return outputs


def lower_op(replacement: ReplacementSubgraph, op: Op[Operand]) -> Sequence[ir.Value]:
    """Add the ONNX node for `op` to `replacement`, and return its outputs.

    Every input and attribute is emitted, because the python backend supports no optional ones. An omitted input becomes
    an empty constant.
    """
    if op.data_format not in op.FORMATS:  # Layout selection has not converted `op`.
        return _lower_in_default_format(replacement, op)

    op = op.simplify_op()
    is_float16 = isinstance(op.x, ir.Value) and replacement.analysis[op.x].dtype == ir.DataType.FLOAT16
    binding = MIXED_BINDING if is_float16 else FLOAT32_BINDING

    def materialize_input(name: str, operand: Operand) -> ir.Value:
        if operand is not None and not isinstance(operand, np.ndarray):
            return operand
        dtype = binding.resolve_dtype(op.get_input_dtypes()[name]).numpy_dtype
        return replacement.add_constant(np.asarray(() if operand is None else operand, dtype), name)

    inputs = list(op.map_inputs(materialize_input).inputs.values())
    return replacement.add_node(type(op).__name__, inputs, op.attribute_values, len(op.OUTPUTS), DOMAIN)


def _get_float16_source(analysis: GraphAnalysis, operand: Operand) -> ir.Value | None:
    """Return the float16 value that `operand` is a Cast of, if there is one."""
    producer = operand.producer() if isinstance(operand, ir.Value) else None
    if producer is None or get_op_type(producer) != "Cast":
        return None
    source = get_input(producer, 0)
    return source if analysis[source].dtype == ir.DataType.FLOAT16 else None


def _absorb_float16_casts(analysis: GraphAnalysis, node: FusedNode) -> tuple[Op[Operand], Sequence[ir.Value]]:
    """Return the op to emit for `node`, and the values that its outputs replace.

    If `node` lies between Casts from and to float16 and supports mixed precision, the op bypasses those Casts.
    """
    op = node.op
    output_cast = get_sole_consumer(node.outputs[0])
    float16_inputs = {
        name: _get_float16_source(analysis, op.inputs[name])
        for name in op.LAYOUT_SENSITIVE_INPUTS
        if op.inputs[name] is not None
    }
    if (
        MIXED_BINDING in op.TYPE_BINDINGS
        and all(float16_inputs.values())
        and output_cast
        and get_op_type(output_cast) == "Cast"
        and analysis[output_cast.outputs[0]].dtype == ir.DataType.FLOAT16
    ):
        return op.map_inputs(lambda name, operand: float16_inputs.get(name, operand)), [output_cast.outputs[0]]
    return op, node.outputs


def lower_fused_nodes(rewriter: GraphRewriter) -> None:
    for node in rewriter.iter_nodes():
        if type(node) is FusedNode:
            op, old_outputs = _absorb_float16_casts(rewriter.analysis, node)
            with rewriter.attempt_rewrite("writing", node) as replacement:
                new_outputs = lower_op(replacement, op)
                rewriter.commit_replacement(replacement, dict(zip(old_outputs, new_outputs, strict=True)), exact=True)
