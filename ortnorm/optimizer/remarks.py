"""Collects optimization remarks while the passes rewrite the graph, and converts them to report entries."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.nodes import has_trait
from ortnorm.optimizer.op_traits import Trait
from ortnorm.report import Entry, Report


class _FusionRemark(NamedTuple):
    kind: str
    tensor_name: str
    node: ir.Node | None
    detail: str


class RemarkCollector:
    def __init__(self) -> None:
        self.original_names: dict[str | None, str] = {}
        """Maps each generated value name to the name in the original model that it derives from."""
        self._fusions: list[_FusionRemark] = []
        self._successors: dict[ir.Node, ir.Node] = {}
        self._partial_fusions: list[Entry] = []
        self._kept_entries: dict[ir.Node, Entry] = {}
        self._refused_entries: dict[tuple[str, ir.Node], Entry] = {}

    def get_original_name(self, value: ir.Value) -> str:
        """Return the name in the original model that `value` derives from."""
        return self.original_names.get(value.name, value.name or "")

    def record_fusion(self, kind: str, tensor_name: str, node: ir.Node | None, detail: str = "") -> None:
        """Record a fusion. Its outcome describes the last successor of `node`, if there is a node, then `detail`."""
        self._fusions.append(_FusionRemark(kind, tensor_name, node, detail))

    def record_successor(self, old_node: ir.Node, new_value: ir.Value) -> None:
        """Record that the producer of `new_value` replaces `old_node`, and so inherits its remarks."""
        if producer := new_value.producer():
            self._successors[old_node] = producer

    def record_partial_fusion(self, tensor_name: str, reason: str) -> None:
        self._partial_fusions.append(Entry("near miss", tensor_name, reason))

    def record_model_remark(self, kind: str, reason: str) -> None:
        """Record why a rewrite that the user asked for applies nowhere."""
        self._partial_fusions.append(Entry(kind, "the outputs", reason))

    def record_kept(self, kind: str, node: ir.Node, reason: str) -> None:
        self._kept_entries[node] = Entry(kind, self.get_original_name(node.outputs[0]), reason)

    def record_refusal(self, kind: str, node: ir.Node, reason: str) -> None:
        self._refused_entries[kind, node] = Entry(kind, self.get_original_name(node.outputs[0]), reason)

    def _get_last_successor(self, node: ir.Node | None) -> ir.Node | None:
        while node in self._successors:
            node = self._successors[node]
        return node

    def filter_unreported(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Return the `nodes` that have no remark. A standard Conv that only had a scale folded into it is included."""
        fused_nodes = (self._get_last_successor(fusion.node) for fusion in self._fusions)
        reported_nodes = {
            *self._kept_entries,
            *(self._get_last_successor(node) for _, node in self._refused_entries),
            *(node for node in fused_nodes if not has_trait(node, Trait.CONVOLUTION)),
        }
        return [node for node in nodes if node not in reported_nodes]

    def fill_report(self, report: Report, describe_node: Callable[[ir.Node], str]) -> None:
        for fusion in self._fusions:
            node = self._get_last_successor(fusion.node)
            description = describe_node(node) if node else ""
            outcome = "; ".join(part for part in (description, fusion.detail) if part)
            report.fused.append(Entry(fusion.kind, fusion.tensor_name, outcome))
        report.kept += [entry for node, entry in self._kept_entries.items() if node.graph is not None]
        report.refused += self._partial_fusions
        for (_, node), entry in self._refused_entries.items():
            if node.graph is not None or node in self._successors:
                report.refused.append(entry)
