"""Vectors of int32, and of pairs of int16. A pair has the size of a float32, so both use the same panels and offsets.

The functions that the GEMM microkernel calls take either kind of vector.
"""

from llvmlite import ir
from numba import types

from custom_ops.dsl.jit import INT32, Emitter, intrinsic
from custom_ops.dsl.memory import FloatPointer, Int16PairPointer, View3D
from custom_ops.dsl.vector import Vec, VectorType, create_int_vector, emit_splat, emit_vector_pointer
from ortnorm.planning.arithmetic import LANES
from ortnorm.planning.tuning import Isa

ROUNDING_SHIFT = 1.5 * 2**23
"""Adding it rounds a float32 to an integer, with ties to even, which the low bits of the sum then hold."""
INT16_BITS = 16
INT16_MASK = 2**INT16_BITS - 1

_INT16 = ir.IntType(16)
_MULTIPLY_ADD_SYMBOL = "ortnorm_multiply_add_pairs"
_BARRIER_ATTRIBUTES = "nounwind memory(inaccessiblemem: readwrite)"
"""Without them, the weights are loaded again for each row."""


def _define_avx2_products(name: str, first_lane: int) -> str:
    """The empty assembly keeps both multiplications before the additions, which otherwise take their ports."""
    lanes = ", ".join(f"i32 {lane}" for lane in range(first_lane, first_lane + LANES // 2))
    halves = "".join(
        f"%{name}_{operand} = shufflevector <16 x i32> %{operand}, <16 x i32> poison, <8 x i32> <{lanes}>\n"
        for operand in ("sums", "left", "right")
    )
    return f"""{halves}
        %{name}_a = bitcast <8 x i32> %{name}_left to <16 x i16>
        %{name}_b = bitcast <8 x i32> %{name}_right to <16 x i16>
        %{name}_dot = call <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16> %{name}_a, <16 x i16> %{name}_b)
        %{name}_products = call <8 x i32> asm sideeffect "", "=x,0"(<8 x i32> %{name}_dot) {_BARRIER_ATTRIBUTES}"""


def _define_avx2_sums(name: str) -> str:
    """The empty assembly keeps LLVM from reassociating the sums, which would spill the accumulators."""
    return f"""%{name}_total = add <8 x i32> %{name}_sums, %{name}_products
        %{name} = call <8 x i32> asm sideeffect "", "=x,0"(<8 x i32> %{name}_total) {_BARRIER_ATTRIBUTES}"""


def define_pair_multiply_add(isa: Isa) -> str:
    """Return LLVM IR. Only AVX2 and AVX-512 run it, and the latter needs VNNI."""
    declaration = ""
    body = "unreachable"
    if isa == Isa.AVX2:
        declaration = "declare <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16>, <16 x i16>)"
        lanes = ", ".join(f"i32 {lane}" for lane in range(LANES))
        body = f"""{_define_avx2_products("low", 0)}
            {_define_avx2_products("high", LANES // 2)}
            {_define_avx2_sums("low")}
            {_define_avx2_sums("high")}
            %result = shufflevector <8 x i32> %low, <8 x i32> %high, <16 x i32> <{lanes}>
            ret <16 x i32> %result"""
    elif isa == Isa.AVX512:
        instruction = "@llvm.x86.avx512.vpdpwssd.512"
        declaration = f"declare <16 x i32> {instruction}(<16 x i32>, <16 x i32>, <16 x i32>)"
        body = f"""%result = call <16 x i32> {instruction}(<16 x i32> %sums, <16 x i32> %left, <16 x i32> %right)
            ret <16 x i32> %result"""
    parameters = "<16 x i32> %sums, <16 x i32> %left, <16 x i32> %right"
    return f"{declaration}\ndefine <16 x i32> @{_MULTIPLY_ADD_SYMBOL}({parameters}) alwaysinline {{\n{body}\n}}"


def _infer_sum_type(example: VectorType, weights: types.Type) -> VectorType:
    return VectorType(types.int32) if weights.element == types.int32 else example


@intrinsic(_infer_sum_type)
def create_zero_sums(emitter: Emitter, example: Vec, weights: View3D) -> Vec:
    """Return a whole vector of int32 if `weights` are pairs, and otherwise floats with the lanes of `example`."""
    return emitter.llvm_return_type(None)


@intrinsic(lambda example, *_: example)
def broadcast_like(emitter: Emitter, example: Vec, row: FloatPointer, offset: int) -> Vec:
    """Return `row[offset]` in as many lanes as `example` has."""
    builder = emitter.builder
    return emit_splat(builder, builder.load(builder.gep(row, [offset])), emitter.return_type.lane_count)


@intrinsic(lambda sums, *_: sums)
def multiply_add(emitter: Emitter, sums: Vec, left: Vec, right: Vec) -> Vec:
    """Return `sums + left * right`. For pairs, both products of a lane are added to it."""
    if emitter.return_type.element == types.int32:
        return emitter.call_symbol(_MULTIPLY_ADD_SYMBOL, emitter.llvm_return_type, sums, left, right)
    builder = emitter.builder
    return builder.fadd(sums, builder.fmul(left, right, flags=["contract"]), flags=["contract"])


@intrinsic(lambda sums: VectorType(types.float32, sums.lane_count))
def convert_to_float32(emitter: Emitter, sums: Vec) -> Vec:
    is_float = emitter.argument_types[0] == emitter.return_type
    return sums if is_float else emitter.builder.sitofp(sums, emitter.llvm_return_type)


def _emit_rounded_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The low 16 bits of each lane are the rounded value. Unlike `fptosi`, this is defined for NaN."""
    shifted = builder.fadd(value, value.type([ROUNDING_SHIFT] * LANES), flags=["contract"])
    return builder.bitcast(shifted, ir.VectorType(INT32, LANES))


@intrinsic(types.none)
def store_int16(emitter: Emitter, row: Int16PairPointer, offset: int, value: Vec) -> None:
    """Round `value`, and store it as 8 pairs of adjacent lanes. `offset` counts int16 values."""
    builder = emitter.builder
    pointer = emit_vector_pointer(builder, builder.bitcast(row, _INT16.as_pointer()), offset, LANES)
    builder.store(builder.trunc(_emit_rounded_bits(builder, value), pointer.type.pointee), pointer, align=2)


@intrinsic(types.none)
def store_pairs(emitter: Emitter, row: Int16PairPointer, first: Vec, second: Vec) -> None:
    """Round both vectors, and store 16 pairs that have one lane of each."""
    builder = emitter.builder
    low = builder.and_(_emit_rounded_bits(builder, first), create_int_vector([INT16_MASK] * LANES))
    high = builder.shl(_emit_rounded_bits(builder, second), create_int_vector([INT16_BITS] * LANES))
    builder.store(builder.or_(low, high), emit_vector_pointer(builder, row, INT32(0), LANES), align=4)
