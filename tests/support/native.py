"""Runs one op on the native library. A `node` is a dict of the op's inputs and attributes, by name."""

import itertools
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features
from onnx import ValueInfoProto, helper, numpy_helper

import ortnorm
from ortnorm.runtime import THREADS_ENTRY
from ortnorm.schemas.registry import OPS
from ortnorm.schemas.schema import DOMAIN, OPSET_VERSION, SCHEMA_VERSION_ATTRIBUTE, UNVERSIONED

_REQUIRED_CPU_FEATURES = {"avx2": "AVX2", "avx512": "AVX512_SKX"}
INSTRUCTION_SETS = ["baseline", *(isa for isa, feature in _REQUIRED_CPU_FEATURES.items() if cpu_features.get(feature))]
"""The values of ORTNORM_ISA that this processor supports."""
ALL_OPS = list(OPS.values())


def get_attributes(op, node):
    version = {} if op.SCHEMA_VERSION == UNVERSIONED else {SCHEMA_VERSION_ATTRIBUTE: op.SCHEMA_VERSION}
    return version | {name: value for name, value in node.items() if name not in op.INPUTS}


def create_op(op, node):
    """Return an instance of the schema class `op`."""
    return op.from_node([node.get(name) for name in op.INPUTS], get_attributes(op, node))


def evaluate_reference(op, node):
    return create_op(op, node).evaluate_reference()


def select_finite_elements(actual, expected):
    """Return the elements of both arrays where `expected` is finite. Assert that NaN and infinity match exactly."""
    assert actual.shape == expected.shape
    is_finite = np.isfinite(expected)
    if is_finite.all():
        return actual, expected
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    return actual[is_finite], expected[is_finite]


def compute_relative_error(actual, expected):
    """Return the maximum of |actual - expected| / (1 + |expected|). NaN and infinity must match exactly."""
    actual, expected = select_finite_elements(actual, expected)
    expected = expected.astype(np.float64, copy=False)
    return np.max(np.abs(actual - expected) / (1 + np.abs(expected)), initial=0)


def is_bitwise_equal(actual_outputs, expected_outputs):
    return all(
        actual.shape == expected.shape and actual.tobytes() == expected.tobytes()
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    )


def create_op_model(op, node, fed_inputs=("x",)):
    """Return a serialized model of one node. Inputs that are not in `fed_inputs` become initializers."""
    arrays = {name: np.asarray(node[name]) for name in op.INPUTS if name in node}
    attributes = get_attributes(op, node)
    input_names = [name if name in arrays else "" for name in op.INPUTS]
    output_names = [f"out_{name}" for name in op.OUTPUTS]
    node_proto = helper.make_node(op.__name__, input_names, output_names, domain=DOMAIN, **attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in arrays.items()
        if name in fed_inputs
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in fed_inputs]
    outputs = [ValueInfoProto(name=name) for name in output_names]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, OPSET_VERSION)]
    graph = helper.make_graph([node_proto], "op", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def get_feeds(node, fed_inputs):
    return {name: node[name] for name in fed_inputs if name in node}


def create_session(model, thread_count=2, options=None):
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ortnorm.register(options)
    return ort.InferenceSession(model, options)


def create_planning_options(thread_count):
    """Return options that make the kernels partition work for `thread_count` threads, whatever the session's count."""
    options = ort.SessionOptions()
    options.add_session_config_entry(THREADS_ENTRY, str(thread_count))
    return options


@contextmanager
def select_isa(isa):
    """Make the sessions that are created inside the block use the instruction set `isa`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ORTNORM_ISA", isa)
        yield


def run_op(op, node, fed_inputs=("x",), planned_thread_count=2):
    options = create_planning_options(planned_thread_count)
    return create_session(create_op_model(op, node, fed_inputs), options=options).run(None, get_feeds(node, fed_inputs))


def run_op_per_isa(op, node, fed_inputs=("x",), planned_thread_count=2):
    """Return the outputs by instruction set. Unlike the `isa` fixture, this lets a test compute its reference once."""
    model = create_op_model(op, node, fed_inputs)
    outputs = {}
    for isa in INSTRUCTION_SETS:
        with select_isa(isa):
            session = create_session(model, options=create_planning_options(planned_thread_count))
        outputs[isa] = session.run(None, get_feeds(node, fed_inputs))
    return outputs


def list_op_cases(case_count):
    """Return (op, seed, is_fed) triples that cycle through every op with constant inputs, and then with fed inputs."""
    combinations = itertools.cycle(itertools.product([False, True], ALL_OPS))
    return [(op, seed, is_fed) for seed, (is_fed, op) in enumerate(itertools.islice(combinations, case_count))]
