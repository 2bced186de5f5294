"""A dense matrix product on the GEMM tile function alone, and a loop that runs at the FMA peak."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit

from custom_ops.dsl.collect import generate_llvm_ir
from custom_ops.dsl.ffi import export_function
from custom_ops.dsl.jit import JIT_OPTIONS
from custom_ops.dsl.memory import FloatPointer, WordPointer, add_axis, allocate_stack, copy_to_stack
from custom_ops.dsl.vector import load, splat, store
from custom_ops.microkernels.config import GEMM_CONFIGS, get_gemm_config
from custom_ops.microkernels.gemm import GemmInput, GemmParams, TapOffset, Taps
from custom_ops.microkernels.output import create_plain_store
from custom_ops.platform.targets import InstructionSet
from custom_ops.primitives.gemm import compute_gemm_tile, pack_weights
from custom_ops.standalone import StandaloneModule
from ortnorm.planning.arithmetic import LANES, ceil_div, round_up
from ortnorm.schemas.dtypes import DType

_MAX_CHAINS = 24


@njit(**JIT_OPTIONS)
def _pack_matrix(weights: int, k: int, n: int, packed: int) -> None:
    matrix = add_axis(add_axis(FloatPointer(weights), 1), n)
    panels = add_axis(add_axis(FloatPointer(packed), LANES), k * LANES)
    for panel in range(ceil_div(n, LANES)):
        pack_weights(matrix[:, panel * LANES :], k, min(LANES, n - panel * LANES), panels[panel])


@njit(**JIT_OPTIONS)
def _multiply_matrices(x: int, row_offsets: int, packed: int, y: int, m: int, k: int, n: int, accumulate: int) -> None:
    params = GemmParams(
        input=GemmInput(add_axis(FloatPointer(x), 0), WordPointer(row_offsets), m, 0, (0, m * k)),
        taps=Taps(copy_to_stack(TapOffset(0, 0)), 1, k),
        weights=add_axis(add_axis(FloatPointer(packed), 0), k * LANES),
        column_count=n,
        pads_half_panel=False,
        output=add_axis(add_axis(FloatPointer(y), round_up(n, LANES)), 0),
        store_ops=create_plain_store(accumulate != 0),
        scales=None,
    )
    compute_gemm_tile(params, 1)


@njit(**JIT_OPTIONS)
def _run_fma_chains(values: int, iteration_count: int) -> None:
    """Run as many independent FMA chains as the microkernel has accumulators, with no memory access."""
    vectors = add_axis(FloatPointer(values), LANES)
    chains = allocate_stack(_MAX_CHAINS, splat(0))
    config = get_gemm_config(add_axis(vectors, 0))
    chain_count = config.mr * config.nr
    factor = load(vectors[_MAX_CHAINS], 0)
    for index in range(chain_count):
        chains[index] = load(vectors[index], 0)
    for _ in range(iteration_count):
        for index in range(chain_count):
            chains[index] = chains[index] * factor + factor
    for index in range(chain_count):
        store(vectors[index], 0, chains[index])


def _export_functions(word: int) -> None:
    export_function(_pack_matrix, (word, word, word, word), "pack_matrix")
    export_function(_multiply_matrices, (word, word, word, word, word, word, word, word), "multiply_matrices")
    export_function(_run_fma_chains, (word, word), "run_fma_chains")


@cache
def _collect_source() -> str:
    return generate_llvm_ir(_export_functions)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Float32 zeros that start at a cache line, as a scratchpad does."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + size].reshape(shape)


def _bind_arrays(function: Callable[..., None], arrays: list[np.ndarray], *integers: int) -> Callable[[], None]:
    """Take the addresses now, so that a timed call does not. The closure keeps the arrays alive."""
    addresses = [array.ctypes.data for array in arrays]
    return lambda _arrays=arrays: function(*addresses, *integers)  # type: ignore[misc]


class GemmKernels:
    def __init__(self, instruction_set: InstructionSet) -> None:
        self._module = StandaloneModule(
            _collect_source(), instruction_set, ["pack_matrix", "multiply_matrices", "run_fma_chains"]
        )
        self._pack_matrix = self._module.get_function("pack_matrix", 4)
        self._multiply_matrices = self._module.get_function("multiply_matrices", 8)
        self._run_fma_chains = self._module.get_function("run_fma_chains", 2)
        config = GEMM_CONFIGS[DType.FLOAT32, instruction_set.isa]
        self._chain_count = config.mr * config.nr

    def pack_matrix(self, weights: np.ndarray) -> np.ndarray:
        k, n = weights.shape
        packed = allocate_aligned(ceil_div(n, LANES), k, LANES)
        self._pack_matrix(weights.ctypes.data, k, n, packed.ctypes.data)
        return packed

    def bind_product(
        self, x: np.ndarray, packed: np.ndarray, n: int, y: np.ndarray, accumulate: bool = False
    ) -> Callable[[], None]:
        """Return a function that computes the product. The rows of `y` are whole panels, of which `n` columns count."""
        m, k = x.shape
        row_offsets = np.arange(m, dtype=np.int64) * k
        return _bind_arrays(self._multiply_matrices, [x, row_offsets, packed, y], m, k, n, accumulate)

    def bind_peak_loop(self, multiply_add_count: int) -> Callable[[], None]:
        values = np.full((_MAX_CHAINS + 1, LANES), 0.5, np.float32)
        return _bind_arrays(self._run_fma_chains, [values], multiply_add_count // (self._chain_count * LANES))
