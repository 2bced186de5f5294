"""The GEMM tile function on one thread, beside as many multiply-adds at the processor's FMA peak."""

import statistics
from typing import Annotated

import numpy as np
import typer

from benchmarks.common import print_table
from benchmarks.gemm_kernels import GemmKernels, allocate_aligned
from custom_ops.platform.targets import get_target
from ortnorm.planning.arithmetic import LANES, round_up
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, time_interleaved

_SHAPES = [(126, 384, 1536), (12, 384, 1536), (1, 384, 1536), (96, 64, 64), (200, 144, 24), (61, 700, 333)]
"""Rows, input channels and output channels."""


def _measure_shape(kernels: GemmKernels, m: int, k: int, n: int, seconds: float) -> list[str]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((m, k), np.float32)
    packed = kernels.pack_matrix(rng.standard_normal((k, n), np.float32))
    y = allocate_aligned(m, round_up(n, LANES))
    runs = {"peak": kernels.bind_peak_loop(m * k * n), "gemm": kernels.bind_product(x, packed, n, y)}
    times = time_interleaved(runs, seconds)
    rate = m * k * n / statistics.median(times["gemm"])
    return [f"{m}x{k}x{n}", f"{rate / 1e9:.1f}", f"{Speedup.from_samples(times['peak'], times['gemm']).median:.0%}"]


def main(isa: Annotated[str, typer.Option(help="As for ORTNORM_ISA.")] = "avx2", seconds: float = 2) -> None:
    instruction_sets = {entry.name: entry for entry in get_target().architecture.instruction_sets}
    if isa not in instruction_sets:
        raise typer.BadParameter(f"isa is {isa!r}, but must be one of {', '.join(instruction_sets)}")
    kernels = GemmKernels(instruction_sets[isa])
    rows = [_measure_shape(kernels, *shape, seconds) for shape in _SHAPES]
    print(f"{describe_machine()}.\n")
    print_table(["M x K x N", "G multiply-adds a second", "of the FMA peak"], rows)


if __name__ == "__main__":
    typer.run(main)
