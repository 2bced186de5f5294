"""A backward dataflow analysis that finds the rows of each tensor that can reach an output of the graph.

The result is a union of *conditions*, which are evaluated at run time from tensors that exist before the first layer.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    Operand,
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    has_trait,
    iter_subgraphs,
)
from ortnorm.optimizer.analysis.polynomial import get_atoms
from ortnorm.optimizer.analysis.token_rows import Rows, create_rows, find_input_rows, get_token_axes
from ortnorm.optimizer.op_traits import Trait
from ortnorm.schemas.fused_attention import FusedAttention
from ortnorm.schemas.linear import Linear

_TOKEN_AXES = (0, 1)
_POOLED_RANK = 3


@dataclass(frozen=True)
class AtPosition:
    """The token `index` of each sample, which counts from the end if it is negative."""

    index: int


@dataclass(frozen=True)
class NonzeroFactor:
    """The rows where `factor`, of shape [batch, sequence, 1], is not zero or, if `is_inverted`, is zero."""

    factor: ir.Value
    is_inverted: bool


@dataclass(frozen=True)
class VisibleKey:
    """The keys to which an attention with these inputs and attributes may give any weight."""

    bias: ir.Value | None
    mask: ir.Value
    mask_replaces: bool
    mask_margin: float


type Condition = AtPosition | NonzeroFactor | VisibleKey


class LiveRows(NamedTuple):
    """The `rows` that meet any of `conditions`. Where this is None instead, all are live."""

    rows: Rows
    conditions: frozenset[Condition]


def find_early_values(analysis: GraphAnalysis, graph: ir.Graph) -> dict[ir.Value, None]:
    """Return the values that depend on no Linear or attention, as an ordered set."""
    values = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    for node in graph:
        is_layer = isinstance(analysis.get_custom_op(node), Linear | FusedAttention) or any(iter_subgraphs(node))
        if not is_layer and all(value in values for value in get_inputs(node)):
            values.update(dict.fromkeys(node.outputs))
    return values


def describe_visible_keys(analysis: GraphAnalysis, op: FusedAttention[Operand]) -> VisibleKey | None:
    """Return None unless the bias or the mask depends on the model's inputs, as padding does."""
    bias = op.bias if isinstance(op.bias, ir.Value) else None
    if not isinstance(op.mask, ir.Value) or all(
        analysis[addend].is_shape_derived for addend in (op.mask, bias or op.mask)
    ):
        return None
    return VisibleKey(bias, op.mask, op.mask_replaces, op.mask_margin)


def _merge_live_rows(first: LiveRows | None, second: LiveRows | None) -> LiveRows | None:
    if first is None or second is None or first.rows.axes != second.rows.axes:
        return None
    batch_dims = first.rows.batch_dims | second.rows.batch_dims
    rows = Rows(first.rows.axes, batch_dims, first.rows.length_dims | second.rows.length_dims)
    return LiveRows(rows, first.conditions | second.conditions)


def _may_be_equal(dims: Set[Dim]) -> bool:
    """Different constants are unequal, and different expressions in one symbol nearly always are."""
    atoms = [atom for dim in dims for atom in get_atoms(dim)]
    return sum(map(is_static, dims)) <= 1 and len(atoms) == len(set(atoms))


class LiveRowAnalysis:
    def __init__(
        self, analysis: GraphAnalysis, early_values: Set[ir.Value], is_early_dim: Callable[[Dim], bool]
    ) -> None:
        self._analysis = analysis
        self._early_values = early_values
        self._is_early_dim = is_early_dim
        self.results: dict[ir.Value, LiveRows | None] = {}

    def _find_factor(self, node: ir.Node, input_index: int) -> NonzeroFactor | None:
        """Match a product with a mask, or a selection by one, as a masked mean has."""
        op_type = get_op_type(node)
        if op_type == "Mul":
            factor = NonzeroFactor(get_input(node, 1 - input_index), is_inverted=False)
        elif op_type == "Where" and input_index:
            factor = NonzeroFactor(get_input(node, 0), is_inverted=input_index == 2)
        else:
            return None
        shape: Shape = self._analysis.get_shape(factor.factor) or ()
        is_mask = len(shape) == _POOLED_RANK and shape[1] != 1 and shape[2] == 1
        is_early = factor.factor in self._early_values and not self._analysis[factor.factor].is_shape_derived
        return factor if is_mask and is_early else None

    def _find_position(self, node: ir.Node) -> AtPosition | None:
        analysis = self._analysis
        if get_op_type(node) == "Gather" and get_attribute(node, "axis", 0) in (1, 1 - _POOLED_RANK):
            index = analysis.get_scalar(get_input(node, 1))
            return AtPosition(index) if is_static(index) else None
        if get_op_type(node) == "Slice" and analysis.get_argument(node, "axes", 3) in ([1], [1 - _POOLED_RANK]):
            arguments = ("starts", 1, None), ("ends", 2, None), ("steps", 4, [1])
            starts, ends, steps = (analysis.get_argument(node, *argument) for argument in arguments)
            if steps == [1] and (starts == [-1] or (starts, ends) == ([0], [1])):
                return AtPosition(starts[0])
        return None

    def _find_selected_rows(self, node: ir.Node, input_index: int) -> LiveRows | None:
        """Return the rows that `node` reads if it selects some."""
        shape = self._analysis.get_shape(get_input(node, input_index)) or ()
        if len(shape) != _POOLED_RANK:
            return None
        rows = create_rows(shape, _TOKEN_AXES)
        if not input_index and (position := self._find_position(node)):
            return LiveRows(rows, frozenset([position]))
        if len(self._analysis.get_shape(node.outputs[0]) or ()) == _POOLED_RANK and (
            factor := self._find_factor(node, input_index)
        ):
            return LiveRows(rows.add_dims(*self._analysis.get_shape(factor.factor)[:2]), frozenset([factor]))
        return None

    def _find_visible_rows(
        self, op: FusedAttention[Operand], source: ir.Value, layout_axes: tuple[int, int], output: LiveRows | None
    ) -> LiveRows | None:
        """Return the rows of the keys or the values that an attention reads."""
        visible = describe_visible_keys(self._analysis, op)
        if visible is None or op.causal:
            return None
        rows = create_rows(self._analysis.get_shape(source), layout_axes)
        for addend in filter(None, (visible.bias, visible.mask)):
            shape = self._analysis.get_shape(addend)
            if addend not in self._early_values or shape[3] == 1:
                return None
            rows = rows.add_dims(
                self._analysis.get_shape(source)[layout_axes[0]] if shape[0] == 1 else shape[0], shape[3]
            )
        live_rows = LiveRows(rows, frozenset([visible]))
        if output and visible in output.conditions:  # With the queries' condition, the projections can be joined.
            return _merge_live_rows(live_rows, output._replace(rows=output.rows._replace(axes=layout_axes)))
        return live_rows

    def _find_input_rows(self, node: ir.Node, input_index: int, output: LiveRows | None) -> LiveRows | None:
        op = self._analysis.get_custom_op(node)
        if isinstance(op, FusedAttention) and input_index in (1, 2):
            layout = op.key_layout if input_index == 1 else op.value_layout
            return self._find_visible_rows(op, get_input(node, input_index), get_token_axes(layout), output)
        if output and (rows := find_input_rows(self._analysis, node, input_index, output.rows)):
            return LiveRows(rows, output.conditions)
        return self._find_selected_rows(node, input_index)

    def _iter_uses(self, value: ir.Value) -> Iterator[LiveRows | None]:
        """Yield the rows of `value` that each consumer needs."""
        for node, input_index in value.uses():
            if node.graph is not value.graph:
                yield None
            elif not has_trait(node, Trait.SHAPE_ONLY):
                outputs = [self.results[output] for output in node.outputs if output in self.results]
                for output in outputs or [None]:
                    yield self._find_input_rows(node, input_index, output)

    def _is_usable(self, rows: Rows) -> bool:
        return all(_may_be_equal(dims) and all(map(self._is_early_dim, dims)) for dims in rows[1:])

    def analyze_graph(self, graph: ir.Graph) -> None:
        """Fill `results` for each value that is read and is not early."""
        for node in reversed(graph):
            for value in node.outputs:
                if value.is_graph_output():
                    self.results[value] = None
                elif value not in self._early_values and (uses := list(self._iter_uses(value))):
                    result = reduce(_merge_live_rows, uses)
                    self.results[value] = result if result and self._is_usable(result.rows) else None
