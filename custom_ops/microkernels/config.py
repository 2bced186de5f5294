"""The register blocking of the GEMM and depthwise microkernels, for each dtype and instruction set."""

from typing import NamedTuple

from numba import typeof, types

from custom_ops.dsl.jit import Emitter, intrinsic
from custom_ops.dsl.link_constants import declare_link_constant, define_link_constant
from custom_ops.dsl.memory import View3D
from ortnorm.planning.tuning import Isa
from ortnorm.schemas.dtypes import DType


class GemmConfig(NamedTuple):
    mr: int
    """The rows whose accumulators stay in registers."""
    nr: int
    """The same for the panels."""
    single_row_nr: int
    """The panels for a single row, whose sums would otherwise wait for each other. Two rows take half as many."""
    depthwise_mr: int = 0
    """The pixels whose accumulators the depthwise microkernel keeps in registers."""
    depthwise_lanes: int = 0
    """The same for the channels: a whole vector or half of one."""
    k_unroll: int = 4


GEMM_CONFIGS = {
    (DType.FLOAT32, Isa.SSE2): GemmConfig(mr=2, nr=1, single_row_nr=2, depthwise_mr=4, depthwise_lanes=8),
    (DType.FLOAT32, Isa.AVX2): GemmConfig(mr=6, nr=1, single_row_nr=4, depthwise_mr=7, depthwise_lanes=8),
    (DType.FLOAT32, Isa.AVX512): GemmConfig(mr=6, nr=4, single_row_nr=4, depthwise_mr=7, depthwise_lanes=16),
    (DType.FLOAT32, Isa.NEON): GemmConfig(mr=6, nr=1, single_row_nr=4, depthwise_mr=7, depthwise_lanes=8),
    (DType.INT16, Isa.AVX2): GemmConfig(mr=6, nr=1, single_row_nr=4),
    (DType.INT16, Isa.AVX512): GemmConfig(mr=6, nr=4, single_row_nr=4),
}

_SYMBOLS = {dtype: f"ortnorm_gemm_config_{dtype.name.lower()}" for dtype, _ in GEMM_CONFIGS}
_CONSTANTS = {dtype: declare_link_constant(GemmConfig, symbol) for dtype, symbol in _SYMBOLS.items()}


def _select_constant(weights: types.Type) -> GemmConfig:
    """Float weights of 16 bits are widened as they are loaded, so they use the entry for float32."""
    return _CONSTANTS[DType.INT16 if weights.element == types.int32 else DType.FLOAT32]


@intrinsic(lambda weights: typeof(_select_constant(weights)))
def get_gemm_config(emitter: Emitter, weights: View3D) -> GemmConfig:
    """Return the entry for `weights` and the instruction set that is being compiled, as constants."""
    constant = _select_constant(emitter.argument_types[0])
    return emitter.context.get_constant_generic(emitter.builder, emitter.return_type, constant)


def define_gemm_configs(isa: Isa) -> str:
    """Return LLVM IR. A dtype that has no entry is never used, and links to that of float32."""
    return "\n".join(
        define_link_constant(symbol, GEMM_CONFIGS.get((dtype, isa), GEMM_CONFIGS[DType.FLOAT32, isa]))
        for dtype, symbol in _SYMBOLS.items()
    )
