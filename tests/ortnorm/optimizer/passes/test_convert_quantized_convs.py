"""Convs with 8-bit weights. A quantizer reads the model's input here, so that both models round the same values."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import ortnorm
from tests.support.models import (
    count_ops,
    create_conv_weights,
    create_seeded_inputs,
    get_attributes,
    optimize_and_compare,
    parse_model,
    run_model,
)
from tests.support.quantized import create_integer_weights, quantize_model, write_integer_conv

_DIM_VALUES = {"N": 2, "H": 19, "W": 23}
_PADDED = "<pads = [1, 1, 1, 1]>"


def create_image_model(body, **constants):
    return parse_model(f"(float[N,32,H,W] x) => (float[N,32,?,?] y) {{ {body} }}", **constants)


def count_fused_ops(model):
    counts = count_ops(optimize_and_compare(model, dim_values=_DIM_VALUES).model)
    return {op_type: count for op_type, count in counts.items() if op_type != "Reformat"}


@pytest.mark.parametrize("weight_type", [QuantType.QUInt8, QuantType.QInt8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("weight_shape", "attributes"),
    [
        ((32, 32, 1, 1), "strides = [2, 2]"),
        ((32, 32, 3, 3), "pads = [1, 0, 2, 1]"),
        ((32, 32, 7, 7), 'auto_pad = "SAME_UPPER"'),
        ((32, 1, 3, 3), "group = 32"),
        ((32, 8, 3, 2), "group = 4, dilations = [2, 3]"),
    ],
)
def test_the_quantizer_tools_conv_becomes_one_node(weight_type, per_channel, weight_shape, attributes):
    body = f"r = LeakyRelu (x)  c = Conv <{attributes}> (r, w, b)  y = Relu (c)"
    model = create_image_model(body, w=create_conv_weights(*weight_shape), b=(32,))
    assert count_fused_ops(quantize_model(model, weight_type, per_channel=per_channel)) == {"QuantizedConv": 1}


def test_a_weight_that_the_model_quantizes_at_run_time_is_folded():
    model = create_image_model("c = Conv (x, w)  d = Conv (x, w)  y = Mul (c, d)", w=create_conv_weights(32, 32, 3, 3))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    quantized = quantize_model(model, QuantType.QUInt8)
    assert count_ops(quantized)["DynamicQuantizeLinear"] == 2
    counts = count_fused_ops(quantized)
    assert counts["QuantizedConv"] == 2
    assert "DynamicQuantizeLinear" not in counts


def test_the_weights_keep_their_8_bits():
    model = create_image_model(write_integer_conv("x", "y"), **create_integer_weights(32, 32, 9, 9))
    assert ortnorm.optimize(model).model.ByteSize() < 1.2 * model.ByteSize()


def test_a_bias_that_is_added_as_an_integer_keeps_its_rounding():
    body = """q, step, zero = DynamicQuantizeLinear (x)  sums = ConvInteger (q, integer_weight, zero, weight_zero)
        scale = Mul (step, weight_scale)  ratio = Div (b, scale)  floor = Floor (ratio)  integer = Cast <to = 6> (floor)
        addend = Reshape (integer, shape)  biased = Add (sums, addend)  floats = Cast <to = 1> (biased)
        y = Mul (floats, scale)"""
    model = create_image_model(body, b=(32,), shape=np.array([1, -1, 1, 1]), **create_integer_weights(32, 32, 1, 1))
    result = optimize_and_compare(model, tolerance=2e-6)
    assert get_attributes(result.model, "QuantizedConv")["rounds_bias"] == 1


@pytest.mark.parametrize("fill_value", [0, 3, -3, 1e-30])
def test_a_constant_input_is_quantized_as_in_onnx_runtime(fill_value):
    model = create_image_model(write_integer_conv("x", "y", _PADDED), **create_integer_weights(32, 32, 3, 3))
    feeds = {"x": np.full((1, 32, 9, 9), fill_value, np.float32)}
    expected = run_model(model, feeds)["y"]
    actual = run_model(ortnorm.optimize(model).model, feeds)["y"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_norm_and_a_residual_join_the_conv():
    body = f"n = InstanceNormalization (x, g, g)  r = Relu (n)  {write_integer_conv('r', 'c', _PADDED)}  y = Add (c, x)"
    model = create_image_model(body, g=(32,), **create_integer_weights(32, 32, 3, 3))
    optimized = ortnorm.optimize(model).model
    assert count_ops(optimized).keys() == {"QuantizedConv", "Reformat"}
    feeds = create_seeded_inputs(model, **_DIM_VALUES)
    errors = np.abs(run_model(optimized, feeds)["y"] - run_model(model, feeds)["y"])
    # The norm rounds differently, so an input that is halfway between two integers may change by one step.
    assert np.quantile(errors, 0.95) < 1e-5
    assert errors.max() < 5e-3


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("scale_shape", [(), (32,)])
def test_dequantized_weights_stay_8_bit(op_type, scale_shape):
    body = f"w = DequantizeLinear <axis = 0> (integers, scale)  y = {op_type} {_PADDED} (x, w, b)"
    rng = np.random.default_rng(0)
    integers = rng.integers(-128, 128, (32, 32, 3, 3), np.int8)
    scale = rng.uniform(5e-4, 1e-3, scale_shape).astype(np.float32)
    assert count_fused_ops(create_image_model(body, integers=integers, scale=scale, b=(32,))) == {"QuantizedConv": 1}


def test_a_qdq_conv_is_left_to_onnx_runtime():
    body = f"""q = QuantizeLinear (x, step, weight_zero)  d = DequantizeLinear (q, step, weight_zero)
        w = DequantizeLinear (integer_weight, weight_scale, weight_zero)  y = Conv {_PADDED} (d, w)"""
    model = create_image_model(body, step=0.05, **create_integer_weights(32, 32, 3, 3))
    assert count_ops(ortnorm.optimize(model).model) == count_ops(model)


def test_sums_that_another_node_reads_are_not_fused():
    body = f"{write_integer_conv('x', 'c')}  y = Add (c, c_floats)"
    result = optimize_and_compare(create_image_model(body, **create_integer_weights(32, 32, 1, 1)))
    assert "ConvInteger" in count_ops(result.model)
    assert "its sums are not scaled back" in result.report.explain()


def test_what_decides_a_shape_through_a_quantizer_is_unchanged():
    body = f"""n = InstanceNormalization (x, g, g)  {write_integer_conv("n", "durations")}
        magnitudes = Abs (durations)  total = ReduceMax <keepdims = 0> (magnitudes)  count = Cast <to = 7> (total)
        repeats = Max (ones, count)  tiled = Tile (x, repeats)  {write_integer_conv("x", "c")}
        mean = ReduceMean (tiled)  y = Add (c, mean)"""
    model = create_image_model(body, g=(32,), ones=np.ones(4, np.int64), **create_integer_weights(32, 32, 1, 1))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("n", onnx.TensorProto.FLOAT, [None] * 4))
    optimized = optimize_and_compare(model).model
    counts = count_ops(optimized)
    assert (counts["InstanceNormalization"], counts["ConvInteger"], counts["QuantizedConv"]) == (1, 1, 1)
    # ONNX Runtime's own fusions depend on the declared shapes.
    assert model.graph.value_info[0] in optimized.graph.value_info
