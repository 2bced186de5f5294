"""Which subgraphs are matched as norms, in which contexts, and which ops replace them."""

import numpy as np
import onnx
import pytest

import ortnorm
from ortnorm.io.versions import is_supported_by_runtime
from tests.support.models import (
    INSTANCE_NORM_BODY,
    STATISTICS_OP_TYPES,
    count_ops,
    create_instance_norm,
    create_seeded_inputs,
    get_attributes,
    get_case_path,
    optimize_and_compare,
    parse_model,
    run_model,
)


@pytest.mark.parametrize("opset", [7, 11, 17])
@pytest.mark.parametrize("shape", ["2,4,5,6", "N,4,H,W", "N,C,H,W", "1,1,5,6"])
def test_an_instance_norm_becomes_one_op(opset, shape):
    result = optimize_and_compare(create_instance_norm(shape, opset=opset))
    assert sum(count_ops(result.model).values()) == 1
    assert result.report.nodes_before == 7


def test_a_standard_norm_with_a_symbolic_channel_count_is_fused():
    model = parse_model("(float[N,C,L] x) => (float[N,C,L] y) { y = InstanceNormalization (x, g, b) }", g=(5,), b=(5,))
    assert count_ops(optimize_and_compare(model).model) == {"InstanceNormAffine": 1}


def test_a_norm_in_the_newest_supported_opset_is_fused():
    text = "(float[2,4,5] x) => (float[2,4,5] y) { y = InstanceNormalization (x, g, b) }"
    model = parse_model(text, 23, g=(4,), b=(4,))
    opsets = range(onnx.defs.onnx_opset_version(), 0, -1)
    model.opset_import[0].version = next(opset for opset in opsets if is_supported_by_runtime("", opset))
    assert count_ops(optimize_and_compare(model).model) == {"InstanceNormAffine": 1}


def test_symbolic_dims_with_the_same_name_are_not_assumed_equal():
    model = create_instance_norm("N,4,H,W")
    for value in (*model.graph.input, *model.graph.output):
        for axis in 0, 2, 3:
            value.type.tensor_type.shape.dim[axis].dim_param = "?"
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 4, 5, 7), np.float32)}
    actual = run_model(ortnorm.optimize(model).model, feeds)["y"]
    expected = run_model(model, feeds)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torch_legacy__hand_in_std_plus_eps", {"correction": 1, "epsilon": 0, "epsilon_outside": np.float32(0.01)}),
        ("torch_dynamo__hand_in_var_unbiased_dyn", {"correction": 1, "epsilon": np.float32(1e-5)}),
        ("keras3__conv_gn4_swish", {"groups": 4, "activation": "Swish", "epsilon": np.float32(1e-3)}),
        ("tf2onnx__seed_in_affine_reshape", {"groups": 0, "data_format": "NHWC"}),
    ],
)
def test_the_attributes_of_the_fused_op_match_the_decomposition(name, expected):
    model = ortnorm.optimize(get_case_path(name), skip=["conv"]).model
    assert expected.items() <= get_attributes(model, "InstanceNormAffine").items()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("torch_legacy__trap_axes_differ", "mean over axes 2,3 but variance over 1,2,3"),
        ("tf2onnx__trap_per_channel_eps", "epsilon is not one constant"),
        ("tf2onnx__trap_shift_without_gamma", "the mean is scaled differently"),
        ("torch_dynamo__trap_pow3", "other than the values or their squares"),
        ("torch_dynamo__trap_variance_of_other_tensor", "the variance is not that of the tensor"),
        ("torch_legacy__trap_no_keepdims_square", "broadcast along other axes"),
    ],
)
def test_a_near_miss_is_explained(name, reason):
    assert reason in ortnorm.optimize(get_case_path(name)).report.explain()


def test_a_layer_norm_over_all_non_batch_axes_is_fused_between_reshapes():
    text = "(float[N,3,4,5] x) => (float[N,3,4,5] y) { y = LayerNormalization <axis = 1> (x, g) }"
    model = parse_model(text, g=(3, 4, 5))
    assert count_ops(optimize_and_compare(model).model) == {"Reshape": 2, "LayerNormAffine": 1}


def test_an_elementwise_scale_is_a_modulation():
    body = "n = InstanceNormalization (x, one, one)  y = Mul (n, g)"
    model = parse_model(f"(float[2,4,5,6] x, float[2,4,5,6] g) => (float[2,4,5,6] y) {{ {body} }}", one=(4,))
    assert count_ops(optimize_and_compare(model).model) == {"ModulatedNorm": 1}


@pytest.mark.parametrize("shape", ["3,4,1,1", "3,1,1,1", "4,1,1", "1"])
def test_run_time_scales_of_any_broadcast_shape_are_fused(shape):
    body = "n = InstanceNormalization (x, g, b)  s = Mul (n, style)  y = Add (s, style)"
    model = parse_model(f"(float[3,4,H,6] x, float[{shape}] style) => (float[3,4,H,6] y) {{ {body} }}", g=(4,), b=(4,))
    assert optimize_and_compare(model).model.graph.node[-1].op_type == "InstanceNormAffine"


def test_a_scale_that_may_broadcast_the_batch_axis_is_a_modulation():
    body = "n = InstanceNormalization (x, g, g)  y = Mul (n, style)"
    model = parse_model(f"(float[N,4,5] x, float[M,4,1] style) => (float[K,4,5] y) {{ {body} }}", g=(4,))
    assert count_ops(optimize_and_compare(model, dim_values={"N": 1, "M": 3}).model) == {"ModulatedNorm": 1}


def test_a_norm_inside_a_local_function_is_fused():
    function = f'<domain: "local", opset_import: ["": 17]> Norm (x, eps) => (y) {{ {INSTANCE_NORM_BODY} }}'
    body = "h = local.Norm (x, e)  t = Tanh (h)  y = local.Norm (t, e)"
    model = parse_model(f"(float[2,4,5,6] x) => (float[2,4,5,6] y) {{ {body} }}", 17, functions=function, e=1e-3)
    assert count_ops(optimize_and_compare(model).model) == {"InstanceNormAffine": 2, "Tanh": 1}


def test_a_norm_of_a_loop_carried_tensor_that_grows_is_fused():
    body = f"""b (int64 i, bool condition, float[] x) => (bool next_condition, float[] grown) {{
        {INSTANCE_NORM_BODY}  grown = Concat <axis = 2> (y, x)  next_condition = Identity (condition) }}"""
    text = f'(float[2,4,3,6] start) => (float[2,4,H,6] end) {{ end = Loop <body = {body}> (three, "", start) }}'
    model = parse_model(text, 17, eps=1e-3, three=np.array(3))
    assert not count_ops(optimize_and_compare(model).model).keys() & STATISTICS_OP_TYPES


def test_an_intermediate_that_a_subgraph_uses_is_kept():
    branches = "then_branch = t () => (float[] a) { a = Neg (d) }, else_branch = f () => (float[] b) { b = Abs (r) }"
    body = f"{INSTANCE_NORM_BODY} z = If <{branches}> (c)"
    text = f"(float[2,4,5,6] x, bool c) => (float[2,4,5,6] y, float[] z) {{ {body} }}"
    assert count_ops(optimize_and_compare(parse_model(text, 17, eps=1e-3)).model)["InstanceNormAffine"] == 1


def test_stale_value_info_is_ignored():
    body = "t = Relu (x)  m = Mul (t, g)  y = Add (m, g)"
    model = parse_model(f"(float[2,4,6,6] x) => (float[2,4,6,6] y) <float[2,6,6,4] t> {{ {body} }}", g=(4, 1, 1))
    assert get_attributes(optimize_and_compare(model).model, "FusedBatchNorm")["data_format"] == "NCHW"


def test_nodes_of_unknown_domains_are_preserved():
    model = create_instance_norm()
    model.opset_import.append(onnx.helper.make_opsetid("vendor", 3))
    vendor_node = onnx.helper.make_node(
        "Mul", ["y", "d"], ["unused"], name="vendor_mul", doc_string="doc", domain="vendor", option=2
    )
    model.graph.node.append(vendor_node)
    assert model.graph.node[-1] in ortnorm.optimize(model).model.graph.node


def test_new_names_do_not_collide():
    initializers = ortnorm.optimize(create_instance_norm()).model.graph.initializer
    generated_names = [initializer.name for initializer in initializers]
    model = create_instance_norm()
    for name in generated_names:
        model.graph.node.append(onnx.helper.make_node("Neg", ["x"], [name]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 4, 5, 6]))
    onnx.checker.check_model(optimize_and_compare(model).model)


@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
class TestOtherDtypes:
    def test_float16_statistics_cannot_overflow(self, target):
        result = ortnorm.optimize(create_instance_norm("1,2,32,32", "float16"), target)
        expected_ops = {"Cast": 2, "InstanceNormalization": 1} if target == "onnx" else {"InstanceNormAffine": 1}
        assert count_ops(result.model) == expected_ops
        x = (np.random.default_rng(0).standard_normal((1, 2, 32, 32)) * 400).astype(np.float16)
        assert abs(run_model(result.model, {"x": x})["y"].astype(float).std() - 1) < 0.01

    def test_float64_keeps_its_precision(self, target):
        result = optimize_and_compare(create_instance_norm(dtype="double"), tolerance=1e-9, target=target)
        assert ("LayerNormalization" in count_ops(result.model)) == (target == "ortnorm")
        assert bool(result.report.refused) == (target == "onnx")
        assert "stash_type" not in str(result.model)

    def test_a_decomposition_with_no_equivalent_op_is_kept(self, target):
        result = optimize_and_compare(create_instance_norm(dtype="double", opset=13), tolerance=0, target=target)
        assert "opset 13 has no" in result.report.refused[0].outcome


def test_the_fused_norm_is_accurate_for_a_large_mean():
    model = parse_model(
        "(float[1,8,32,32] x) => (float[1,8,32,32] y) { y = GroupNormalization <num_groups = 2> (x, g, b) }",
        21,
        g=np.ones(8, np.float32),
        b=np.zeros(8, np.float32),
    )
    x = create_seeded_inputs(model)["x"] + np.float32(1e4)
    groups = x.astype(np.float64).reshape(2, -1)
    expected = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    actual = run_model(ortnorm.optimize(model).model, {"x": x})["y"].reshape(2, -1)
    assert np.abs(actual - expected).max() < 1e-5
