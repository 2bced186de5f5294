"""Optimization preserves the outputs of randomly mutated and randomly generated graphs."""

import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest

import ortnorm
from tests.support.graphs import create_mutated_case, create_random_network
from tests.support.models import force_conv_fusion, optimize_and_compare, run_model
from tests.support.seeds import repeat_with_seeds

MAX_ATTEMPTS_PER_SEED = 8


def find_stable_outputs(model, inputs, expected_outputs):
    """Return the names of the non-empty, finite outputs that a small perturbation of `inputs` does not change.

    Other outputs cannot be compared, because a mutation can make `model` divide rounding error by itself.
    """
    perturbed_inputs = {name: array * array.dtype.type(1 + 1e-6) for name, array in inputs.items()}
    perturbed_outputs = run_model(model, perturbed_inputs)
    return [
        name
        for name, expected in expected_outputs.items()
        if expected.size
        and np.isfinite(expected).all()
        and np.allclose(perturbed_outputs[name], expected, rtol=1e-4, atol=1e-4)
    ]


def is_preserved_by_runtime_optimizer(model, inputs, expected_outputs):
    actual_outputs = run_model(model, inputs, uses_runtime_optimizer=True)
    return all(
        np.allclose(actual_outputs[name], expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        for name, expected in expected_outputs.items()
    )


def check_mutated_case(seed, target):
    """Assert that optimization preserves a mutated case's outputs, and return whether any values were compared.

    If the mutation made the model invalid, the optimizer may raise only `OrtnormError`.
    """
    model, inputs = create_mutated_case(seed)
    try:
        expected_outputs = run_model(model, inputs)
    except Exception:
        with suppress(ortnorm.OrtnormError):
            ortnorm.optimize(model, target)
        return False
    optimized_model = ortnorm.optimize(model, target, check=False).model
    stable_names = find_stable_outputs(model, inputs, expected_outputs)
    # ONNX Runtime's graph optimizer miscompiles a few near misses, which ortnorm does not rewrite.
    is_miscompiled = not is_preserved_by_runtime_optimizer(model, inputs, expected_outputs)
    for uses_runtime_optimizer in [False] if is_miscompiled else [False, True]:
        actual_outputs = run_model(optimized_model, inputs, uses_runtime_optimizer)
        for name, expected in expected_outputs.items():
            actual = actual_outputs[name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), seed
            if name in stable_names:
                scale = max(1, np.abs(expected).max())
                np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4 * scale, err_msg=f"seed {seed}")
    return bool(stable_names)


@pytest.mark.parametrize("target", ["ortnorm", "onnx"])
def test_a_mutated_model_keeps_its_outputs_or_raises_ortnorm_error(pytestconfig, target):
    seed_count = pytestconfig.getoption("seeds")
    compared_count = 0
    for seed in range(seed_count):
        if any(check_mutated_case((seed, attempt), target) for attempt in range(MAX_ATTEMPTS_PER_SEED)):
            compared_count += 1
    assert compared_count >= 0.97 * seed_count


@repeat_with_seeds
def test_a_random_network_keeps_its_outputs(seed):
    rng = random.Random(seed)
    target = rng.choice(["ortnorm", "ortnorm", "onnx"])
    forces_conv_fusion = rng.choice([False, True])
    with force_conv_fusion() if forces_conv_fusion else nullcontext():
        assert not optimize_and_compare(create_random_network(seed), tolerance=2e-4, target=target).report.refused
