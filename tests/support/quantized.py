"""Builds dynamically quantized models."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic


def quantize_model(model, weight_type=QuantType.QUInt8, **options):
    """Return `model` as ONNX Runtime's own tool quantizes it."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        quantize_dynamic(model, path, weight_type=weight_type, **options)
        return onnx.load(path)


def write_integer_conv(x, y, attributes=""):
    """Return the text of a dynamically quantized Conv, which uses the constants of `create_integer_weights`."""
    return f"""{y}_integers, {y}_step, {y}_zero = DynamicQuantizeLinear ({x})
        {y}_sums = ConvInteger {attributes} ({y}_integers, integer_weight, {y}_zero, weight_zero)
        {y}_floats = Cast <to = 1> ({y}_sums)  {y}_scale = Mul ({y}_step, weight_scale)
        {y} = Mul ({y}_floats, {y}_scale)"""


def create_integer_weights(*shape):
    return {
        "integer_weight": np.random.default_rng(0).integers(0, 256, shape, np.uint8),
        "weight_zero": np.uint8(125),
        "weight_scale": np.float32(0.01 / np.sqrt(np.prod(shape[1:]))),
    }
