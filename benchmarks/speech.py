"""Time speech models against ONNX Runtime and OpenVINO, on inputs from one word to a paragraph."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
import typer

from benchmarks import model_peers
from benchmarks.common import OPENVINO, ORT, ORTNORM, print_table
from ortnorm.io.datasets import Tensors
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved
from ortnorm.tools.zoo.builders.samples import generate_spectrograms
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import select_models

_SAMPLE_RATES = {"kokoro": 24_000, "piper": 22_050, "hifigan": 16_000}
_TEXT_LENGTHS = {"word": 0.07, "phrase": 0.3, "sentence": 1, "paragraph": 9}
"""Text lengths, as multiples of the zoo's sentence. Kokoro accepts at most 9."""
_FRAME_COUNTS = (1, 4, 16, 96, 1000)


def _generate_inputs(model_name: str, zoo_inputs: Tensors) -> Iterator[tuple[str, Tensors]]:
    """Yield a label and inputs for each length. The tokens in `zoo_inputs` are truncated or repeated."""
    if model_name == "hifigan":
        input_name, x = next(iter(zoo_inputs.items()))
        for frame_count in _FRAME_COUNTS:
            yield f"{frame_count} frames", {input_name: generate_spectrograms((1, frame_count), x.shape[-1])}
        return
    input_name = "input" if model_name == "piper" else "input_ids"
    [[start_token, *sentence_tokens, end_token]] = zoo_inputs[input_name]
    for label, length in _TEXT_LENGTHS.items():
        text_tokens = np.resize(sentence_tokens, round(length * len(sentence_tokens)))
        tokens = np.array([[start_token, *text_tokens, end_token]])
        inputs = zoo_inputs | {input_name: tokens}
        if model_name == "piper":
            inputs["input_lengths"] = np.array([tokens.size])
        yield label, inputs


def main(threads: int = 2, seconds: float = 3) -> None:
    rows = []
    for model in select_models(_SAMPLE_RATES):
        path = run_in_fresh_process(fetch_model, model)
        runners = {
            ORT: model_peers.load_in_onnxruntime(path, threads),
            ORTNORM: model_peers.load_in_ortnorm(path, threads),
        }
        for label, inputs in _generate_inputs(model.name, find_inputs(path)[0].inputs):
            runners[OPENVINO] = model_peers.load_in_openvino(path, inputs, threads)
            audio_seconds = runners[ORT](inputs).size / _SAMPLE_RATES[model.name]
            times = time_interleaved({peer: partial(runner, inputs) for peer, runner in runners.items()}, seconds)
            speedups = [f"{Speedup.from_samples(times[ORT], times[peer]).median:.2f}x" for peer in (ORTNORM, OPENVINO)]
            audio_rates = " / ".join(f"{audio_seconds / median(times[peer]):.1f}" for peer in (ORT, ORTNORM))
            rows.append([model.name, label, format_seconds(median(times[ORT])), *speedups, audio_rates])
    print(f"{describe_machine()}. Threads: {threads}.\n")
    print_table(["model", "input", ORT, ORTNORM, OPENVINO, f"seconds of audio a second, {ORT} / {ORTNORM}"], rows)


if __name__ == "__main__":
    typer.run(main)
