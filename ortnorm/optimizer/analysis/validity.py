"""Rejects nodes that violate their op's schema, so that the rewrites can assume well-formed nodes."""

from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.optimizer.analysis.nodes import get_input, get_op_type, get_standard_opset

_REQUIRED_INPUT = onnx.defs.OpSchema.FormalParameterOption.Single


class _SchemaConstraints(NamedTuple):
    required_input_indices: list[int]
    max_input_count: int
    attribute_types: dict[str, Any]
    """Each value is an `OpSchema.AttrType`, whose type stub omits the conversion to int."""
    required_attributes: set[str]


@cache
def _get_constraints(op_type: str, opset: int) -> _SchemaConstraints | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    input_options = [parameter.option for parameter in schema.inputs]
    return _SchemaConstraints(
        required_input_indices=[index for index, option in enumerate(input_options) if option == _REQUIRED_INPUT],
        max_input_count=schema.max_input,
        attribute_types={name: attribute.type for name, attribute in schema.attributes.items()},
        required_attributes={name for name, attribute in schema.attributes.items() if attribute.required},
    )


def _find_violation(node: ir.Node, opset: int) -> str | None:
    """Describe how `node` violates its schema. Return None if it does not, or if it has no standard schema."""
    constraints = _get_constraints(node.op_type, opset) if get_op_type(node) else None
    if constraints is None:
        return None
    has_missing_input = any(get_input(node, index) is None for index in constraints.required_input_indices)
    if has_missing_input or len(node.inputs) > constraints.max_input_count or not node.outputs:
        return "has the wrong number of inputs or outputs"
    if missing_attributes := constraints.required_attributes - node.attributes.keys():
        return f"lacks the attribute {min(missing_attributes)}"
    for name, attribute in node.attributes.items():
        if name in constraints.attribute_types and attribute.type != int(constraints.attribute_types[name]):
            return f"has an attribute {name} of the wrong type"
    return None


def require_well_formed(model: ir.Model) -> None:
    """Raise OrtnormError if a standard node of `model` violates its schema."""
    opset = get_standard_opset(model)
    for node in model.graph.all_nodes():
        if violation := _find_violation(node, opset):
            output_name = node.outputs[0].name if node.outputs else "nothing"
            raise OrtnormError(f"the {node.op_type} node that computes {output_name} {violation}")
