"""Validates the names and the size of a model's graphs, and converts its sparse tensors to dense ones."""

import math
from collections import ChainMap
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import onnx

from ortnorm.errors import OrtnormError
from ortnorm.io.serializing import MAX_INLINE_BYTES
from ortnorm.io.traversal import Body, iter_model_bodies, iter_nested_bodies, iter_subgraph_protos

MAX_NESTING_DEPTH = 24
MAX_CALL_DEPTH = 64
MAX_INLINED_NODES = 1_000_000
NESTING_ERROR_MESSAGE = f"nests subgraphs more than {MAX_NESTING_DEPTH} deep"

_OperatorId = tuple[str, str, str]
"""The domain, name and overload of an op or a local function."""


class _Call(NamedTuple):
    """A node, viewed as a call to an op or a local function."""

    callee: _OperatorId
    nesting_depth: int


class _InlinedSize(NamedTuple):
    """The size of a body after every call to a local function has been inlined."""

    node_count: int
    nesting_depth: int
    call_depth: int


def check_limits(proto: onnx.ModelProto) -> None:
    """Raise `OrtnormError` if `proto` is recursive, or too deep or too large to traverse and inline."""
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
    calls_by_function = {function_id: _list_calls(function) for function_id, function in functions.items()}
    call_graph = {
        function_id: [call.callee for call in calls if call.callee in functions]
        for function_id, calls in calls_by_function.items()
    }
    function_sizes: dict[_OperatorId, _InlinedSize] = {}
    try:
        for function_id in TopologicalSorter(call_graph).static_order():
            function_sizes[function_id] = _check_inlined_size(calls_by_function[function_id], function_sizes)
    except CycleError as error:
        cycle = error.args[1]
        _, function_name, _ = cycle[0]
        raise OrtnormError(f"the local function {function_name!r} is recursive") from error
    _check_inlined_size(_list_calls(proto.graph), function_sizes)


def _list_calls(root: Body) -> list[_Call]:
    """Return one call for each node in `root` and its subgraphs."""
    bodies = list(iter_nested_bodies(root))
    if max(depth for _, depth in bodies) > MAX_NESTING_DEPTH:
        raise OrtnormError(NESTING_ERROR_MESSAGE)
    return [_Call((node.domain, node.op_type, node.overload), depth) for body, depth in bodies for node in body.node]


def _check_inlined_size(calls: list[_Call], function_sizes: dict[_OperatorId, _InlinedSize]) -> _InlinedSize:
    """Return the size of the body that consists of `calls`, or raise `OrtnormError` if it exceeds a limit."""
    inlined_node_count = 0
    nesting_depth = max((call.nesting_depth for call in calls), default=0)
    call_depth = 0
    for call in calls:
        if callee_size := function_sizes.get(call.callee):
            inlined_node_count += callee_size.node_count
            nesting_depth = max(nesting_depth, call.nesting_depth + callee_size.nesting_depth)
            call_depth = max(call_depth, callee_size.call_depth + 1)
    if nesting_depth > MAX_NESTING_DEPTH:
        raise OrtnormError(NESTING_ERROR_MESSAGE)
    if call_depth > MAX_CALL_DEPTH:
        raise OrtnormError(f"its local functions call each other more than {MAX_CALL_DEPTH} deep")
    if inlined_node_count > MAX_INLINED_NODES:
        raise OrtnormError(f"its local functions expand to more than {MAX_INLINED_NODES:,} nodes")
    return _InlinedSize(len(calls) + inlined_node_count, nesting_depth, call_depth)


def check_names(body: Body, outer_scope: ChainMap[str, None] | None = None) -> None:
    """Check that each name that `body` uses is defined exactly once. onnx_ir would create the undefined values."""
    if isinstance(body, onnx.GraphProto):
        input_names = [value.name for value in (*body.input, *body.initializer)]
        output_names = [value.name for value in body.output]
    else:
        input_names = list(body.input)
        output_names = list(body.output)

    local_names = dict.fromkeys(input_names)
    for node in body.node:
        for name in filter(None, node.output):
            if name in local_names:
                raise OrtnormError(f"the tensor {name!r} is defined twice")
            local_names[name] = None
    if any(isinstance(name, bytes) for name in local_names):  # Protobuf returns an undecodable string as bytes.
        raise OrtnormError("is corrupt: a tensor's name is not UTF-8")

    scope = ChainMap(local_names) if outer_scope is None else outer_scope.new_child(local_names)
    for node in body.node:
        for name in node.input:
            if name and name not in scope:
                raise OrtnormError(f"a {node.op_type} node reads {name!r}, which nothing defines")
        for subgraph in iter_subgraph_protos(node):
            check_names(subgraph, scope)
    for name in output_names:
        if name not in local_names:
            raise OrtnormError(f"nothing in {body.name!r} computes its output {name!r}")


def find_sparse_outputs(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the outputs that ONNX Runtime returns as sparse tensors, whatever their declared type."""
    sparse_names = {tensor.values.name for tensor in graph.sparse_initializer}
    for node in graph.node:
        if node.op_type == "Constant" and any(attribute.HasField("sparse_tensor") for attribute in node.attribute):
            sparse_names.update(node.output)
    return [output.name for output in graph.output if output.name in sparse_names]


def densify_sparse_tensors(proto: onnx.ModelProto) -> None:
    """Convert the sparse initializers and Constants of `proto` to dense ones in place, as ONNX Runtime does on load."""
    remaining_bytes = MAX_INLINE_BYTES

    def densify_tensor(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal remaining_bytes
        name = sparse.values.name
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise OrtnormError(f"the sparse tensor {name!r} has external data; store it dense")
        try:
            values = onnx.numpy_helper.to_array(sparse.values)
            indices = onnx.numpy_helper.to_array(sparse.indices)
            remaining_bytes -= math.prod(sparse.dims) * values.itemsize
            if remaining_bytes < 0:
                raise OrtnormError("its sparse tensors come to over 2 GB; store them dense, as external data")
            dense = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
            coordinates = indices.T if indices.ndim == 2 else np.unravel_index(indices, dense.shape)
            dense.reshape(-1)[np.ravel_multi_index(tuple(coordinates), dense.shape)] = values
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise OrtnormError(f"the sparse tensor {name!r} is invalid: {error}") from error
        return onnx.numpy_helper.from_array(dense, name)

    for body in iter_model_bodies(proto):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(densify_tensor, body.sparse_initializer))
            body.ClearField("sparse_initializer")
        constant_nodes = [node for node in body.node if node.op_type == "Constant"]
        for node in constant_nodes:
            for attribute in node.attribute:
                if attribute.HasField("sparse_tensor"):
                    attribute.CopyFrom(onnx.helper.make_attribute("value", densify_tensor(attribute.sparse_tensor)))
