"""Detects the instruction sets of the processor."""

from llvmlite import ir
from numba import types

from custom_ops.dsl.jit import INT32, INT64, Emitter, intrinsic
from custom_ops.platform.targets import X86, get_target

_EAX, _EBX, _ECX = range(3)
_BASELINE, _AVX2, _AVX512 = range(3)


def _create_mask(*bits: int) -> int:
    return sum(1 << bit for bit in bits)


# The CPUID bits that x86-64-v3 and x86-64-v4 require, and the register state that the operating system must save.
_V3_LEAF_1 = _create_mask(0, 9, 12, 13, 19, 20, 22, 23, 27, 28, 29)
_V3_LEAF_7 = _create_mask(3, 5, 8)
_V3_STATE = _create_mask(1, 2)
_V4_LEAF_7 = _create_mask(16, 17, 28, 30, 31)
_V4_STATE = _create_mask(5, 6, 7)
_VNNI_LEAF_7 = _create_mask(11)


@intrinsic(types.UniTuple(types.int64, 3))
def _read_cpuid(emitter: Emitter, leaf: int) -> tuple[int, int, int]:
    builder = emitter.builder
    signature = ir.FunctionType(ir.LiteralStructType([INT32] * 4), [INT32, INT32])
    inputs = [builder.trunc(leaf, INT32), INT32(0)]
    registers = builder.asm(signature, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", inputs, side_effect=True)
    values = [builder.zext(builder.extract_value(registers, index), INT64) for index in range(3)]
    return emitter.context.make_tuple(builder, emitter.return_type, values)


@intrinsic(types.int64)
def _read_xcr0(emitter: Emitter) -> int:
    signature = ir.FunctionType(INT32, [INT32])
    state = emitter.builder.asm(signature, "xgetbv", "={ax},{cx},~{dx}", [INT32(0)], side_effect=True)
    return emitter.builder.zext(state, INT64)


def _has_all_bits(value: int, mask: int) -> bool:
    return value & mask == mask


def _detect_x86_isa_index() -> int:
    if _read_cpuid(0)[_EAX] < 7 or not _has_all_bits(_read_cpuid(1)[_ECX], _V3_LEAF_1):
        return _BASELINE
    features = _read_cpuid(7)[_EBX]
    state = _read_xcr0()
    if not (_has_all_bits(features, _V3_LEAF_7) and _has_all_bits(state, _V3_STATE)):
        return _BASELINE
    return _AVX512 if _has_all_bits(features, _V4_LEAF_7) and _has_all_bits(state, _V4_STATE) else _AVX2


def _has_x86_int16_gemm(isa_index: int) -> bool:
    return isa_index == _AVX2 or (isa_index == _AVX512 and _has_all_bits(_read_cpuid(7)[_ECX], _VNNI_LEAF_7))


has_fast_int16 = _has_x86_int16_gemm if get_target().architecture == X86 else lambda isa_index: False
"""Return whether int16 products are faster than float32 ones. With NEON, or AVX-512 without VNNI, they are not."""
detect_isa_index = _detect_x86_isa_index if get_target().architecture == X86 else lambda: _BASELINE
"""Return the index, in `Architecture.instruction_sets`, of the best one that this processor supports."""
