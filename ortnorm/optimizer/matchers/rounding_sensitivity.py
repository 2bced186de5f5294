"""Finds the values whose rounding matters, so that the arithmetic that produces them must not be rewritten.

Rounding matters at a *discontinuity*: a comparison, a rounding op, a cast to integers, or the boundary of a function's
domain. There are two forward searches for one. The *elementwise* search follows only paths on which each element
travels independently of the others. The *transitive* search follows every path up to a learned layer.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_input,
    get_inputs,
    get_op_type,
    get_quantized_conv,
    get_sole_consumer,
    get_unknown_part,
    has_trait,
    is_custom_op,
    iter_subgraphs,
)
from ortnorm.optimizer.analysis.weights import is_learned
from ortnorm.optimizer.matchers.activations import find_activation
from ortnorm.optimizer.matchers.scale_shift import FLOAT_DTYPES, ScaleShift, find_scale_shift, has_large_rounding_error
from ortnorm.optimizer.op_traits import Trait

_CONTINUOUS_TRAITS = Trait.DATA_MOVEMENT | Trait.ELEMENTWISE | Trait.MIXING | Trait.WEIGHTED
_MAX_BACKWARD_DEPTH = 16

type _UseResult = ir.Node | list[ir.Value]
"""The result of following one use of a value: a node that needs the exact value, or the values to visit next."""
type _FollowUse = Callable[[ir.Node, int], _UseResult]
"""A function of the consumer and of the index of its input."""
type _SearchCache = dict[ir.Value, ir.Node | None]
"""The sensitive node that each visited value reaches, or None if it reaches none."""


class RoundingSensitivity:
    """The rounding-sensitivity analysis. It caches its results, so each pass over the graph needs a new instance."""

    def __init__(self, analysis: GraphAnalysis) -> None:
        self.analysis = analysis
        self._elementwise_cache: _SearchCache = {}
        self._transitive_cache: _SearchCache = {}

    def explain_sensitivity(self, value: ir.Value) -> str:
        """Return why the arithmetic of `value` must not change, or "" if it may.

        `value` must be inexact already, as the output of a Conv is.
        """
        return _format_reason(self.find_discontinuity(value))

    def find_discontinuity(self, value: ir.Value) -> ir.Node | None:
        """Return a discontinuous node that `value` reaches elementwise."""
        return self._search_forward(value, self._elementwise_cache, self._follow_elementwise_use)

    def explain_approximation_sensitivity(self, value: ir.Value) -> str:
        """Return why `value`, the output of a layer, must keep the precision of float32, or "" if it need not."""
        return _format_reason(self._search_forward(value, self._transitive_cache, self._follow_transitive_use))

    def explain_scale_shift_sensitivity(self, scale_shift: ScaleShift) -> str:
        """Return why the nodes of `scale_shift` must not be rewritten, or "" if they may."""
        max_shift = scale_shift.max_intermediate_shift
        if has_large_rounding_error(max_shift, self.analysis[scale_shift.x].dtype):
            return f"a shift of {max_shift:.3g} may cancel, so its arithmetic stays"
        sensitive_node = self._search_forward(scale_shift.output, self._transitive_cache, self._follow_transitive_use)
        if sensitive_node and self._is_after_layer(scale_shift.x):
            return self.explain_sensitivity(scale_shift.output)
        return _format_reason(sensitive_node)

    def find_mergeable_chain(self, value: ir.Value, channel_axis: int, merges_nodes: bool) -> ScaleShift | None:
        """Return the longest scale and shift of the channels of `value` that may be merged into its layer."""
        if not (consumer := get_sole_consumer(value)):
            return None
        identity = tuple(range(len(self.analysis.get_shape(value))))
        for merges in merges_nodes, False:
            chain = find_scale_shift(self.analysis, consumer, merges)
            if not chain or chain.x is not value or chain.axis not in (None, channel_axis):
                continue
            is_plain_bias = len(chain.nodes) == 1 and get_op_type(consumer) == "Add"
            if chain.permutation == identity and (is_plain_bias or not self.explain_scale_shift_sensitivity(chain)):
                return chain
        return None

    def _is_after_layer(self, value: ir.Value) -> bool:
        for _ in range(_MAX_BACKWARD_DEPTH):
            node = value.producer()
            if node is None or not (data_inputs := self._get_data_inputs(node)):
                return False
            if self._is_layer(node):
                return True
            value = data_inputs[0]
        return False

    def _is_layer(self, node: ir.Node) -> bool:
        return has_trait(node, Trait.LAYER) or is_custom_op(node) or is_learned(self.analysis, node)

    def _get_data_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in dict.fromkeys(get_inputs(node)) if not self.analysis[value].is_shape_derived]

    def _skip_activation(self, value: ir.Value) -> ir.Value:
        """Return the output of the activation that follows `value`, or `value` if there is none.

        An activation is continuous even if its decomposition contains a comparison or a division.
        """
        if shape := self.analysis.get_shape(value):
            for channel_axis in 1, len(shape) - 1:
                if activation := find_activation(self.analysis, value, channel_axis):
                    return activation.output
        return value

    def _search_forward(self, start_value: ir.Value, cache: _SearchCache, follow_use: _FollowUse) -> ir.Node | None:
        """Search depth first from `start_value` for a node that needs the exact value."""
        start_value = self._skip_activation(start_value)
        predecessors: dict[ir.Value, ir.Value | None] = {start_value: None}
        pending = [start_value]
        while pending:
            value = pending.pop()
            results: Iterable[_UseResult]
            if value not in cache:
                results = self._iter_use_results(value, follow_use)
            elif cached_node := cache[value]:
                results = [cached_node]
            else:
                continue
            for result in results:
                if isinstance(result, ir.Node):
                    path_value: ir.Value | None = value
                    while path_value is not None:
                        cache[path_value] = result
                        path_value = predecessors[path_value]
                    return result
                unvisited = [successor for successor in result if successor not in predecessors]
                predecessors.update(dict.fromkeys(unvisited, value))
                pending += unvisited
        cache.update(dict.fromkeys(predecessors, None))
        return None

    def _iter_use_results(self, value: ir.Value, follow_use: _FollowUse) -> Iterator[_UseResult]:
        for node, input_index in value.uses():
            if subgraphs := list(iter_subgraphs(node)):
                subgraph_inputs = [graph_input for subgraph in subgraphs for graph_input in subgraph.inputs]
                yield self._filter_floats(*node.outputs, *subgraph_inputs)
            elif has_trait(node, Trait.SHAPE_ONLY) or (get_op_type(node) == "CastLike" and input_index == 1):
                continue
            elif self._is_discontinuous(node, input_index):
                yield node
            else:
                yield follow_use(node, input_index)
        if value.is_graph_output() and value.graph and (owner := self.analysis.subgraph_owners.get(value.graph)):
            yield self._filter_floats(*owner.outputs, *value.graph.inputs)

    def _filter_floats(self, *values: ir.Value) -> list[ir.Value]:
        """Return those of `values` whose dtype is a float type or is unknown."""
        return [value for value in values if self.analysis[value].dtype in (*FLOAT_DTYPES, None)]

    def _is_discontinuous(self, node: ir.Node, input_index: int) -> bool:
        op_type = get_op_type(node)
        if get_unknown_part(node):  # An unknown attribute or schema version could make any op discontinuous.
            return True
        if op_type == "DynamicQuantizeLinear":  # Its steps move with the data, so no model relies on their positions.
            return False
        if op_type in ("Cast", "CastLike"):
            return self.analysis[node.outputs[0]].dtype not in (*FLOAT_DTYPES, ir.DataType.BFLOAT16)
        if op_type == "Pow":
            exponent = self.analysis.get_scalar(get_input(node, 1))
            return not (isinstance(exponent, int | float) and exponent >= 0 and float(exponent).is_integer())
        if op_type == "MaxPool":
            return len(node.outputs) > 1
        if op_type in ("Div", "Resize", "Upsample") and input_index > 0:
            return True
        return has_trait(node, Trait.ROUNDING_SENSITIVE)

    def _follow_elementwise_use(self, node: ir.Node, input_index: int) -> _UseResult:
        is_elementwise = has_trait(node, Trait.ELEMENTWISE) or get_op_type(node) == "BatchNormalization"
        is_unary = is_elementwise and len(self._get_data_inputs(node)) == 1
        return list(node.outputs) if is_unary or has_trait(node, Trait.DATA_MOVEMENT) else []

    def _follow_transitive_use(self, node: ir.Node, input_index: int) -> _UseResult:
        if (conv := get_quantized_conv(node)) and conv.quantizes_input and input_index == 0:
            return node  # Pixel values may lie exactly on its steps.
        if self._is_layer(node):
            # The only exact outputs of a layer are zeros, and only if it has no bias.
            has_bias = has_trait(node, Trait.WEIGHTED) and get_input(node, 2) is not None
            discontinuity = None if has_bias else self.find_discontinuity(node.outputs[0])
            return discontinuity or []
        if self._has_large_constant(node, input_index):
            return node
        is_continuous = has_trait(node, _CONTINUOUS_TRAITS) or get_op_type(node) == "BatchNormalization"
        return list(node.outputs) if is_continuous else node

    def _has_large_constant(self, node: ir.Node, input_index: int) -> bool:
        """Return whether `node` shifts or scales its input `input_index` by a constant that exposes rounding errors."""
        op_type = get_op_type(node)
        if op_type not in ("Add", "Sub", "Mul", "Div"):
            return False
        constant = self.analysis.get_array(get_input(node, 1 - input_index))
        if constant is None:
            return False
        with np.errstate(all="ignore"):
            magnitude = np.abs(1 / constant if op_type == "Div" else constant).max(initial=0)
        return has_large_rounding_error(float(magnitude), self.analysis[node.outputs[0]].dtype)


def _format_reason(node: ir.Node | None) -> str:
    return f"its last digit may matter to the {node.op_type} after it, so its arithmetic stays" if node else ""
