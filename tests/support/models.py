"""Builds, runs and inspects test models."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime as ort

import ortnorm
from ortnorm.optimizer.passes import convert_linears
from ortnorm.optimizer.transforms import conv_selection
from tests.support.native import compute_relative_error

CASES = {
    directory / file_name: metadata
    for directory in sorted((Path(__file__).parents[1] / "cases").glob("*/"))
    if directory.name not in ("released", "released_cb14cf2", "false_alarms")
    for file_name, metadata in json.loads((directory / "index.json").read_text()).items()
}
"""The metadata of each test case, by the path of its model."""

STATISTICS_OP_TYPES = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "GlobalAveragePool", "Sqrt", "Pow"}
"""The op types with which a decomposed norm computes its statistics."""

INSTANCE_NORM_BODY = """
    m = ReduceMean <axes = [2, 3]> (x)
    d = Sub (x, m)
    s = Mul (d, d)
    v = ReduceMean <axes = [2, 3]> (s)
    e = Add (v, eps)
    r = Sqrt (e)
    y = Div (d, r)
"""

_DEFAULT_TOLERANCE = 2e-5
_CASE_TOLERANCES = {"float16": 2e-2, "float32": 2e-4, "float64": 1e-6}


def get_case_path(name):
    return next(path for path in CASES if path.stem == name)


def load_case_data(path):
    """Return the inputs and the expected outputs of the case at `path`, each by name."""
    with np.load(path.with_suffix(".npz")) as archive:
        inputs = {key.removeprefix("in:"): archive[key] for key in archive if key.startswith("in:")}
        outputs = {key.removeprefix("out:"): archive[key] for key in archive if key.startswith("out:")}
    return inputs, outputs


def get_case_tolerance(path, dtype):
    return CASES[path].get("tolerance", _CASE_TOLERANCES[dtype.name])


def parse_model(text, opset=18, ir_version=10, functions="", **constants):
    """Parse a graph in ONNX's text syntax, and add `constants` to it as initializers.

    A tuple is a shape to fill with seeded positive values. That and a Python float take the dtype of the first input.
    """
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test {text} {functions}")
    rng = np.random.default_rng(1)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    for name, value in constants.items():
        if isinstance(value, tuple):
            array = rng.uniform(0.5, 1.5, value).astype(dtype)
        elif isinstance(value, float):
            array = np.asarray(value).astype(dtype)
        else:
            array = np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def create_instance_norm(shape="2,4,5,6", dtype="float", opset=17, **options):
    text = f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ {INSTANCE_NORM_BODY} }}"
    return parse_model(text, opset, eps=1e-3, **options)


def create_conv_weights(*shape):
    """Return seeded normal weights with a variance of 1 / fan-in, like those of a trained Conv."""
    return (np.random.default_rng(3).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def create_seeded_inputs(model, **dim_values):
    """Return random feeds for `model`. A symbolic dim takes its value from `dim_values`, or else is 5."""
    rng = np.random.default_rng(2)
    initializer_names = {initializer.name for initializer in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        if value.name in initializer_names and model.ir_version < 4:  # Such an input is a constant.
            continue
        tensor_type = value.type.tensor_type
        shape = [dim_values.get(dim.dim_param, 5) if dim.dim_param else dim.dim_value for dim in tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        feeds[value.name] = np.asarray(rng.normal(0.5, 1.5, shape)).astype(dtype)
    return feeds


def run_model(model, feeds, uses_runtime_optimizer=False, backend="native"):
    """Return the outputs of `model` by name. ONNX Runtime's graph optimizations are disabled by default."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not uses_runtime_optimizer:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ortnorm.register(options, backend)
    session = ort.InferenceSession(model.SerializeToString(), options)
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, feeds), strict=True))


def _iter_nodes(graph):
    """Yield the nodes of `graph` and of its nested subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iter_nodes(attribute.g)


def count_ops(model):
    return Counter(node.op_type for node in _iter_nodes(model.graph) if node.op_type != "Constant")


def count_custom_convs(model):
    op_counts = count_ops(model)
    return op_counts["NormConv"] + op_counts["ExtendedConv"]


def get_attributes(model, op_type):
    """Return the attribute values, by name, of the only node of type `op_type` in `model`."""
    [node] = (node for node in _iter_nodes(model.graph) if node.op_type == op_type)
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def force_conv_fusion():
    """Return a context manager in which every fusible Conv is fused, even if that is not profitable."""
    return patch.object(conv_selection, "select_convs", lambda convs, regions: set(convs))


def force_linear_fusion():
    """Return a context manager in which a product of few weights becomes a Linear too."""
    return patch.object(convert_linears, "MIN_WEIGHT_COUNT", 0)


def _assert_topologically_sorted(graph):
    defined_names = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    for node in graph.node:
        assert defined_names.issuperset(node.input)
        defined_names.update(node.output)


def assert_outputs(model, feeds, expected_outputs, tolerance=_DEFAULT_TOLERANCE):
    """Assert that `model` gives `expected_outputs`, with ONNX Runtime's graph optimizations disabled and enabled."""
    for actual_outputs in run_model(model, feeds), run_model(model, feeds, uses_runtime_optimizer=True):
        assert list(actual_outputs) == list(expected_outputs)
        for name, expected in expected_outputs.items():
            assert actual_outputs[name].dtype == expected.dtype
            assert compute_relative_error(actual_outputs[name], expected) <= tolerance


def assert_outputs_preserved(model, feeds, expected_outputs=None, tolerance=_DEFAULT_TOLERANCE, **options):
    """Optimize `model` without the check, assert that its outputs for `feeds` are unchanged, and return the result."""
    result = ortnorm.optimize(model, check=False, **options)
    assert "some are left out" not in result.report.explain()
    assert_outputs(result.model, feeds, expected_outputs or run_model(model, feeds), tolerance)
    return result


def optimize_and_compare(model, tolerance=_DEFAULT_TOLERANCE, dim_values=None, **options):
    """Optimize `model`, assert that its outputs for seeded inputs are unchanged, and return the result.

    The check is disabled, so that it cannot hide an incorrect rewrite. Neither enabling it nor optimizing a second time
    may change the result.
    """
    result = ortnorm.optimize(model, check=False, **options)
    feeds = create_seeded_inputs(model, **(dim_values or {}))
    _assert_topologically_sorted(result.model.graph)
    assert_outputs(result.model, feeds, run_model(model, feeds), tolerance)
    assert ortnorm.optimize(model, **options).model == result.model, "the check dropped a rewrite"
    assert ortnorm.optimize(result.model, check=False, **options).model == result.model, (
        "a second run changed the model"
    )
    return result
