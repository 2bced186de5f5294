"""The GEMM tile function and its weight packing, with no convolution around them."""

import itertools

import numpy as np

from benchmarks.gemm_kernels import GemmKernels
from custom_ops.platform.targets import get_target
from ortnorm.planning.arithmetic import LANES, round_up
from tests.support.native import INSTRUCTION_SETS
from tests.support.subprocesses import run_in_subprocess

ROW_COUNTS = range(1, 21)
"""Every remainder of MR."""
INPUT_CHANNELS = [1, 3, 4, 7, 64, 400]
"""The last has several blocks of panels."""
OUTPUT_CHANNELS = [1, 8, 9, 16, 24, 33, 64, 112]
"""Half panels, and every remainder of NR."""


def assert_exact_product(kernels, rng, m, k, n, accumulate):
    """Small integers make every order of summation exact. The padding of `y` must stay untouched."""
    x, weights, y = (
        rng.integers(-9, 10, shape).astype(np.float32) for shape in [(m, k), (k, n), (m + 1, round_up(n, LANES))]
    )
    expected = y.copy()
    expected[:m, :n] = x @ weights + accumulate * y[:m, :n]
    kernels.bind_product(x, kernels.pack_matrix(weights), n, y, accumulate)()
    np.testing.assert_array_equal(y, expected, f"{m}x{k}x{n}")


def compare_all_shapes():
    rng = np.random.default_rng(0)
    instruction_sets = [isa for isa in get_target().architecture.instruction_sets if isa.name in INSTRUCTION_SETS]
    assert instruction_sets
    for isa in instruction_sets:
        kernels = GemmKernels(isa)
        for case in itertools.product(ROW_COUNTS, INPUT_CHANNELS, OUTPUT_CHANNELS, [False, True]):
            assert_exact_product(kernels, rng, *case)


def test_every_tile_remainder_gives_the_exact_product():
    run_in_subprocess(compare_all_shapes)
