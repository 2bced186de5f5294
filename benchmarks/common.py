"""Output helpers for the benchmarks, and the setup of the peers: the runtimes that ortnorm is compared with."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ortnorm.directories import get_cache_directory
from ortnorm.tools.measurement.machine import describe_machine

ORT = "onnxruntime"
ORTNORM = "ortnorm"
OPENVINO = "openvino"
NCNN = "ncnn"
CACHE_DIRECTORY = get_cache_directory() / "benchmarks"

# By default, ncnn's OpenMP workers spin for 200 ms after a run. 2 ms is enough to keep them active between layers.
os.environ.setdefault("KMP_BLOCKTIME", "2")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE_DIRECTORY / "inductor"))
# OpenVINO sends telemetry on import, unless importing this module fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


class UnsupportedCaseError(Exception):
    """A peer cannot run a benchmark case."""


def summarize_error(error: Exception) -> str:
    """Return up to 160 characters of the first line of `error`'s message, or its type name if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def time_call(function: Callable[[], object]) -> float:
    """Call `function` once, and return the elapsed seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table."""
    for row in headers, ["---"] * len(headers), *rows:
        print("| " + " | ".join(row) + " |")
    print()


def write_json(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` to `path`, with a description of the machine and the versions of the peers."""
    installed_versions = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {name: installed_versions.get(name) for name in (ORT, OPENVINO, NCNN, "torch")}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": describe_machine(), "versions": versions, "rows": rows}, indent=1) + "\n")


def create_openvino_request(model: Path | bytes, inputs: dict[str, np.ndarray], thread_count: int) -> Any:
    """Return a float32 inference request with static shapes. It owns a copy of `inputs`, so a run copies no input."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_CPU_PINNING": False,  # Pinning would apply to the calling thread, which the other peers also use.
    }
    request = core.compile_model(graph, "CPU", config).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, ov.Tensor(np.array(array)))
    return request


def create_ncnn_network(thread_count: int) -> Any:
    """Return an empty `ncnn.Net` that uses float32 for arithmetic and storage."""
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = thread_count
    network.opt.openmp_blocktime = int(os.environ["KMP_BLOCKTIME"])
    for option in "vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage":
        setattr(network.opt, f"use_{option}", False)
    return network


def convert_with_pnnx(source_path: Path, input_shape: Sequence[int], output_stem: Path) -> None:
    """Convert a model for ncnn. On success, write `output_stem` with the suffixes `.param` and `.bin`."""
    import pnnx

    with tempfile.TemporaryDirectory(dir=output_stem.parent) as working_directory:
        # pnnx writes its intermediate files to the directory of its input.
        symlink = Path(working_directory, f"net{source_path.suffix}")
        symlink.symlink_to(source_path)
        command = [pnnx.EXEC_PATH, symlink.name, f"inputshape={list(input_shape)}".replace(" ", ""), "fp16=0"]
        subprocess.run(command, cwd=working_directory, capture_output=True, check=False)
        for suffix in ".bin", ".param":
            converted_path = Path(working_directory, f"net.ncnn{suffix}")
            if converted_path.exists():
                converted_path.rename(output_stem.with_suffix(suffix))
