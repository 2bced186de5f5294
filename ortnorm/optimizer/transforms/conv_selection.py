"""Selects the Convs that are faster as NormConv than on ONNX Runtime, from their shapes and the layout copies."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.layout_regions import LayoutRegion, ReorderCost, TensorUse
from ortnorm.planning.cost import MIN_SPEEDUP, ConvLayer, estimate_builtin_cost, estimate_custom_cost, get_min_speedup

_MAX_SWEEP_COUNT = 12


class _ConvUse(NamedTuple):
    """An input or output of a Conv under both implementations, with the cost model of its layout region."""

    reorder_cost: ReorderCost
    builtin_use: TensorUse
    custom_use: TensorUse


class _Selection:
    """A set of Convs to replace, with its estimated cost relative to the empty set."""

    def __init__(self, convs: dict[ir.Node, ConvLayer], regions: Iterable[LayoutRegion]) -> None:
        self.selected: set[ir.Node] = set()
        self.total_cost = 0.0
        self.uses: dict[ir.Node | None, list[_ConvUse]] = {conv: [] for conv in convs}
        for region in regions:
            builtin_uses = [use for use in region.uses if use.node in convs]
            custom_uses = [use.as_custom_conv() for use in builtin_uses]
            reorder_cost = ReorderCost(region, region.uses, custom_uses)
            for builtin_use, custom_use in zip(builtin_uses, custom_uses, strict=True):
                self.uses[builtin_use.node].append(_ConvUse(reorder_cost, builtin_use, custom_use))
        self._compute_cost_deltas = {
            conv: estimate_custom_cost(layer) * MIN_SPEEDUP - estimate_builtin_cost(layer)
            for conv, layer in convs.items()
        }

    def toggle_convs(self, convs: Iterable[ir.Node]) -> float:
        """Add or remove each of `convs`, and return the change in `total_cost`."""
        cost_delta = 0.0
        for conv in convs:
            sign = -1 if conv in self.selected else 1
            self.selected ^= {conv}
            affected_costs = dict.fromkeys(use.reorder_cost for use in self.uses[conv])
            cost_delta -= sum(cost.get_min_cost() for cost in affected_costs)
            for use in self.uses[conv]:
                use.reorder_cost.count_use(use.builtin_use, -sign)
                use.reorder_cost.count_use(use.custom_use, sign)
            cost_delta += sum(cost.get_min_cost() for cost in affected_costs) + sign * self._compute_cost_deltas[conv]
        self.total_cost += cost_delta
        return cost_delta

    def run_local_search(self) -> None:
        """Toggle one Conv at a time until no toggle lowers `total_cost`.

        The sweeps alternate in direction, so that a change crosses a chain of Convs in either within one sweep.
        """
        convs = list(self._compute_cost_deltas)
        for _ in range(_MAX_SWEEP_COUNT):
            has_improved = False
            for conv in convs:
                if self.toggle_convs([conv]) < 0:
                    has_improved = True
                else:
                    self.toggle_convs([conv])
            if not has_improved:
                return
            convs.reverse()

    def list_components(self) -> list[list[ir.Node]]:
        """Group the selected Convs that are connected through layout regions."""
        region_convs = defaultdict[ReorderCost, list[ir.Node]](list)
        for conv in self._compute_cost_deltas:
            for use in self.uses[conv] if conv in self.selected else ():
                region_convs[use.reorder_cost].append(conv)
        components = []
        unvisited = set(self.selected)
        for start in self._compute_cost_deltas:
            if start not in unvisited:
                continue
            unvisited.remove(start)
            component = [start]
            for conv in component:  # The list grows as the search proceeds.
                neighbors = (node for use in self.uses[conv] for node in region_convs.pop(use.reorder_cost, ()))
                new_convs = [node for node in dict.fromkeys(neighbors) if node in unvisited]
                unvisited.difference_update(new_convs)
                component += new_convs
            components.append(component)
        return components


def select_convs(convs: dict[ir.Node, ConvLayer], regions: Iterable[LayoutRegion]) -> set[ir.Node]:
    """Return the Convs to replace: the better of two local searches, which start with none and with all selected.

    Each connected group must then gain the full margin of its Convs. A margin for each Conv alone would keep a few
    built-in ones within a group, between copies.
    """
    selection = _Selection(convs, regions)
    selection.run_local_search()
    first_selection = set(selection.selected)
    first_cost = selection.total_cost
    selection.toggle_convs([conv for conv in convs if conv not in first_selection])
    selection.run_local_search()
    if selection.total_cost >= first_cost:
        selection.toggle_convs([conv for conv in convs if (conv in first_selection) != (conv in selection.selected)])
    for component in selection.list_components():
        layers = [convs[conv] for conv in component]
        margin = sum(estimate_custom_cost(layer) * (get_min_speedup(layer) - MIN_SPEEDUP) for layer in layers)
        if selection.toggle_convs(component) > margin:
            selection.toggle_convs(component)
    return selection.selected
