"""An STFT with short frames is converted to a Conv."""

import numpy as np
import pytest

import ortnorm
from tests.support.models import count_ops, create_seeded_inputs, parse_model, run_model


def create_stft_model(frame_length, shape="N,T", arguments="step, window", onesided=1):
    hann_window = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(frame_length) / frame_length)).astype(np.float32)
    text = f"(float[{shape}] x) => (float[] y) {{ y = STFT <onesided = {onesided}> (x, {arguments}) }}"
    return parse_model(text, 17, step=np.array(5), window=hann_window, length=np.array(frame_length))


@pytest.mark.parametrize("frame_length", [16, 20, 400])
@pytest.mark.parametrize(
    ("shape", "arguments", "onesided"),
    [("N,T", "step, window", 1), ("N,T,1", "step, window, length", 0), ("N,T,1", 'step, "", length', 1)],
)
def test_an_stft_with_short_frames_becomes_a_conv(frame_length, shape, arguments, onesided):
    model = create_stft_model(frame_length, shape, arguments, onesided)
    optimized = ortnorm.optimize(model).model
    feeds = create_seeded_inputs(model, N=2, T=997)
    actual = run_model(optimized, feeds)["y"]
    expected = run_model(model, feeds)["y"]
    assert "STFT" not in count_ops(optimized)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 2e-6 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("model", "reason"),
    [(create_stft_model(1024), "longer than"), (create_stft_model(20, "N,T,2", onesided=0), "not real")],
)
def test_an_stft_with_long_frames_or_a_complex_signal_is_kept(model, reason):
    result = ortnorm.optimize(model)
    assert "STFT" in count_ops(result.model)
    assert reason in result.report.explain()


def test_the_conv_preserves_the_sign_of_the_runtimes_rounding_error():
    """The imaginary part of the DC bin is 0 in an exact DFT. With the wrong sign, a phase of π would become -π."""
    model = create_stft_model(20)
    feeds = {"x": np.random.default_rng(0).normal(-1, 0.3, (1, 5000)).astype(np.float32)}
    actual = run_model(ortnorm.optimize(model).model, feeds)["y"][..., 0, 1]
    expected = run_model(model, feeds)["y"][..., 0, 1]
    assert ((actual > 0) == (expected > 0)).mean() > 0.95
