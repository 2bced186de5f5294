"""Edge cases of the less common norms, and their names in the report."""

import numpy as np
import onnx
import onnx.inliner
import pytest

import ortnorm
from tests.support.models import (
    STATISTICS_OP_TYPES,
    assert_outputs_preserved,
    count_ops,
    get_case_path,
    optimize_and_compare,
    parse_model,
)

EDGE_CASE_ROWS = np.float32(
    [[0, 0, 0, 0], [1e-30, 0, 0, 0], [3e-13, 4e-13, 0, 0], [3e-7, 0, 4e-7, 0], [np.nan, 1, 2, 3], [1, 2, 3, 4]]
)


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2 (x, last_axis)  c = Clip (n, minimum)  y = Div (x, c)",
        "s = ReduceSumSquare (x, last_axis)  c = Max (s, minimum)  r = Sqrt (c)  i = Reciprocal (r)  y = Mul (x, i)",
        "y = LpNormalization (x)",
    ],
)
def test_the_clamp_of_an_l2_norm_keeps_its_semantics(body):
    model = parse_model(f"(float[N,4] x) => (float[N,4] y) {{ {body} }}", last_axis=np.array([-1]), minimum=1e-12)
    assert count_ops(assert_outputs_preserved(model, {"x": EDGE_CASE_ROWS}, tolerance=1e-6).model) == {"ClampedNorm": 1}


def test_an_l1_norm_is_kept():
    model = parse_model("(float[N,4] x) => (float[N,4] y) { y = LpNormalization <p = 1> (x) }")
    assert count_ops(optimize_and_compare(model).model) == {"LpNormalization": 1}


@pytest.mark.parametrize("value", [0, 1234.5, np.inf, np.nan])
def test_a_norm_with_a_guard_for_constant_groups_is_fused(value):
    x = np.random.default_rng(0).standard_normal((1, 16, 24, 24), np.float32)
    x[0, 3] = value
    model = onnx.load(get_case_path("constant_group_guard"))
    assert count_ops(assert_outputs_preserved(model, {"x": x}).model) == {"InstanceNormAffine": 1}


def test_a_guard_without_the_finite_mean_test_is_kept():
    model = onnx.load(get_case_path("constant_group_guard"))
    [and_node] = (node for node in model.graph.node if node.op_type == "And")
    and_node.input[1] = and_node.input[0]
    assert "ReduceMin" in count_ops(optimize_and_compare(model).model)


def test_the_inlined_onnx_function_of_rms_normalization_is_fused():
    model = parse_model("(float[N,T,8] x) => (float[N,T,8] y) { y = RMSNormalization (x, g) }", 23, g=(8,))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("g", onnx.TensorProto.FLOAT, [8]))
    expanded = onnx.inliner.inline_selected_functions(model, [("", "RMSNormalization")], inline_schema_functions=True)
    assert "Range" in count_ops(expanded)
    assert count_ops(optimize_and_compare(expanded).model) == {"LayerNormAffine": 1}


@pytest.mark.parametrize(
    "producer",
    [
        "s = SequenceConstruct (x, x)  v = SequenceAt (s, zero)",
        "s = SplitToSequence <axis = 2> (x, three)  t = SequenceInsert (s, x)  v = SequenceAt (t, zero)",
        "o = Optional (x)  v = OptionalGetElement (o)",
        "v = com.microsoft.Gelu (x)",
    ],
)
def test_a_norm_after_a_container_or_a_contrib_op_is_fused(producer):
    body = f"""{producer}  m = ReduceMean (v, last_axis)  d = Sub (v, m)  q = Mul (d, d)
        w = ReduceMean (q, last_axis)  r = Sqrt (w)  y = Div (d, r)"""
    constants = {"zero": np.int64(0), "three": np.int64(3), "last_axis": np.array([-1])}
    model = parse_model(f"(float[N,4,L] x) => (float[] y) {{ {body} }}", **constants)
    assert not count_ops(optimize_and_compare(model, tolerance=1e-4).model).keys() & STATISTICS_OP_TYPES


def test_two_elements_of_a_sequence_are_not_assumed_to_have_equal_shapes():
    body = """s = SplitToSequence (x, three)  a = SequenceAt (s, zero)  b = SequenceAt (s, one)
        n = InstanceNormalization (a, g, g)  y = Add (n, b)"""
    constants = {"g": (2,), "zero": np.int64(0), "one": np.int64(1), "three": np.int64(3)}
    model = parse_model(f"(float[4,2,5] x) => (float[] y) {{ {body} }}", **constants)
    assert "Add" in count_ops(optimize_and_compare(model).model)


def test_only_a_batch_normalization_is_reported_as_a_batch_norm():
    body = "h = MatMul (x, w)  b = Add (h, g)  s = Mul (b, g)  t = Tanh (s)  y = BatchNormalization (t, g, g, g, g)"
    model = parse_model(f"(float[2,4,4] x) => (float[] y) {{ {body} }}", w=(4, 4), g=(4,))
    assert ortnorm.optimize(model).report.counts() == {"scale and shift": 1, "batch norm": 1}
