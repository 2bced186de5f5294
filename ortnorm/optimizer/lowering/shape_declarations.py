"""Declares the shapes of a rewritten model's intermediate values.

ONNX Runtime cannot infer shapes through custom ops, and its own fusions need them. However, it also reuses one buffer
for values whose declared shapes are equal, and the run fails if their actual shapes differ. So only shapes that the
analysis has proved are declared, and each dim name denotes exactly one symbolic dim.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_op_type, is_custom_op, iter_subgraphs


def _get_dim_names(value: ir.Value, rank: int) -> list[str | None]:
    """Return the declared name of each axis of `value`. No axis has one if the declared rank is not `rank`."""
    if value.shape is None or len(value.shape) != rank:
        return [None] * rank
    return [dim.value if isinstance(dim, ir.SymbolicDim) else None for dim in value.shape]


class _DimNameTable:
    """Assigns a unique name to each symbolic dim."""

    def __init__(self, analysis: GraphAnalysis, boundary_values: Iterable[ir.Value]) -> None:
        """Reserve the names that `boundary_values` declare, and reuse those that denote a single dim."""
        dims_by_name: dict[str, set[Dim]] = defaultdict(set)
        for value in boundary_values:
            shape = analysis.get_shape(value) or ()
            for name, dim in zip(_get_dim_names(value, len(shape)), shape, strict=True):
                if name:
                    dims_by_name[name].add(dim)
        self.has_ambiguous_name = any(len(dims) > 1 for dims in dims_by_name.values())
        self._used_names = set(dims_by_name)
        self._names_by_dim = {dim: name for name, dims in dims_by_name.items() if len(dims) == 1 for dim in dims}

    def declare_dim(self, dim: Dim, preferred_name: str) -> int | str:
        """Return the value of `dim` if it is static, else its name. A new name is derived from `preferred_name`."""
        if is_static(dim):
            return int(dim)
        if dim not in self._names_by_dim:
            name = preferred_name
            while name in self._used_names:
                name += "_"
            self._used_names.add(name)
            self._names_by_dim[dim] = name
        return self._names_by_dim[dim]


def _is_underdeclared(analysis: GraphAnalysis, value: ir.Value) -> bool:
    """Return whether `value` has no declared shape, or one that omits a dim that the analysis proves to be static."""
    if value.shape is None:
        return True
    dim_pairs = zip(value.shape, analysis.get_shape(value) or (), strict=False)
    return any(is_static(inferred_dim) and not is_static(declared_dim) for declared_dim, inferred_dim in dim_pairs)


def _find_underdeclared_loop_graphs(analysis: GraphAnalysis) -> set[ir.Graph]:
    """Return the Loop bodies that have an underdeclared scan output, and all their subgraphs.

    After zero iterations, ONNX Runtime sets each unknown dim of a scan output to 0. Declaring more shapes in such a
    body would therefore change the result.
    """
    graphs: set[ir.Graph] = set()
    for node in analysis.model.graph.all_nodes():
        if get_op_type(node) != "Loop":
            continue
        for body in iter_subgraphs(node):
            scan_outputs = body.outputs[len(body.inputs) - 1 :]
            if any(_is_underdeclared(analysis, output) for output in scan_outputs):
                graphs.update([body, *body.subgraphs()])
    return graphs


def declare_shapes(analysis: GraphAnalysis, frozen_nodes: Collection[ir.Node]) -> None:
    """The outputs of `frozen_nodes` keep their declarations, so that ONNX Runtime fuses them as in the original."""
    graphs = list(analysis.model.graphs())
    nodes = [node for graph in graphs for node in graph]
    node_outputs = (value for node in nodes if node not in frozen_nodes for value in node.outputs)
    intermediate_values = [value for value in node_outputs if not value.is_graph_output()]
    # Graph inputs and outputs keep their declarations, and ONNX Runtime propagates their dim names to their consumers.
    boundary_values = [value for graph in graphs for value in (*graph.inputs, *graph.outputs) if value.uses()]
    boundary_values += [value for node in nodes if node in frozen_nodes for value in node.outputs]
    name_table = _DimNameTable(analysis, boundary_values)
    underdeclared_graphs = _find_underdeclared_loop_graphs(analysis)

    for value in intermediate_values:
        shape = analysis.get_shape(value)
        dtype = analysis[value].dtype
        if shape is None or dtype is None or value.graph in underdeclared_graphs:
            value.shape = None
            continue
        needs_declaration = value.shape is not None or is_custom_op(value.producer()) or name_table.has_ambiguous_name
        if value.name and needs_declaration:
            dim_names = _get_dim_names(value, len(shape))
            dims = [
                name_table.declare_dim(dim, dim_names[axis] or f"{value.name}_{axis}") for axis, dim in enumerate(shape)
            ]
            value.dtype = dtype
            value.shape = ir.Shape(dims)
