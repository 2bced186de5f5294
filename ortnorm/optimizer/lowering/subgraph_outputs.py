"""Declares the subgraph output types that ONNX Runtime would have inferred for the original model.

ONNX Runtime cannot infer shapes through custom ops. A Scan fails without its body's output shapes, and a Loop with zero
iterations derives the shapes of its results from them. So they must be exactly as specific as in the original.
"""

from collections.abc import Iterator
from contextlib import suppress

import onnx
import onnx_ir as ir

from ortnorm import io
from ortnorm.io import traversal
from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_input, get_standard_opset, iter_subgraphs

OutputTypes = dict[ir.Graph, list[onnx.TypeProto.Tensor]]
"""The inferred type of each output, by subgraph."""


def _iter_graph_pairs(graph: ir.Graph, proto: onnx.GraphProto) -> Iterator[tuple[ir.Graph, onnx.GraphProto]]:
    """Yield `graph` and then all its nested subgraphs, each with its counterpart in `proto`."""
    yield graph, proto
    subgraphs = (subgraph for node in graph for subgraph in iter_subgraphs(node))
    subgraph_protos = (subgraph for node in proto.node for subgraph in traversal.iter_subgraph_protos(node))
    for subgraph, subgraph_proto in zip(subgraphs, subgraph_protos, strict=True):
        yield from _iter_graph_pairs(subgraph, subgraph_proto)


def _substitute_runtime_ops(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Edit `proto` so that ONNX shape inference passes through the ops that only ONNX Runtime has a schema for.

    An op that preserves the type and shape of its first input becomes an Identity. For any other op, the type of its
    first output is declared.
    """
    opset = get_standard_opset(model)
    runtime_nodes = (node for node in model.graph.all_nodes() if node.domain or not onnx.defs.has(node.op_type, opset))
    nodes_by_output_name = {node.outputs[0].name: node for node in runtime_nodes if node.outputs and get_input(node, 0)}
    if not nodes_by_output_name:
        return
    analysis = analyze_model(model)
    for _, graph_proto in _iter_graph_pairs(model.graph, proto.graph):
        declarations = {value.name: value for value in (*graph_proto.value_info, *graph_proto.output)}
        for node_proto in graph_proto.node:
            if not node_proto.output or node_proto.output[0] not in nodes_by_output_name:
                continue
            output_name = node_proto.output[0]
            node = nodes_by_output_name[output_name]
            input_info = analysis[get_input(node, 0)]
            output_info = analysis[node.outputs[0]]
            if output_info.shape is None or output_info.dtype is None or node.outputs[0].shape is not None:
                continue
            if input_info.dtype == output_info.dtype and input_info.shape == output_info.shape:
                node_proto.CopyFrom(onnx.helper.make_node("Identity", node_proto.input[:1], [output_name]))
            else:
                static_dims = [dim if is_static(dim) else None for dim in output_info.shape]
                declaration = declarations.get(output_name) or graph_proto.value_info.add()
                declaration.CopyFrom(onnx.helper.make_tensor_value_info(output_name, output_info.dtype, static_dims))


def infer_output_types(model: ir.Model) -> OutputTypes:
    """Infer the output types of every subgraph of `model`, which must not have been rewritten yet."""
    if next(iter(model.graph.subgraphs()), None) is None:
        return {}
    proto = onnx.load_from_string(io.serialize_skeleton(model))
    _substitute_runtime_ops(model, proto)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto)
    return {
        graph: [output.type.tensor_type for output in graph_proto.output]
        for graph, graph_proto in _iter_graph_pairs(model.graph, proto.graph)
        if graph is not model.graph
    }


def declare_output_types(output_types: OutputTypes) -> None:
    """Add the ranks and static dims in `output_types` to the subgraph outputs, keeping what those already declare."""
    for subgraph, inferred_types in output_types.items():
        for output, inferred_type in zip(subgraph.outputs, inferred_types, strict=True):
            if not inferred_type.elem_type or not inferred_type.HasField("shape"):
                continue
            inferred_dims = [dim.dim_value if dim.HasField("dim_value") else None for dim in inferred_type.shape.dim]
            declared_dims = inferred_dims if output.shape is None else output.shape
            if len(declared_dims) == len(inferred_dims):
                dim_pairs = zip(declared_dims, inferred_dims, strict=True)
                output.type = output.type or ir.TensorType(ir.DataType(inferred_type.elem_type))
                output.shape = ir.Shape([declared if static is None else static for declared, static in dim_pairs])
