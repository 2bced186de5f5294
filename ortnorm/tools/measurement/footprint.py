"""Measures a model's peak memory and the latency of its first result."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.sessions import Runner, create_session_options

RunnerFactory = Callable[[Path, int], Callable[[Mapping[str, Any]], object]]
"""Takes a model's path and a thread count, and returns a function that runs the model on its inputs."""


@dataclass(frozen=True)
class Footprint:
    """The field names are keys in the output of `ortnorm bench --json`."""

    peak_bytes: int
    """The peak growth of the resident set while the process opened the model and ran it."""
    open_seconds: float
    first_result_seconds: float
    """The time until the first run returned, including `open_seconds`."""


def _create_default_runner(path: Path, thread_count: int) -> Runner:
    return Runner(path, create_session_options(thread_count))


def measure_footprint(
    path: Path, inputs: Mapping[str, Any], thread_count: int, create_runner: RunnerFactory = _create_default_runner
) -> Footprint:
    return run_in_fresh_process(_measure_in_current_process, path, inputs, thread_count, create_runner)


def _measure_in_current_process(
    path: Path, inputs: Mapping[str, Any], thread_count: int, create_runner: RunnerFactory
) -> Footprint:
    initial_resident_bytes = psutil.Process().memory_info().rss
    start_time = time.perf_counter()
    runner = create_runner(path, thread_count)
    open_seconds = time.perf_counter() - start_time
    runner(inputs)
    first_result_seconds = time.perf_counter() - start_time
    runner(inputs)  # ONNX Runtime allocates the block of its memory pattern on the second run.
    return Footprint(get_peak_resident_bytes() - initial_resident_bytes, open_seconds, first_result_seconds)


def get_peak_resident_bytes() -> int:
    """Return the peak resident set size of this process."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # Linux's getrusage would report the parent's peak, which survives exec.
        peak_kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return 1024 * int(peak_kibibytes)
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
