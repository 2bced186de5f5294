"""Describes the hardware and the runtime, which every reported timing needs as its context."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import onnxruntime as ort
from numpy._core._multiarray_umath import __cpu_features__

from ortnorm.tools.measurement.sessions import get_default_thread_count


def _get_processor_name() -> str:
    with suppress(OSError):  # `platform.processor` does not return the model name on Linux.
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe_machine() -> str:
    parts = [_get_processor_name()]
    if __cpu_features__.get("AVX512F"):
        parts.append("AVX-512")
    elif __cpu_features__.get("AVX2"):
        parts.append("AVX2")
    parts.append(f"{get_default_thread_count()} cores")
    if isa_limit := os.environ.get("ORTNORM_ISA"):
        parts.append(f"ORTNORM_ISA={isa_limit}")
    parts.append(f"ONNX Runtime {ort.__version__}")
    return ", ".join(parts)
