"""Populates a GraphAnalysis node by node, including the subgraphs of control-flow ops."""

import math

import onnx_ir as ir

from ortnorm.optimizer.analysis.constants import propagate_constants
from ortnorm.optimizer.analysis.dims import Dim, SymbolicDim, create_symbolic_dim, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, ValueInfo
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    has_trait,
    iter_subgraphs,
)
from ortnorm.optimizer.analysis.polynomial import create_atom, get_atoms
from ortnorm.optimizer.analysis.shapes import infer_output_types
from ortnorm.optimizer.op_traits import Trait

_MAX_LOOP_PASS_COUNT = 3


class _VaryingDim(SymbolicDim):
    """An atom for a dim that may differ between the iterations of a loop, or between the elements of a sequence."""


def analyze_model(model: ir.Model) -> GraphAnalysis:
    analysis = GraphAnalysis(model)
    _infer_graph(analysis, model.graph, [analysis.get_declared_info(value) for value in model.graph.inputs])
    return analysis


def infer_node(analysis: GraphAnalysis, node: ir.Node) -> None:
    """Infer the outputs of `node` and store them in `analysis`, which must already describe its inputs."""
    op_type = get_op_type(node)
    if op_type == "Constant":
        tensor = get_attribute(node, "value") or ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        analysis.set_constant(node.outputs[0], tensor)
        return
    for value, info in zip(node.outputs, _infer_outputs(analysis, node), strict=False):
        analysis[value] = info
    if op_type in ("Conv", "ConvInteger") and node.graph is analysis.model.graph:
        # A Conv fails if a spatial dim of its output would be 0, and a node of the main graph always runs.
        output_shape = analysis.get_shape(node.outputs[0]) or ()
        analysis.nonzero_dims.update(output_shape[2:])


def _infer_outputs(analysis: GraphAnalysis, node: ir.Node) -> list[ValueInfo]:
    op_type = get_op_type(node)
    analysis.subgraph_owners.update(dict.fromkeys(iter_subgraphs(node), node))
    if op_type == "If":
        branch_outputs = [_infer_graph(analysis, graph, []) for graph in iter_subgraphs(node)]
        return [_merge_infos(*alternatives) for alternatives in zip(*branch_outputs, strict=True)]
    if op_type == "Loop":
        return _infer_loop(analysis, node)
    if op_type == "Scan" and analysis.opset > 8:
        return _infer_scan(analysis, node)
    if has_trait(node, Trait.CONTAINER):
        return [_infer_container_op(analysis, node)]
    for graph in iter_subgraphs(node):
        _infer_graph(analysis, graph, [ValueInfo(analysis.get_declared_info(value).dtype) for value in graph.inputs])
    output_infos = [ValueInfo(dtype, shape) for dtype, shape in infer_output_types(analysis, node)]
    if op_type and not has_trait(node, Trait.NEVER_CONSTANT):
        input_infos = [analysis[value] for value in get_inputs(node)]
        is_constant = all(info.is_constant for info in input_infos)
        is_shape_derived = op_type in ("Shape", "Size") or all(info.is_shape_derived for info in input_infos)
        for info in output_infos:
            info.is_constant = is_constant
            info.is_shape_derived = is_shape_derived
        if len(output_infos) == 1 and (is_shape_derived or op_type == "Concat"):
            propagate_constants(analysis, node, output_infos[0])
    return output_infos


def _infer_graph(analysis: GraphAnalysis, graph: ir.Graph, input_infos: list[ValueInfo]) -> list[ValueInfo]:
    """Infer every value of `graph` from `input_infos`, and return the infos of its outputs."""
    for value, info in zip(graph.inputs, input_infos, strict=False):
        analysis[value] = info
    for value in graph.initializers.values():
        # From IR version 4, an initializer that is also an input is a default that callers may override.
        if value.const_value is not None and (analysis.model.ir_version < 4 or not value.is_graph_input()):
            analysis.set_constant(value, value.const_value)
    for node in graph:
        analysis.node_order.setdefault(node, (len(analysis.node_order), math.inf))
        infer_node(analysis, node)
    return [analysis[value] for value in graph.outputs]


def _copy_type(info: ValueInfo) -> ValueInfo:
    """Return a ValueInfo with only the dtype and shape of `info`."""
    return ValueInfo(info.dtype, info.shape)


def _remove_scan_axis(info: ValueInfo, scan_axis: int) -> ValueInfo:
    if not info.shape:
        return _copy_type(info)
    dims = list(info.shape)
    del dims[scan_axis % len(dims)]
    return ValueInfo(info.dtype, tuple(dims))


def _insert_scan_axis(info: ValueInfo, scan_axis: int) -> ValueInfo:
    if info.shape is None:
        return ValueInfo(info.dtype)
    dims = [dim if is_static(dim) else create_symbolic_dim(dim) for dim in info.shape]
    dims.insert(scan_axis % (len(dims) + 1), create_symbolic_dim())
    return ValueInfo(info.dtype, tuple(dims))


def _infer_scan(analysis: GraphAnalysis, node: ir.Node) -> list[ValueInfo]:
    """State variables keep their shapes. Each scan input loses an axis, and each scan output gains one."""
    input_infos = [analysis[value] for value in get_inputs(node)]
    scan_input_count = get_attribute(node, "num_scan_inputs")
    state_infos = [_copy_type(info) for info in input_infos[:-scan_input_count]]
    input_axes = get_attribute(node, "scan_input_axes", [0] * scan_input_count)
    slice_infos = list(map(_remove_scan_axis, input_infos[-scan_input_count:], input_axes))
    body_outputs = _infer_graph(analysis, get_attribute(node, "body"), state_infos + slice_infos)
    scan_outputs = body_outputs[len(state_infos) :]
    output_axes = get_attribute(node, "scan_output_axes", [0] * len(scan_outputs))
    return state_infos + list(map(_insert_scan_axis, scan_outputs, output_axes))


def _infer_loop(analysis: GraphAnalysis, node: ir.Node) -> list[ValueInfo]:
    """Assume that the loop-carried shapes are invariant, and widen the dims that the body changes to a fixed point."""
    body = get_attribute(node, "body")
    control_infos = [ValueInfo(ir.DataType.INT64), ValueInfo(ir.DataType.BOOL)]  # The iteration number and condition.
    initial_infos = [analysis[value] for value in node.inputs[2:] if value is not None]
    carried_infos = [_copy_type(info) for info in initial_infos]
    for pass_index in range(_MAX_LOOP_PASS_COUNT):
        if pass_index == _MAX_LOOP_PASS_COUNT - 1:  # Unknown shapes are always a fixed point.
            carried_infos = [ValueInfo(info.dtype) for info in carried_infos]
        body_outputs = _infer_graph(analysis, body, control_infos + carried_infos)[1:]  # Output 0 is the condition.
        widened_infos = [
            _merge_infos(carried, output, mark_varying=True)
            for carried, output in zip(carried_infos, body_outputs, strict=False)
        ]
        if widened_infos == carried_infos:
            break
        carried_infos = widened_infos
    # Outside the loop, each dim that varies between iterations is a new symbolic dim.
    final_infos = [_merge_infos(*alternatives) for alternatives in zip(initial_infos, carried_infos, strict=True)]
    scan_output_infos = [ValueInfo(info.dtype) for info in body_outputs[len(carried_infos) :]]
    return final_infos + scan_output_infos


def _infer_container_op(analysis: GraphAnalysis, node: ir.Node) -> ValueInfo:
    """Infer a sequence or optional op. The `element_info` of a sequence has what all its elements have in common."""
    input_infos = [analysis[value] for value in get_inputs(node)] or [ValueInfo()]
    first_info = input_infos[0]
    element_info = first_info.element_info or ValueInfo()
    match get_op_type(node):
        case "Optional":
            return ValueInfo(element_info=_copy_type(first_info))
        case "OptionalGetElement":
            return first_info.element_info or _copy_type(first_info)
        case "SequenceAt":
            shape = None if element_info.shape is None else tuple(map(_replace_varying_dim, element_info.shape))
            return ValueInfo(element_info.dtype, shape)
        case "SplitToSequence":
            return ValueInfo(element_info=_infer_split_element(analysis, node, first_info))
        case "SequenceConstruct":
            return _create_sequence_info(input_infos)
        case "SequenceInsert":
            return _create_sequence_info([element_info, input_infos[1]])
        case _:
            return _create_sequence_info([element_info])


def _create_sequence_info(element_infos: list[ValueInfo]) -> ValueInfo:
    merged_info = _copy_type(element_infos[0])
    for info in element_infos[1:]:
        merged_info = _merge_infos(merged_info, info, mark_varying=True)
    return ValueInfo(element_info=merged_info)


def _infer_split_element(analysis: GraphAnalysis, node: ir.Node, input_info: ValueInfo) -> ValueInfo:
    """Infer the elements of the sequence that the SplitToSequence `node` produces."""
    if not input_info.shape:
        return ValueInfo(input_info.dtype)
    dims = list(input_info.shape)
    axis = get_attribute(node, "axis", 0) % len(dims)
    split = get_input(node, 1)
    if split is None and not get_attribute(node, "keepdims", 1):
        del dims[axis]
    else:
        chunk_size = 1 if split is None else analysis.get_scalar(split)
        is_divisible = is_static(chunk_size, dims[axis]) and chunk_size > 0 and dims[axis] % chunk_size == 0
        dims[axis] = chunk_size if is_divisible else create_atom(_VaryingDim())
    return ValueInfo(input_info.dtype, tuple(dims))


def _replace_varying_dim(dim: Dim) -> Dim:
    """Return a new symbolic dim if `dim` depends on a _VaryingDim, and otherwise `dim`."""
    return create_symbolic_dim(dim) if any(isinstance(atom, _VaryingDim) for atom in get_atoms(dim)) else dim


def _is_varying_dim(dim: Dim) -> bool:
    return any(isinstance(atom, _VaryingDim) and dim == create_atom(atom) for atom in get_atoms(dim))


def _merge_infos(first: ValueInfo, second: ValueInfo, *, mark_varying: bool = False) -> ValueInfo:
    """Return the dtype and shape of a value that may be either `first` or `second`.

    A dim that differs becomes a new symbolic dim. With `mark_varying`, it becomes a _VaryingDim, and one that `first`
    already has is kept, so that repeated merging converges.
    """
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return ValueInfo(first.dtype)

    def merge_dims(first_dim: Dim, second_dim: Dim) -> Dim:
        if first_dim == second_dim:
            return first_dim
        if not mark_varying:
            return create_symbolic_dim()
        return first_dim if _is_varying_dim(first_dim) else create_atom(_VaryingDim())

    return ValueInfo(first.dtype, tuple(map(merge_dims, first.shape, second.shape)))
