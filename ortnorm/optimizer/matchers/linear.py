"""Matches a MatMul or a Gemm that has constant weights, and the nodes that select some of its columns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type, get_sole_consumer, has_trait
from ortnorm.optimizer.analysis.weight_matrices import WeightMatrix, find_weight_matrix
from ortnorm.optimizer.matchers.axes import (
    Factor,
    Layout,
    create_layout,
    get_leaf_factors,
    propagate_layout,
    resolve_layout,
)
from ortnorm.optimizer.matchers.norms import LayoutValue
from ortnorm.optimizer.matchers.scale_shift import ScaleShift, read_axis_constant
from ortnorm.optimizer.matchers.views import iter_later_views
from ortnorm.optimizer.op_traits import Trait
from ortnorm.report import MatchFailure
from ortnorm.schemas.schema import MAX_RANK


class LinearMatch(NamedTuple):
    """output = x @ weights * scale + bias. Both vectors are float64, and have one value for each column."""

    x: ir.Value
    weights: WeightMatrix
    scale: np.ndarray
    bias: np.ndarray
    output: ir.Value

    def append_chain(self, chain: ScaleShift) -> "LinearMatch":
        bias = (self.bias - chain.center) * chain.scale + chain.shift
        return self._replace(scale=self.scale * chain.scale, bias=bias, output=chain.output)

    def select_columns(self, columns: slice, output: ir.Value) -> "LinearMatch":
        weights = replace(self.weights, columns=self.weights.columns[columns])
        return LinearMatch(self.x, weights, self.scale[columns], self.bias[columns], output)


class ColumnSelection(NamedTuple):
    """`output` holds `columns` of a product. Those have `source_layout` if they are computed on their own."""

    columns: slice
    source_layout: Layout
    output: LayoutValue


def find_linear(analysis: GraphAnalysis, node: ir.Node) -> LinearMatch | None:
    """Return None unless the weights of `node` are a constant matrix. Raise MatchFailure if no op can take it."""
    x = get_input(node, 0)
    weights = find_weight_matrix(analysis, get_input(node, 1), bool(get_attribute(node, "transB")))
    if weights is None or analysis[x].is_shape_derived:
        return None
    output = node.outputs[0]
    output_shape = analysis.get_shape(output)
    if output_shape is None or not 1 <= len(output_shape) <= MAX_RANK:
        raise MatchFailure(f"the rank of its input is not known to be at most {MAX_RANK}")
    if get_attribute(node, "transA"):
        raise MatchFailure("it transposes its input")
    ones = np.ones(len(weights.columns))
    bias = 0 * ones
    if (addend := get_input(node, 2)) is not None:
        constant = read_axis_constant(analysis, addend, output_shape)
        if constant is None or constant.axis == 0:
            raise MatchFailure("its bias is not one constant for each column")
        bias = constant.values * get_attribute(node, "beta", 1.0) * ones
    return LinearMatch(x, weights, get_attribute(node, "alpha", 1.0) * ones, bias, output)


def skip_flattening(analysis: GraphAnalysis, match: LinearMatch) -> LinearMatch:
    """Bypass a Reshape that flattens the rows for a Gemm, if another restores them after it."""
    flattening = match.x.producer()
    restoring = get_sole_consumer(match.output)
    if not flattening or not restoring or not has_trait(flattening, Trait.VIEW) or get_op_type(restoring) != "Reshape":
        return match
    x = get_input(flattening, 0)
    shape = analysis.get_shape(x) or ()
    restored_shape = *shape[:-1], len(match.weights.columns)
    if shape[-1:] != (match.weights.input_channels,) or len(shape) > MAX_RANK:
        return match
    return (
        match._replace(x=x, output=restoring.outputs[0])
        if analysis.get_shape(restoring.outputs[0]) == restored_shape
        else match
    )


def read_selected_ranges(analysis: GraphAnalysis, node: ir.Node, axis: int) -> list[range] | None:
    """Return the indices along `axis` that each output of `node` has, if it selects along that axis alone."""
    shape = analysis.get_shape(get_input(node, 0))
    indices = range(shape[axis])
    op_type = get_op_type(node)
    axes = analysis.get_argument(node, "axes", 3) if op_type == "Slice" else [get_attribute(node, "axis", 0)]
    if axes not in ([axis], [axis - len(shape)]):
        return None
    if op_type == "Split":
        sizes = [(analysis.get_shape(output) or shape)[axis] for output in node.outputs]
        ends = np.cumsum(sizes).tolist() if is_static(*sizes) and sum(sizes) == len(indices) else []
        return [indices[end - size : end] for size, end in zip(sizes, ends, strict=False)] or None
    if op_type == "Gather":
        index = analysis.get_array(get_input(node, 1))
        is_valid = index is not None and not index.ndim and -len(indices) <= index < len(indices)
        return [indices[int(index) :][:1]] if index is not None and is_valid else None
    if op_type == "Slice" and analysis.get_argument(node, "steps", 4, [1]) == [1]:
        bounds = [
            *(analysis.get_argument(node, "starts", 1) or [None]),
            *(analysis.get_argument(node, "ends", 2) or [None]),
        ]
        return [indices[slice(*bounds)]] if is_static(*bounds) else None
    return None


def _create_selection(
    analysis: GraphAnalysis, product: Layout, view: LayoutValue, indices: range, output: ir.Value
) -> ColumnSelection:
    outer_factor, *inner_factors = get_leaf_factors(product[-1])
    inner_size = product[-1][0].size // outer_factor.size
    selected_axis = (Factor(len(indices)),) if len(indices) > 1 else ()
    drops_axis = get_op_type(output.producer()) == "Gather"
    layout = tuple(
        selected_axis if axis == (outer_factor,) else axis
        for axis in resolve_layout(view.layout)
        if not (drops_axis and axis == (outer_factor,))
    )
    squeeze = get_sole_consumer(output)
    if squeeze and get_op_type(squeeze) == "Squeeze" and (shape := analysis.get_shape(squeeze.outputs[0])):
        output = squeeze.outputs[0]
        layout = propagate_layout(layout, squeeze, shape)
    columns = slice(indices.start * inner_size, indices.stop * inner_size)
    return ColumnSelection(columns, (*product[:-1], (*selected_axis, *inner_factors)), LayoutValue(output, layout))


def find_column_selections(analysis: GraphAnalysis, product: ir.Value) -> list[ColumnSelection]:
    """Return the parts that `product` is cut into, as a joint query, key and value projection is, or else []."""
    layout = create_layout(analysis.get_shape(product))
    *_, view = iter_later_views(analysis, LayoutValue(product, layout))
    outer_axis = get_leaf_factors(layout[-1])[:1]
    view_layout = resolve_layout(view.layout)
    if not outer_axis or outer_axis not in view_layout or view.value.is_graph_output():
        return []
    parts: list[tuple[range, ir.Value]] = []
    for node, input_index in view.value.uses():
        is_local = node.graph is product.graph and not input_index
        ranges = read_selected_ranges(analysis, node, view_layout.index(outer_axis)) if is_local else None
        if not ranges or not all(ranges):
            return []
        parts += zip(ranges, node.outputs, strict=True)
    if sum(len(indices) for indices, _ in parts) > outer_axis[0].size:
        return []
    return [_create_selection(analysis, layout, view, indices, output) for indices, output in parts]
