"""Record the duration of each parallel task of ortnorm's custom ops, and the serial time between them. Linux only."""

import ctypes
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import onnxruntime as ort

from custom_ops.runtime import c_api
from ortnorm.directories import create_temporary_directory

_NODE_START, _LOOP_START, _TASK_END = range(3)  # These match the enum in recorder.c.
_MAX_EVENT_COUNT = 2**20


@dataclass
class NodeTiming:
    """The timing of one execution of a custom-op node."""

    serial_seconds: float = 0.0
    loops: list[list[float]] = field(default_factory=list)
    """For each parallel loop, the seconds of each task. A step with a single task counts as serial time instead."""


@cache
def install_recorder() -> ctypes.CDLL:
    """Compile recorder.c, and install its hooks for the rest of the process.

    The first call must come before ortnorm's custom ops are registered.
    """
    macros = {name: index for name, (index, _) in c_api.FUNCTIONS.items()} | c_api.CUSTOM_OP
    macros |= {"API_VERSION": c_api.API_VERSION, "MAX_EVENT_COUNT": _MAX_EVENT_COUNT}
    flags = ["-shared", "-O2", *(f"-D{name}={value}" for name, value in macros.items())]
    source_path = Path(__file__).with_name("recorder.c")
    with create_temporary_directory() as directory:
        library_path = directory / "recorder.so"
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, source_path, "-o", library_path], check=True)
        recorder = ctypes.CDLL(str(library_path))
        ort.SessionOptions().register_custom_ops_library(str(library_path))
    return recorder


def record_node_timings(run_model: Callable[[], object]) -> list[NodeTiming]:
    """Call `run_model`, and return the timing of each custom-op node that it executes, in order."""
    recorder = install_recorder()
    event_count = ctypes.c_int64.in_dll(recorder, "event_count")
    event_count.value = 0
    run_model()
    events = (ctypes.c_int64 * 2 * _MAX_EVENT_COUNT).in_dll(recorder, "events")
    timings: list[NodeTiming] = []
    previous_nanoseconds = 0
    for index in range(event_count.value):
        kind, nanoseconds = events[index]
        elapsed_seconds = (nanoseconds - previous_nanoseconds) / 1e9
        previous_nanoseconds = nanoseconds
        if kind == _NODE_START:
            timings.append(NodeTiming())
        elif kind == _TASK_END:
            timings[-1].loops[-1].append(elapsed_seconds)
        else:
            timings[-1].serial_seconds += elapsed_seconds
            if kind == _LOOP_START:
                timings[-1].loops.append([])
    return timings
