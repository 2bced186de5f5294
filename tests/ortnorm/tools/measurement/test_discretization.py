"""`verify` on models that quantize or round."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import ortnorm
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.verify import Verdict, verify_models
from tests.support.models import count_ops, create_conv_weights, parse_model

CONV = "Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
BODY = f"""a = {CONV} (x, u)  n = InstanceNormalization (a, g, g)  b = Relu (n)  c = {CONV} (b, v)
    m = InstanceNormalization (c, g, g)  d = Relu (m)  e = {CONV} (d, w)  f = Relu (e)  y = {CONV} (f, z)"""


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, path):
        self.batches = iter([find_inputs(path, seed=1)[0].inputs])

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture(scope="module", params=["QDQ", "QOperator", "dynamic"])
def quantized_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    float_path = directory / "float.onnx"
    path = directory / "int8.onnx"
    rng = np.random.default_rng(0)
    weights = {name: rng.permutation(create_conv_weights(32, 32, 3, 3)) for name in "uvwz"}
    graph = f"(float[1,32,96,96] x) => (float[1,32,96,96] y) {{ {BODY} }}"
    onnx.save(parse_model(graph, g=(32,), **weights), float_path)
    if request.param == "dynamic":
        quantization.quantize_dynamic(float_path, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            float_path,
            path,
            CalibrationReader(float_path),
            quant_format=quantization.QuantFormat[request.param],
            op_types_to_quantize=["Conv"],
            activation_type=quantization.QuantType.QUInt8,
        )
    return path


def test_a_quantized_model_agrees_with_itself_and_with_its_optimized_form(quantized_path, tmp_path):
    optimized_path = tmp_path / "optimized.onnx"
    result = ortnorm.optimize(quantized_path)
    result.save(optimized_path)
    assert result.report.counts()["instance norm"] == 2
    is_dynamic = "ConvInteger" in count_ops(onnx.load(quantized_path))
    entries, text = (result.report.fused, "QuantizedConv") if is_dynamic else (result.report.kept, "quantized")
    assert sum(entry.kind == "convolution" and text in entry.outcome for entry in entries) == 4
    data_sets = find_inputs(quantized_path)
    assert verify_models(quantized_path, quantized_path, data_sets).agrees
    assert verify_models(quantized_path, optimized_path, data_sets).verdict in (Verdict.SAME, Verdict.STEPPED)


@pytest.mark.parametrize("name", ["v_quantized", "g"])
def test_one_wrong_weight_is_still_detected(quantized_path, tmp_path, name):
    model = onnx.load(quantized_path)
    [tensor] = (initializer for initializer in model.graph.initializer if initializer.name == name)
    array = onnx.numpy_helper.to_array(tensor).copy()
    array.flat[5] = array.flat[5] * 1.01 if name == "g" else array.flat[5] ^ 16
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, modified_path := tmp_path / "modified.onnx")
    assert verify_models(quantized_path, modified_path, find_inputs(quantized_path)).verdict is Verdict.DIFFERENT
    ortnorm.optimize(modified_path).save(modified_path)
    assert verify_models(quantized_path, modified_path, find_inputs(quantized_path)).verdict is Verdict.DIFFERENT


@pytest.mark.parametrize(
    ("body", "factor", "expected_verdict"),
    [
        ("y = Round (s)", 100.0001, Verdict.STEPPED),
        ("y = Round (s)", 100.1, Verdict.DIFFERENT),
        ("r = Round (x)  t = Mul (r, k)  y = Floor (t)", 99.99999, Verdict.DIFFERENT),
    ],
)
def test_a_few_values_may_round_differently_but_not_many(tmp_path, body, factor, expected_verdict):
    for name, multiplier in ("a", 100), ("b", factor):
        graph = f"(float[200000] x) => (float[200000] y) {{ s = Mul (x, k)  {body} }}"
        onnx.save(parse_model(graph, k=np.float32([multiplier])), tmp_path / f"{name}.onnx")
    verification = verify_models(tmp_path / "a.onnx", tmp_path / "b.onnx", find_inputs(tmp_path / "a.onnx"))
    assert verification.verdict is expected_verdict
