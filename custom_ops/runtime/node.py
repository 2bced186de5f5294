"""A node's inputs and attributes in memory. An op kernel reads them by the names and types that its schema declares."""

from dataclasses import fields
from typing import Annotated

from custom_ops.dsl.memory import FloatPointer, WordPointer
from custom_ops.dsl.structs import Struct
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import MAX_RANK


class Tensor(Struct):
    data: FloatPointer
    """Cast it if `dtype` is not float32 and `is_converted` is false."""
    size: int
    """The number of elements. It is 0 for an input that is left out."""
    rank: int
    dims: Annotated[WordPointer, MAX_RANK]
    dtype: int
    """The value of the `DType` that ONNX Runtime passes."""
    is_constant: bool
    is_converted: bool
    """Whether it is a float16 parameter, of which `data` is a float32 copy."""
    name: int
    """A C string."""


def _merge_schema_fields() -> dict[str, type]:
    annotations: dict[str, type] = {}
    for op in OPS.values():
        for field in fields(op):
            field_type = Tensor if field.name in op.INPUTS else type(field.default)
            if annotations.setdefault(field.name, field_type) is not field_type:
                raise TypeError(f"{op.__name__}.{field.name} is a {field_type.__name__}, but not in another op")
    return annotations


class Node(Struct):
    """It has the fields of all schemas, so that code which op kernels share is compiled once."""

    __annotations__ = _merge_schema_fields()
