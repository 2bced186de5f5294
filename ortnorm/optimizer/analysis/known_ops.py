"""Detects nodes whose semantics the optimizer does not know. Such nodes are neither matched nor rewritten.

An op can gain an attribute or change its semantics in a later opset, and ONNX Runtime has its own schemas for some
earlier opsets. Before raising NEWEST_KNOWN_OPSET or listing an attribute in `op_traits`, check every matcher and shape
rule that reads the op.
"""

from functools import cache

import onnx
import onnx_ir as ir

from ortnorm.optimizer.op_traits import OP_TRAITS

NEWEST_KNOWN_OPSET = 28

_STRUCTURAL_OPS = ("Constant", "If", "Loop", "Scan")
"""These ops always count as known: they are never replaced, and the analysis of all other nodes depends on them."""


@cache
def _find_unknown_part(op_type: str, opset: int, attribute_names: frozenset[str]) -> str | None:
    schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
    if schema and schema.since_version > NEWEST_KNOWN_OPSET:
        return f"version {schema.since_version} of {op_type}"
    if op_type in OP_TRAITS and (attributes := OP_TRAITS[op_type].attributes):
        known_names = attributes.split()
    elif schema:
        known_names = list(schema.attributes)
    else:  # Only ONNX Runtime defines this op, and no matcher depends on its attributes.
        return None
    unknown_names = attribute_names.difference(known_names)
    return f"the attribute {min(unknown_names)} of {op_type}" if unknown_names else None


def find_unknown_part(node: ir.Node, opset: int) -> str | None:
    """Describe the schema version or the attribute of a standard node that the optimizer does not know, if any."""
    if node.op_type in _STRUCTURAL_OPS:
        return None
    return _find_unknown_part(node.op_type, opset, frozenset(node.attributes))
