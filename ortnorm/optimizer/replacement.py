"""Builds the nodes and constants of a rewrite, before they are inserted into the graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.inference import infer_node
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand, get_op_type, get_permutation
from ortnorm.optimizer.analysis.permutations import (
    Permutation,
    PermutedValue,
    compose_permutations,
    identity_permutation,
    invert_permutation,
)
from ortnorm.report import MatchFailure
from ortnorm.schemas.schema import Op

IS_GLOBAL = "ortnorm.is_global"
"""The `meta` key of a new constant that belongs in the main graph, because several subgraphs may read it."""

_AXES_INPUT_OPSETS = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_DEFAULT_AXES_INPUT_OPSET = 18


class NameGenerator:
    """Generates unique node and value names."""

    def __init__(self, used_names: Iterable[str | None] = ()) -> None:
        self._used_names = set(used_names)
        self._last_suffixes = Counter[str]()

    @classmethod
    def from_model(cls, model: ir.Model) -> Self:
        """Return a generator that avoids every node and value name in `model`."""
        names = [value.name for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
        for node in model.graph.all_nodes():
            names.append(node.name)
            names.extend(output.name for output in node.outputs)
        return cls(names)

    def generate_name(self, prefix: str) -> str:
        """Reserve and return `prefix`, with a numeric suffix if that name is already in use."""
        name = prefix
        while name in self._used_names:
            self._last_suffixes[prefix] += 1
            name = f"{prefix}_{self._last_suffixes[prefix]}"
        self._used_names.add(name)
        return name


class ReplacementSubgraph:
    """New nodes and constants. `GraphRewriter.commit_replacement` inserts them into the graph."""

    def __init__(self, analysis: GraphAnalysis, names: NameGenerator, name_prefix: str, anchor: ir.Node | None) -> None:
        """The nodes will be inserted no earlier than `anchor`. If it is None, they reuse no node of the graph."""
        self.analysis = analysis
        self.name_prefix = name_prefix
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self._names = names
        self._anchor = anchor

    def add_constant(self, data: ArrayLike | ir.LazyTensor, name_suffix: str = "constant") -> ir.Value:
        tensor = data if isinstance(data, ir.LazyTensor) else ir.Tensor(np.array(data, order="C", copy=None))
        value = ir.Value(name=self._generate_name(name_suffix), const_value=tensor)
        tensor.name = value.name
        value.dtype = tensor.dtype
        value.shape = tensor.shape
        self.analysis.set_constant(value, tensor)
        self.constants.append(value)
        return value

    def add_node(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int, domain: str
    ) -> Sequence[ir.Value]:
        """Add a node and return its outputs. Any input that is neither a value nor None becomes a constant."""
        if not domain and not onnx.defs.has(op_type, self.analysis.opset):
            raise MatchFailure(f"opset {self.analysis.opset} has no {op_type}")
        input_values = [
            operand if operand is None or isinstance(operand, ir.Value) else self.add_constant(operand)
            for operand in inputs
        ]
        name = self._generate_name(op_type)
        outputs = self._create_outputs(name, output_count)
        return self._append_node(ir.node(op_type, input_values, attributes, domain=domain, outputs=outputs, name=name))

    def add_op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a standard node with one output, and return that output."""
        return self.add_node(op_type, inputs, attributes, output_count=1, domain="")[0]

    def add_axes_op(self, op_type: str, value: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Add an op whose `axes` are an attribute or an input, depending on the opset. With no axes, return `value`."""
        if not axes:
            return value
        if self.analysis.opset >= _AXES_INPUT_OPSETS.get(op_type, _DEFAULT_AXES_INPUT_OPSET):
            return self.add_op(op_type, value, np.array(axes), **attributes)
        return self.add_op(op_type, value, axes=list(axes), **attributes)

    def clone_node(self, node: ir.Node, inputs: Sequence[Any], **attribute_overrides: Any) -> ir.Value:
        """Add a copy of `node` that consumes `inputs`, and return its first output."""
        attributes = {**node.attributes, **attribute_overrides}
        return self.add_node(node.op_type, inputs, attributes, len(node.outputs), node.domain)[0]

    def add_custom_op(self, op: Op[Operand]) -> Sequence[ir.Value]:
        name = self._generate_name(type(op).__name__)
        return self._append_node(FusedNode(op, self._create_outputs(name, len(op.OUTPUTS)), name))

    def add_transpose(self, value: ir.Value, permutation: Permutation) -> ir.Value:
        """Return `value` transposed by `permutation`. A node is added only if no equivalent value is available."""
        rank = len(permutation)
        identity = identity_permutation(rank)
        if self._anchor and permutation != identity:
            source = PermutedValue(value, identity).skip_producer_transposes(require_sole_consumer=False)
            value = source.value
            permutation = compose_permutations(invert_permutation(source.permutation), permutation)
        if permutation == identity:
            return value
        for consumer in value.consumers():
            if (
                get_op_type(consumer) == "Transpose"
                and self._is_available(consumer)
                and get_permutation(consumer, rank) == permutation
            ):
                return consumer.outputs[0]
        return self.add_op("Transpose", value, perm=permutation)

    def discard_nodes(self) -> None:
        """Detach the nodes that were not inserted into a graph, so that they no longer count as consumers."""
        for node in self.nodes:
            if node.graph is None:
                node.resize_inputs(0)

    def _generate_name(self, suffix: str) -> str:
        return self._names.generate_name(f"{self.name_prefix}_{suffix}")

    def _create_outputs(self, node_name: str, output_count: int) -> list[ir.Value]:
        return [ir.Value(name=self._names.generate_name(f"{node_name}_output")) for _ in range(output_count)]

    def _append_node(self, node: ir.Node) -> Sequence[ir.Value]:
        infer_node(self.analysis, node)
        self.nodes.append(node)
        return node.outputs

    def _is_available(self, node: ir.Node) -> bool:
        """Return whether new nodes may consume the outputs of `node`: it is new too, or it precedes the anchor."""
        if node in self.nodes:
            return True
        if self._anchor is None or node.graph is not self._anchor.graph:
            return False
        return self.analysis.node_order[node] < self.analysis.node_order[self._anchor]


class ValueCache:
    """Lets later replacements reuse the values that earlier ones have added to the graph."""

    def __init__(self) -> None:
        self._values: dict[Hashable, ir.Value] = {}

    def get_value(
        self, replacement: ReplacementSubgraph, key: Hashable, create_value: Callable[[], ir.Value]
    ) -> ir.Value:
        value = self._values.get(key)
        if value is None or not (
            value.graph is not None or value.producer() in replacement.nodes or value in replacement.constants
        ):
            value = self._values[key] = create_value()
        return value
