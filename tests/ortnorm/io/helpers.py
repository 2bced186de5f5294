"""Models and assertions that the tests of `ortnorm.io` share."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.parser import parse_model

from ortnorm import OrtnormError
from ortnorm.io import create_session_input, load

MODEL_HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
FUNCTION_HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'
MISSING_FILE_PATTERN = "No such file|cannot find|not found"
WEIGHT_LENGTH = 1024
CASE_PATHS = sorted(
    path for path in (Path(__file__).parents[2] / "cases").rglob("*.onnx") if "released" not in path.parts
)


def create_tiny_model(body="y = Relu(x)", functions=""):
    return parse_model(f"{MODEL_HEADER} g (float[2] x) => (float[2] y) {{ {body} }} {functions}")


def create_weighted_model(scale=1.0):
    """Return a model that adds 15 * `scale`, using weights in an initializer, a Constant, a subgraph and a function."""
    tensor_type = f"float[{WEIGHT_LENGTH}]"
    proto = parse_model(f"""{MODEL_HEADER} g ({tensor_type} x) => ({tensor_type} y) {{
        b = Constant<value = float {{0}}>()
        condition = Constant<value = bool {{1}}>()
        c = If(condition) <then_branch = t () => ({tensor_type} p) {{ p = Identity(inner) }},
                           else_branch = e () => ({tensor_type} q) {{ q = Identity(x) }}>
        d = local.Shift(x)
        y = Sum(a, b, c, d)
    }} {FUNCTION_HEADER} Shift (x) => (y) {{ k = Constant<value = float {{0}}>() y = Add(x, k) }}""")

    def create_weight(name, value):
        return numpy_helper.from_array(np.full(WEIGHT_LENGTH, value * scale, np.float32), name)

    proto.graph.initializer.append(create_weight("a", 1))
    proto.graph.node[0].attribute[0].t.CopyFrom(create_weight("b", 2))
    proto.graph.node[2].attribute[0].g.initializer.append(create_weight("inner", 4))
    proto.functions[0].node[0].attribute[0].t.CopyFrom(create_weight("k", 8))
    return proto


def write_external_model(path, scale=1.0, single_data_file=True):
    """Save the weighted model with external data, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        create_weighted_model(scale),
        path,
        format="protobuf",
        save_as_external_data=True,
        location=f"{path.name}.data",
        all_tensors_to_one_file=single_data_file,
        convert_attribute=True,
    )
    return path


def pass_to_runtime(model):
    """Return the session input for `model` if it is bytes. If it is a temporary file, return a session instead."""
    with create_session_input(model) as source:
        return source if isinstance(source, bytes) else ort.InferenceSession(source)


def run_weighted_model(source):
    """Run a weighted model, passed as a session, a path or bytes, on zeros. Return the value that fills its output."""
    session = source if isinstance(source, ort.InferenceSession) else ort.InferenceSession(source)
    [value] = np.unique(session.run(None, {"x": np.zeros(WEIGHT_LENGTH, np.float32)})[0])
    return value


def get_load_error(path):
    """Assert that loading `path` fails with a one-line message that starts with `path`, and return the rest of it."""
    with pytest.raises(OrtnormError) as caught:
        load(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert message.isprintable()
    return message.removeprefix(f"{path}: ")
