"""Applications that create their own sessions produce the same results under `ortnorm run`."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.support.drop_in import FEEDS, create_block_model
from tests.support.measuring import run_cli
from tests.support.programs import run_program
from tests.support.systems import ROOT

pytestmark = pytest.mark.apps


def _compute_spectrogram(audio):
    frames = np.lib.stride_tricks.sliding_window_view(audio, 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def _run_with_perturbed_voice(job):
    """Return the output of the Kokoro `job` without ortnorm, with each element of the voice increased by one ULP."""
    script_path, model_path, voices_path, *other_arguments = job.command
    perturbed_path = voices_path.with_stem("perturbed")
    np.savez(perturbed_path, seeded=np.nextafter(np.load(voices_path)["seeded"], np.inf))
    job._replace(command=[script_path, model_path, perturbed_path, *other_arguments]).run_plain()
    return job.read_output()


def _assert_outputs_match(app, job, actual, expected):
    assert actual.shape == expected.shape
    assert expected.size > 1
    if app == "rapidocr":
        assert actual.tolist() == expected.tolist()
        assert "harbour" in expected[0]
    elif app == "kokoro-onnx":
        # Kokoro amplifies rounding errors, so the tolerance is derived from the effect of a one-ULP perturbation.
        expected_spectrogram = _compute_spectrogram(expected)
        error = np.linalg.norm(_compute_spectrogram(actual) - expected_spectrogram)
        sensitivity = np.linalg.norm(_compute_spectrogram(_run_with_perturbed_voice(job)) - expected_spectrogram)
        assert error < 2 * sensitivity < 0.6 * np.linalg.norm(expected_spectrogram)
    elif app == "kokoro-js":
        # Its voices are built in. With them, rounding moves the spectrogram by a few percent.
        expected_spectrogram = _compute_spectrogram(expected)
        error = np.linalg.norm(_compute_spectrogram(actual) - expected_spectrogram)
        assert error < 0.1 * np.linalg.norm(expected_spectrogram)
    else:
        tolerance = 1e-3 if app in ("piper-tts", "sherpa-onnx") else 1e-5
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


PYTHON_APPS = ("kokoro-onnx", "piper-tts", "rapidocr", "sentence-transformers", "fastembed")
PRELOAD_APPS = ("kokoro-js", "transformers.js", "sherpa-onnx")
_FROZEN_SOURCE = """import numpy as np, ortnorm
session = ortnorm.InferenceSession("model.onnx")
np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
print(session.report)
"""


def test_a_pyinstaller_build_runs_the_custom_ops(tmp_path):
    (tmp_path / "app.py").write_text(_FROZEN_SOURCE)
    onnx.save(create_block_model(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", FEEDS["x"])
    # The optional imports of the dependencies would bring in the other applications' gigabytes.
    exclusions = [f"--exclude-module={name}" for name in ("torch", "transformers", "scipy", "numba", "pytest", "PIL")]
    options = ["--log-level=WARN", f"--paths={ROOT}", *exclusions]  # PyInstaller cannot follow an editable install.
    run_program(sys.executable, "-m", "PyInstaller", *options, "app.py", cwd=tmp_path)
    output = run_program(tmp_path / "dist/app/app", cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert "-> NormConv" in output and "Warning" not in output
    [expected] = ort.InferenceSession(tmp_path / "model.onnx").run(None, FEEDS)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4)
    assert (tmp_path / "dist/app/_internal/ortnorm/optimizer/pipeline.py").exists()  # The cache's key depends on it.


@pytest.mark.parametrize("app", PYTHON_APPS + PRELOAD_APPS)
def test_results_match_with_a_cold_and_a_warm_cache(app, tmp_path):
    from benchmarks.app_jobs import EMBEDDING_APPS, JOB_FACTORIES

    model_count = 3 if app == "rapidocr" else 1
    job = JOB_FACTORIES[app](tmp_path, is_long=False)
    job.run_plain()
    expected = job.read_output()

    stderr = job.run_with_ortnorm("--report")
    cold_cache_output = job.read_output()
    report_lines = [line for line in stderr.splitlines() if line.startswith("ortnorm: ")]
    assert len(report_lines) == model_count, stderr
    assert all(" x " in line for line in report_lines), stderr
    _assert_outputs_match(app, job, cold_cache_output, expected)

    if app in EMBEDDING_APPS:
        assert "masked outputs" in job.run_with_ortnorm("--report", "--masked-outputs", "zero")
        _assert_outputs_match(app, job, job.read_output(), expected)

    job.run_with_ortnorm("--record", tmp_path / "recorded")
    np.testing.assert_array_equal(job.read_output(), cold_cache_output)
    if app in PRELOAD_APPS:
        return  # Only Python sessions are recorded.
    assert len(list((tmp_path / "recorded").glob("*/test_data_set_0"))) == model_count
    if app == "kokoro-onnx":
        return  # Verifying Kokoro takes over a minute, and `pytest -m published` does that for the same model.
    stdout = run_cli("zoo", tmp_path / "recorded", "--seconds", 0).stdout
    assert f"{model_count} of {model_count} models passed" in stdout, stdout
