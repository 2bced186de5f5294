"""Inlines a model's local functions."""

from collections import Counter
from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortnorm.optimizer.analysis.nodes import get_op_type


def _has_same_schema(node: ir.Node, opsets: Collection[int]) -> bool:
    """Return whether all `opsets` resolve `node` to one schema version. A non-standard op needs no schema."""
    if not all(onnx.defs.has(node.op_type, opset, node.domain) for opset in opsets):
        return not get_op_type(node)
    return len({onnx.defs.get_schema(node.op_type, opset, node.domain).since_version for opset in opsets}) == 1


def inline_functions(model: ir.Model) -> None:
    """Inline each local function whose ops have the same schemas in the opsets of `model`.

    Shapes and attributes are known only at the call sites, and ONNX Runtime inlines all functions anyway.
    """
    for function in model.functions.values():
        for domain, function_opset in list(function.opset_imports.items()):
            model_opset = model.opset_imports.setdefault(domain, function_opset)
            domain_nodes = (node for node in function.all_nodes() if node.domain == domain)
            if all(_has_same_schema(node, (function_opset, model_opset)) for node in domain_nodes):
                function.opset_imports[domain] = model_opset
    call_counts = Counter[ir.OperatorIdentifier]()
    base_names: dict[ir.Node | ir.Value, str] = {}

    def prepare_call(function: ir.Function) -> bool:
        """Number the names of each further call. InlinePass would search for a free suffix, in quadratic time."""
        if not function.opset_imports.items() <= model.opset_imports.items():
            return False
        call_counts[function.identifier()] += 1
        call_count = call_counts[function.identifier()]
        for node in function.all_nodes() if call_count > 1 else ():
            items: list[ir.Node | ir.Value] = [node, *node.outputs]
            for item in items:
                if item.name or item is node:  # An output without a name is omitted.
                    item.name = f"{base_names.setdefault(item, item.name or 'node')}_{call_count}"
        return True

    if model.functions:
        InlinePass(criteria=prepare_call)(model)
