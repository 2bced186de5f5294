"""Inferred shapes match ONNX Runtime's, and no rewrite depends on a dim that has not been proved."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortnorm
from ortnorm import io
from ortnorm.optimizer.analysis import dims
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.shapes import SHAPE_RULES
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.probing import create_unoptimized_options, open_probe
from tests.support.models import (
    CASES,
    assert_outputs_preserved,
    count_custom_convs,
    count_ops,
    create_conv_weights,
    force_conv_fusion,
    load_case_data,
    parse_model,
    run_model,
)
from tests.support.standard_nodes import RandomNodeBuilder

# These ops have no shape rule and lack Trait.EXACT_INFERENCE, so ONNX infers them with their static dims hidden.
FALLBACK_OPS = {
    "ArgMax", "Dropout", "Gather", "GlobalAveragePool", "Mean", "NonZero", "Range", "ReduceMax", "ReduceMean",
    "ReduceSum", "Shape", "Size", "Unsqueeze",
}  # fmt: skip


class ModelCase(NamedTuple):
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    expected_outputs: dict[str, np.ndarray]


def create_random_model(op_type, seed):
    """Return a single-node model and its feeds. Each input dim is static or dynamic, and dynamic dims share a name."""
    rng = np.random.default_rng(seed)
    spec = RandomNodeBuilder(rng).build_node(op_type)
    dynamic_probability = rng.choice([0, 0.5, 1])
    input_names = ["" if operand is None else f"in{index}" for index, operand in enumerate(spec.inputs)]
    feeds = {}
    graph_inputs = []
    initializers = []
    for name, operand in zip(input_names, spec.inputs, strict=True):
        if isinstance(operand, tuple):
            feeds[name] = rng.standard_normal(operand, np.float32)
            declared_shape = ["?" if rng.random() < dynamic_probability else size for size in operand]
            graph_inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, declared_shape))
        elif operand is not None:
            array = np.array(operand, np.int64) if isinstance(operand, list) else np.asarray(operand)
            initializers.append(numpy_helper.from_array(array, name))
    output_names = [f"out{index}" for index in range(spec.attributes.get("num_outputs", 1))]
    graph_outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
    node = helper.make_node(op_type, input_names, output_names, **spec.attributes)
    graph = helper.make_graph([node], op_type, graph_inputs, graph_outputs, initializers)
    opset = {"Upsample": 9, "Swish": 24}.get(op_type, 21)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def iter_valid_cases(op_type, seed_count):
    """Yield a ModelCase for each random model that ONNX Runtime can run."""
    for seed in range(seed_count):
        model, feeds = create_random_model(op_type, seed)
        try:
            # Registering the custom ops, which these models do not use, would take longer than creating the session.
            outputs = open_probe(model.SerializeToString(), create_unoptimized_options()).run(None, feeds)
        except Exception:
            continue
        yield ModelCase(model, feeds, dict(zip(model.graph.node[0].output, outputs, strict=True)))


def has_many_variants(op_type):
    return "Conv" in op_type or "Pool" in op_type or op_type in ("Resize", "Slice", "Concat", "Squeeze", "Reshape")


def bind_input_dims(analysis, feeds):
    """Map the atom of each dynamic input dim to its size in `feeds`."""
    assignment = {}
    for value in analysis.model.graph.inputs:
        for dim, size in zip(analysis.get_shape(value), feeds[value.name].shape, strict=True):
            assignment |= dict.fromkeys(dims.get_free_atoms(dim, {}), size)
    return assignment


@pytest.mark.parametrize("op_type", sorted({*SHAPE_RULES, *get_op_types(Trait.EXACT_INFERENCE), *FALLBACK_OPS}))
def test_every_inferred_dim_matches_the_runtime(op_type):
    seed_count = 400 if has_many_variants(op_type) else 40
    known_rank_count = 0
    for proto, feeds, expected_outputs in iter_valid_cases(op_type, seed_count):
        analysis = analyze_model(io.load(proto))
        assignment = bind_input_dims(analysis, feeds)
        for value, array in zip(analysis.model.graph.outputs, expected_outputs.values(), strict=True):
            assert analysis[value].dtype.numpy() == array.dtype
            shape = analysis.get_shape(value)
            if shape is None:
                continue
            known_rank_count += 1
            actual = [
                None if dims.get_free_atoms(dim, assignment) else dims.evaluate_dim(dim, assignment) for dim in shape
            ]
            expected = [None if dim is None else size for dim, size in zip(actual, array.shape, strict=True)]
            assert actual == expected, (onnx.printer.to_text(proto), [feed.shape for feed in feeds.values()])
    assert known_rank_count >= seed_count / 8


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_every_fused_conv_has_the_same_geometry_as_in_the_runtime(op_type):
    fused_count = 0
    for model, feeds, expected_outputs in iter_valid_cases(op_type, seed_count=300):
        model.graph.node.append(helper.make_node("InstanceNormalization", ["in0", "ones", "ones"], ["normalized"]))
        model.graph.output.append(onnx.ValueInfoProto(name="normalized"))
        model.graph.initializer.append(numpy_helper.from_array(np.ones(2, np.float32), "ones"))
        with force_conv_fusion():
            optimized_model = ortnorm.optimize(model, check=False).model
        fused_count += count_custom_convs(optimized_model)
        actual = run_model(optimized_model, feeds, uses_runtime_optimizer=True)["out0"]
        np.testing.assert_allclose(actual, expected_outputs["out0"], atol=1e-4, strict=True)
    assert fused_count > 50


def create_image(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("x_shape", "z_shape"), [((2, 4, 5, 6), (1, 4, 1, 1)), ((1, 4, 1, 6), (3, 4, 5, 1))])
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_dims_with_the_same_name_may_broadcast(op_type, x_shape, z_shape):
    body = f"n = InstanceNormalization (x, g, g)  s = {op_type} (n, z)  y = Relu (s)"
    model = parse_model(f"(float[N,4,H,W] x, float[N,4,H,W] z) => (float[N,4,H,W] y) {{ {body} }}", g=(4,))
    assert assert_outputs_preserved(model, {"x": create_image(*x_shape), "z": create_image(*z_shape)}).report.fused


def test_a_stale_dim_name_does_not_make_two_values_share_a_buffer():
    body = """a = InstanceNormalization (x, g, g)  b = Tanh (a)  c = Resize (b, "", scales)
        d = InstanceNormalization (c, g, g)  e = Tanh (d)  y = Neg (e)"""
    model = parse_model(f"(float[N,4,H,W] x) => (float[] y) {{ {body} }}", g=(4,), scales=np.float32([1, 1, 2, 2]))
    feeds = {"x": create_image(1, 4, 5, 6)}
    expected_outputs = run_model(model, feeds)
    for name in ("a", "d"):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 4, "H", "W"]))
    optimized_model = assert_outputs_preserved(model, feeds, expected_outputs).model
    declared_shapes = {value.name: value.type.tensor_type.shape for value in optimized_model.graph.value_info}
    assert declared_shapes["a"].dim[2].dim_param == "H"
    assert declared_shapes["d"].dim[2].dim_param != "H"


def test_the_declared_shape_of_a_scan_body_input_is_not_trusted():
    conv = 'c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (n, w)'
    body = f"b (float[1,16,8,8] s) => (float[] c) {{ n = InstanceNormalization (s, g, g)  {conv} }}"
    text = f"(float[2,1,16,H,W] x) => (float[] y) {{ y = Scan <num_scan_inputs = 1, body = {body}> (x) }}"
    model = parse_model(text, g=(16,), w=create_conv_weights(16, 16, 3, 3))
    with force_conv_fusion():
        assert count_ops(ortnorm.optimize(model).model).keys() >= {"InstanceNormAffine", "Conv"}


def test_a_norm_after_a_contrib_op_is_fused_despite_a_wrong_declared_shape():
    body = "q = com.microsoft.QuickGelu (x)  y = InstanceNormalization (q, g, g)"
    model = parse_model(f"(float[N,4,H,6] x) => (float[] y) <float[2,4,5,6] q> {{ {body} }}", g=(4,))
    assert "InstanceNormAffine" in count_ops(assert_outputs_preserved(model, {"x": create_image(3, 4, 7, 6)}).model)


def test_floating_point_arithmetic_on_dims_is_not_assumed_to_be_exact():
    body = """s = Shape (x)  f = Cast <to = 1> (s)  d = Div (f, n)  m = Mul (d, n)  i = Cast <to = 7> (m)
        y = ConstantOfShape (i)"""
    model = io.load(parse_model(f"(float[N] x) => (float[] y) {{ {body} }}", n=41.0))
    analysis = analyze_model(model)
    assert analysis.get_shape(model.graph.outputs[0]) != analysis.get_shape(model.graph.inputs[0])


def has_dynamic_batch(model):
    input_shapes = (value.type.tensor_type.shape for value in model.graph.input)
    return any(shape.dim and not shape.dim[0].dim_value for shape in input_shapes)


@pytest.fixture(scope="module")
def empty_batch_cases():
    """The stored cases that ONNX Runtime can run with a batch size of 0."""
    cases = []
    for path in CASES:
        model = onnx.load(path)
        if not has_dynamic_batch(model):
            continue
        inputs, _ = load_case_data(path)
        feeds = {name: array[:0] if array.ndim else array for name, array in inputs.items()}
        try:
            expected_outputs = run_model(model, feeds)
        except Exception:
            continue
        cases.append(ModelCase(model, feeds, expected_outputs))
    return cases


@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
def test_every_case_that_accepts_an_empty_batch_still_does_after_optimization(empty_batch_cases, target):
    assert len(empty_batch_cases) >= 10
    for model, feeds, expected_outputs in empty_batch_cases:
        assert_outputs_preserved(model, feeds, expected_outputs, target=target)
