"""Measure three gunicorn workers that serve a model, with and without `ortnorm run`. It needs the extra `apps`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import typer

from benchmarks.common import print_table
from ortnorm.tools.zoo.builders.published import build_model
from ortnorm.tools.zoo.catalog import select_models

_WORKER_COUNT = 3


class _Measurement(NamedTuple):
    ready_seconds: float
    """The time until every worker has served a request."""
    memory_bytes: int
    """The sum of the processes' proportional set sizes."""


def _measure_server(prefix: list[str], options: list[str]) -> _Measurement:
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(_WORKER_COUNT) as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, *prefix, "-m", "gunicorn", f"--workers={_WORKER_COUNT}", "--timeout=300", *options]
        command += ["--log-level=error", f"--bind=fd://{listener.fileno()}", "benchmarks.programs.serve"]
        start = time.perf_counter()
        with psutil.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL) as server:
            try:
                opener = build_opener(ProxyHandler({}))
                worker_ids = set[bytes]()
                while len(worker_ids) < _WORKER_COUNT:
                    worker_ids.update(pool.map(lambda _: opener.open(url, timeout=300).read(), range(_WORKER_COUNT)))
                seconds = time.perf_counter() - start
                return _Measurement(
                    seconds, sum(process.memory_full_info().pss for process in (server, *server.children()))
                )
            finally:
                server.terminate()


def _measure_model(name: str, directory: Path) -> list[list[str]]:
    [model] = select_models([name])
    data_set = build_model(model, (), directory / "model.onnx")
    np.savez(directory / "inputs.npz", allow_pickle=False, **data_set.inputs)
    os.environ.update(MODEL_PATH=str(directory / "model.onnx"), INPUTS_PATH=str(directory / "inputs.npz"))
    rows = []
    for options in ["--preload"], []:
        os.environ["ORTNORM_CACHE"] = tempfile.mkdtemp(dir=directory)
        measurements = [_measure_server(prefix, options) for prefix in ([], *[["-m", "ortnorm", "run"]] * 2)]
        cells = [f"{seconds:.1f} s, {byte_count / 1e6:.0f} MB" for seconds, byte_count in measurements]
        rows.append([name, "yes" if options else "no", *cells])
    return rows


def main(model: list[str] | None = None) -> None:
    rows = []
    for name in model or ("kokoro", "piper"):
        with tempfile.TemporaryDirectory() as directory:
            rows += _measure_model(name, Path(directory))
    print_table(["model", "`--preload`", "plain", "ortnorm run, first start", "later starts"], rows)


if __name__ == "__main__":
    typer.run(main)
