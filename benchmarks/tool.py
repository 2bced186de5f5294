"""Benchmark the optimizer itself: its peak memory, its scaling with graph size, and its speed against onnxslim."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx

import ortnorm
from benchmarks.common import print_table, time_call
from ortnorm.tools import demo
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import MODELS

_SCRIPTS_DIRECTORY = Path(sys.executable).parent
_EXTERNAL_DATA_FILENAME = "large.data"


def _time_command(*command: str | Path) -> float:
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True))


def _time_ortnorm_command(*arguments: str | Path) -> float:
    return _time_command(sys.executable, "-m", "ortnorm", *arguments)


def _compare_with_onnxslim(output_path: Path) -> None:
    paths = {model.name: fetch_model(model) for model in MODELS}
    ortnorm_seconds = {}
    onnxslim_seconds = {}
    for name, path in paths.items():
        ortnorm_seconds[name] = _time_ortnorm_command("optimize", path, output_path)
        onnxslim_seconds[name] = _time_command(_SCRIPTS_DIRECTORY / "onnxslim", path, output_path)
    rows = [[name, f"{ortnorm_seconds[name]:.1f} s", f"{onnxslim_seconds[name]:.1f} s"] for name in paths]
    rows.append(["all", f"{sum(ortnorm_seconds.values()):.1f} s", f"{sum(onnxslim_seconds.values()):.1f} s"])
    print_table(["model", "ortnorm optimize", "onnxslim"], rows)


def _time_demo_optimization(block_count: int) -> tuple[int, float]:
    """Return the node count of the demo model with `block_count` blocks, and the seconds that optimizing it takes."""
    model, _ = demo.build_demo_model(block_count, channel_count=32)
    start_time = time.perf_counter()
    node_count = ortnorm.optimize(model).report.nodes_before
    return node_count, time.perf_counter() - start_time


def _measure_graph_size_scaling() -> None:
    _time_demo_optimization(3)  # This call is a warm-up.
    small_node_count, small_seconds = _time_demo_optimization(40)
    large_node_count, large_seconds = _time_demo_optimization(400)
    print(
        f"- {small_node_count} nodes take {small_seconds:.2f} s and {large_node_count} take {large_seconds:.2f} s: "
        f"{large_seconds / small_seconds:.1f}x"
    )


def _write_large_model(path: Path) -> None:
    """Write a chain of Conv and BatchNormalization pairs, with its weights as external data."""
    layer_count = 24
    channels = 1024
    body = "".join(
        f"c{index} = Conv (x{index}, w{index})  x{index + 1} = BatchNormalization (c{index}, g, g, g, g)"
        for index in range(layer_count)
    )
    graph = f"large (float[1,{channels},H,W] x0) => (float[] x{layer_count}) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    rng = np.random.default_rng(0)
    for index in range(layer_count):
        weights = rng.standard_normal((channels, channels, 3, 3), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(channels, np.float32) + 1, "g"))
    onnx.save(model, path, save_as_external_data=True, location=_EXTERNAL_DATA_FILENAME)


def _optimize_and_get_peak_bytes(model_path: Path, output_path: Path) -> int:
    ortnorm.optimize(model_path).save(output_path)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _measure_peak_memory(directory: Path) -> None:
    model_path = directory / "large.onnx"
    run_in_fresh_process(_write_large_model, model_path)
    data_bytes = (directory / _EXTERNAL_DATA_FILENAME).stat().st_size
    peak_bytes = run_in_fresh_process(_optimize_and_get_peak_bytes, model_path, directory / "out.onnx")
    print(
        f"- {data_bytes / 1e6:.0f} MB of external data, all of it rewritten: "
        f"peak memory {peak_bytes / data_bytes:.2f}x that"
    )


def main() -> None:
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as directory:
        _measure_peak_memory(Path(directory))
        help_seconds = median(_time_ortnorm_command("--help") for _ in range(9))
        print(f"- `ortnorm --help`: {help_seconds:.2f} s")
        _measure_graph_size_scaling()
        print()
        _compare_with_onnxslim(Path(directory, "out.onnx"))


if __name__ == "__main__":
    main()
