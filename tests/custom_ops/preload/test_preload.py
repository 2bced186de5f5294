"""The preload library gives a host of the C API the optimized model, or else the original and the reason."""

import ctypes
import os
import shutil
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from ortnorm.preload_protocol import DATA_DIRECTORY_ENTRY, PYTHON_VARIABLE
from ortnorm.rewrites import validate_choices
from ortnorm.runtime import PRELOAD_LIBRARY, RECORDED_THREADS_PREFIX
from ortnorm.session import cache
from ortnorm.session.launcher import RunConfig, read_session_reports
from tests.support.drop_in import FEEDS, create_block_model, create_override_options
from tests.support.preload_host import HostError, PreloadHost
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_linux

pytestmark = needs_linux

MODEL = create_block_model()


@pytest.fixture(scope="module")
def host():
    return PreloadHost()


@pytest.fixture
def model_path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def report_directory(tmp_path, monkeypatch):
    """Set the variables of `ortnorm run --report`, for the helper process."""
    environment = RunConfig(validate_choices(), str(tmp_path)).create_environment()
    for name in "ORTNORM_RUN", PYTHON_VARIABLE:
        monkeypatch.setenv(name, environment[name])
    return tmp_path


def assert_computes_model(host, session, reference_options=None):
    [expected] = ort.InferenceSession(MODEL.SerializeToString(), reference_options).run(None, FEEDS)
    np.testing.assert_allclose(host.run_session(session, FEEDS["x"]), expected, atol=1e-4)


def read_summaries(report_directory):
    return [line.partition(": ")[2] for line in read_session_reports(report_directory)]


@pytest.mark.architecture
def test_a_file_is_optimized_once_and_then_cached(host, model_path, report_directory, capfd):
    for has_container in False, True:
        assert_computes_model(host, host.create_session(model_path, has_container=has_container))
    [entry] = cache.list_entries()
    assert read_summaries(report_directory) == [entry.report.format_counts()] * 2
    assert entry.report.counts()["convolution"] == 1 and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("has_container", [False, True])
def test_bytes_are_optimized_and_never_written_to_disk(host, report_directory, monkeypatch, has_container):
    monkeypatch.setenv("TMPDIR", str(report_directory))
    assert_computes_model(host, host.create_session(MODEL.SerializeToString(), has_container=has_container))
    assert "1 x convolution" in read_summaries(report_directory)[0]
    assert not cache.get_entries_directory().exists() and len(list(report_directory.iterdir())) == 1


def test_the_directory_for_external_data_is_honoured(host, tmp_path):
    onnx.save(create_block_model(), tmp_path / "external.onnx", save_as_external_data=True, location="weights")
    options = host.create_object("CreateSessionOptions")
    host.call_function("AddSessionConfigEntry", options, DATA_DIRECTORY_ENTRY.encode(), os.fsencode(tmp_path))
    assert_computes_model(host, host.create_session((tmp_path / "external.onnx").read_bytes(), options))
    assert "1 x convolution" in read_summaries(tmp_path)[0]


def test_without_python_an_optimized_file_loads(host, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv(PYTHON_VARIABLE)
    ortnorm.optimize(MODEL).save(tmp_path / "fast.onnx")
    options = host.create_object("CreateSessionOptions")
    for _ in range(2):
        assert_computes_model(host, host.create_session(tmp_path / "fast.onnx", options))
    assert capfd.readouterr() == ("", "")


def test_each_thread_count_is_recorded(host):
    options = host.create_object("CreateSessionOptions")
    for thread_count in 3, 1:
        host.call_function("SetIntraOpNumThreads", options, thread_count)
    value = ctypes.create_string_buffer(8)
    key = f"{RECORDED_THREADS_PREFIX}1".encode()
    host.call_function("GetSessionConfigEntry", options, key, value, ctypes.byref(ctypes.c_size_t(len(value))))
    assert value.value == b"1"


def test_a_weight_that_the_options_replace_keeps_its_new_value(host, model_path, capfd):
    gamma = np.linspace(-2, 2, 32, dtype=np.float32)
    options = host.create_object("CreateSessionOptions")
    host.call_function("AddInitializer", options, b"k", host.wrap_array(variance := np.abs(gamma)))
    session = host.create_session(model_path, host.create_object("CloneSessionOptions", options))
    assert_computes_model(host, session, create_override_options("k", ort.OrtValue.ortvalue_from_numpy(variance)))
    assert "runs as it is: the options supply weights" in capfd.readouterr().err


def test_a_model_that_the_host_saves_needs_no_library(host, model_path, report_directory):
    options = host.create_object("CreateSessionOptions")
    host.call_function("SetOptimizedModelFilePath", options, os.fsencode(model_path.with_stem("saved")))
    host.create_session(model_path, options)
    assert ort.InferenceSession(model_path.with_stem("saved")).get_inputs()
    assert "the program saves it" in read_summaries(report_directory)[0]


def _create_session_beside_a_provider(provider_path, model_path):
    ctypes.CDLL(provider_path)
    host = PreloadHost()
    assert_computes_model(host, host.create_session(model_path))


def test_a_process_with_another_provider_gets_standard_ops(model_path):
    provider_path = shutil.copy(
        PRELOAD_LIBRARY.with_name("libortnorm.so"), model_path.with_name("libonnxruntime_providers_cuda.so")
    )
    run_in_subprocess(_create_session_beside_a_provider, str(provider_path), str(model_path))
    assert [entry.report.target for entry in cache.list_entries()] == ["onnx"]


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_the_original_runs_if_the_helper_fails(host, monkeypatch, capfd, python):
    monkeypatch.setenv(PYTHON_VARIABLE, python)
    padded_model = create_block_model()
    padded_model.doc_string = " " * 10**6  # It exceeds the socket's buffer.
    assert_computes_model(host, host.create_session(padded_model.SerializeToString()))
    assert "runs as it is: the Python process" in capfd.readouterr().err


def test_the_original_runs_if_the_host_refuses_the_optimized_model(host, model_path, tmp_path, monkeypatch, capfd):
    python = tmp_path / "python"
    python.write_text(f"""#!{sys.executable}
import sys
from ortnorm.session import helper, preparing

optimize_model = preparing.optimize_model

def optimize_for_a_newer_runtime(model, *args, **kwargs):
    report = optimize_model(model, *args, **kwargs)
    model.ir_version = 99
    return report

preparing.optimize_model = optimize_for_a_newer_runtime
del sys.argv[1:4]
helper.main()
""")
    python.chmod(0o755)
    monkeypatch.setenv(PYTHON_VARIABLE, str(python))
    assert_computes_model(host, host.create_session(model_path))
    assert f"the program's ONNX Runtime {ort.__version__} says" in capfd.readouterr().err


def test_an_invalid_model_gives_only_the_error_of_the_runtime(host, tmp_path, capfd):
    with pytest.raises(HostError, match=r"missing\.onnx"):
        host.create_session(tmp_path / "missing.onnx")
    assert capfd.readouterr() == ("", "")
