"""Promotes the arithmetic of a float16 model to float32, as ONNX Runtime's CPU provider does for each op.

The other passes can then treat the model as a float32 model. Its inputs and outputs keep their dtypes. Its weights stay
float16 and are followed by Casts, which ONNX Runtime constant-folds when it loads the model.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import FROM_HALF, GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_inputs, get_op_type, has_trait
from ortnorm.optimizer.matchers.norms import is_anchor
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.matchers.scale_shift import SCALE_SHIFT_OPS
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.optimizer.replacement import NameGenerator

_FLOAT16 = ir.DataType.FLOAT16
_FLOAT32 = ir.DataType.FLOAT
_CAST_OPS = ("Cast", "CastLike")
_NON_ARITHMETIC_OPS = get_op_types(Trait.VIEW) | {*_CAST_OPS, "Shape", "Size", "Transpose"}


def _reaches_cast(value: ir.Value) -> bool:
    """Return whether a Cast consumes `value`, directly or through views and Transposes."""
    pending = [value]
    while pending:
        for node in pending.pop().consumers():
            if get_op_type(node) in _CAST_OPS:
                return True
            if has_trait(node, Trait.VIEW) or get_op_type(node) == "Transpose":
                pending.extend(node.outputs)
    return False


class _Promoter:
    """Changes the dtypes of a model in place. `analysis` keeps describing the model as it was before."""

    def __init__(self, model: ir.Model, excluded_op_types: Collection[str]) -> None:
        self.analysis = analyze_model(model)
        self._excluded_op_types = excluded_op_types
        self._names = NameGenerator.from_model(model)
        self._sensitivity = RoundingSensitivity(self.analysis)
        self._promoted_values: set[ir.Value] = set()
        """The values that were float16 and are now float32."""
        self._cast_outputs: dict[ir.Value, ir.Value] = {}

    def was_float16(self, value: ir.Value) -> bool:
        return self.analysis[value].dtype == _FLOAT16

    def should_promote(self, node: ir.Node) -> bool:
        analysis = self.analysis
        op_type = get_op_type(node)
        values = [*get_inputs(node), *node.outputs]
        has_unknown_dtype = any(analysis[value].dtype is None for value in values if value.name)
        if op_type in self._excluded_op_types or has_unknown_dtype or not any(map(self.was_float16, values)):
            return False
        if op_type in _CAST_OPS:
            return self._is_precision_cast(node)
        # An embedding table stays float16, at half the size.
        is_table_lookup = op_type == "Gather" and analysis[get_input(node, 0)].is_constant
        if is_table_lookup or analysis[node.outputs[0]].is_constant:
            return False
        return has_trait(node, Trait.PROMOTABLE) or self._is_sign_test(node)

    def _is_sign_test(self, node: ir.Node) -> bool:
        """Return whether `node` compares a value with 0. An Equal counts only if its result is shape-derived."""
        if not has_trait(node, Trait.COMPARISON):
            return False
        if get_op_type(node) == "Equal" and not self.analysis[node.outputs[0]].is_shape_derived:
            return False
        return any(self.analysis.get_scalar(value) == 0 for value in get_inputs(node))

    def _is_precision_cast(self, cast: ir.Node) -> bool:
        """Return whether `cast` only selects a float precision, so that the model does not rely on its rounding."""
        input_info = self.analysis[get_input(cast, 0)]
        output = cast.outputs[0]
        if input_info.is_constant:
            return False
        if input_info.dtype == _FLOAT16:
            return self.analysis[output].dtype in (_FLOAT16, _FLOAT32)
        discontinuity = self._sensitivity.find_discontinuity(output)
        # The square root of a norm is smooth enough not to count.
        if discontinuity is not None and not is_anchor(self.analysis, discontinuity):
            return False
        # The only purpose of a Cast to float16 and back is to round.
        if _reaches_cast(output) or output.is_graph_output():
            return False
        return input_info.dtype == _FLOAT32 or input_info.is_shape_derived

    def _insert_cast(self, value: ir.Value) -> ir.Value:
        """Return `value` cast to float16 if it is promoted, else to float32. All callers share one Cast."""
        if value not in self._cast_outputs:
            name = self._names.generate_name(f"{value.name}_cast")
            self._cast_outputs[value] = ir.Value(name=name)
            dtype = _FLOAT16 if value in self._promoted_values else _FLOAT32
            cast = ir.node("Cast", [value], {"to": dtype}, outputs=[self._cast_outputs[value]], name=name)
            graph = value.graph
            assert isinstance(graph, ir.Graph)
            if producer := value.producer():
                graph.insert_after(producer, cast)
            else:
                graph.insert_before(graph[0], cast)
        return self._cast_outputs[value]

    def promote_small_constant(self, value: ir.Value) -> None:
        """Store `value` as float32 if it is a constant scalar or vector, which later passes read and permute."""
        tensor = self.analysis[value].tensor
        if tensor is None or value.is_graph_input():
            return
        is_scalar_or_vector = tensor.size == max(tensor.shape.numpy(), default=1)
        if not is_scalar_or_vector:
            return
        promoted_tensor = ir.Tensor(read_weight(tensor).astype(np.float32), name=value.name)
        if constant_node := value.producer():
            constant_node.attributes["value"] = ir.AttrTensor("value", promoted_tensor)
        else:
            value.const_value = promoted_tensor
        value.meta[FROM_HALF] = True
        self._promote_value(value)

    def _promote_value(self, value: ir.Value) -> None:
        """Declare `value` as float32. If it is a graph output, a Cast to float16 takes over that role and its name."""
        self._promoted_values.add(value)
        if value.is_graph_output():
            new_output = self._insert_cast(value)
            new_output.name, value.name = value.name, new_output.name
            new_output.type = value.type
            new_output.shape = value.shape
            new_output.doc_string = value.doc_string
            assert value.graph is not None
            for index, output in enumerate(list(value.graph.outputs)):
                if output is value:
                    value.graph.outputs[index] = new_output
        value.type = ir.TensorType(_FLOAT32)

    def rewire_node(self, node: ir.Node, is_promoted: bool) -> None:
        """Cast the inputs of `node` to the dtype that it now computes in, and promote its outputs if `is_promoted`."""
        if is_promoted and get_op_type(node) in _CAST_OPS:
            node.resize_inputs(1)
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT32)
        for index, value in enumerate(node.inputs):
            if value is not None and self.was_float16(value) and (value in self._promoted_values) != is_promoted:
                node.replace_input_with(index, self._insert_cast(value))
        if is_promoted:
            for output in filter(self.was_float16, node.outputs):
                self._promote_value(output)


def _uses_float16(model: ir.Model) -> bool:
    """Return whether an input, initializer or Cast is float16. This check spares other models the analysis."""
    values = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
    if any(value.dtype == _FLOAT16 for value in values):
        return True
    casts = (node for node in model.graph.all_nodes() if get_op_type(node) == "Cast")
    return any(get_attribute(cast, "to") == _FLOAT16 for cast in casts)


def _is_fusion_candidate(analysis: GraphAnalysis, node: ir.Node, fuses_norms: bool, fuses_convs: bool) -> bool:
    if fuses_norms and (is_anchor(analysis, node) or get_op_type(node) in SCALE_SHIFT_OPS):
        return True
    return fuses_convs and has_trait(node, Trait.CONVOLUTION)


def _remove_redundant_cast(analysis: GraphAnalysis, cast: ir.Node) -> None:
    """Remove a promoted `cast` if it now converts float32 to float32."""
    x = get_input(cast, 0)
    y = cast.outputs[0]
    # The outputs of inserted Casts are not in `analysis`, so their dtype is None.
    if analysis[x].dtype in (_FLOAT16, _FLOAT32, None) and not y.is_graph_output() and cast.graph is not None:
        y.replace_all_uses_with(x)
        cast.graph.remove(cast, safe=True)


def promote_float16(model: ir.Model, fuses_norms: bool, fuses_convs: bool, excluded_op_types: Collection[str]) -> int:
    """Promote `model` in place, except for nodes of `excluded_op_types`, and return the number of promoted nodes.

    The model stays unchanged unless it has a norm or a scale and `fuses_norms` is set, or a Conv and `fuses_convs` is.
    """
    if not _uses_float16(model):
        return 0
    promoter = _Promoter(model, excluded_op_types)
    analysis = promoter.analysis
    nodes = list(model.graph.all_nodes())
    promoted_nodes = dict.fromkeys(filter(promoter.should_promote, nodes))
    if not any(_is_fusion_candidate(analysis, node, fuses_norms, fuses_convs) for node in nodes):
        return 0
    if all(get_op_type(node) in _NON_ARITHMETIC_OPS for node in promoted_nodes):
        return 0

    promoted_casts = [node for node in promoted_nodes if get_op_type(node) in _CAST_OPS]
    inputs = dict.fromkeys(value for node in promoted_nodes for value in get_inputs(node))
    for value in filter(promoter.was_float16, inputs):
        if all(node in promoted_nodes for node in value.consumers()) and not value.is_graph_output():
            promoter.promote_small_constant(value)
    for node in nodes:
        promoter.rewire_node(node, is_promoted=node in promoted_nodes)
    for cast in promoted_casts:
        _remove_redundant_cast(analysis, cast)
    return len(promoted_nodes)
