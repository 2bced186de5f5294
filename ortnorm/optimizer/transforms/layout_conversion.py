"""Converts a node so that it runs on tensors with permuted axes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.layout_regions import get_layout_inputs
from ortnorm.optimizer.analysis.nodes import Operand, get_attribute, get_input, get_inputs, get_op_type, has_trait
from ortnorm.optimizer.analysis.op_arguments import get_constant_pads, get_sliced_axes
from ortnorm.optimizer.analysis.permutations import Permutation, get_format_permutation
from ortnorm.optimizer.analysis.resampling import to_custom_op
from ortnorm.optimizer.op_traits import Trait
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.schemas.schema import DataFormat, Op


def convert_data_format(replacement: ReplacementSubgraph, op: Op[Operand], data_format: DataFormat) -> Op[Operand]:
    """Return `op` in `data_format`, with its layout-sensitive inputs transposed to match."""

    def convert_input(name: str, operand: Operand) -> Operand:
        if name not in op.LAYOUT_SENSITIVE_INPUTS or not isinstance(operand, ir.Value):
            return operand
        rank = len(replacement.analysis.get_shape(operand))
        return replacement.add_transpose(operand, get_format_permutation(op.data_format, data_format, rank))

    return replace(op.map_inputs(convert_input), data_format=data_format)


def _permute_inputs(replacement: ReplacementSubgraph, node: ir.Node, permutation: Permutation) -> list[Operand]:
    """Return the inputs of a standard `node`, with its data inputs and their constant operands transposed."""
    layout_inputs = get_layout_inputs(replacement.analysis, node)

    def permute_input(value: ir.Value) -> Operand:
        if value in layout_inputs:
            return replacement.add_transpose(value, permutation)
        tensor = replacement.analysis[value].tensor
        if tensor is not None and (
            get_op_type(node) == "Concat" or (has_trait(node, Trait.BINARY) and tensor.size > 1)
        ):
            return np.array(read_weight(tensor), ndmin=len(permutation)).transpose(permutation)
        return value

    return [None if value is None else permute_input(value) for value in node.inputs]


def _convert_standard_node(
    replacement: ReplacementSubgraph, node: ir.Node, permutation: Permutation
) -> Sequence[ir.Value]:
    analysis = replacement.analysis
    rank = len(permutation)
    inputs = _permute_inputs(replacement, node, permutation)
    has_attribute_arguments = len(inputs) == 1  # Slice and Pad take their arguments as attributes in early opsets.
    new_attributes: dict[str, int | list[int]] = {}
    if get_op_type(node) in ("Concat", "Split"):
        new_attributes["axis"] = permutation.index(get_attribute(node, "axis", 0) % rank)
    elif sliced_axes := get_sliced_axes(analysis, node):
        axes = [permutation.index(axis % rank) for axis in sliced_axes]
        if has_attribute_arguments:
            new_attributes["axes"] = axes
        else:
            axes_dtype = np.asarray(analysis.get_array(get_input(node, 3))).dtype
            inputs[3] = np.array(axes, axes_dtype)
    elif get_op_type(node) == "Pad":
        pad_indices = np.array([*permutation, *np.add(permutation, rank)])  # `pads` lists all begins, then all ends.
        pads = get_constant_pads(analysis, node)
        if has_attribute_arguments:
            new_attributes["pads"] = np.take(pads or [], pad_indices).tolist()
        else:
            inputs[1] = np.take(pads, pad_indices) if pads else replacement.add_op("Gather", inputs[1], pad_indices)
            del inputs[3:]  # The new `pads` cover all axes, so `axes` is dropped.
    attributes = {**node.attributes, **new_attributes}
    return replacement.add_node(node.op_type, inputs, attributes, len(node.outputs), node.domain)


def convert_node_layout(
    replacement: ReplacementSubgraph, node: ir.Node, permutation: Permutation
) -> Sequence[ir.Value]:
    """Add the equivalent of `node` for tensors that are transposed by `permutation`, and return its outputs."""
    if op := replacement.analysis.get_custom_op(node):
        other_format = DataFormat.NHWC if op.data_format == DataFormat.NCHW else DataFormat.NCHW
        return replacement.add_custom_op(convert_data_format(replacement, op, other_format))
    if op := to_custom_op(replacement.analysis, node):
        return replacement.add_custom_op(convert_data_format(replacement, op, DataFormat.NHWC))[:1]
    return _convert_standard_node(replacement, node, permutation)


def is_trivial_conversion(analysis: GraphAnalysis, node: ir.Node) -> bool:
    """Return whether converting the layout of `node` needs no differential check."""
    if op := analysis.get_custom_op(node):
        return len(op.FORMATS) == 1  # Such an op was checked in its only format when it was created.
    if not has_trait(node, Trait.UNARY | Trait.BINARY) and get_op_type(node) != "Cast":
        return False
    tensors = (analysis[value].tensor for value in get_inputs(node))
    return all(tensor is None or tensor.size == 1 for tensor in tensors)
