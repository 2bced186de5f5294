"""Runs a model in float64, as the reference for two float32 results that disagree.

ONNX Runtime accumulates large reductions in float32, which alone can change an output by more than any tolerance. Here
the model runs one node at a time. Reductions that ONNX Runtime has no float64 kernel for use ortnorm's NumPy reference
implementations. Other nodes without a float64 kernel, such as Resize, run in float32 and add one rounding error each.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_attribute, get_inputs, get_op_type, iter_subgraphs
from ortnorm.optimizer.matchers.adjacent_ops import read_conv
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.small_models import create_plain_session, create_small_model

_Bindings = dict[ir.Value, Any]
"""The run-time data of each graph value: an array, or a list of arrays for a sequence."""


def _cast_floats(data: Any, dtype: type[np.floating]) -> Any:
    """Cast `data` to `dtype` if it is a floating-point array, and return any other `data` unchanged."""
    if isinstance(data, np.ndarray) and data.dtype.kind == "f":
        return data.astype(dtype, copy=False)
    return data


def _get_consumed_values(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` and the values that its subgraphs capture from its graph, without duplicates."""
    nested_nodes = (nested_node for subgraph in iter_subgraphs(node) for nested_node in subgraph.all_nodes())
    nested_inputs = (value for nested_node in nested_nodes for value in get_inputs(nested_node))
    captured_values = (value for value in nested_inputs if value.graph is node.graph)
    return list(dict.fromkeys([*get_inputs(node), *captured_values]))


def _run_with_numpy(analysis: GraphAnalysis, node: ir.Node, inputs: _Bindings) -> list[np.ndarray] | None:
    """Return the outputs of `node`, or None if it has no NumPy reference implementation."""
    if op := analysis.get_custom_op(node) or read_conv(analysis, node):
        bound_op = op.map_inputs(lambda _, operand: inputs[operand] if isinstance(operand, ir.Value) else operand)
        return bound_op.evaluate_reference()
    if get_op_type(node) in ("InstanceNormalization", "GroupNormalization"):
        x, gamma, beta = (inputs[value] for value in get_inputs(node))
        channel_count = x.shape[1]
        return InstanceNormAffine(
            x=x,
            # In opset 18, GroupNormalization has one gamma and one beta per group, not per channel.
            gamma=gamma.repeat(channel_count // gamma.size),
            beta=beta.repeat(channel_count // beta.size),
            groups=get_attribute(node, "num_groups", 0),
            epsilon=get_attribute(node, "epsilon", 1e-5),
        ).evaluate_reference()
    if get_op_type(node) == "GlobalAveragePool":
        [x] = inputs.values()
        return [x.mean(tuple(range(2, x.ndim)), keepdims=True)]
    return None


def _create_input_declaration(name: str, data: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    if isinstance(data, list):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(data[0].dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, element_type, None)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), data.shape)


def _run_with_runtime(model: ir.Model, node: ir.Node, inputs: _Bindings, dtype: type[np.floating]) -> list[Any]:
    """Run `node` alone in ONNX Runtime, with its floating-point `inputs` cast to `dtype`."""
    feeds = {value.name or "": _cast_floats(data, dtype) for value, data in inputs.items()}
    node_proto = ir.serde.serialize_node(node)
    if get_op_type(node) == "Cast":
        for attribute in node_proto.attribute:
            if attribute.name == "to" and ir.DataType(attribute.i).is_floating_point():
                attribute.i = onnx.TensorProto.DOUBLE
    declarations = [_create_input_declaration(name, data) for name, data in feeds.items()]
    proto = create_small_model([node_proto], declarations, node_proto.output, (), model.opset_imports, model.ir_version)
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    return list(create_plain_session(proto).run(None, feeds))


def _run_node(analysis: GraphAnalysis, node: ir.Node, inputs: _Bindings) -> list[Any]:
    if outputs := _run_with_numpy(analysis, node, inputs):
        return outputs
    with suppress(Exception):  # ONNX Runtime's exceptions have no more specific base class.
        return _run_with_runtime(analysis.model, node, inputs, np.float64)
    return _run_with_runtime(analysis.model, node, inputs, np.float32)


def run_in_float64(model: ir.Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs of `model` by name, or an empty dict if any node fails to run.

    As a side effect, the input shapes of `model` are set to those of `feeds`.
    """
    bindings: _Bindings = {value: feeds[value.name or ""] for value in model.graph.inputs if value.name in feeds}
    for value, data in bindings.items():
        if isinstance(data, np.ndarray):
            value.shape = ir.Shape(data.shape)
    analysis = analyze_model(model)
    last_consumers = {value: node for node in model.graph for value in _get_consumed_values(node)}

    def read_value(value: ir.Value) -> Any:
        constant = None if value in bindings else analysis[value].tensor or value.const_value
        return _cast_floats(bindings[value] if constant is None else read_weight(constant), np.float64)

    with suppress(Exception):
        for node in model.graph:
            if get_op_type(node) == "Constant":
                continue
            inputs = {value: read_value(value) for value in _get_consumed_values(node)}
            named_outputs = (value for value in node.outputs if value.name)
            bindings.update(zip(named_outputs, _run_node(analysis, node, inputs), strict=True))
            for value in inputs:
                if last_consumers[value] is node and not value.is_graph_output():
                    bindings.pop(value, None)
        return {value.name or "": read_value(value) for value in model.graph.outputs}
    return {}
