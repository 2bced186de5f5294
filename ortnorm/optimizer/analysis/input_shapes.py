"""Validates the shapes that a user specifies for a model's inputs."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortnorm.errors import OrtnormError

Shapes = Mapping[str, Sequence[int]]
"""Maps input names to shapes. The name may be "" if the model has only one required input."""


def get_required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def _is_compatible_shape(value: ir.Value, shape: Sequence[int]) -> bool:
    """Return whether `shape` is valid and has the rank and the static dims that `value` declares."""
    if any(size < 0 for size in shape):
        return False
    if value.shape is None:
        return True
    if len(value.shape) != len(shape):
        return False
    return all(
        size == declared_dim
        for size, declared_dim in zip(shape, value.shape, strict=True)
        if isinstance(declared_dim, int) and declared_dim >= 0
    )


def resolve_input_shapes(model: ir.Model, shapes: Shapes) -> dict[ir.Value, tuple[int, ...]]:
    """Key `shapes` by graph input. Raises OrtnormError for an unknown name or an incompatible shape."""
    inputs_by_name = {value.name: value for value in model.graph.inputs}
    required_inputs = get_required_inputs(model)
    resolved_shapes = {}
    for name, shape in shapes.items():
        value = required_inputs[0] if not name and len(required_inputs) == 1 else inputs_by_name.get(name)
        if value is None:
            problem = f"has no input {name!r}" if name else f"needs an input name for the shape {list(shape)}"
            required_names = ", ".join(repr(required_input.name) for required_input in required_inputs)
            raise OrtnormError(f"{problem}; it has {required_names}")
        if not _is_compatible_shape(value, shape):
            raise OrtnormError(f"input {value.name!r} has shape {value.shape}, which {list(shape)} does not fit")
        resolved_shapes[value] = tuple(shape)
    return resolved_shapes
