"""The algorithms that convolve along one axis. Each is `y = Aᵀ [(G w) ⊙ (Bᵀ x)]`, with one product at each *point*.

`custom_ops/microkernels/transforms.py` generates the three matrices from this table.
"""

import math
from enum import IntEnum
from typing import NamedTuple


class AlgorithmFamily(IntEnum):
    DIRECT = 0
    """No transform: the GEMM sums over the taps."""
    TOOM_COOK = 1
    """Winograd's algorithm."""
    UPSAMPLED_TOOM_COOK = 2
    """The same for an input that is upsampled by 2. Its transform is zero at one point, which is skipped."""
    FOURIER = 3
    """A real FFT, with three real products for each complex one."""


class ConvAlgorithm(NamedTuple):
    family: AlgorithmFamily
    tap_count: int
    """A shorter kernel is padded with zeros."""
    input_count: int
    """The number of inputs in one tile."""
    point_count: int
    error_amplification: float
    """The rounding error, relative to a direct sum's. The factors of several axes multiply."""
    transform_cost: float = 1.0
    """The relative time of the transforms, for each point."""


def count_tile_outputs(algorithm: ConvAlgorithm) -> int:
    return algorithm.input_count - algorithm.tap_count + 1


def _declare_toom_cook(output_count: int, tap_count: int, error_amplification: float) -> ConvAlgorithm:
    input_count = output_count + tap_count - 1
    return ConvAlgorithm(AlgorithmFamily.TOOM_COOK, tap_count, input_count, input_count, error_amplification)


def _declare_fft(length: int, tap_count: int) -> ConvAlgorithm:
    return ConvAlgorithm(
        family=AlgorithmFamily.FOURIER,
        tap_count=tap_count,
        input_count=length,
        point_count=3 * length // 2 - 1,
        error_amplification=1.4,
        transform_cost=0.55 * math.log2(length / 4),
    )


DIRECT = 0
"""The index of the direct algorithm."""
ALGORITHMS = (
    ConvAlgorithm(AlgorithmFamily.DIRECT, 1, 1, 1, error_amplification=1.0, transform_cost=0.0),
    _declare_toom_cook(3, 2, error_amplification=1.4),
    _declare_toom_cook(4, 2, error_amplification=2.1),
    _declare_toom_cook(5, 2, error_amplification=3.1),
    _declare_toom_cook(2, 3, error_amplification=1.3),
    _declare_toom_cook(4, 3, error_amplification=2.7),
    _declare_toom_cook(6, 3, error_amplification=6.8),
    _declare_toom_cook(3, 4, error_amplification=2.5),
    _declare_toom_cook(2, 5, error_amplification=2.3),
    ConvAlgorithm(AlgorithmFamily.UPSAMPLED_TOOM_COOK, 3, 6, 5, error_amplification=5.5),
    *(_declare_fft(16, tap_count) for tap_count in (5, 7, 9)),
    *(_declare_fft(32, tap_count) for tap_count in (5, 7, 9, 11, 16)),
    *(_declare_fft(64, tap_count) for tap_count in (11, 16, 32)),
)
ALGORITHM_COUNT = len(ALGORITHMS)
