"""Layout regions: maximal sets of tensors whose axes can be permuted together, and the cost of each permutation.

A region extends across Transposes. Every permutation in a region is relative to the axes of its first tensor.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import estimate_element_count
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_input,
    get_inputs,
    get_op_type,
    get_permutation,
    has_trait,
    is_custom_op,
)
from ortnorm.optimizer.analysis.op_arguments import get_constant_pads, get_sliced_axes
from ortnorm.optimizer.analysis.permutations import (
    Permutation,
    compose_permutations,
    get_format_permutation,
    get_transpose_source,
    identity_permutation,
    invert_permutation,
)
from ortnorm.optimizer.analysis.resampling import to_custom_op
from ortnorm.optimizer.op_traits import Trait
from ortnorm.planning.cost import NODE_OVERHEAD, estimate_copy_cost
from ortnorm.schemas.schema import DataFormat

BLOCKED: Permutation = ()
"""A sentinel for ONNX Runtime's blocked layout, NCHWc. One reorder converts between it and either NCHW or NHWC."""


def _convert_to_channels_last(permutation: Permutation) -> Permutation:
    return compose_permutations(permutation, get_format_permutation(DataFormat.NCHW, DataFormat.NHWC, len(permutation)))


@dataclass(frozen=True)
class TensorUse:
    """The relation between a tensor and one node that produces or consumes it."""

    tensor: ir.Value
    """The value before any Transposes, so that all permutations of one tensor have the same `tensor`."""
    node: ir.Node | None
    """None for an input or an output of the graph."""
    is_producer: bool
    permutation: Permutation
    """The permutation that the tensor has at `node` in the current graph."""
    allowed_permutations: tuple[Permutation, ...] | None
    """The permutations that `node` supports, or None if it supports all."""
    copy_cost: float
    """The estimated time to copy the tensor once."""

    @property
    def is_blocked(self) -> bool:
        """Whether ONNX Runtime runs `node` in the blocked layout in the current graph."""
        return self.allowed_permutations is not None and self.allowed_permutations[0] == BLOCKED

    def resolve_permutation(self, region_permutation: Permutation | None) -> Permutation:
        """Return the permutation at `node` if the region runs in `region_permutation`, or is unchanged if None."""
        allowed = self.allowed_permutations
        if region_permutation is not None and (allowed is None or region_permutation in allowed):
            return region_permutation
        if allowed is None or self.permutation in allowed:
            return self.permutation
        return allowed[0]

    def as_custom_conv(self) -> "TensorUse":
        """Return this use as it would be if `node`, a Conv, were replaced with a NormConv."""
        return replace(self, allowed_permutations=(_convert_to_channels_last(self.permutation),))


@dataclass
class LayoutRegion:
    uses: list[TensorUse] = field(default_factory=list)
    members: set[ir.Node] = field(default_factory=set)
    """The nodes that propagate the permutation from their inputs to their outputs."""
    transposes: set[ir.Node] = field(default_factory=set)
    is_consistent: bool = True
    """False if two paths to a tensor give it different permutations, as in `x + transpose(x)`."""


def _propagates_first_input_layout(analysis: GraphAnalysis, node: ir.Node) -> bool:
    op_type = get_op_type(node)
    if has_trait(node, Trait.UNARY) or op_type in ("Cast", "Split"):
        return True
    if op_type == "Pad":
        has_axes_input = get_input(node, 3) is not None
        return not has_axes_input or bool(get_constant_pads(analysis, node))
    return bool(to_custom_op(analysis, node) or get_sliced_axes(analysis, node))


def get_layout_inputs(analysis: GraphAnalysis, node: ir.Node) -> list[ir.Value]:
    """Return the inputs that must have the same layout as the outputs, or [] if `node` requires a specific layout."""
    if (op := analysis.get_custom_op(node)) and len(op.FORMATS) > 1:
        return [value for name in op.LAYOUT_SENSITIVE_INPUTS if isinstance(value := op.inputs[name], ir.Value)]
    if _propagates_first_input_layout(analysis, node):
        return [get_input(node, 0)]
    if not has_trait(node, Trait.BINARY) and get_op_type(node) != "Concat":
        return []
    return [
        value
        for value in get_inputs(node)
        if analysis[value].tensor is None and analysis.get_shape(value) not in ((), (1,))
    ]


def _get_allowed_permutations(
    analysis: GraphAnalysis, node: ir.Node | None, value: ir.Value, permutation: Permutation
) -> tuple[Permutation, ...]:
    """Return the permutations of `value` that `node` supports, for a node that does not support all."""
    rank = len(permutation)
    op = analysis.get_custom_op(node)
    if op and (value.producer() is node or any(op.inputs[name] is value for name in op.LAYOUT_SENSITIVE_INPUTS)):
        return tuple(
            compose_permutations(permutation, get_format_permutation(op.data_format, data_format, rank))
            for data_format in op.FORMATS
        )
    builtin_permutation = BLOCKED if rank == 4 and has_trait(node, Trait.BLOCKED_LAYOUT) else permutation
    if to_custom_op(analysis, node):
        return builtin_permutation, _convert_to_channels_last(permutation)
    return (builtin_permutation,)


def _estimate_reorder_cost(analysis: GraphAnalysis, value: ir.Value) -> float:
    if analysis[value].is_shape_derived:
        return 0
    return NODE_OVERHEAD + estimate_copy_cost(estimate_element_count(analysis.get_shape(value)))


def _iter_adjacent_nodes(value: ir.Value) -> Iterator[tuple[ir.Node | None, bool]]:
    """Yield (node, is_producer) for the producer and each consumer. The node is None for a graph input or output."""
    yield value.producer(), True
    for consumer in value.consumers():
        yield consumer, False
    if value.is_graph_output():
        yield None, False


class _RegionFinder:
    """Flood-fills layout regions. A value belongs to at most one region in each graph that uses it."""

    def __init__(self, analysis: GraphAnalysis, layout_agnostic_nodes: Collection[ir.Node]) -> None:
        self._analysis = analysis
        self._layout_agnostic_nodes = layout_agnostic_nodes
        self._permutations: dict[tuple[ir.Value, ir.Graph | None], Permutation] = {}

    def can_start_region(self, value: ir.Value, graph: ir.Graph | None) -> bool:
        if (value, graph) in self._permutations:
            return False
        info = self._analysis[value]
        return len(info.shape or ()) > 1 and not info.is_shape_derived

    def grow_region(self, start: ir.Value, graph: ir.Graph | None) -> LayoutRegion:
        region = LayoutRegion()
        worklist = [(start, identity_permutation(len(self._analysis.get_shape(start))))]
        while worklist:
            value, permutation = worklist.pop()
            if (value, graph) in self._permutations:
                region.is_consistent &= self._permutations[value, graph] == permutation
                continue
            self._permutations[value, graph] = permutation
            for node, is_producer in _iter_adjacent_nodes(value):
                if node and self._is_absorbable_transpose(node, graph):
                    region.transposes.add(node)
                    perm = get_permutation(node, len(permutation))
                    if is_producer:
                        perm = invert_permutation(perm)
                    neighbor = get_input(node, 0) if is_producer else node.outputs[0]
                    worklist.append((neighbor, compose_permutations(permutation, perm)))
                    continue
                linked_values = self._get_linked_values(node, value, graph) if node else []
                if node and linked_values:
                    region.members.add(node)
                    worklist += [(linked_value, permutation) for linked_value in linked_values]
                if get_op_type(node) in ("Shape", "Size"):
                    continue
                if linked_values and not self._is_limited_to_data_formats(node):
                    allowed_permutations = None
                else:
                    allowed_permutations = _get_allowed_permutations(self._analysis, node, value, permutation)
                use = TensorUse(
                    tensor=get_transpose_source(value),
                    node=node,
                    is_producer=is_producer,
                    permutation=permutation,
                    allowed_permutations=allowed_permutations,
                    copy_cost=_estimate_reorder_cost(self._analysis, value),
                )
                region.uses.append(use)
        return region

    def _is_absorbable_transpose(self, node: ir.Node, graph: ir.Graph | None) -> bool:
        if get_op_type(node) != "Transpose" or node.graph is not graph:
            return False
        return bool(self._analysis.get_shape(get_input(node, 0)))

    def _is_limited_to_data_formats(self, node: ir.Node | None) -> bool:
        """Return whether the member `node` supports only its op's data formats, and not every permutation."""
        if is_custom_op(node):
            return True
        return node not in self._layout_agnostic_nodes and to_custom_op(self._analysis, node) is not None

    def _get_linked_values(self, node: ir.Node, value: ir.Value, graph: ir.Graph | None) -> list[ir.Value]:
        """Return the inputs and outputs of `node` that share the layout of `value`, or [] if `node` ends the region."""
        analysis = self._analysis
        if node in self._layout_agnostic_nodes:
            layout_inputs = [next(operand for operand in get_inputs(node) if not analysis[operand].is_shape_derived)]
        else:
            layout_inputs = get_layout_inputs(analysis, node)
        linked_values = [*layout_inputs, *node.outputs]
        if not layout_inputs or value not in linked_values or node.graph is not graph:
            return []
        ranks = {len(analysis.get_shape(linked_value) or ()) for linked_value in linked_values}
        if len(ranks) > 1 or min(ranks) < 3 or analysis[node.outputs[0]].is_shape_derived:
            return []
        return linked_values


def find_layout_regions(
    analysis: GraphAnalysis, seed_nodes: Iterable[ir.Node], layout_agnostic_nodes: Collection[ir.Node] = ()
) -> Iterator[LayoutRegion]:
    """Yield the regions that contain an input or an output of `seed_nodes`.

    Each of `layout_agnostic_nodes` is assumed to propagate any permutation from its first data input to its outputs.
    """
    finder = _RegionFinder(analysis, layout_agnostic_nodes)
    for node in seed_nodes:
        for value in (*get_inputs(node), *node.outputs):
            if finder.can_start_region(value, node.graph):
                yield finder.grow_region(value, node.graph)


def _list_candidates(region: LayoutRegion, alternative_uses: Iterable[TensorUse]) -> list[Permutation | None]:
    """Return the permutations that `region` could run in, starting with None, which leaves it unchanged."""
    permutations = dict.fromkeys(
        permutation
        for use in (*region.uses, *alternative_uses)
        for permutation in use.allowed_permutations or [use.permutation]
    )
    candidates: list[Permutation | None] = [None]
    if region.is_consistent:
        candidates += [permutation for permutation in permutations if permutation != BLOCKED]
    current_permutations = {use.permutation for use in region.uses if use.node in region.members or use.is_blocked}
    if BLOCKED in permutations and len(current_permutations) == 1 and not any(map(is_custom_op, region.members)):
        candidates.append(BLOCKED)
    return candidates


class ReorderCost:
    """The time that a region spends on reorders, for each permutation that it could run in.

    A tensor is copied once for each permutation that its uses require, apart from the first.
    """

    def __init__(
        self, region: LayoutRegion, uses: Iterable[TensorUse], alternative_uses: Iterable[TensorUse] = ()
    ) -> None:
        """Count `uses`. `alternative_uses` are those that may be passed to `count_use` later."""
        candidates = _list_candidates(region, alternative_uses)
        self._use_counts = {candidate: Counter[tuple[ir.Value, Permutation]]() for candidate in candidates}
        # `count_use` charges for every permutation of a tensor, so start with a credit for the first one.
        copy_costs = {use.tensor: use.copy_cost for use in region.uses}
        self.costs = dict.fromkeys(candidates, -sum(copy_costs.values()))
        self._unblocked_producer_count = 0
        for use in uses:
            self.count_use(use, 1)

    def count_use(self, use: TensorUse, delta: int) -> None:
        """Add `use` to the costs if `delta` is 1, or remove it if `delta` is -1."""
        # A single producer in another layout prevents all downstream nodes from running in the blocked layout.
        if use.is_producer and use.allowed_permutations is not None and not use.is_blocked and use.copy_cost > 0:
            self._unblocked_producer_count += delta
        for candidate, use_counts in self._use_counts.items():
            key = use.tensor, use.resolve_permutation(candidate)
            old_count = use_counts[key]
            new_count = old_count + delta
            use_counts[key] = new_count
            if old_count <= 0 < new_count:
                self.costs[candidate] += use.copy_cost
            elif new_count <= 0 < old_count:
                self.costs[candidate] -= use.copy_cost

    def find_best_permutation(self) -> Permutation | None:
        allows_blocked = self._unblocked_producer_count == 0
        candidates = (candidate for candidate in self.costs if candidate != BLOCKED or allows_blocked)
        return min(candidates, key=self.costs.__getitem__)

    def get_min_cost(self) -> float:
        return self.costs[self.find_best_permutation()]
