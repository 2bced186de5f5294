"""Linear and FusedAttention with `precision` int16. An instruction set that has no int16 GEMM runs them in float32."""

import numpy as np
import pytest

from ortnorm.schemas.fused_attention import LOWEST, FusedAttention
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.packed_weights import WeightFormat, pack_weights
from tests.support.native import INSTRUCTION_SETS, evaluate_reference, is_bitwise_equal, run_op, run_op_per_isa
from tests.support.nodes import create_normal, create_ones, create_random_node
from tests.support.seeds import repeat_with_seeds


def create_linear_node(x, weights):
    packed = pack_weights(weights, WeightFormat.float32)
    return {"x": x, "weight": packed, "columns": weights.shape[1], "precision": "int16"}


def run_linear(node):
    return run_op(Linear, node)[0]


def create_random_linear_node(row_count=20, channels=700):
    rng = np.random.default_rng(0)
    return create_linear_node(create_normal(rng, row_count, channels), create_normal(rng, channels, 72))


@pytest.mark.architecture
@pytest.mark.parametrize("op", [Linear, FusedAttention])
@repeat_with_seeds
def test_random_node_is_close_to_the_reference_for_any_thread_count(op, seed):
    node = create_random_node(op, seed) | {"precision": "int16"}
    fed_inputs = op.INPUTS if seed % 2 else ("x",)
    expected_outputs = evaluate_reference(op, node)
    other_outputs = run_op_per_isa(op, node, fed_inputs, planned_thread_count=11)
    for isa, outputs in run_op_per_isa(op, node, fed_inputs).items():
        assert is_bitwise_equal(outputs, other_outputs[isa]), isa
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(actual), is_finite, isa)
            error = np.linalg.norm((actual - expected)[is_finite])
            assert error <= 2e-3 * np.linalg.norm(expected[is_finite]), isa


@pytest.mark.skipif("avx2" not in INSTRUCTION_SETS, reason="only x86-64 has an int16 GEMM")
def test_the_precision_selects_other_arithmetic():
    node = create_random_linear_node()
    rounded, exact = (run_op_per_isa(Linear, node | {"precision": name})["avx2"][0] for name in ("int16", "float32"))
    assert 1e-5 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 4e-4


@pytest.mark.parametrize("channels", [1, 2, 4, 5, 511, 512, 513, 576, 3001])
@pytest.mark.parametrize("sign", [1, -1])
def test_parallel_operands_do_not_overflow(isa, channels, sign):
    """A row that is a multiple of a column gives the largest sum."""
    rng = np.random.default_rng(0)
    rows = np.stack([create_ones(channels), np.eye(1, channels, dtype=np.float32)[0], create_normal(rng, channels)])
    y = run_linear(create_linear_node(sign * rows, rows.T))
    np.testing.assert_allclose(np.diag(y), sign * (rows**2).sum(axis=1), rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e-25, 1e-10, 1e18, 1e25, 1e30])
@pytest.mark.parametrize("is_weight_scaled", [False, True])
def test_the_relative_error_does_not_depend_on_the_magnitude(isa, scale, is_weight_scaled):
    rng = np.random.default_rng(0)
    x, weights = create_normal(rng, 7, 100), create_normal(rng, 100, 32)
    node = create_linear_node(x, weights * scale) if is_weight_scaled else create_linear_node(x * scale, weights)
    y = run_linear(node)
    assert np.linalg.norm(y / scale - x @ weights) < 1e-3 * np.linalg.norm(x @ weights)


def test_zeros_stay_exact(isa):
    rng = np.random.default_rng(0)
    x, weights = create_normal(rng, 9, 600), create_normal(rng, 600, 40)
    x[3] = weights[:, 17] = 0
    y = run_linear(create_linear_node(x, weights))
    assert not y[3].any()
    assert not y[:, 17].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_input_reaches_only_its_row(isa, value):
    node = create_random_linear_node()
    clean = run_linear(node)
    node["x"][4, 650] = value
    expected = evaluate_reference(Linear, node)[0]
    y = run_linear(node)
    np.testing.assert_array_equal(np.delete(y, 4, axis=0), np.delete(clean, 4, axis=0))
    np.testing.assert_array_equal(y[4], expected[4])


def test_a_row_does_not_depend_on_its_batch(isa):
    node = create_random_linear_node(row_count=50)
    node["x"][1:] *= 1000
    batched, single = (run_linear(node | {"x": x}) for x in (node["x"], node["x"][:1]))
    np.testing.assert_allclose(batched[:1], single, rtol=0, atol=1e-6 * np.abs(single).max())


def test_masked_keys_do_not_affect_the_rounding_of_others(isa):
    rng = np.random.default_rng(0)
    x, key, value = create_normal(rng, 3, 1, 2, 100, 64)
    mask = np.where(rng.random((1, 1, 1, 100)) < 0.3, LOWEST, 0).astype(np.float32)
    node = {"x": x, "key": key, "value": value, "mask": mask, "score_scale": 0.125, "precision": "int16"}
    factors = np.where(mask.reshape(100, 1) < 0, np.float32(1e6), np.float32(1))
    assert is_bitwise_equal(
        run_op(FusedAttention, node | {"key": key * factors, "value": value * factors}), run_op(FusedAttention, node)
    )
