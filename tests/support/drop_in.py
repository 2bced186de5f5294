"""A small fusable model, and a comparison of ortnorm's session with ONNX Runtime's."""

from typing import NamedTuple

import numpy as np
import onnxruntime as ort

import ortnorm
from tests.support.models import create_conv_weights, create_seeded_inputs, parse_model

CPU_PROVIDERS = ["CPUExecutionProvider"]


class SessionPair(NamedTuple):
    session: ortnorm.InferenceSession
    reference: ort.InferenceSession


def create_block_model(input_shape="N,32,H,W", output_shape=""):
    body = """n = InstanceNormalization (x, g, b)  r = Relu (n)  c = Conv <pads = [1, 1, 1, 1]> (r, w)
        y = BatchNormalization (c, k, b, b, k)"""
    text = f"(float[{input_shape}] x) => (float[{output_shape}] y) {{ {body} }}"
    return parse_model(text, g=(32,), b=(32,), k=(32,), w=create_conv_weights(32, 32, 3, 3))


FEEDS = create_seeded_inputs(create_block_model())


def assert_matches_runtime(source, create_options=ort.SessionOptions, expect_fusion=True):
    """Assert that both kinds of session compute the same output for `FEEDS`, and return the sessions."""
    session = ortnorm.InferenceSession(source, create_options(), CPU_PROVIDERS)
    reference = ort.InferenceSession(source, create_options(), CPU_PROVIDERS)
    assert bool(session.report and session.report.fused) == expect_fusion
    np.testing.assert_allclose(session.run(None, FEEDS)[0], reference.run(None, FEEDS)[0], atol=1e-4)
    return SessionPair(session, reference)


def assert_same_output_metadata(session, reference):
    assert list(map(str, session.get_outputs())) == list(map(str, reference.get_outputs()))


def create_override_options(name, value):
    """Return options that override the initializer `name`. The OrtValue `value` must outlive the session."""
    options = ort.SessionOptions()
    options.add_initializer(name, value)
    return options


def create_free_dimension_options(dimensions):
    options = ort.SessionOptions()
    for name, value in dimensions.items():
        options.add_free_dimension_override_by_name(name, value)
    return options
