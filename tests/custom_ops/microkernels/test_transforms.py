"""The generated transforms, evaluated in float64."""

import numpy as np
import pytest

from custom_ops.microkernels.transforms import generate_programs
from ortnorm.planning.algorithms import ALGORITHMS, AlgorithmFamily, count_tile_outputs


def compute_matrix(program):
    rows = list(np.eye(program.input_count))
    for step in program.steps:
        rows.append(rows[step.first] + step.factor * rows[step.second])
    return np.array([rows[output.value] * output.factor for output in program.outputs])


def format_id(algorithm):
    return f"{algorithm.family.name}-{count_tile_outputs(algorithm)}-{algorithm.tap_count}"


pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS, ids=format_id)


def test_the_transforms_compute_a_convolution(algorithm):
    input_transform, weight_transform, output_transform = map(compute_matrix, generate_programs(algorithm))
    rng = np.random.default_rng(0)
    x = rng.standard_normal(algorithm.input_count)
    weights = rng.standard_normal(algorithm.tap_count)
    if algorithm.family == AlgorithmFamily.UPSAMPLED_TOOM_COOK:
        x = x.repeat(2)[1 : 1 + algorithm.input_count]
    assert len(input_transform) == len(weight_transform) == algorithm.point_count
    actual = output_transform @ ((weight_transform @ weights) * (input_transform @ x))
    np.testing.assert_allclose(actual, np.correlate(x, weights), atol=1e-9)


def test_the_table_has_the_error_amplification(algorithm):
    inputs, weights, outputs = (compute_matrix(program) ** 2 for program in generate_programs(algorithm))
    expected = np.sqrt(outputs @ (weights.sum(1) * inputs.sum(1)) / algorithm.tap_count).max()
    assert algorithm.error_amplification == pytest.approx(expected, abs=0.1)
