"""Applies every rewrite: checks a replacement subgraph, inserts it, and removes the nodes that become dead."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.nodes import get_inputs, get_op_type, is_custom_op, is_used, iter_subgraphs
from ortnorm.optimizer.analysis.permutations import get_transpose_source
from ortnorm.optimizer.analysis.shape_sources import find_quantized_shape_sources
from ortnorm.optimizer.remarks import RemarkCollector
from ortnorm.optimizer.replacement import IS_GLOBAL, NameGenerator, ReplacementSubgraph
from ortnorm.report import MatchFailure
from ortnorm.rewrites import Choices
from ortnorm.schemas.schema import DOMAIN, OPSET_VERSION

FROZEN_REASON = "it decides a shape through a quantizer, so its arithmetic stays"

ReplacementCheck = Callable[[GraphAnalysis, Mapping[ir.Value, ir.Value], Sequence[ir.Value]], None]
"""Takes a map from old to new values and the inputs of both. Raises `MatchFailure` if the values disagree."""


def _make_renamable(replacement: ReplacementSubgraph, old_value: ir.Value, new_value: ir.Value) -> ir.Value:
    """Return `new_value`, or an Identity of it if `old_value` is a graph output whose name it cannot take over."""
    producer = new_value.producer()
    if not old_value.is_graph_output() or producer in replacement.nodes:
        return new_value
    if producer and new_value.graph is old_value.graph and not new_value.is_graph_output():
        return new_value
    return replacement.add_op("Identity", new_value)


def _find_region_inputs(replacement: ReplacementSubgraph, new_values: Iterable[ir.Value]) -> list[ir.Value]:
    """Return the existing values that `replacement` consumes or that are in `new_values`, before any Transposes."""
    defined_values = {*replacement.constants, *(value for node in replacement.nodes for value in node.outputs)}
    consumed_values = [value for node in replacement.nodes for value in get_inputs(node)]
    return [get_transpose_source(value) for value in (*consumed_values, *new_values) if value not in defined_values]


def _is_removable(node: ir.Node) -> bool:
    """Return whether `node` is dead code in a graph. Unknown ops and nodes with subgraphs are never removed."""
    return (
        node.graph is not None
        and not any(map(is_used, node.outputs))
        and (bool(get_op_type(node)) or is_custom_op(node))
        and not any(iter_subgraphs(node))
    )


class GraphRewriter:
    def __init__(self, model: ir.Model, choices: Choices, check: ReplacementCheck | None) -> None:
        self.model = model
        self.target = choices.target
        self.skipped = choices.skipped
        self.zeroes_masked_outputs = choices.masked_outputs == "zero"
        self.allows_int16 = choices.precision == "int16"
        self.remarks = RemarkCollector()
        self.commit_count = 0
        self.created_nodes: set[ir.Node] = set()
        self.analysis = analyze_model(model)
        self.analysis.allows_custom_resampling = self.target == "ortnorm" and {"conv", "layout"}.isdisjoint(
            self.skipped
        )
        self.frozen_nodes = find_quantized_shape_sources(self.analysis)
        """No rewrite may replace one of their outputs."""
        self._check = check
        self._graphs = list(model.graphs())
        self._names = NameGenerator.from_model(model)

    def iter_nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Iterate over a snapshot of the nodes of all graphs, skipping those that are removed during the iteration.

        If there are `op_types`, only standard nodes of those types are included.
        """
        nodes = [node for graph in self._graphs for node in graph if not op_types or get_op_type(node) in op_types]
        return (node for node in nodes if node.graph is not None)

    def is_supported_value(self, value: ir.Value) -> bool:
        """Return whether a custom op can take `value` as an input."""
        info = self.analysis[value]
        return self.target == "ortnorm" and info.dtype == ir.DataType.FLOAT and info.shape is not None

    @contextmanager
    def attempt_rewrite(self, kind: str, node: ir.Node) -> Iterator[ReplacementSubgraph]:
        """Yield an empty replacement, anchored at `node`, for the block to build and commit.

        A `MatchFailure` exits the block, leaves the graph unchanged, and is reported under `kind`.
        """
        replacement = ReplacementSubgraph(
            self.analysis, self._names, self.remarks.get_original_name(node.outputs[0]), node
        )
        try:
            yield replacement
        except MatchFailure as failure:
            self.remarks.record_refusal(kind, node, str(failure))
        finally:
            replacement.discard_nodes()

    def commit_replacement(
        self,
        replacement: ReplacementSubgraph,
        value_map: Mapping[ir.Value, ir.Value],
        inputs: Sequence[ir.Value] = (),
        exact: bool = False,
    ) -> None:
        """Insert `replacement`, and redirect the uses of each key of `value_map` to the corresponding new value.

        `inputs` bound the region to check, and default to the values that `replacement` consumes. If `exact` is true,
        the rewrite changes no arithmetic and is not checked.
        """
        if any(old_value.producer() in self.frozen_nodes for old_value in value_map):
            raise MatchFailure(FROZEN_REASON)
        value_map = {old: _make_renamable(replacement, old, new) for old, new in value_map.items()}
        if self._check and not exact:
            self._check(self.analysis, value_map, inputs or _find_region_inputs(replacement, value_map.values()))

        old_producers = [node for old_value in value_map if (node := old_value.producer())]
        graph = old_producers[0].graph
        assert isinstance(graph, ir.Graph)
        self._insert_replacement(graph, replacement, self._find_insertion_points(replacement, value_map))
        for old_value, new_value in value_map.items():
            takes_name = old_value.is_graph_output() or new_value.producer() in replacement.nodes
            self._replace_value(old_value, new_value, takes_name)
        self.commit_count += 1
        for node in [*old_producers, *reversed(replacement.nodes)]:
            self.remove_if_unused(node)

    def move_to_front(self, nodes: Iterable[ir.Node]) -> None:
        """Put `nodes`, which must depend on no others, before all other nodes of the main graph."""
        graph = self.model.graph
        front = dict.fromkeys(nodes)
        graph.insert_before(next(node for node in graph if node not in front), list(front))
        self.analysis.node_order.update({node: (index - len(front), math.inf) for index, node in enumerate(front)})

    def append_to_output(self, replacement: ReplacementSubgraph, output: ir.Value, result: ir.Value) -> None:
        """Make `result`, which `replacement` computes from `output`, the main graph's output in its place."""
        graph = self.model.graph
        graph.append(end := ir.node("Identity", [None]))
        self.analysis.node_order[end] = len(self.analysis.node_order), math.inf
        self._insert_replacement(graph, replacement, dict.fromkeys(replacement.nodes, end))
        graph.remove(end)
        result.name, output.name = output.name, result.name
        result.type = output.type
        result.shape = output.shape
        result.doc_string = output.doc_string
        for index, value in enumerate(list(graph.outputs)):
            if value is output:
                graph.outputs[index] = result
        self.commit_count += 1

    def remove_if_unused(self, root: ir.Node) -> None:
        """Remove `root` if it is dead, and then the producers and constant initializers that become dead."""
        worklist = [root]
        while worklist:
            node = worklist.pop()
            if not _is_removable(node):
                continue
            assert node.graph is not None
            inputs = get_inputs(node)
            node.graph.remove(node, safe=True)
            for value in inputs:
                if producer := value.producer():
                    worklist.append(producer)
                elif value.is_initializer() and self.analysis[value].is_constant and not is_used(value):
                    graph = value.graph
                    assert graph is not None and value.name is not None
                    if value.is_graph_input():
                        graph.inputs.remove(value)
                    del graph.initializers[value.name]

    def _get_earliest_node(self, nodes: Iterable[ir.Node]) -> ir.Node:
        return min(nodes, key=self.analysis.node_order.__getitem__)

    def _find_insertion_points(
        self, replacement: ReplacementSubgraph, value_map: Mapping[ir.Value, ir.Value]
    ) -> dict[ir.Node, ir.Node]:
        """Map each new node, in topological order, to the first old node whose replacement depends on it.

        New nodes that no new value of `value_map` depends on are omitted.
        """
        replaced_nodes = {new: node for old, new in value_map.items() if (node := old.producer())}
        insertion_points: dict[ir.Node, ir.Node] = {}
        for node in reversed(replacement.nodes):
            consumers = (consumer for output in node.outputs for consumer in output.consumers())
            candidates = [replaced_nodes[output] for output in node.outputs if output in replaced_nodes]
            candidates += [insertion_points[consumer] for consumer in consumers if consumer in insertion_points]
            if candidates:
                insertion_points[node] = self._get_earliest_node(candidates)
        return dict(reversed(insertion_points.items()))

    def _insert_replacement(
        self, graph: ir.Graph, replacement: ReplacementSubgraph, insertion_points: Mapping[ir.Node, ir.Node]
    ) -> None:
        """Insert each key of `insertion_points` before its value, together with the constants that it consumes."""
        if not insertion_points:
            return
        first_insertion_point = self._get_earliest_node(insertion_points.values())
        for constant in replacement.constants:
            if any(consumer in insertion_points for consumer in constant.consumers()):
                self._insert_constant(graph, constant, first_insertion_point)
        for node, insertion_point in insertion_points.items():
            self._insert_node(graph, node, insertion_point)
            self.created_nodes.add(node)
            for output in node.outputs:
                self.remarks.original_names[output.name] = replacement.name_prefix
                if (dtype := self.analysis[output].dtype) is not None:
                    output.dtype = dtype
            if is_custom_op(node):
                self.model.opset_imports[DOMAIN] = OPSET_VERSION

    def _insert_constant(self, graph: ir.Graph, constant: ir.Value, insertion_point: ir.Node) -> None:
        if self.model.ir_version >= 4:
            (self.model.graph if constant.meta.get(IS_GLOBAL) else graph).register_initializer(constant)
            return
        # Before IR version 4, an initializer must also be a graph input, so a Constant node is used instead.
        tensor = constant.const_value
        constant.const_value = None
        node = ir.node("Constant", [], {"value": tensor}, outputs=[constant], name=constant.name)
        self._insert_node(graph, node, insertion_point)

    def _insert_node(self, graph: ir.Graph, node: ir.Node, insertion_point: ir.Node) -> None:
        graph.insert_before(insertion_point, node)
        # Every sort key ends in infinity. Replacing that with an increasing counter sorts `node` before
        # `insertion_point`, but after all nodes that were inserted there earlier.
        node_order = self.analysis.node_order
        node_order[node] = (*node_order[insertion_point][:-1], len(node_order), math.inf)

    def _replace_value(self, old_value: ir.Value, new_value: ir.Value, takes_name: bool) -> None:
        """Redirect all uses of `old_value`. If `takes_name` is true, `new_value` also takes its name and metadata."""
        if takes_name:
            new_value.name, old_value.name = old_value.name, new_value.name
            new_value.doc_string = old_value.doc_string
            new_value.metadata_props.update(old_value.metadata_props)
            # The shapes of downstream values were inferred in terms of the symbolic dims of `old_value`.
            if (shape := self.analysis.get_shape(old_value)) is not None:
                self.analysis[new_value].shape = shape
        if old_value.is_graph_output():
            new_value.type = old_value.type
            new_value.shape = old_value.shape
        old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)
