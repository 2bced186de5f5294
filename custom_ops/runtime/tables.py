"""The schemas and the layout of the C API, as constants that compiled code can read."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from custom_ops.dsl.ffi import declare_table_entry
from custom_ops.dsl.memory import c_string
from custom_ops.runtime import c_api
from custom_ops.runtime.node import Node
from ortnorm.schemas.dtypes import DType, TypeBinding, TypeVariable
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import AttributeSpec, Op, serialize_attribute

FLOAT_ATTRIBUTE, INTEGER_ATTRIBUTE, STRING_ATTRIBUTE = range(3)


def _create_constants(values: dict[str, int]) -> Any:
    return namedtuple("Constants", values)(**values)  # type: ignore[misc]


Api: Any = ModuleType("Api")  # Numba resolves functions in a module, but not in a tuple.
for _name, _entry in (c_api.BASE_FUNCTIONS | c_api.FUNCTIONS).items():
    setattr(Api, _name, declare_table_entry(*_entry))
CustomOpField = _create_constants(c_api.CUSTOM_OP)
Constant = _create_constants(c_api.CONSTANTS)


class _KernelRow(NamedTuple):
    """ONNX Runtime registers an op once for each of its type bindings. Strings are arguments for `get_string`."""

    name: int
    op_index: int
    first_input: int
    input_count: int
    first_attribute: int
    attribute_count: int
    output_count: int
    output_dtype: int
    min_version: int
    max_version: int


class _InputRow(NamedTuple):
    name: int
    offset: int
    """The offset in the `Node`, in words."""
    dtype: int
    is_converted: bool


class _AttributeRow(NamedTuple):
    name: int
    offset: int
    kind: int
    minimum: float
    maximum: float
    choices: int
    requirement: int
    """The allowed values, for an error message."""


@dataclass
class _TableBuilder:
    strings: str = ""
    kernels: list[_KernelRow] = field(default_factory=list)
    inputs: list[_InputRow] = field(default_factory=list)
    attributes: list[_AttributeRow] = field(default_factory=list)

    def add_strings(self, *strings: str) -> int:
        """Return the offset of the first."""
        offset = len(self.strings)
        self.strings += join_c_strings(strings)
        return offset

    def add_attribute(self, name: str, spec: AttributeSpec) -> None:
        value = serialize_attribute(spec.default)
        if isinstance(value, str):
            kind = STRING_ATTRIBUTE
            requirement = f"one of {', '.join(spec.choices)}"
        elif isinstance(value, int):
            kind = INTEGER_ATTRIBUTE
            requirement = f"an integer from {spec.minimum} to {spec.maximum}"
        else:
            kind = FLOAT_ATTRIBUTE
            requirement = "a float of at least 0" if spec.minimum == 0 else "a float"
        row = _AttributeRow(
            name=self.add_strings(name),
            offset=Node.FIELDS[name].offset,
            kind=kind,
            minimum=spec.minimum,
            maximum=spec.maximum,
            choices=self.add_strings(*spec.choices),
            requirement=self.add_strings(requirement),
        )
        self.attributes.append(row)

    def add_inputs(self, op: type[Op], binding: TypeBinding) -> None:
        for name, declared in op.get_input_dtypes().items():
            dtype = binding.resolve_dtype(declared)
            is_converted = declared == TypeVariable.PARAMETER and dtype == DType.FLOAT16
            self.inputs.append(_InputRow(self.add_strings(name), Node.FIELDS[name].offset, dtype, is_converted))

    def add_op(self, op_index: int, op: type[Op]) -> None:
        first_attribute = len(self.attributes)
        for name, spec in op.get_attribute_specs().items():
            self.add_attribute(name, spec)
        for binding in op.TYPE_BINDINGS:
            row = _KernelRow(
                name=self.add_strings(op.__name__),
                op_index=op_index,
                first_input=len(self.inputs),
                input_count=len(op.INPUTS),
                first_attribute=first_attribute,
                attribute_count=len(op.get_attribute_specs()),
                output_count=len(op.OUTPUTS),
                output_dtype=binding.data,
                min_version=min(op.get_supported_versions()),
                max_version=max(op.get_supported_versions()),
            )
            self.kernels.append(row)
            self.add_inputs(op, binding)


def join_c_strings(strings: Sequence[str]) -> str:
    """Return a list of null-terminated strings, which ends with an empty one."""
    return "".join(f"{string}\0" for string in (*strings, ""))


def _create_record_array(rows: Sequence[NamedTuple]) -> Any:
    return np.array(rows, np.dtype(list(type(rows[0]).__annotations__.items()), align=True))


def _create_default_node(op: type[Op]) -> np.ndarray:
    words = np.zeros(Node.WORD_COUNT, np.int64)
    for name in {declaration.name for declaration in fields(op)} - {*op.INPUTS}:
        default = getattr(op, name)
        words.view(np.float64 if isinstance(default, float) else np.int64)[Node.FIELDS[name].offset] = default
    return words


_builder = _TableBuilder()
for _op_index, _op in enumerate(OPS.values()):
    _builder.add_op(_op_index, _op)

KERNELS = _create_record_array(_builder.kernels)
KERNEL_COUNT = len(KERNELS)
INPUTS = _create_record_array(_builder.inputs)
ATTRIBUTES = _create_record_array(_builder.attributes)
DEFAULT_NODES = np.array([_create_default_node(op) for op in OPS.values()])
DTYPE_BYTES = np.zeros(max(DType) + 1, np.int64)
DTYPE_BYTES[list(DType)] = [dtype.numpy_dtype.itemsize for dtype in DType]
_STRINGS = _builder.strings


def get_string(offset: int) -> int:
    """Return the C string that a table row refers to."""
    return c_string(_STRINGS) + offset
