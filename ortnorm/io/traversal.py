"""Iterates over all the graphs, nodes and tensors of a model, including those in subgraphs and local functions."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import NamedTuple

import onnx
import onnx_ir as ir

Body = onnx.GraphProto | onnx.FunctionProto


class TensorUse(NamedTuple):
    """One occurrence of a tensor in a model, as an initializer or in an attribute."""

    tensor: ir.TensorProtocol
    set_tensor: Callable[[ir.TensorProtocol], None]
    """Replaces this occurrence in the model. The `tensor` field keeps its value."""
    is_weight: bool
    """Whether it is an initializer or a Constant's value. ONNX Runtime reads external data for no other attribute."""


def iter_subgraph_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def iter_nested_bodies(root: Body) -> Iterator[tuple[Body, int]]:
    """Yield `root` and all the subgraphs nested in it, each with its nesting depth."""
    stack = [(root, 0)]
    while stack:
        body, depth = stack.pop()
        yield body, depth
        stack += [(subgraph, depth + 1) for node in body.node for subgraph in iter_subgraph_protos(node)]


def iter_model_bodies(proto: onnx.ModelProto) -> Iterator[Body]:
    return (body for root in (proto.graph, *proto.functions) for body, _ in iter_nested_bodies(root))


def iter_opset_imports(proto: onnx.ModelProto) -> Iterator[onnx.OperatorSetIdProto]:
    for owner in (proto, *proto.functions):
        yield from owner.opset_import


def list_root_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph of `model`, and the graph of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def list_all_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for root in list_root_graphs(model) for node in root.all_nodes()]


def iter_tensor_uses(model: ir.Model) -> Iterator[TensorUse]:
    for function in model.functions.values():
        yield from _iter_attribute_tensor_uses(function.attributes, is_weight=False)
    for root in list_root_graphs(model):
        yield from iter_graph_tensor_uses(root)


def iter_graph_tensor_uses(root: ir.Graph) -> Iterator[TensorUse]:
    for graph in (root, *root.subgraphs()):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield TensorUse(value.const_value, partial(setattr, value, "const_value"), is_weight=True)
        for node in graph:
            yield from _iter_attribute_tensor_uses(node.attributes, is_weight=node.op_type == "Constant")


def _iter_attribute_tensor_uses(attributes: MutableMapping[str, ir.Attr], is_weight: bool) -> Iterator[TensorUse]:
    def set_tensor(name: str, index: int | None, tensor: ir.TensorProtocol) -> None:
        """Replace the value of the attribute `name`, or only the element at `index` if the value is a list."""
        attribute = attributes[name]
        value = tensor if index is None else [*attribute.value[:index], tensor, *attribute.value[index + 1 :]]
        attributes[name] = ir.Attr(name, attribute.type, value, doc_string=attribute.doc_string)

    for name, attribute in list(attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
            yield TensorUse(attribute.value, partial(set_tensor, name, None), is_weight)
        elif attribute.type == ir.AttributeType.TENSORS:
            for index, tensor in enumerate(attribute.value or ()):
                yield TensorUse(tensor, partial(set_tensor, name, index), is_weight)
