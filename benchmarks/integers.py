"""Compare the speed and the error of float32, int16 and int8 arithmetic, beside ONNX Runtime and OpenVINO."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks import model_peers
from benchmarks.common import OPENVINO, ORT, ORTNORM, print_table
from ortnorm.io.datasets import Tensors
from ortnorm.tools.measurement.bench import create_optimized_file
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import INT8_SUFFIX, select_models

_ARITHMETIC_BY_MODEL = {
    "minilm": ("float32", "int16", "int8"),
    "reranker": ("float32", "int16"),
    "dinov2-small": ("float32", "int16"),
    "whisper-encoder": ("float32", "int16", "int8"),
    "resnet50": ("float32", "int16", "int8"),
    "hifigan": ("float32", "int8"),
    "kokoro": ("float32", "int8"),
}
_SPECTRUM_SAMPLES = 1024
_SENTENCE_COUNT = 50


class _Contender(NamedTuple):
    peer: str
    arithmetic: str


def _fetch_file(name: str) -> Path:
    [model] = select_models([name])
    return run_in_fresh_process(fetch_model, model)


def _compute_mean_spectrum(audio: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), _SPECTRUM_SAMPLES)[:: _SPECTRUM_SAMPLES // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(_SPECTRUM_SAMPLES))).mean(axis=0)


def _format_error(name: str, actual: np.ndarray, expected: np.ndarray) -> str:
    if name == "kokoro":  # Quantizing changes its durations and its phase, so the samples cannot be compared.
        actual, expected = _compute_mean_spectrum(actual), _compute_mean_spectrum(expected)
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"


def _load_runners(
    name: str, inputs: Tensors, thread_count: int, stack: ExitStack
) -> dict[_Contender, model_peers.ModelRunner]:
    runners = {}
    for arithmetic in _ARITHMETIC_BY_MODEL[name]:
        path = _fetch_file(name + INT8_SUFFIX if arithmetic == "int8" else name)
        is_int16 = arithmetic == "int16"
        optimized_path, _ = stack.enter_context(
            create_optimized_file(path, precision="int16" if is_int16 else "float32")
        )
        runners[_Contender(ORTNORM, arithmetic)] = model_peers.load_optimized_file(optimized_path, thread_count)
        if not is_int16:
            runners[_Contender(ORT, arithmetic)] = model_peers.load_in_onnxruntime(path, thread_count)
            runners[_Contender(OPENVINO, arithmetic)] = model_peers.load_in_openvino(path, inputs, thread_count)
    return runners


def _measure_rows(name: str, thread_count: int, seconds: float) -> Iterator[list[str]]:
    inputs = find_inputs(_fetch_file("reranker" if name == "minilm" else name))[0].inputs
    with ExitStack() as stack:
        runners = _load_runners(name, inputs, thread_count, stack)
        outputs = {contender: runner(inputs).copy() for contender, runner in runners.items()}
        times = time_interleaved({str(key): partial(runner, inputs) for key, runner in runners.items()}, seconds)
        runners.clear()
    expected = outputs[_Contender(ORT, "float32")]
    for arithmetic in _ARITHMETIC_BY_MODEL[name]:
        file_type = "int8" if arithmetic == "int8" else "float32"
        baseline, optimized = _Contender(ORT, file_type), _Contender(ORTNORM, arithmetic)
        speedups = [
            Speedup.from_samples(times[str(baseline)], times[str(contender)]).median
            for contender in (optimized, _Contender(OPENVINO, file_type))
        ]
        yield [
            name,
            arithmetic,
            format_seconds(median(times[str(optimized)])),
            *(f"{speedup:.2f}x" for speedup in speedups),
            _format_error(name, outputs[optimized], expected),
            _format_error(name, outputs[baseline], expected) if arithmetic == "int8" else "-",
        ]


def _count_equal_lengths(thread_count: int) -> int:
    """Run the int8 Kokoro on random sentences of its sample's phonemes, at random speeds."""
    path = _fetch_file("kokoro" + INT8_SUFFIX)
    inputs = find_inputs(path)[0].inputs
    runners = model_peers.load_in_onnxruntime(path, thread_count), model_peers.load_in_ortnorm(path, thread_count)
    phonemes = inputs["input_ids"][0, 1:-1]
    rng = np.random.default_rng(0)
    equal_count = 0
    for _ in range(_SENTENCE_COUNT):
        phrases = [phonemes[start : start + rng.integers(4, 16)] for start in rng.integers(len(phonemes), size=4)]
        sentence = {
            "input_ids": np.pad(np.concatenate(phrases), 1)[None],
            "speed": rng.uniform(0.8, 1.3, 1).astype(np.float32),
        }
        expected, actual = (runner(inputs | sentence) for runner in runners)
        equal_count += actual.shape == expected.shape
    return equal_count


def main(
    model: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(_ARITHMETIC_BY_MODEL)}.")] = None,
    threads: int = 2,
    seconds: float = 12,
) -> None:
    names = model or list(_ARITHMETIC_BY_MODEL)
    rows = [row for name in names for row in _measure_rows(name, threads, seconds)]
    print(f"{describe_machine()}. Threads: {threads}.\n")
    headers = ["ortnorm's time", ORTNORM, OPENVINO, "ortnorm's error", "ONNX Runtime's error"]
    print_table(["model", "arithmetic", *headers], rows)
    if "kokoro" in names:
        equal_count = _count_equal_lengths(threads)
        print(f"- Kokoro in int8 has ONNX Runtime's length on {equal_count} of {_SENTENCE_COUNT} sentences")


if __name__ == "__main__":
    typer.run(main)
