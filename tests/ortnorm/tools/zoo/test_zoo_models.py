"""One test per built-in model. `pytest -m zoo` runs all of them, and `-m published` selects that group."""

import numpy as np
import onnx
import pytest

import ortnorm
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.zoo.cache import fetch_model
from ortnorm.tools.zoo.catalog import MODELS, select_models
from ortnorm.tools.zoo.suite import check_in_subprocess
from tests.support.models import run_model


def mark_by_group(model):
    marks = [pytest.mark.published] if model.group == "published" else []
    return pytest.param(model, id=f"{model.group}-{model.name}", marks=marks)


@pytest.mark.zoo
@pytest.mark.parametrize("model", [mark_by_group(model) for model in MODELS])
def test_model_is_fused_and_correct(model):
    assert check_in_subprocess(model, threads=0, seconds=0).problems == []


@pytest.mark.published
@pytest.mark.zoo
def test_published_kokoro_matches_the_original_given_the_same_excitation():
    """Kokoro is sensitive to rounding because its excitation signal accumulates a phase over the whole utterance.

    This test bypasses that subgraph by feeding the original model's excitation to the optimized model.
    """
    path = fetch_model(*select_models(["kokoro"]))
    model = onnx.load(path)
    inputs = dict(find_inputs(path)[0].inputs)
    consumers = [node for node in model.graph.node if node.op_type == "Conv" and "noise_convs" in node.name]
    excitation_name = consumers[0].input[0]
    waveform_name = model.graph.output[0].name
    model.graph.output.append(onnx.helper.make_tensor_value_info(excitation_name, onnx.TensorProto.FLOAT, None))
    original_outputs = run_model(model, inputs)

    for node in consumers:
        node.input[0] = "excitation"
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("excitation", onnx.TensorProto.FLOAT, [1, 22, "frames"])
    )
    inputs["excitation"] = original_outputs[excitation_name]
    actual = run_model(ortnorm.optimize(model).model, inputs)[waveform_name]
    expected = original_outputs[waveform_name]
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()
