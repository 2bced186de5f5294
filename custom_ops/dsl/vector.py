"""Vectors of 16 lanes, with Python's arithmetic operators. LLVM splits them into the target's registers.

`load`, `store`, `splat` and `where` have their usual SIMD names.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from custom_ops.dsl.jit import INT32, INT64, Emitter, intrinsic
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Matrix, Pointer, PointerType
from ortnorm.planning.arithmetic import LANES

NONTEMPORAL_ALIGNMENT = 16
"""The alignment that a non-temporal store needs, in bytes."""

_MANTISSA_BITS = 23
_ELEMENT_BYTES = {"i16": 2, "i32": 4, "half": 2, "float": 4, "double": 8}


class Mask: ...


class Vec:
    """A scalar operand is broadcast to every lane."""

    def __add__(self, other: Self | float) -> Self: ...
    def __lt__(self, other: Self | float) -> Mask: ...
    def __neg__(self) -> Self: ...

    __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __add__
    __gt__ = __lt__
    __abs__ = __neg__


class VectorType(types.Type):
    def __init__(self, element: types.Type, lane_count: int = LANES) -> None:
        self.element = element
        self.lane_count = lane_count
        super().__init__(f"Vector({element}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element = manager.lookup(vector_type.element).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.lane_count))


_FLOAT_VECTOR = VectorType(types.float32)


def find_vector_type(*argument_types: types.Type) -> VectorType:
    return next(argument for argument in argument_types if isinstance(argument, VectorType))


def _infer_with_element(element: types.Type) -> Callable[..., VectorType]:
    """Return a typing rule: a vector of `element`, with as many lanes as the first vector argument."""
    return lambda *argument_types: VectorType(element, find_vector_type(*argument_types).lane_count)


def create_int_vector(values: Iterable[int]) -> ir.Constant:
    elements = list(values)
    return ir.VectorType(INT32, len(elements))(elements)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, INT32(0))
    return builder.shuffle_vector(first_lane, undefined, create_int_vector([0] * lane_count))


def _emit_operand(emitter: Emitter, value: ir.Value, value_type: types.Type, vector_type: VectorType) -> ir.Value:
    """Broadcast `value` if it is a scalar."""
    if value_type == vector_type:
        return value
    scalar = emitter.context.cast(emitter.builder, value, value_type, vector_type.element)
    return emit_splat(emitter.builder, scalar, vector_type.lane_count)


def _define_binary_operator(operators: list[Any], instruction: str, predicate: str = "") -> None:
    def emit_operation(emitter: Emitter, left: ir.Value, right: ir.Value) -> ir.Value:
        left_type, right_type = emitter.argument_types
        vector_type = find_vector_type(left_type, right_type)
        left = _emit_operand(emitter, left, left_type, vector_type)
        right = _emit_operand(emitter, right, right_type, vector_type)
        if predicate:
            return emitter.builder.fcmp_ordered(predicate, left, right)
        # A multiplication and an addition may fuse into an FMA, but nothing is reassociated.
        return getattr(emitter.builder, instruction)(left, right, flags=["contract"])

    infer_type = _infer_with_element(types.boolean) if predicate else find_vector_type
    for function in operators:
        for operand_types in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            intrinsic(infer_type, function, operand_types)(emit_operation)


_define_binary_operator([operator.add, operator.iadd], "fadd")
_define_binary_operator([operator.sub, operator.isub], "fsub")
_define_binary_operator([operator.mul, operator.imul], "fmul")
_define_binary_operator([operator.truediv], "fdiv")
_define_binary_operator([operator.lt], "fcmp", "<")
_define_binary_operator([operator.gt], "fcmp", ">")


@intrinsic(find_vector_type, operator.neg, (VectorType,))
def _emit_neg(emitter: Emitter, value: ir.Value) -> ir.Value:
    return emitter.builder.fneg(value)


@intrinsic(find_vector_type, abs, (VectorType,))
def _emit_abs(emitter: Emitter, value: ir.Value) -> ir.Value:
    return emitter.call_symbol(f"llvm.fabs.v{value.type.count}f32", value.type, value)


@intrinsic(find_vector_type)
def compute_square_root(emitter: Emitter, value: Vec) -> Vec:
    return emitter.call_symbol(f"llvm.sqrt.v{emitter.return_type.lane_count}f32", emitter.llvm_return_type, value)


@intrinsic(types.int64)
def count_lanes(emitter: Emitter, value: Vec) -> int:
    return INT64(emitter.argument_types[0].lane_count)


@intrinsic(types.float32)
def to_float32(emitter: Emitter, scalar: float) -> float:
    return emitter.context.cast(emitter.builder, scalar, emitter.argument_types[0], types.float32)


@intrinsic(_FLOAT_VECTOR)
def splat(emitter: Emitter, scalar: float) -> Vec:
    return _emit_operand(emitter, scalar, emitter.argument_types[0], _FLOAT_VECTOR)


@intrinsic(_infer_with_element(types.float32))
def where(emitter: Emitter, mask: Mask, if_true: Vec | float, if_false: Vec | float) -> Vec:
    _, true_type, false_type = emitter.argument_types
    return emitter.builder.select(
        mask,
        _emit_operand(emitter, if_true, true_type, emitter.return_type),
        _emit_operand(emitter, if_false, false_type, emitter.return_type),
    )


def _emit_lane_mask(builder: ir.IRBuilder, lane_count: ir.Value, vector_lanes: int = LANES) -> ir.Value:
    limit = emit_splat(builder, builder.trunc(lane_count, INT32), vector_lanes)
    return builder.icmp_signed("<", create_int_vector(range(vector_lanes)), limit)


@intrinsic(VectorType(types.boolean))
def mask_first_lanes(emitter: Emitter, lane_count: int) -> Mask:
    return _emit_lane_mask(emitter.builder, lane_count)


def _emit_conversion(builder: ir.IRBuilder, value: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    if value.type == vector_type:
        return value
    if isinstance(value.type.element, ir.IntType):  # A bfloat16 is the upper half of a float32.
        shifts = create_int_vector([16] * vector_type.count)
        return builder.bitcast(builder.shl(builder.zext(value, shifts.type), shifts), vector_type)
    is_wider = _ELEMENT_BYTES[str(vector_type.element)] > _ELEMENT_BYTES[str(value.type.element)]
    return builder.fpext(value, vector_type) if is_wider else builder.fptrunc(value, vector_type)


@intrinsic(_infer_with_element(types.float64))
def extend_to_float64(emitter: Emitter, value: Vec) -> Vec:
    return _emit_conversion(emitter.builder, value, emitter.llvm_return_type)


@intrinsic(_infer_with_element(types.float32))
def round_to_float32(emitter: Emitter, value: Vec) -> Vec:
    return _emit_conversion(emitter.builder, value, emitter.llvm_return_type)


@intrinsic(VectorType(types.float32, 2 * LANES))
def concat_vectors(emitter: Emitter, low: Vec, high: Vec) -> Vec:
    """The instructions of both halves are then interleaved, which hides the latency of a long formula."""
    return emitter.builder.shuffle_vector(low, high, create_int_vector(range(2 * LANES)))


def _emit_halves(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    half = value.type.count // 2
    return [builder.shuffle_vector(value, value, create_int_vector(range(lane, lane + half))) for lane in (0, half)]


@intrinsic(types.UniTuple(_FLOAT_VECTOR, 2))
def split_vector(emitter: Emitter, value: Vec) -> tuple[Vec, Vec]:
    return emitter.context.make_tuple(emitter.builder, emitter.return_type, _emit_halves(emitter.builder, value))


@intrinsic(VectorType(types.float32, LANES // 2))
def create_half_vector(emitter: Emitter) -> Vec:
    """Return LANES / 2 zeros."""
    return emitter.llvm_return_type(None)


@intrinsic(lambda value, example: example)
def resize_like(emitter: Emitter, value: Vec, example: Vec) -> Vec:
    """Truncate `value`, or pad it with zeros, to as many lanes as `example` has."""
    value_type = emitter.argument_types[0]
    lanes = (min(lane, value_type.lane_count) for lane in range(emitter.return_type.lane_count))
    return emitter.builder.shuffle_vector(value, emitter.get_llvm_type(value_type)(None), create_int_vector(lanes))


@intrinsic(lambda vector: vector.element)
def reduce_sum(emitter: Emitter, value: Vec) -> float:
    """Add the lanes pairwise."""
    partial_sums: ir.Value = value
    while partial_sums.type.count > 1:
        partial_sums = emitter.builder.fadd(*_emit_halves(emitter.builder, partial_sums))
    return emitter.builder.extract_element(partial_sums, INT32(0))


def maximum(left: Vec, right: Vec) -> Vec:
    """The result is `right` where either is NaN."""
    return where(left > right, left, right)


@intrinsic(lambda vector: vector.element)
def reduce_max(emitter: Emitter, value: Vec) -> float:
    """No lane may be NaN."""
    maxima: ir.Value = value
    while maxima.type.count > 1:
        low, high = _emit_halves(emitter.builder, maxima)
        maxima = emitter.builder.select(emitter.builder.fcmp_ordered(">", low, high), low, high)
    return emitter.builder.extract_element(maxima, INT32(0))


@intrinsic(find_vector_type)
def create_power_of_two(emitter: Emitter, biased_exponent: Vec) -> Vec:
    """Return 2 ** (n - 127) for the integer n in the low bits of each lane, or 0 for n = 0."""
    builder = emitter.builder
    shifts = create_int_vector([_MANTISSA_BITS] * emitter.return_type.lane_count)
    return builder.bitcast(builder.shl(builder.bitcast(biased_exponent, shifts.type), shifts), emitter.llvm_return_type)


def _emit_integer_comparison(emitter: Emitter, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """Non-negative floats have the same order as their bit patterns, with NaN above infinity."""
    builder = emitter.builder
    integer_type = ir.VectorType(INT32, LANES)
    operands = builder.bitcast(left, integer_type), builder.bitcast(right, integer_type)
    return builder.bitcast(emitter.call_symbol(f"llvm.{name}.v{LANES}i32", integer_type, *operands), left.type)


def _emit_integer_reduction(emitter: Emitter, name: str, value: ir.Value) -> ir.Value:
    bits = emitter.builder.bitcast(value, ir.VectorType(INT32, LANES))
    result = emitter.call_symbol(f"llvm.vector.reduce.{name}.v{LANES}i32", INT32, bits)
    return emitter.builder.bitcast(result, ir.FloatType())


@intrinsic(_FLOAT_VECTOR)
def max_nonnegative(emitter: Emitter, left: Vec, right: Vec) -> Vec:
    """It is wrong for negative values, as are the other `nonnegative` functions. NaN is the largest value."""
    return _emit_integer_comparison(emitter, "smax", left, right)


@intrinsic(_FLOAT_VECTOR)
def min_nonnegative(emitter: Emitter, left: Vec, right: Vec) -> Vec:
    return _emit_integer_comparison(emitter, "smin", left, right)


@intrinsic(types.float32)
def reduce_max_nonnegative(emitter: Emitter, value: Vec) -> float:
    return _emit_integer_reduction(emitter, "smax", value)


@intrinsic(types.float32)
def reduce_min_nonnegative(emitter: Emitter, value: Vec) -> float:
    return _emit_integer_reduction(emitter, "smin", value)


def _emit_block_interleave(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, width: int) -> list[ir.Value]:
    """Cut both vectors into blocks of `width` lanes. Return their even blocks, interleaved, and their odd blocks."""
    lane_count = left.type.count
    even_lanes = [lane - width + lane_count if lane // width % 2 else lane for lane in range(lane_count)]
    odd_lanes = [lane + width for lane in even_lanes]
    return [builder.shuffle_vector(left, right, create_int_vector(lanes)) for lanes in (even_lanes, odd_lanes)]


@intrinsic(lambda left, right, width: _FLOAT_VECTOR if isinstance(width, types.IntegerLiteral) else None)
def pairwise_max_nonnegative(emitter: Emitter, left: Vec, right: Vec, width: int) -> Vec:
    """Reduce each pair of adjacent blocks of `width` lanes to one. The results of `left` and `right` alternate."""
    blocks = _emit_block_interleave(emitter.builder, left, right, emitter.argument_types[2].literal_value)
    return _emit_integer_comparison(emitter, "smax", *blocks)


def emit_vector_pointer(builder: ir.IRBuilder, row: ir.Value, offset: ir.Value, vector_lanes: int) -> ir.Value:
    return builder.bitcast(builder.gep(row, [offset]), ir.VectorType(row.type.pointee, vector_lanes).as_pointer())


def _emit_load(emitter: Emitter, row: ir.Value, offset: ir.Value, lane_count: ir.Value | int) -> ir.Value:
    builder = emitter.builder
    vector_lanes = emitter.return_type.lane_count
    pointer = emit_vector_pointer(builder, row, offset, vector_lanes)
    memory_type = pointer.type.pointee
    element_bytes = _ELEMENT_BYTES[str(memory_type.element)]
    if isinstance(lane_count, int):  # It is the default, and no LLVM value.
        value = builder.load(pointer, align=element_bytes)
    else:
        name = f"llvm.masked.load.v{vector_lanes}f{8 * element_bytes}.p0"
        mask = _emit_lane_mask(builder, lane_count, vector_lanes)
        value = emitter.call_symbol(name, memory_type, pointer, INT32(element_bytes), mask, memory_type(None))
    return _emit_conversion(builder, value, emitter.llvm_return_type)


@intrinsic(lambda row, *_: VectorType(types.float64) if row.element == types.float64 else _FLOAT_VECTOR)
def load(emitter: Emitter, row: Pointer[float] | Vec, offset: int, lane_count: int = LANES) -> Vec:
    """Lanes from `lane_count` on are zero, and are not read. Float16 is converted to float32.

    If `row` is a vector, it is the result for any `offset`.
    """
    if not isinstance(emitter.argument_types[0], PointerType):
        return row  # type: ignore[return-value]
    return _emit_load(emitter, row, offset, lane_count)


@intrinsic(lambda example, *_: example)
def load_like(emitter: Emitter, example: Vec, row: Pointer[float], offset: int, lane_count: int = LANES) -> Vec:
    """Like `load`, but the result has as many lanes as `example`."""
    return _emit_load(emitter, row, offset, lane_count)


@intrinsic(types.none)
def store(emitter: Emitter, row: Pointer[float], offset: int, value: Vec, lane_count: int = LANES) -> None:
    """Convert `value` to the dtype of `row`, and store up to `lane_count` of its lanes."""
    builder = emitter.builder
    vector_lanes = emitter.argument_types[2].lane_count
    pointer = emit_vector_pointer(builder, row, offset, vector_lanes)
    element_bytes = _ELEMENT_BYTES[str(pointer.type.pointee.element)]
    converted = _emit_conversion(builder, value, pointer.type.pointee)
    if isinstance(lane_count, int):
        builder.store(converted, pointer, align=element_bytes)
    else:
        name = f"llvm.masked.store.v{vector_lanes}f{8 * element_bytes}.p0"
        mask = _emit_lane_mask(builder, lane_count, vector_lanes)
        emitter.call_symbol(name, ir.VoidType(), converted, pointer, INT32(element_bytes), mask)


@intrinsic(types.none)
def store_nontemporal(emitter: Emitter, row: Pointer[float], offset: int, value: Vec) -> None:
    """Bypass the caches. The address must be a multiple of NONTEMPORAL_ALIGNMENT."""
    builder = emitter.builder
    pointer = emit_vector_pointer(builder, row, offset, LANES)
    memory_type = pointer.type.pointee
    # The empty assembly keeps LLVM from merging this store with a plain one in another branch, which drops the hint.
    barrier_type = ir.FunctionType(ir.VoidType(), [])
    builder.asm(barrier_type, "", "", [], side_effect=True)
    instruction = builder.store(_emit_conversion(builder, value, memory_type), pointer, align=NONTEMPORAL_ALIGNMENT)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
    builder.asm(barrier_type, "", "", [], side_effect=True)


@intrinsic(lambda values, _: values if values.rank == 1 else _FLOAT_VECTOR)
def broadcast_to_row(emitter: Emitter, values: FloatPointer | Matrix, row: int) -> FloatPointer | Vec:
    """Return the operand of `load` for `row`.

    A pointer has one value for each column, and is the same for all rows. A matrix has one value for each row.
    """
    if emitter.argument_types[0].rank == 1:
        return values  # type: ignore[return-value]
    builder = emitter.builder
    pointer, stride = (builder.extract_value(values, member) for member in range(2))
    return emit_splat(builder, builder.load(builder.gep(pointer, [builder.mul(row, stride)])), LANES)


@intrinsic(lambda source, target, size: types.none if isinstance(size, types.IntegerLiteral) else None)
def transpose_square(emitter: Emitter, source: Matrix, target: Matrix, size: int) -> None:
    """Transpose float32 in registers. Each round swaps the off-diagonal blocks of half the previous round's size."""
    builder = emitter.builder
    row_count = emitter.argument_types[2].literal_value
    row_type = ir.VectorType(ir.FloatType(), row_count)

    def list_row_pointers(matrix: ir.Value) -> list[ir.Value]:
        pointer, stride = (builder.extract_value(matrix, member) for member in range(2))
        offsets = (builder.mul(stride, stride.type(row)) for row in range(row_count))
        return [builder.bitcast(builder.gep(pointer, [offset]), row_type.as_pointer()) for offset in offsets]

    rows = [builder.load(pointer, align=FLOAT_BYTES) for pointer in list_row_pointers(source)]
    width = row_count // 2
    while width:
        for upper in range(row_count):
            if upper // width % 2 == 0:
                lower = upper + width
                rows[upper], rows[lower] = _emit_block_interleave(builder, rows[upper], rows[lower], width)
        width //= 2
    for row, pointer in zip(rows, list_row_pointers(target), strict=True):
        builder.store(row, pointer, align=FLOAT_BYTES)
