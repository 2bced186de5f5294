"""The python backend, and the native backend's coexistence with onnxruntime-extensions."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from tests.support.models import (
    CASES,
    count_ops,
    create_seeded_inputs,
    get_case_tolerance,
    load_case_data,
    parse_model,
    run_model,
)
from tests.support.native import compute_relative_error
from tests.support.subprocesses import run_in_subprocess

pytestmark = pytest.mark.python_backend


def _run_every_case():
    for path in CASES:
        inputs, expected_outputs = load_case_data(path)
        print(path.stem, flush=True)
        model = ortnorm.optimize(path, check=False, skip=["float16"]).model
        actual_outputs = run_model(model, inputs, backend="python")
        for name, expected in expected_outputs.items():
            assert compute_relative_error(actual_outputs[name], expected) <= get_case_tolerance(path, expected.dtype)


def test_the_python_backend_matches_the_reference_outputs():
    run_in_subprocess(_run_every_case)


def _compare_backends():
    body = """n = InstanceNormalization <epsilon = 1e-12> (x, g, g)  r = Relu (n)  p = Pad <mode = "reflect"> (r, pads)
        y = Conv (p, w, g)"""
    constants = {"g": (32,), "w": (32, 32, 3, 3), "pads": np.array([0, 0, 1, 1] * 2)}
    original = parse_model(f"(float[N,32,H,W] x) => (float[N,32,H,W] y) {{ {body} }}", **constants)
    model = ortnorm.optimize(original).model
    feeds = {"x": create_seeded_inputs(original)["x"] * np.float32(1e-6)}
    assert "NormConv" in count_ops(model)
    python_output = run_model(model, feeds, backend="python")["y"]
    native_output = run_model(model, feeds)["y"]
    assert compute_relative_error(python_output, native_output) < 1e-5
    options = ort.SessionOptions()
    ortnorm.register(options, "python")
    ortnorm.register(options, "python")
    assert ortnorm.InferenceSession(original.SerializeToString(), options).run(None, feeds)
    with pytest.raises(ortnorm.OrtnormError, match="already have the python backend"):
        ortnorm.register(options, "native")


def test_both_backends_run_the_same_file_with_a_tiny_epsilon():
    run_in_subprocess(_compare_backends)


def _run_with_extension_ops():
    import onnxruntime_extensions

    model = parse_model("(float[2,4,5] x) => (float[2,4,5] y) { y = InstanceNormalization (x, g, g) }", g=(4,))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))
    model.graph.node.append(onnx.helper.make_node("NegPos", ["y"], ["negative", "positive"], domain="ai.onnx.contrib"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("positive", onnx.TensorProto.FLOAT, None))
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    session = ortnorm.InferenceSession(model.SerializeToString(), options)
    y, positive = session.run(None, create_seeded_inputs(model))
    assert session.report.fused
    np.testing.assert_array_equal(positive, np.maximum(y, 0))


def test_the_native_backend_shares_a_session_with_the_extensions_own_ops():
    run_in_subprocess(_run_with_extension_ops)
