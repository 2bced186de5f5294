"""Compare the speed and the outputs of float16 zoo models with those of their float32 originals."""

import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort

import ortnorm
from benchmarks.common import ORT, ORTNORM, print_table
from benchmarks.float16_conversion import convert_to_float16
from benchmarks.sizes import fetch_model_and_inputs
from ortnorm.error_metrics import compute_error
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import create_session_options
from ortnorm.tools.measurement.timing import Speedup, time_interleaved
from ortnorm.tools.zoo.catalog import ZooModel, select_models

_DEFAULT_MODELS = (
    "vae-decoder",
    "resnet50",
    "style",
    "cyclegan",
    "segresnet",
    "unet3d",
    "densenet121",
    "style-tf",
    "keras-unet",
)
_THREAD_COUNT = 2
_FLOAT32 = "float32"
"""The name of the runner for the float32 original in ortnorm. The other runners use the float16 model."""


def _measure_model(model: ZooModel) -> list[str]:
    path, inputs = fetch_model_and_inputs(model, "default")
    float16_model = convert_to_float16(onnx.load(path)).SerializeToString()
    float16_inputs = {name: array.astype(np.float16) for name, array in inputs.items()}
    float32_session = ortnorm.InferenceSession(path, create_session_options(_THREAD_COUNT))
    ortnorm_session = ortnorm.InferenceSession(float16_model, create_session_options(_THREAD_COUNT))
    ort_session = ort.InferenceSession(float16_model, create_session_options(_THREAD_COUNT))
    runners = {
        _FLOAT32: partial(float32_session.run, None, inputs),
        ORTNORM: partial(ortnorm_session.run, None, float16_inputs),
        ORT: partial(ort_session.run, None, float16_inputs),
    }
    times = time_interleaved(runners, 2)
    speedups = [Speedup.from_samples(times[name], times[ORTNORM]).median for name in (_FLOAT32, ORT)]
    expected = runners[_FLOAT32]()[0]
    errors = [compute_error(runners[name]()[0].astype(np.float32), expected).rms for name in (ORTNORM, ORT)]
    return [model.name, *(f"{speedup:.2f}x" for speedup in speedups), *(f"{error:.2e}" for error in errors)]


def main() -> None:
    print(f"{describe_machine()}. Threads: {_THREAD_COUNT}.\n")
    headers = ["model", "over float32", "over ONNX Runtime", "error, ortnorm", "error, ONNX Runtime"]
    print_table(headers, [_measure_model(model) for model in select_models(sys.argv[1:] or _DEFAULT_MODELS)])


if __name__ == "__main__":
    main()
