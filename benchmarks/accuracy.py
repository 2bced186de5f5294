"""Measure the errors of ONNX Runtime and ortnorm against a float64 run of the same model, at several input sizes."""

import sys

import onnxruntime as ort

import ortnorm
from benchmarks.common import print_table
from benchmarks.sizes import fetch_model_and_inputs
from ortnorm import io
from ortnorm.error_metrics import compute_error
from ortnorm.optimizer.validation.float64_reference import run_in_float64
from ortnorm.tools.zoo.catalog import ZooModel, select_models

_SIZE_LABELS = ("default", "fourfold", "odd", "batch4")


def _measure_errors(model: ZooModel, size_label: str) -> str:
    """Return a table cell with the maximum error of ONNX Runtime and that of ortnorm."""
    path, inputs = fetch_model_and_inputs(model, size_label)
    [expected] = run_in_float64(io.load(path), inputs).values()
    errors = []
    for session_type in ort.InferenceSession, ortnorm.InferenceSession:
        actual = session_type(path).run(None, inputs)[0]
        errors.append(compute_error(actual.astype(expected.dtype), expected).maximum)
    return " / ".join(f"{error:.0e}" for error in errors)


def main() -> None:
    models = [model for model in select_models(sys.argv[1:]) if model.input_size]
    rows = [[model.name, *(_measure_errors(model, size_label) for size_label in _SIZE_LABELS)] for model in models]
    print_table(["ONNX Runtime / ortnorm", *_SIZE_LABELS], rows)


if __name__ == "__main__":
    main()
