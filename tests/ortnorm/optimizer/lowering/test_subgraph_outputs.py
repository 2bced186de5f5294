"""A subgraph's outputs keep the shapes that ONNX Runtime infers for the original."""

import numpy as np
import pytest

from tests.support.models import (
    assert_outputs,
    assert_outputs_preserved,
    create_conv_weights,
    create_seeded_inputs,
    parse_model,
    run_model,
)

BODIES = {
    "norm": "z = InstanceNormalization (frame, g, g)",
    "conv": "n = InstanceNormalization (frame, g, g)  z = Conv <pads = [1, 1, 1, 1]> (n, w)",
    "standard op": "n = InstanceNormalization (frame, g, g)  z = Tanh (n)",
    "runtime op": "n = com.microsoft.Gelu (frame)  z = InstanceNormalization (n, g, g)",
    "branches": """z = If (flag) <
        then_branch = then_graph () => (float[] a) { a = InstanceNormalization (frame, g, g) },
        else_branch = else_graph () => (float[] b) { b = Neg (frame) }>""",
}
CONSTANTS = {"g": (32,), "w": create_conv_weights(32, 32, 3, 3), "flag": np.array(True)}

parametrize_body = pytest.mark.parametrize("body", BODIES.values(), ids=list(BODIES))
parametrize_input_shape = pytest.mark.parametrize("shape", ["1,32,6,7", "N,32,H,W"])
parametrize_declaration = pytest.mark.parametrize("declaration", ["float[] z", "float[?,?,?,?] z", "z"])


@parametrize_body
@parametrize_input_shape
@parametrize_declaration
def test_a_scan_keeps_its_outputs(body, shape, declaration):
    scan = f"y = Scan <num_scan_inputs = 1, body = step (float[{shape}] frame) => ({declaration}) {{ {body} }}> (x)"
    model = parse_model(f"(float[T,{shape}] x) => (float[] y) {{ {scan} }}", **CONSTANTS)
    assert assert_outputs_preserved(model, create_seeded_inputs(model)).report.fused


@parametrize_body
@parametrize_input_shape
@parametrize_declaration
@pytest.mark.parametrize("source", ["x", "state"])
def test_a_loop_keeps_its_outputs_for_zero_or_more_iterations(body, shape, declaration, source):
    """ONNX Runtime infers no shape for the loop-carried `state`."""
    signature = f"(int64 i, bool cond_in, float[] state) => (bool cond_out, float[] next_state, {declaration})"
    step = f"cond_out = Identity (cond_in)  next_state = Neg (state)  frame = Abs ({source})  {body}"
    loop = f'final_state, y = Loop <body = step {signature} {{ {step} }}> (trip_count, "", x)'
    model = parse_model(f"(float[{shape}] x, int64 trip_count) => (float[] y) {{ {loop} }}", **CONSTANTS)
    feeds = create_seeded_inputs(model)

    result = assert_outputs_preserved(model, feeds | {"trip_count": np.array(0)})
    assert result.report.fused

    feeds["trip_count"] = np.array(2)
    assert_outputs(result.model, feeds, run_model(model, feeds))
