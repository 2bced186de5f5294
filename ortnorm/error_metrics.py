"""The error of one output against another. The optimizer's check and `verify` share this metric."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}
_SAMPLE_COUNT = 4093
"""The approximate number of elements from which an output's typical magnitude is estimated."""
_NONFINITE_MISMATCH = "NaN or infinity at different indices"


@dataclass(frozen=True)
class OutputError:
    maximum: float = 0.0
    rms: float = 0.0
    """The root mean square. Noise that is large in a few elements must not mask an error in all of them."""
    reason: str = ""
    """Why the outputs cannot be compared, if the error is infinite."""


def flatten_output(output: Any) -> list[np.ndarray]:
    """Return the tensors in an output of ONNX Runtime, which is a tensor, a sequence, a map or None."""
    if isinstance(output, dict):
        return [np.array(list(output)), np.array(list(output.values()), np.float32)]
    if isinstance(output, list):
        return [tensor for item in output for tensor in flatten_output(item)]
    return [] if output is None else [np.asarray(output)]


def get_tolerance(output: Any) -> float:
    """Return the largest tolerance of the dtypes in `output`. It is 0 for integers, booleans and strings."""
    return max((TOLERANCES.get(tensor.dtype.name, 0.0) for tensor in flatten_output(output)), default=0.0)


def compute_error(actual: Any, expected: Any) -> OutputError:
    """Compare two outputs tensor by tensor, and return the error with the largest maximum."""
    actual_tensors = flatten_output(actual)
    expected_tensors = flatten_output(expected)
    if len(actual_tensors) != len(expected_tensors):
        return _create_infinite_error(f"{len(actual_tensors)} tensors instead of {len(expected_tensors)}")
    errors = map(_compute_tensor_error, actual_tensors, expected_tensors)
    return max(errors, key=lambda error: error.maximum, default=OutputError())


def _compute_tensor_error(actual: np.ndarray, expected: np.ndarray) -> OutputError:
    if actual.shape != expected.shape:
        return _create_infinite_error(f"shape {list(actual.shape)} instead of {list(expected.shape)}")
    if actual.dtype != expected.dtype:
        return _create_infinite_error(f"{actual.dtype} instead of {expected.dtype}")
    if expected.dtype.kind != "f":
        mismatch_fraction = float(np.count_nonzero(actual != expected) / max(expected.size, 1))
        return OutputError(maximum=mismatch_fraction, rms=mismatch_fraction)

    is_finite = np.isfinite(expected)
    if not is_finite.all():
        if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
            return _create_infinite_error(_NONFINITE_MISMATCH)
        actual = actual[is_finite]
        expected = expected[is_finite]
    if not np.isfinite(actual).all():
        return _create_infinite_error(_NONFINITE_MISMATCH)

    expected = expected.astype(np.promote_types(expected.dtype, np.float32), copy=False).ravel()
    with np.errstate(over="ignore"):
        errors = np.abs(actual.ravel() - expected) / _compute_error_scale(np.abs(expected))
        mean_square = np.square(errors).sum() / max(errors.size, 1)
        return OutputError(maximum=float(errors.max(initial=0)), rms=math.sqrt(mean_square))


def _compute_error_scale(magnitudes: np.ndarray) -> np.ndarray | float:
    """Return the divisor that turns absolute errors into relative ones.

    It is the largest of `magnitudes`, unless that is an outlier, such as a mask value of -1e9, which would hide the
    errors of the other elements. Then each element has its own divisor.
    """
    max_magnitude = float(magnitudes.max(initial=0))
    if not max_magnitude:
        return 1.0
    odd_stride = (magnitudes.size // _SAMPLE_COUNT) | 1
    sample = magnitudes[::odd_stride]
    nonzero_sample = sample[sample > 0] if sample.any() else magnitudes[magnitudes > 0]
    lower_quartile = float(np.sort(nonzero_sample)[nonzero_sample.size // 4])
    outlier_threshold = max(1.0, 100 * lower_quartile)
    if max_magnitude <= outlier_threshold:
        return max_magnitude
    return np.minimum(max_magnitude, magnitudes + outlier_threshold)


def _create_infinite_error(reason: str) -> OutputError:
    return OutputError(maximum=math.inf, rms=math.inf, reason=reason)
