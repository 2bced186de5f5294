"""Generated inputs."""

import numpy as np
import onnx
import pytest

from ortnorm import OrtnormError
from ortnorm.tools.measurement.inputs import find_inputs
from tests.support.measuring import run_cli, write_model
from tests.support.models import parse_model

TEXT_MODEL = """(int64[B,T] ids, int64[B,T] token_types, int64[B,T] attention_mask, int64[B,T] position_ids,
    int64[B] text_lengths, float[1] speed, float[B,2,past_length,4] past, bool[1] use_cache) => (float[] y) {
    u = Cast <to = 6> (ids)  a = Gather (word_table, u)  b = Gather (type_table, token_types)  y = Add (a, b) }"""


def generate_data_set(tmp_path, graph, shapes=None, **constants):
    onnx.save(parse_model(graph, **constants), tmp_path / "model.onnx")
    return find_inputs(tmp_path / "model.onnx", shapes=shapes)[0]


def test_each_input_of_a_text_model_gets_values_for_its_role(tmp_path):
    data_set = generate_data_set(tmp_path, TEXT_MODEL, {"ids": (3, 500)}, word_table=(50, 8), type_table=(2, 8))
    inputs = data_set.inputs
    assert set(inputs["ids"].flat) == set(range(50)) and set(inputs["token_types"].flat) == {0, 1}
    np.testing.assert_array_equal(
        inputs["attention_mask"], (np.arange(500) < [[500], [334], [167]]).astype(np.int64), strict=True
    )
    np.testing.assert_array_equal(inputs["position_ids"], [range(500)] * 3)
    assert (list(inputs["text_lengths"]), list(inputs["speed"]), list(inputs["use_cache"])) == ([500] * 3, [1], [False])
    assert inputs["past"].shape == (3, 2, 0, 4)
    assert data_set.input_descriptions[0] == "ids [3, 500]: ids below 50"


@pytest.mark.parametrize(
    ("input_type", "expected_shape"),
    [
        ("float[N,3,H,W]", (1, 3, 256, 256)),
        ("uint8[?,?,?,3]", (1, 256, 256, 3)),
        ("float[N,1,T]", (1, 1, 16_000)),
        ("float[N,80,T]", (1, 80, 128)),
        ("int32[N,T]", (1, 64)),
        ("int64", ()),
    ],
)
def test_dynamic_dims_get_default_sizes(tmp_path, input_type, expected_shape):
    data_set = generate_data_set(tmp_path, f"({input_type} x) => ({input_type} y) {{ y = Identity(x) }}")
    assert data_set.inputs["x"].shape == expected_shape


def test_a_dynamic_channel_count_is_taken_from_the_conv(tmp_path):
    graph = "(float[N,C,H,W] x) => (float[] y) { y = Conv <group = 2> (x, w) }"
    data_set = generate_data_set(tmp_path, graph, w=(4, 3, 1, 1))
    assert data_set.inputs["x"].shape == (1, 6, 256, 256)


@pytest.mark.parametrize(
    ("input_type", "cause"), [("string[2]", "cannot be generated safely"), ("float[99999,99999,99999]", "1 GiB")]
)
def test_an_input_that_cannot_be_generated_raises_an_error_with_advice(tmp_path, input_type, cause):
    with pytest.raises(OrtnormError, match=f"{cause}.*--inputs"):
        generate_data_set(tmp_path, f"({input_type} x) => ({input_type} y) {{ y = Identity(x) }}")


def test_each_command_suggests_only_options_that_it_accepts(tmp_path):
    path = write_model(tmp_path / "a.onnx", "(float[N,T] x) => (float[7] y) <int64[1] s = {7}> { y = Reshape(x, s) }")
    result = run_cli("verify", path, path)
    assert "x [1, 16000]: normal noise" in result.stdout and "--input-shape" in result.stderr
    assert run_cli("verify", path, path, "--input-shape", "1x7").returncode == 0
    zoo_stdout = run_cli("zoo", tmp_path, "--seconds", 0).stdout
    assert "a.npz beside it" in zoo_stdout and "--input" not in zoo_stdout


@pytest.mark.parametrize(
    ("second_input_type", "expected_shapes"),
    [
        ("float[N,T,T]", [(1, 64), (1, 64, 64)]),
        ("float[T,T]", [(1, 64), (64, 64)]),
        ("float[T,U]", [(1, 64), (64, 16_000)]),
        ("int64[N,T]", [(1, 16_000), (1, 16_000)]),
    ],
)
def test_no_input_gets_two_dims_of_waveform_length(tmp_path, second_input_type, expected_shapes):
    data_set = generate_data_set(
        tmp_path, f"(float[N,T] x, {second_input_type} z) => (float[] y) {{ y = Identity(x) }}"
    )
    assert [array.shape for array in data_set.inputs.values()] == expected_shapes
