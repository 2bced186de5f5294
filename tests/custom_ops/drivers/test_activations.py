"""Compares the activation kernels with their float64 formulas."""

import numpy as np
import pytest

from ortnorm.schemas.activations import Activation
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from tests.support.models import parse_model, run_model
from tests.support.native import evaluate_reference, run_op

STANDARD_FORMS = {
    "Swish": "s = Sigmoid (x)  y = Mul (x, s)",
    "Gelu": "y = Gelu (x)",
    "GeluTanh": 'y = Gelu <approximate = "tanh"> (x)',
}
"""The activations whose error is bounded in absolute terms."""
MAX_TAIL_ERROR = 2e-7


def run_activation(activation, x, a=0.5):
    """Return the kernel's result and the float64 one."""
    node = {"x": x[:, None], "mean": np.float32([0]), "variance": np.float32([1]), "epsilon": 0.0}
    node |= {"activation": activation, "activation_a": np.float32([a]), "activation_b": np.float32([2])}
    return run_op(FusedBatchNorm, node)[0].ravel(), evaluate_reference(FusedBatchNorm, node)[0].ravel()


@pytest.mark.architecture
@pytest.mark.parametrize("activation", [activation.serialized_name for activation in Activation])
def test_activation_is_accurate_over_the_float32_range(isa, activation):
    range_samples = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    x = np.concatenate([range_samples, np.linspace(-20, 20, 100_001), [np.inf, -np.inf, np.nan]], dtype=np.float32)
    x = x[(np.abs(x) < 1e37) | ~np.isfinite(x)]
    actual, expected = run_activation(activation, x)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    x, actual, expected = x[is_finite], actual[is_finite], expected[is_finite]

    magnitude = np.abs(expected)
    if activation == "Snake":  # It adds two terms that may cancel, so the ULP is that of the larger term.
        magnitude = np.maximum(magnitude, np.abs(x))
    bound = 6 * np.spacing(magnitude.astype(np.float32)) + 1e-34  # Smaller results may be flushed to zero.
    if activation in STANDARD_FORMS:
        bound = np.where(x < -1, np.maximum(bound, MAX_TAIL_ERROR), bound)
        assert (np.sign(actual) * np.sign(x) >= 0).all()
    assert (np.abs(actual - expected) <= bound).all()


@pytest.mark.parametrize(("start", "end"), [(-100, -8), (-8, 0), (0, 8), (8, 100)])
@pytest.mark.parametrize("activation", STANDARD_FORMS)
def test_absolute_error_is_no_larger_than_that_of_onnx_runtime(isa, activation, start, end):
    x = np.linspace(start, end, 200_001, dtype=np.float32)
    actual, expected = run_activation(activation, x, a=1)
    model = parse_model(f"(float[N] x) => (float[N] y) {{ {STANDARD_FORMS[activation]} }}", opset=20)
    builtin_error = np.abs(run_model(model, {"x": x}, uses_runtime_optimizer=True)["y"] - expected).max()
    assert np.abs(actual - expected).max() <= builtin_error + 1e-12, (np.abs(actual - expected).max(), builtin_error)
