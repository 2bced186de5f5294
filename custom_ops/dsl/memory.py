"""Pointers, and strided views over them. Both are indexed and sliced like NumPy arrays, but have no lengths."""

import hashlib
import operator
from types import EllipsisType
from typing import Any, Self, overload

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from custom_ops.dsl.jit import INT32, INT64, Emitter, intrinsic

CACHE_LINE_BYTES = 64
WORD_BYTES = 8
FLOAT_BYTES = 4


class Pointer[T]:
    """Contiguous elements. `p[i]` is one of them, and `p[i:]` is a pointer to it."""

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: int, value: T) -> None: ...


class _ScalarPointer[T](Pointer[T]):
    def __init__(self, address: int | Pointer[Any]) -> None:
        """Reinterpret an address, or a pointer of another type."""


class FloatPointer(_ScalarPointer[float]):
    """A pointer to float32."""


class Float16Pointer(FloatPointer):
    """Its loads and stores convert to and from float32. A function that receives it is compiled again."""


class BFloat16Pointer(FloatPointer):
    """It supports only whole-vector loads, which convert to float32."""


class Int16PairPointer(FloatPointer):
    """An element is two int16 values, which are multiplied together. A function that receives it is compiled again."""


class BytePointer(_ScalarPointer[int]): ...


class DoublePointer(_ScalarPointer[float]): ...


class WordPointer(_ScalarPointer[int]): ...


class View[Inner]:
    """Pointers or views at a constant stride. The innermost axis is always contiguous."""

    @overload
    def __getitem__(self, index: int | tuple[slice, int]) -> Inner: ...
    @overload
    def __getitem__(self, index: slice | tuple[slice | EllipsisType, slice]) -> Self: ...
    def __getitem__(self, index: Any) -> Any: ...


Matrix = View[FloatPointer]
View3D = View[Matrix]
View4D = View[View3D]


class PointerType(types.Type):
    """The Numba type of a pointer or, with a rank above 1, of a view: a pointer and a stride for each outer axis."""

    def __init__(self, dtype: types.Type, rank: int = 1) -> None:
        self.element = dtype
        self.rank = rank
        super().__init__(f"Pointer({dtype}, {rank})")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        dtype = pointer_type.element
        element = ir.HalfType() if dtype == types.float16 else manager.lookup(dtype).get_value_type()
        members = [element.as_pointer(), *[INT64] * (pointer_type.rank - 1)]
        super().__init__(manager, pointer_type, ir.LiteralStructType(members) if pointer_type.rank > 1 else members[0])


def _unpack_view(builder: ir.IRBuilder, view: ir.Value) -> list[ir.Value]:
    """Return the pointer, followed by the strides."""
    return [view] if isinstance(view.type, ir.PointerType) else cgutils.unpack_tuple(builder, view)


def _pack_view(builder: ir.IRBuilder, pointer: ir.Value, strides: list[ir.Value]) -> ir.Value:
    return cgutils.make_anonymous_struct(builder, [pointer, *strides]) if strides else pointer


def _list_index_types(index: types.Type) -> list[types.Type]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _infer_item_type(view: PointerType, index: types.Type) -> types.Type:
    rank = view.rank - sum(isinstance(index_type, types.Integer) for index_type in _list_index_types(index))
    if rank:
        return PointerType(view.element, rank)
    return types.float32 if view.element == types.float16 else view.element


@intrinsic(_infer_item_type, operator.getitem, (PointerType, types.Type))
def _get_item(emitter: Emitter, view: ir.Value, index: ir.Value) -> ir.Value:
    builder = emitter.builder
    pointer, *strides = _unpack_view(builder, view)
    strides.append(INT64(1))
    index_types = _list_index_types(emitter.argument_types[1])
    indices = cgutils.unpack_tuple(builder, index) if len(index_types) > 1 else [index]
    sliced_strides = []
    for index_type, start in zip(index_types, indices, strict=True):
        if index_type == types.ellipsis:
            sliced_strides = strides[:-1]
            strides = strides[-1:]
            continue
        stride = strides.pop(0)
        if isinstance(index_type, types.SliceType):
            start, _, step = cgutils.unpack_tuple(builder, start)
            sliced_strides.append(builder.mul(stride, step))
        pointer = builder.gep(pointer, [builder.mul(start, stride)])
    if sliced_strides or strides:
        return _pack_view(builder, pointer, (sliced_strides + strides)[:-1])
    return builder.fpext(builder.load(pointer), emitter.llvm_return_type)


@intrinsic(types.none, operator.setitem, (PointerType, types.Integer, types.Type))
def _set_item(emitter: Emitter, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder = emitter.builder
    pointer_type, _, value_type = emitter.argument_types
    value = emitter.context.cast(builder, value, value_type, _infer_item_type(pointer_type, types.int64))
    builder.store(builder.fptrunc(value, pointer.type.pointee), builder.gep(pointer, [index]))


@intrinsic(lambda inner, _: PointerType(inner.element, inner.rank + 1))
def add_axis[T](emitter: Emitter, inner: T, stride: int) -> View[T]:
    """Return a view with a new first axis, along which `inner` repeats every `stride` elements."""
    pointer, *strides = _unpack_view(emitter.builder, inner)
    return _pack_view(emitter.builder, pointer, [stride, *strides])


@intrinsic(types.int64)
def get_stride(emitter: Emitter, view: View[object]) -> int:
    """Return the stride of the first axis, in elements."""
    return _unpack_view(emitter.builder, view)[1]


def create_view3d(data: FloatPointer, strides: tuple[int, int]) -> View3D:
    return add_axis(add_axis(data, strides[1]), strides[0])


def create_view4d(data: FloatPointer, strides: tuple[int, int, int]) -> View4D:
    return add_axis(add_axis(add_axis(data, strides[2]), strides[1]), strides[0])


def view_rows(data: FloatPointer, width: int, pixel_stride: int) -> View3D:
    """Return a view that is indexed by row and pixel."""
    return create_view3d(data, (width * pixel_stride, pixel_stride))


def view_pixels(data: FloatPointer, spatial_shape: tuple[int, int, int], channels: int) -> View4D:
    """Return a view of a dense channels-last tensor. The depth slices of all samples share the first axis."""
    row_stride = spatial_shape[2] * channels
    return create_view4d(data, (spatial_shape[1] * row_stride, row_stride, channels))


def emit_word_cast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.ptrtoint(value, INT64) if isinstance(value.type, ir.PointerType) else builder.zext(value, INT64)


def emit_pointer_cast(emitter: Emitter, address: ir.Value) -> ir.Value:
    """Convert an integer or a pointer to the intrinsic's return type."""
    convert = emitter.builder.bitcast if isinstance(address.type, ir.PointerType) else emitter.builder.inttoptr
    return convert(address, emitter.llvm_return_type)


@intrinsic(types.int64)
def get_address(emitter: Emitter, pointer: object) -> int:
    return emit_word_cast(emitter.builder, pointer)


@intrinsic(types.boolean)
def is_in_range(emitter: Emitter, index: int, length: int) -> bool:
    """Return `0 <= index < length`, by one comparison. A branch on it is laid out for the case that it is true."""
    result = emitter.builder.icmp_unsigned("<", index, length)
    return emitter.call_symbol("llvm.expect.i1", result.type, result, result.type(1))


@intrinsic(types.int64)
def get_element_bytes(emitter: Emitter, pointer: FloatPointer) -> int:
    return INT64(emitter.argument_types[0].element.bitwidth // 8)


@intrinsic(lambda pointer, example: example)
def cast_like(emitter: Emitter, pointer: FloatPointer, example: FloatPointer) -> FloatPointer:
    """Reinterpret `pointer` with the dtype of `example`."""
    return emit_pointer_cast(emitter, pointer)


ELEMENT_TYPES = {
    Float16Pointer: types.float16,
    BFloat16Pointer: types.uint16,  # Numba has no bfloat16.
    FloatPointer: types.float32,
    Int16PairPointer: types.int32,
    BytePointer: types.uint8,
    DoublePointer: types.float64,
    WordPointer: types.int64,
}
for _pointer_class, _dtype in ELEMENT_TYPES.items():
    intrinsic(PointerType(_dtype), _pointer_class)(emit_pointer_cast)


@intrinsic(lambda address, example: PointerType(types.unliteral(example)))
def create_pointer[T](emitter: Emitter, address: int, example: T) -> Pointer[T]:
    """Return a pointer to values of the type that `example` has."""
    return emit_pointer_cast(emitter, address)


def _infer_stack_type(count: types.Type, example: types.Type) -> PointerType | None:
    return PointerType(types.unliteral(example)) if isinstance(count, types.IntegerLiteral) else None


@intrinsic(_infer_stack_type)
def allocate_stack[T](emitter: Emitter, count: int, example: T) -> Pointer[T]:
    """Allocate uninitialized values of the type that `example` has. `count` must be a constant."""
    array_type = ir.ArrayType(
        emitter.get_llvm_type(emitter.return_type.element), emitter.argument_types[0].literal_value
    )
    with emitter.builder.goto_entry_block():  # Numba's `alloca_once` would fill it with zeros.
        array = emitter.builder.alloca(array_type)
    array.align = CACHE_LINE_BYTES
    return emit_pointer_cast(emitter, array)


@intrinsic(lambda value: PointerType(types.unliteral(value)))
def copy_to_stack[T](emitter: Emitter, value: T) -> Pointer[T]:
    return cgutils.alloca_once_value(emitter.builder, value)


def _infer_static_type(name: types.Type, word_count: types.Type) -> PointerType | None:
    return (
        PointerType(types.int64) if isinstance(name, types.Literal) and isinstance(word_count, types.Literal) else None
    )


@intrinsic(_infer_static_type)
def get_static_storage(emitter: Emitter, name: str, word_count: int) -> WordPointer:
    """Return a zero-initialized global array. Each object file has its own copy, so only the host code may use one."""
    symbol, length = (argument.literal_value for argument in emitter.argument_types)
    variable = emitter.builder.module.globals.get(symbol)
    if variable is None:
        variable = ir.GlobalVariable(emitter.builder.module, ir.ArrayType(INT64, length), symbol)
        variable.initializer = variable.value_type(None)
        variable.linkage = "linkonce_odr"
    return emit_pointer_cast(emitter, variable)


@intrinsic(lambda string: types.int64 if isinstance(string, types.StringLiteral) else None)
def c_string(emitter: Emitter, string: str) -> int:
    """Return the address of a null-terminated copy of the constant `string`."""
    content = emitter.argument_types[0].literal_value.encode() + b"\0"
    name = f"string_{hashlib.sha256(content).hexdigest()[:16]}"
    constant = emitter.context.insert_unique_const(emitter.builder.module, name, cgutils.make_bytearray(content))
    return emit_word_cast(emitter.builder, constant)


@intrinsic(types.int64)
def atomic_exchange(emitter: Emitter, pointer: Pointer[int], value: int) -> int:
    return emitter.builder.atomic_rmw("xchg", pointer, value, "seq_cst")


@intrinsic(types.int64)
def hide_value(emitter: Emitter, value: int) -> int:
    """Return `value`. LLVM then cannot hoist what depends on it out of a loop, which would spill it to the stack."""
    return emitter.builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [value], side_effect=True)


def _emit_prefetch(emitter: Emitter, row: ir.Value, offset: ir.Value, is_write: bool) -> None:
    pointer = emitter.builder.bitcast(emitter.builder.gep(row, [offset]), INT64.as_pointer())
    highest_locality = INT32(3)
    data_cache = INT32(1)
    emitter.call_symbol("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(int(is_write)), highest_locality, data_cache)


@intrinsic(types.none)
def prefetch_for_read(emitter: Emitter, row: FloatPointer, offset: int) -> None:
    """The address need not be valid."""
    _emit_prefetch(emitter, row, offset, is_write=False)


@intrinsic(types.none)
def prefetch_for_write(emitter: Emitter, row: FloatPointer, offset: int) -> None:
    _emit_prefetch(emitter, row, offset, is_write=True)
