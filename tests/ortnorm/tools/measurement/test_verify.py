"""The `verify` command, its verdicts and its inputs."""

import numpy as np
import onnx
import pytest

from ortnorm import OrtnormError, optimize
from ortnorm.error_metrics import compute_error
from ortnorm.io.datasets import DataSet, write_data_set
from ortnorm.tools.cli.options import parse_shapes
from ortnorm.tools.measurement.inputs import find_inputs
from ortnorm.tools.measurement.verify import Verdict, verify_models
from tests.support.measuring import NORM_GRAPH, RELU_GRAPH, run_cli, write_model
from tests.support.systems import ROOT

SCALE_GRAPH = "(float[2,4] x) => (float[2,4] y) <float[4] w = {1, 2, 3, %s}> { y = Mul(x, w) }"
SINE_GRAPH = """(float[999] x) => (float[999] y) <float k = {%s}, float c = {%s}> {
    a = Mul(x, k) s = Sin(a) y = Add(s, c) }"""
RANDOM_GRAPH = """(float[8] x, float[1] k) => (float[8] y) { n = RandomNormalLike(x) s = Mul(n, k) y = Add(x, s) }"""
LARGE_NORM_GRAPH = """(float[1,1,4000000] x) => (float[1,1,4000000] y) <float[1] g = {%s}, float[1] b = {0}> {
    y = InstanceNormalization(x, g, b) }"""


def write_model_pair(directory, reference_graph, candidate_graph):
    return write_model(directory / "a.onnx", reference_graph), write_model(directory / "b.onnx", candidate_graph)


def verify_graphs(directory, reference_graph, candidate_graph):
    reference, candidate = write_model_pair(directory, reference_graph, candidate_graph)
    return verify_models(reference, candidate, find_inputs(reference))


def verify_optimized_large_norm(directory, gamma):
    """Compare a norm whose float32 sums are inexact with an optimized norm that has the scale `gamma` instead of 1."""
    reference, candidate = write_model_pair(directory, LARGE_NORM_GRAPH % 1, LARGE_NORM_GRAPH % gamma)
    optimize(candidate).save(candidate)
    x = np.random.default_rng(0).standard_normal((1, 1, 4_000_000), np.float32) + 300
    return verify_models(reference, candidate, [DataSet({"x": x})])


@pytest.mark.parametrize(("weight", "expected_status", "expected_text"), [("4", 0, "agree"), ("4.01", 1, "differ")])
def test_one_changed_weight_fails(tmp_path, weight, expected_status, expected_text):
    result = run_cli("verify", *write_model_pair(tmp_path, SCALE_GRAPH % 4, SCALE_GRAPH % weight))
    assert result.returncode == expected_status
    assert expected_text in result.stdout


def test_a_sensitive_model_is_distinguished_from_a_wrong_one(tmp_path):
    assert verify_graphs(tmp_path, SINE_GRAPH % (10000, 0), SINE_GRAPH % (10000.001, 0)).verdict is Verdict.SENSITIVE
    assert verify_graphs(tmp_path, SINE_GRAPH % (10000, 0), SINE_GRAPH % (10000, 0.02)).verdict is Verdict.DIFFERENT


def test_an_unstable_model_cannot_be_compared(tmp_path):
    result = run_cli("verify", *write_model_pair(tmp_path, SINE_GRAPH % (10**7, 0), SINE_GRAPH % (10**7 + 1, 0)))
    assert result.returncode == 2 and "cannot be compared" in result.stderr


def test_sensitivity_is_measured_for_a_model_with_integer_inputs(tmp_path):
    graph = """(int64[2] i) => (float[2,2] y) <float[2,2] table = {1.1, 1.3, 1.7, 1.9}, float k = {%s}> {
        x = Gather(table, i) a = Mul(x, k) y = Sin(a) }"""
    data_sets = [DataSet({"i": np.arange(2)})]
    reference, close, far = (write_model(tmp_path / f"{k}.onnx", graph % k) for k in (10000, 10000.001, 10000.1))
    assert verify_models(reference, close, data_sets).verdict is Verdict.SENSITIVE
    assert verify_models(reference, far, data_sets).verdict is Verdict.DIFFERENT


def test_inexact_sums_in_the_original_are_distinguished_from_a_wrong_model(tmp_path):
    assert verify_optimized_large_norm(tmp_path, gamma=1).verdict is Verdict.CLOSER
    assert verify_optimized_large_norm(tmp_path, gamma=1.01).verdict is Verdict.DIFFERENT


def test_a_result_that_is_far_closer_to_float64_is_accepted_outside_the_tolerance(tmp_path):
    result = verify_optimized_large_norm(tmp_path, gamma=1.0003)
    assert result.verdict is Verdict.CLOSER and "within 3.0e-04 of the original in float64" in result.notes[0]


def test_a_result_with_less_rounding_error_than_the_original_is_accepted(tmp_path):
    graph = "(float[999] x) => (float[999] y) <float k = {%s}> { a = Add(x, k) y = Sub(a, k) }"
    assert verify_graphs(tmp_path, graph % 3e6, graph % 1e5).verdict is Verdict.CLOSER
    assert verify_graphs(tmp_path, graph % 1e5, graph % 3e6).verdict is Verdict.DIFFERENT


@pytest.mark.parametrize("name", ["contrib_qdq", "float16_interior"])
@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
def test_equivalent_models_give_no_false_positive(tmp_path, name, target):
    path = ROOT / "tests/cases/false_alarms" / f"{name}.onnx"
    optimize(path, target).save(optimized := tmp_path / "optimized.onnx")
    for inputs_path in None, path.with_suffix(".npz"):
        data_sets = find_inputs(path, inputs_path)
        for candidate in path, optimized:
            assert verify_models(path, candidate, data_sets).verdict in (Verdict.SAME, Verdict.STEPPED)


def test_only_an_output_that_is_computed_from_float16_gets_its_tolerance(tmp_path):
    graph = """(float[4] x) => (float[4] rounded, float[4] exact) <float16[1] w = {15360}> {
        h = Cast <to = 10> (x)  rounded = Cast <to = 1> (h)  widened = Cast <to = 1> (w)  exact = Mul (x, widened) }"""
    assert [output.tolerance for output in verify_graphs(tmp_path, graph, graph).outputs] == [1e-2, 1e-4]


def write_sparse_output_model(path, values, make_value_info, is_constant_node):
    model = onnx.load(write_model(path, NORM_GRAPH))
    value_tensor = onnx.numpy_helper.from_array(np.float32(values), "sparse")
    index_tensor = onnx.numpy_helper.from_array(np.array([[0, 1], [1, 0]]))
    sparse = onnx.helper.make_sparse_tensor(value_tensor, index_tensor, [2, 2])
    if is_constant_node:
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["sparse"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    model.graph.output.append(make_value_info("sparse", onnx.TensorProto.FLOAT, [2, 2]))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "make_value_info", [onnx.helper.make_tensor_value_info, onnx.helper.make_sparse_tensor_value_info]
)
@pytest.mark.parametrize("is_constant_node", [False, True])
def test_a_sparse_output_is_compared_and_never_made_dense(tmp_path, make_value_info, is_constant_node):
    reference = write_sparse_output_model(tmp_path / "a.onnx", [1, 2], make_value_info, is_constant_node)
    candidate = write_sparse_output_model(tmp_path / "b.onnx", [1, 3], make_value_info, is_constant_node)
    assert verify_models(reference, reference, find_inputs(reference)).verdict is Verdict.SAME
    assert verify_models(reference, candidate, find_inputs(reference)).verdict is Verdict.DIFFERENT
    with pytest.raises(OrtnormError, match="output 'sparse' is sparse"):
        optimize(reference)


def test_a_missing_output_fails(tmp_path):
    assert verify_graphs(tmp_path, RELU_GRAPH, RELU_GRAPH.replace("y", "z")).outputs[0].reason == "missing"


def test_a_shape_mismatch_is_reported_instead_of_an_infinite_error(tmp_path):
    transpose_graph = RELU_GRAPH.replace("Relu", "Transpose").replace("2,4] y", "4,2] y")
    paths = write_model_pair(tmp_path, RELU_GRAPH, transpose_graph)
    for command in ["verify"], ["bench", "--seconds", 0]:
        result = run_cli(*command, *paths)
        assert result.returncode == 1
        assert "shape [4, 2] instead of [2, 4]" in result.stdout and "inf" not in result.stdout


@pytest.mark.parametrize("random_op", ["RandomNormalLike(x)", "RandomUniform<shape = [8]>()"])
def test_both_models_get_the_same_noise(tmp_path, random_op):
    graph = RANDOM_GRAPH.replace("RandomNormalLike(x)", random_op)
    assert verify_graphs(tmp_path, graph, graph).verdict is Verdict.SAME
    scaled_graph = RANDOM_GRAPH.replace("Like", "Like<scale = 2.0>")
    assert verify_graphs(tmp_path, graph, scaled_graph).verdict is Verdict.DIFFERENT


def test_an_irreplaceable_random_op_gives_the_random_verdict_unless_inputs_disable_it(tmp_path):
    graph = RANDOM_GRAPH.replace("n = RandomNormalLike(x)", "p = Sigmoid(x) n = Bernoulli(p)").replace("[8]", "[800]")
    assert verify_graphs(tmp_path, graph, graph).verdict is Verdict.RANDOM
    noiseless_data_set = DataSet({"x": np.ones(800, np.float32), "k": np.zeros(1, np.float32)})
    result = verify_models(tmp_path / "a.onnx", tmp_path / "b.onnx", [noiseless_data_set])
    assert result.verdict is Verdict.SAME
    assert "Bernoulli" in result.notes[0]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1, np.nan], [1, 2.0]), ([1, 2.0], [1, np.inf]), ([-1e9, 1, 3], [-1e9, 1, 2]), ([2e-9], [1e-9]), ([1], [[1]])],
)
def test_the_error_metric_detects_every_kind_of_difference(actual, expected):
    assert compute_error(np.array(actual), np.array(expected)).maximum > 1e-3


def test_generated_inputs_follow_the_shape_and_the_seed(tmp_path):
    path = write_model(tmp_path / "a.onnx", "(float[N,W] x) => (float[N,W] y) { y = Relu(x) }")
    shapes = parse_shapes(["x:2,5"])
    first, same_seed, other_seed = (find_inputs(path, shapes=shapes, seed=seed)[0].inputs["x"] for seed in (0, 0, 1))
    assert first.shape == (2, 5)
    assert (first == same_seed).all()
    assert (first != other_seed).all()


def test_data_sets_beside_the_model_are_used_in_order(tmp_path):
    path = write_model(tmp_path / "a.onnx", RELU_GRAPH)
    for index in 10, 2:
        write_data_set(tmp_path / f"test_data_set_{index}", DataSet({"": np.full((2, 4), index, np.float32)}))
    assert [data_set.inputs["x"][0, 0] for data_set in find_inputs(path)] == [2, 10]


@pytest.mark.parametrize(
    ("arrays", "cause"), [({"z": np.ones(1)}, "lacks the input x"), ({"x": [None]}, "cannot read")]
)
def test_an_invalid_npz_is_rejected(tmp_path, arrays, cause):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(OrtnormError, match=cause):
        find_inputs(write_model(tmp_path / "a.onnx", RELU_GRAPH), tmp_path / "x.npz")


def test_markup_and_control_characters_in_output_names_are_escaped(tmp_path):
    path = write_model(tmp_path / "a.onnx", RELU_GRAPH)
    model = onnx.load(path)
    model.graph.output[0].name = model.graph.node[0].output[0] = "[/b]\x1b[2J"
    onnx.save(model, path)
    assert r"[/b]\x1b[2J" in run_cli("verify", path, path).stdout
