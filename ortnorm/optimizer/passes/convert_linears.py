"""Replaces each MatMul or Gemm that has constant weights with a Linear, with the scale, bias and activation after it.

The scale is not folded into the weights, which may then still fit 16 bits.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import estimate_element_count, is_static
from ortnorm.optimizer.analysis.nodes import Operand, get_op_type
from ortnorm.optimizer.analysis.weight_matrices import WEIGHT_MATRIX, WeightMatrix
from ortnorm.optimizer.matchers.activations import find_activation
from ortnorm.optimizer.matchers.linear import LinearMatch, find_column_selections, find_linear, skip_flattening
from ortnorm.optimizer.matchers.norms import LayoutValue
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.passes.prepare_attention import has_attention
from ortnorm.optimizer.replacement import IS_GLOBAL, ReplacementSubgraph, ValueCache
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.rearrangement import LayoutBuilder
from ortnorm.optimizer.transforms.scale_shift_forms import get_report_kind
from ortnorm.report import MatchFailure
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.packed_weights import WeightFormat, choose_weight_format, get_packed_shape, pack_weights

REPORT_KIND = "linear"
_MIN_CHANNELS = 16
"""With fewer input or output channels, the panels' padding and the epilogue's pass cost more than fusion saves."""
MIN_WEIGHT_COUNT = 1 << 18
"""A call takes 2 µs more than ONNX Runtime's, which is little beside reading this many weights."""
_MIN_MULTIPLY_ADDS = 1 << 20
"""With a bias to fuse, a product of this size pays too."""
_MIN_IR_VERSION = 4
"""Before it, a new initializer would have to be a graph input."""


class _LinearConverter:
    def __init__(self, rewriter: GraphRewriter) -> None:
        self._rewriter = rewriter
        self._analysis = rewriter.analysis
        self._sensitivity = RoundingSensitivity(rewriter.analysis)
        self._has_attention = has_attention(rewriter)
        self._packed_weights = ValueCache()
        self._weight_formats: dict[WeightMatrix, WeightFormat] = {}

    def _add_packed_weights(self, replacement: ReplacementSubgraph, weights: WeightMatrix) -> ir.Value:
        """They are packed only when they are read, so that the optimizer holds no second copy."""
        analysis = self._analysis
        weight_format = self._weight_formats[weights] = choose_weight_format(weights.read_array(analysis))
        tensor = ir.LazyTensor(
            lambda: ir.Tensor(pack_weights(weights.read_array(analysis), weight_format)),
            ir.DataType.UINT8,
            ir.Shape(get_packed_shape(weights.input_channels, len(weights.columns), weight_format)),
            cache=False,
        )
        value = replacement.add_constant(tensor, "weight")
        value.meta.update({WEIGHT_MATRIX: weights, IS_GLOBAL: True})
        return value

    def _add_linear(
        self, replacement: ReplacementSubgraph, match: LinearMatch, activates: bool
    ) -> tuple[ir.Value, ir.Value]:
        """Return the old value that the new node replaces, and the new value."""
        with np.errstate(over="ignore"):
            scale, bias = match.scale.astype(np.float32), match.bias.astype(np.float32)
        if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
            raise MatchFailure("its scale or bias is not finite")
        weights = match.weights
        op: Linear[Operand] = Linear(
            x=match.x,
            weight=self._packed_weights.get_value(
                replacement, weights, lambda: self._add_packed_weights(replacement, weights)
            ),
            weight_format=self._weight_formats[weights],
            columns=len(weights.columns),
            scale=None if (scale == 1).all() else scale,
            bias=bias if bias.any() else None,
        )
        output = match.output
        channel_axis = len(self._analysis.get_shape(output)) - 1
        if activates and (activation := find_activation(self._analysis, output, channel_axis)):
            op = replace(op, activation=activation.kind, activation_a=activation.a, activation_b=activation.b)
            output = activation.output
        return output, replacement.add_custom_op(op)[0]

    def _is_profitable(self, match: LinearMatch) -> bool:
        """In a transformer every product pays, because it can be joined with others and skip rows."""
        weight_count = match.weights.input_channels * len(match.weights.columns)
        row_count = estimate_element_count(self._analysis.get_shape(match.x)[:-1])
        has_many_rows = bool(match.bias.any()) and row_count * weight_count >= _MIN_MULTIPLY_ADDS
        return self._has_attention or weight_count >= MIN_WEIGHT_COUNT or has_many_rows

    def _replace_product(self, replacement: ReplacementSubgraph, node: ir.Node, match: LinearMatch) -> None:
        rewriter = self._rewriter
        match = skip_flattening(self._analysis, match)
        channel_axis = len(self._analysis.get_shape(match.output)) - 1
        if chain := self._sensitivity.find_mergeable_chain(match.output, channel_axis, "fold" not in rewriter.skipped):
            match = skip_flattening(self._analysis, match.append_chain(chain))
        if not self._is_profitable(match):
            rewriter.remarks.record_kept(REPORT_KIND, node, "it is too small for Linear to pay")
            return
        if reason := self._sensitivity.explain_sensitivity(match.output):
            rewriter.remarks.record_kept(REPORT_KIND, node, reason)
            return
        chain_name = rewriter.remarks.get_original_name(match.output)
        activates = "activation" not in rewriter.skipped
        value_map = {}
        results = []
        for selection in find_column_selections(self._analysis, match.output):
            is_direct = selection.output.layout == selection.source_layout
            part = match.select_columns(selection.columns, selection.output.value)
            old_value, result = self._add_linear(replacement, part, activates and is_direct)
            source = LayoutValue(result, selection.source_layout)
            value_map[old_value] = LayoutBuilder(replacement, match.x).convert_layout(source, selection.output.layout)
            results.append(result)
        if not value_map:
            old_value, result = self._add_linear(replacement, match, activates)
            value_map[old_value] = result
            results.append(result)
        producer = results[0].producer()
        rewriter.commit_replacement(replacement, value_map, [match.x])
        rewriter.remarks.record_fusion(REPORT_KIND, replacement.name_prefix, producer)
        if chain and get_report_kind(chain) == "batch norm":
            rewriter.remarks.record_fusion(get_report_kind(chain), chain_name, producer)

    def convert_node(self, node: ir.Node) -> None:
        analysis = self._analysis
        with self._rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
            match = find_linear(analysis, node) if analysis[node.outputs[0]].dtype == ir.DataType.FLOAT else None
            if not match or min(match.weights.input_channels, len(match.weights.columns)) < _MIN_CHANNELS:
                return
            *row_shape, channels = analysis.get_shape(match.x)
            if not is_static(channels) and match.x.graph is node.graph:  # The product fails for any other size.
                analysis[match.x].shape = (*row_shape, match.weights.input_channels)
            self._replace_product(replacement, node, match)

    def release_sources(self) -> None:
        """Fold the Shapes of the original weights, which would keep a second copy in the file."""
        rewriter = self._rewriter
        for source in dict.fromkeys(weights.source for weights in self._weight_formats):
            for node in source.consumers():
                if get_op_type(node) == "Shape" and (dims := self._analysis.get_array(node.outputs[0])) is not None:
                    with rewriter.attempt_rewrite(REPORT_KIND, node) as replacement:
                        constant = replacement.add_op("Constant", value=ir.tensor(dims))
                        rewriter.commit_replacement(replacement, {node.outputs[0]: constant}, exact=True)


def convert_linears(rewriter: GraphRewriter) -> None:
    if rewriter.target == "ortnorm" and rewriter.model.ir_version >= _MIN_IR_VERSION:
        converter = _LinearConverter(rewriter)
        for node in rewriter.iter_nodes("MatMul", "Gemm"):
            converter.convert_node(node)
        converter.release_sources()
