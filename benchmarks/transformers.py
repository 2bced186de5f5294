"""Time the zoo's transformers against ONNX Runtime and OpenVINO, on a padded batch and on texts of many lengths."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import typer

from benchmarks import model_peers
from benchmarks.common import OPENVINO, ORT, ORTNORM, format_shape, print_table
from ortnorm.io.datasets import Tensors
from ortnorm.rewrites import MaskedOutputs
from ortnorm.tools.measurement.bench import create_optimized_file
from ortnorm.tools.measurement.footprint import measure_footprint
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved
from ortnorm.tools.zoo.builders.samples import create_padded_batch
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import select_models

_TEXT_LENGTHS = (1, 4, 12, 40, 128, 512)


class _Case(NamedTuple):
    model_name: str
    path: Path
    inputs: Tensors
    masked_outputs: MaskedOutputs = "keep"


def _iter_cases() -> Iterator[_Case]:
    cases = {}
    for model in select_models(["minilm", "transformers"]):
        path = run_in_fresh_process(fetch_model, model)
        cases[model.name] = _Case(model.name, path, find_inputs(path)[0].inputs)
    minilm = cases.pop("minilm")
    batch = cases["reranker"].inputs
    yield minilm._replace(inputs=batch)
    yield minilm._replace(inputs=batch, masked_outputs="zero")
    for length in _TEXT_LENGTHS:
        yield minilm._replace(inputs=create_padded_batch(batch["input_ids"][0].tolist(), (length,)))
    yield from cases.values()


def _measure_row(case: _Case, thread_count: int, seconds: float) -> list[str]:
    with create_optimized_file(case.path, masked_outputs=case.masked_outputs) as (optimized_path, _):
        runners = {
            ORT: model_peers.load_in_onnxruntime(case.path, thread_count),
            ORTNORM: model_peers.load_optimized_file(optimized_path, thread_count),
            OPENVINO: model_peers.load_in_openvino(case.path, case.inputs, thread_count),
        }
        times = time_interleaved({peer: partial(runner, case.inputs) for peer, runner in runners.items()}, seconds)
        runners.clear()
        before = measure_footprint(case.path, case.inputs, thread_count, model_peers.load_in_onnxruntime)
        after = measure_footprint(optimized_path, case.inputs, thread_count, model_peers.load_optimized_file)
    return [
        case.model_name + (', `masked_outputs="zero"`' if case.masked_outputs == "zero" else ""),
        format_shape(next(iter(case.inputs.values())).shape),
        format_seconds(median(times[ORT])),
        *(f"{Speedup.from_samples(times[ORT], times[peer]).median:.2f}x" for peer in (ORTNORM, OPENVINO)),
        f"{after.peak_bytes / before.peak_bytes:.2f}x",
    ]


def main(threads: int = 2, seconds: float = 8) -> None:
    rows = [_measure_row(case, threads, seconds) for case in _iter_cases()]
    print(f"{describe_machine()}. Threads: {threads}.\n")
    print_table(["model", "input", ORT, ORTNORM, OPENVINO, "ortnorm's peak memory"], rows)


if __name__ == "__main__":
    typer.run(main)
