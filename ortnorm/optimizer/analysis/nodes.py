"""Accessors for nodes and values that hide the differences between opsets."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.known_ops import find_unknown_part
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.schemas.quantized_conv import QuantizedConv
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import DOMAIN, Op

Operand = ir.Value | np.ndarray | None
"""An input of a custom op: a graph value, a constant that is not in the graph yet, or None if it is omitted."""

_STANDARD_DOMAINS = ("", "ai.onnx")
_unknown_parts = WeakKeyDictionary[ir.Node, str]()


class FusedNode(ir.Node):
    """A custom op during optimization. The node holds the graph edges, and `op` holds the attributes and constants."""

    def __init__(self, op: Op[Operand], outputs: Sequence[ir.Value], name: str) -> None:
        value_inputs = {input_name: operand for input_name, operand in op.inputs.items() if type(operand) is ir.Value}
        super().__init__(DOMAIN, type(op).__name__, value_inputs.values(), outputs=outputs, name=name)
        self._op = op
        self._input_names = list(value_inputs)

    @property
    def op(self) -> Op[Operand]:
        """The op with the node's current inputs, which rewrites may have replaced."""
        current_inputs: dict[str, Any] = dict(zip(self._input_names, self.inputs, strict=False))
        return replace(self._op, **current_inputs)


def get_standard_opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def get_op_type(node: ir.Node | None) -> str:
    """Return the op type of a standard node. Return "" for any other, and if `mark_unknown_nodes` marked it."""
    if node is None or node.domain not in _STANDARD_DOMAINS or (_unknown_parts and node in _unknown_parts):
        return ""
    return node.op_type


def has_trait(node: ir.Node | None, traits: Trait) -> bool:
    """Return whether `node` is a standard node with any of `traits`."""
    return get_op_type(node) in get_op_types(traits)


def mark_unknown_nodes(model: ir.Model) -> None:
    """Mark each node that has an unknown attribute or schema version, so that no matcher recognizes its op type."""
    opset = get_standard_opset(model)
    for node in model.graph.all_nodes():
        if node.domain in _STANDARD_DOMAINS and (unknown_part := find_unknown_part(node, opset)):
            _unknown_parts[node] = unknown_part


def get_unknown_part(node: ir.Node) -> str | None:
    """Describe the attribute or schema version for which `mark_unknown_nodes` marked `node`, if it did."""
    return _unknown_parts.get(node)


def is_custom_op(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type in OPS


def get_quantized_conv(node: ir.Node | None) -> QuantizedConv[Operand] | None:
    """Return the op of `node` if it is a QuantizedConv that this run has created."""
    return op if type(node) is FusedNode and isinstance(op := node.op, QuantizedConv) else None


def is_conv(node: ir.Node | None) -> bool:
    """Return whether `node` is a convolution that `fuse_convs` extends with its prologue and its epilogue."""
    return has_trait(node, Trait.CONVOLUTION) or get_quantized_conv(node) is not None


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None else attribute.value


def get_input(node: ir.Node, index: int) -> Any:
    """Return input `index` of `node`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that are not omitted."""
    return [value for value in node.inputs if value is not None]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def get_sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the only consumer of `value`, or None if `value` is a graph output or the consumer is in a subgraph."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output() or consumers[0].graph is not value.graph:
        return None
    return consumers[0]


def get_permutation(node: ir.Node, rank: int) -> tuple[int, ...]:
    """Return the `perm` of the Transpose `node`, which by default reverses the axes."""
    return tuple(get_attribute(node, "perm", range(rank - 1, -1, -1)))


class Equation(NamedTuple):
    """The index letters of an Einsum."""

    inputs: list[str]
    output: str


def parse_equation(node: ir.Node) -> Equation | None:
    """Return None if the equation of the Einsum `node` has an ellipsis or an implicit output."""
    match = re.fullmatch("([a-zA-Z,]+)->([a-zA-Z]+)", get_attribute(node, "equation", "").replace(" ", ""))
    return match and Equation(match[1].split(","), match[2])


def iter_subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value


def uses_batch_statistics(node: ir.Node) -> bool:
    """Return whether the BatchNormalization `node` is in training mode. Before opset 14, extra outputs imply it."""
    has_extra_outputs = any(value.name for value in node.outputs[1:])
    return bool(get_attribute(node, "training_mode", default=has_extra_outputs))
