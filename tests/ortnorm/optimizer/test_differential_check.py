"""Tests of the differential check, which runs each rewrite against the original."""

import itertools
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import ortnorm
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.passes import fuse_convs, fuse_norms
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.validation import differential_check
from ortnorm.optimizer.validation.differential_check import _has_inexact_integers
from tests.support.models import (
    assert_outputs,
    count_ops,
    create_conv_weights,
    create_instance_norm,
    force_conv_fusion,
    get_case_path,
    load_case_data,
    parse_model,
)


@pytest.fixture
def incorrect_epsilon(monkeypatch):
    create_op = fuse_norms._create_statistics_op

    def create_faulty_op(*arguments, **keywords):
        return replace(create_op(*arguments, **keywords), epsilon=0.1)

    monkeypatch.setattr(fuse_norms, "_create_statistics_op", create_faulty_op)


@pytest.fixture
def disabled_sensitivity_analysis(monkeypatch):
    monkeypatch.setattr(RoundingSensitivity, "explain_scale_shift_sensitivity", lambda *_: "")


@pytest.mark.parametrize("shape", ["2,4,5,6", "N,4,H,W", "1,4,300,300"])
def test_an_incorrect_rewrite_is_rejected_and_reported(incorrect_epsilon, shape):
    result = ortnorm.optimize(create_instance_norm(shape))
    assert count_ops(result.model) == count_ops(create_instance_norm(shape))
    assert not result.report.fused
    assert "differ from the original" in str(result.report)


def test_the_check_can_be_disabled(incorrect_epsilon):
    assert ortnorm.optimize(create_instance_norm(), check=False).report.fused


def test_a_rewrite_that_is_closer_to_float64_than_the_original_is_accepted(disabled_sensitivity_analysis):
    body = "shifted = Add (x, c)  restored = Sub (shifted, c)  y = Mul (restored, s)"
    model = parse_model(f"(float[8,8] x) => (float[8,8] y) {{ {body} }}", c=np.float32(1e6), s=(8,))
    assert count_ops(ortnorm.optimize(model).model) == {"FusedBatchNorm": 1}


@pytest.mark.parametrize("case_name", ["gamma_of_inverted_pixels", "additive_mask", "binning"])
def test_a_merge_that_loses_an_exact_value_is_rejected(disabled_sensitivity_analysis, case_name):
    path = get_case_path(case_name)
    inputs, expected_outputs = load_case_data(path)
    result = ortnorm.optimize(path)
    assert "the check found" in result.report.explain()
    assert_outputs(result.model, inputs, expected_outputs, tolerance=2e-4)


@pytest.mark.parametrize(
    ("leaked_fraction", "activation"), [(1e-6, "Tanh"), (0, "Sign")], ids=["leaked maximum", "inexact zeros"]
)
def test_a_conv_with_an_error_from_outside_its_window_is_rejected(monkeypatch, leaked_fraction, activation):
    """The rewrite adds 1e-7 plus `leaked_fraction` of the input's maximum, as a fast convolution algorithm might."""
    add_custom_op = ReplacementSubgraph.add_custom_op

    def add_faulty_op(replacement, op):
        [y] = add_custom_op(replacement, op)
        leaked = replacement.add_op("Mul", replacement.add_op("ReduceMax", op.x), np.float32(leaked_fraction))
        error = replacement.add_op("Add", leaked, np.float32(1e-7))
        return [replacement.add_op("Add", y, error)]

    monkeypatch.setattr(ReplacementSubgraph, "add_custom_op", add_faulty_op)
    monkeypatch.setattr(fuse_convs, "_explain_required_exactness", lambda *_: "")
    body = f"c = Conv (x, w)  y = {activation} (c)"
    model = parse_model(f"(float[N,16,H,W] x) => (float[] y) {{ {body} }}", w=create_conv_weights(16, 16, 3, 3))
    with force_conv_fusion():
        result = ortnorm.optimize(model)
    assert "NormConv" not in count_ops(result.model)
    assert "the check found" in result.report.explain()


def test_a_rewrite_whose_input_is_too_large_to_generate_is_rejected():
    body = "r = Reshape (x, grouped_shape)  n = InstanceNormalization (r, g, g)  y = Reshape (n, input_shape)"
    model = parse_model(
        f"(float[1,4,100000,100000] x) => (float[1,4,100000,100000] y) {{ {body} }}",
        g=(2,),
        grouped_shape=np.array([1, 2, 2 * 10**10]),
        input_shape=np.array([1, 4, 10**5, 10**5]),
    )
    assert "--no-check" in ortnorm.optimize(model).report.refused[0].outcome


def test_a_huge_constant_expression_is_not_evaluated():
    body = "c = ConstantOfShape (huge_shape)  e = Exp (c)  m = Mul (x, e)  y = Add (m, e)"
    model = parse_model(f"(float[1,1] x) => (float[] y) {{ {body} }}", huge_shape=np.array([10**6, 10**6]))
    assert count_ops(ortnorm.optimize(model).model) == count_ops(model)


def test_one_coincidental_integer_in_a_large_output_may_be_inexact():
    expected = np.full(9216, 0.5, np.float32)
    expected[:2] = -173
    actual = expected.copy()
    actual[0] += 0.001
    assert not _has_inexact_integers(actual, expected, 0.0005)
    assert _has_inexact_integers(actual[:100], expected[:100], 0.0005)
    actual[1] += 0.001
    assert _has_inexact_integers(actual, expected, 0.0005)


def create_conv_chain(weight_scales, slopes):
    """Return independent layers, each with its own weight and LeakyRelu."""
    indices = range(len(slopes))
    body = "".join(f"c{i} = Conv (x, w{i})  y{i} = LeakyRelu <alpha = {slopes[i]}> (c{i}) " for i in indices)
    outputs = ", ".join(f"float[] y{index}" for index in indices)
    weights = {f"w{index}": create_conv_weights(8, 8, 3, 3) * weight_scales[index] for index in indices}
    return parse_model(f"(float[N,8,H,W] x) => ({outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize(("slopes", "check_count"), [([0.1, 0.1, 0.1], 1), ([0.1, 0.2, 0.1], 2)])
def test_rewrites_that_differ_only_in_the_weights_that_pass_through_are_checked_once(slopes, check_count):
    model = create_conv_chain([1, 2, 3], slopes)
    with force_conv_fusion(), patch.object(differential_check, "_run_trials") as run_trials:
        ortnorm.optimize(model, skip=["layout"])
    assert run_trials.call_count == check_count


def test_a_fault_in_only_a_later_layer_is_rejected(monkeypatch):
    connect_inputs = fuse_convs._connect_inputs
    call_indices = itertools.count()

    def connect_faulty_inputs(replacement, block):
        op = connect_inputs(replacement, block)
        return replace(op, weight=create_conv_weights(8, 8, 3, 3)) if next(call_indices) else op

    monkeypatch.setattr(fuse_convs, "_connect_inputs", connect_faulty_inputs)
    with force_conv_fusion():
        result = ortnorm.optimize(create_conv_chain([1, 1, 3], [0.1] * 3))
    assert count_ops(result.model)["Conv"] == 1
