"""Models of the zoo, quantized dynamically by ONNX Runtime's own tool."""

import logging
from pathlib import Path

from onnxruntime.quantization import QuantType, quantize_dynamic

from ortnorm.io.datasets import DataSet
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import INT8_SUFFIX, InputSize, ZooModel, select_models


def build_model(model: ZooModel, input_size: InputSize, output_path: Path) -> DataSet:
    """Write `model` to `output_path`, and return the sample inputs of its source. `input_size` is ignored."""
    [source] = select_models([model.name.removesuffix(INT8_SUFFIX)])
    source_path = fetch_model(source)
    logging.getLogger().setLevel(logging.ERROR)  # The tool recommends a preprocessing step that most users omit.
    quantize_dynamic(source_path, output_path, weight_type=QuantType.QUInt8)
    return DataSet(find_inputs(source_path)[0].inputs)
