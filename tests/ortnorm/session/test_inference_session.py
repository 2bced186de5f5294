"""The Python API: optimize, register and InferenceSession."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import ortnorm
from ortnorm.session.options import select_target
from ortnorm.session.settings import has_float16_convs
from tests.support.models import create_instance_norm, create_seeded_inputs, parse_model, run_model

MODEL = create_instance_norm("N,4,H,W")
FEEDS = create_seeded_inputs(MODEL)
CPU = "CPUExecutionProvider"
AZURE = "AzureExecutionProvider"


def assert_correct_output(session):
    np.testing.assert_allclose(session.run(None, FEEDS)[0], run_model(MODEL, FEEDS)["y"], atol=1e-5)


@pytest.fixture
def model_path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_optimize_takes_a_path_bytes_or_a_proto_and_modifies_none(model_path):
    model_bytes = MODEL.SerializeToString()
    models = [ortnorm.optimize(source).model for source in (model_path, str(model_path), model_bytes, MODEL)]
    assert all(model == models[0] for model in models)
    assert MODEL.SerializeToString() == model_bytes == model_path.read_bytes()


def test_a_saved_model_runs_once_the_ops_are_registered_even_twice(model_path):
    ortnorm.optimize(model_path).save(model_path)
    with pytest.raises(Exception, match="not a registered function/op"):
        ort.InferenceSession(model_path)
    saved_model = onnx.load(model_path)
    assert "not a registered function/op" in saved_model.doc_string
    assert saved_model.doc_string == saved_model.metadata_props[0].value
    options = ort.SessionOptions()
    ortnorm.register(options)
    ortnorm.register(options)
    assert_correct_output(ort.InferenceSession(model_path, options))
    assert_correct_output(ortnorm.InferenceSession(model_path, options))


def test_the_session_is_a_drop_in_replacement(model_path):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 5)
    session = ortnorm.InferenceSession(model_path, sess_options=options, providers=[(CPU, {})], disabled_optimizers=[])
    assert isinstance(session, ort.InferenceSession)
    assert session.report.counts() == {"instance norm": 1}
    assert session.get_inputs()[0].shape == [5, 4, "H", "W"]
    session.set_providers([CPU])
    assert_correct_output(session)


def test_the_session_supports_io_binding(model_path):
    session = ortnorm.InferenceSession(model_path.read_bytes())
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), session.run(None, FEEDS))


def test_the_session_supports_external_data(tmp_path):
    body = "c = Conv (x, w)  y = BatchNormalization (c, g, g, g, g)"
    model = parse_model(f"(float[1,32,4] x) => (float[1,32,2] y) {{ {body} }}", w=(32, 32, 3), g=(32,))
    feeds = create_seeded_inputs(model)
    expected = run_model(model, feeds)["y"]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    session = ortnorm.InferenceSession(tmp_path / "model.onnx")
    assert session.report.fused
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-4)


def test_an_exception_in_the_optimizer_falls_back_to_the_original(model_path, monkeypatch):
    monkeypatch.setattr("ortnorm.session.preparing.optimize_model", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="runs as it is"):
        assert_correct_output(ortnorm.InferenceSession(model_path))


def test_an_ort_file_is_loaded_unoptimized(model_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(model_path.with_suffix(".ort"))
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ort.InferenceSession(model_path, options)
    session = ortnorm.InferenceSession(model_path.with_suffix(".ort"))
    assert session.report is None
    assert_correct_output(session)


@pytest.mark.parametrize(
    ("source", "message"), [("missing.onnx", "NO_SUCHFILE"), (b"junk", "PROTOBUF"), (7, "Unable to load")]
)
def test_an_invalid_model_raises_onnx_runtimes_own_error(source, message):
    with pytest.raises(Exception, match=message):
        ortnorm.InferenceSession(source)


@pytest.mark.parametrize(
    ("providers", "loaded_providers", "target"),
    [
        (None, None, "ortnorm"),
        ([AZURE, CPU], None, "ortnorm"),
        ([CPU, "GPU"], None, "ortnorm"),
        (["GPU", CPU], [CPU], "ortnorm"),
        ([("GPU", {}), CPU], ["GPU", CPU], "onnx"),
    ],
)
def test_standard_ops_are_selected_when_another_provider_would_run_them(providers, loaded_providers, target):
    assert select_target(ort.SessionOptions(), providers, lambda: list(loaded_providers)) == target


@pytest.mark.architecture
def test_has_float16_convs_agrees_with_the_runtimes_kernel_registry():
    kernels = [kernel for kernel in get_all_opkernel_def() if (kernel.op_name, kernel.provider) == ("Conv", CPU)]
    assert has_float16_convs() == any("tensor(float16)" in kernel.type_constraints["T"] for kernel in kernels)


def test_the_python_backend_names_the_required_python_version(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    with pytest.raises(ortnorm.OrtnormError, match=r"use Python 3\.13"):
        ortnorm.register(ort.SessionOptions(), "python")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda"}, "target must be"),
        ({"skip": ["all"]}, "cannot skip 'all'"),
        ({"input_shapes": {"z": [1]}}, "no input 'z'"),
        ({"input_shapes": {"x": [1, 4]}}, "does not fit"),
        ({"input_shapes": {"x": [1, 5, 2, 2]}}, "does not fit"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ortnorm.OrtnormError, match=message):
        ortnorm.optimize(MODEL, **options)


def test_custom_ops_cannot_be_converted_back_to_standard_ops():
    with pytest.raises(ortnorm.OrtnormError, match="start from the original"):
        ortnorm.optimize(ortnorm.optimize(MODEL).model, "onnx")


@pytest.mark.parametrize("node", ["InstanceNormalization (x)", "BatchNormalization (x, x)", "Mul (x)"])
def test_the_error_names_a_malformed_node(node):
    with pytest.raises(ortnorm.OrtnormError, match=f"{node.partition(' ')[0]} node that computes y"):
        ortnorm.optimize(parse_model(f"(float[2,4,5] x) => (float[] y) {{ y = {node} }}"))
