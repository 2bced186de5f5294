"""Mutable records in memory. A struct value is a pointer, and `Class(address)` creates one."""

import inspect
from enum import IntEnum
from functools import wraps
from typing import Annotated, Any, ClassVar, NamedTuple, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, overload_method, register_model

from custom_ops.dsl.jit import INT64, JIT_OPTIONS, REGISTERED_FUNCTIONS, intrinsic
from custom_ops.dsl.memory import ELEMENT_TYPES, Pointer, PointerType, emit_pointer_cast

_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


class Field(NamedTuple):
    offset: int
    """The offset in the struct, in words."""
    numba_type: types.Type
    word_count: int = 1
    is_embedded: bool = False
    """Whether it is a struct or an array that is stored inline."""


class _StructType(types.Type):
    fields: ClassVar[dict[str, Field]]


class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct_type: _StructType) -> None:
        super().__init__(manager, struct_type, INT64.as_pointer())


def _create_field(offset: int, annotation: Any) -> Field:
    """`Annotated[WordPointer, n]` declares an inline array of n words."""
    if get_origin(annotation) is Annotated:
        pointer_class, length = get_args(annotation)
        return Field(offset, PointerType(ELEMENT_TYPES[pointer_class]), length, is_embedded=True)
    if issubclass(annotation, Struct):
        return Field(offset, annotation.NUMBA_TYPE, annotation.WORD_COUNT, is_embedded=True)
    if issubclass(annotation, IntEnum):
        return Field(offset, types.IntEnumMember(annotation, types.int64))
    if annotation in ELEMENT_TYPES:
        return Field(offset, PointerType(ELEMENT_TYPES[annotation]))
    return Field(offset, _SCALAR_TYPES[annotation])


class Struct:
    """A subclass's annotations are its fields. A scalar field takes one word. Its methods are compiled."""

    FIELDS: ClassVar[dict[str, Field]]
    WORD_COUNT: ClassVar[int]
    NUMBA_TYPE: ClassVar[_StructType]

    def __init__(self, address: int | Pointer[int]) -> None: ...

    def __init_subclass__(cls) -> None:
        cls.FIELDS = {}
        cls.WORD_COUNT = 0
        for name, annotation in get_type_hints(cls, include_extras=True).items():
            if get_origin(annotation) is not ClassVar:
                cls.FIELDS[name] = _create_field(cls.WORD_COUNT, annotation)
                cls.WORD_COUNT += cls.FIELDS[name].word_count
        numba_class = type(f"{cls.__name__}Type", (_StructType,), {"fields": cls.FIELDS})
        cls.NUMBA_TYPE = numba_class(cls.__name__)
        register_model(numba_class)(_StructModel)
        intrinsic(cls.NUMBA_TYPE, cls)(emit_pointer_cast)
        for name, method in vars(cls).items():
            if inspect.isfunction(method) and not name.startswith("__"):
                implementation = wraps(method)(lambda *_, method=method: method)
                REGISTERED_FUNCTIONS.add(implementation)
                options = JIT_OPTIONS | {"forceinline": False}
                overload_method(numba_class, name, jit_options=options, strict=False)(implementation)


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct_type: _StructType, name: str) -> types.Type | None:
        return struct_type.fields[name].numba_type if name in struct_type.fields else None


def _emit_field_pointer(context: Any, builder: ir.IRBuilder, struct: ir.Value, field: Field) -> ir.Value:
    value_type = context.get_value_type(field.numba_type)
    pointer = builder.gep(struct, [INT64(field.offset)])
    return builder.bitcast(pointer, value_type if field.is_embedded else value_type.as_pointer())


@lower_getattr_generic(_StructType)
def _load_field(context: Any, builder: ir.IRBuilder, struct_type: _StructType, struct: ir.Value, name: str) -> ir.Value:
    field = struct_type.fields[name]
    pointer = _emit_field_pointer(context, builder, struct, field)
    return pointer if field.is_embedded else builder.load(pointer)


@lower_setattr_generic(_StructType)
def _store_field(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value], name: str) -> None:
    struct, value = arguments
    struct_type, value_type = signature.args
    field = struct_type.fields[name]
    value = context.cast(builder, value, value_type, field.numba_type)
    builder.store(value, _emit_field_pointer(context, builder, struct, field))
