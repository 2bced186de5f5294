"""Tests on models from real exporters, and on models that trigger bugs in other optimizers."""

import itertools
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

import ortnorm
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.report import Report
from ortnorm.rewrites import TARGETS
from tests.support.models import CASES, STATISTICS_OP_TYPES, count_ops, get_case_tolerance, load_case_data, run_model
from tests.support.native import compute_relative_error


class OptimizedCase(NamedTuple):
    path: Path
    target: str
    model: onnx.ModelProto
    report: Report


@pytest.fixture(scope="module")
def optimize_case():
    """A memoized function that optimizes a case without the check, which could hide an incorrect rewrite."""

    @cache
    def optimize_unchecked(path, target):
        result = ortnorm.optimize(path, target, check=False)
        return OptimizedCase(path, target, result.model, result.report)

    yield optimize_unchecked
    optimize_unchecked.cache_clear()


@pytest.fixture(params=list(itertools.product(CASES, TARGETS)), ids=lambda param: f"{param[1]}-{param[0].stem}")
def case(request, optimize_case):
    return optimize_case(*request.param)


def get_metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def get_opsets(model):
    return {(opset.domain, opset.version) for opset in model.opset_import}


def is_fully_fusible(path):
    if "fp64" in path.stem:
        return False
    return "inside" in path.stem or CASES[path]["kind"] not in (
        "attention",
        "trap",
        "report",
        "exactness",
        "sizes",
        "semantics",
    )


def test_the_optimized_model_gives_the_expected_outputs(case):
    inputs, expected_outputs = load_case_data(case.path)
    # ONNX Runtime's graph optimizer miscompiles this original, and the target onnx does not rewrite it.
    is_miscompiled = (case.path.stem, case.target) == ("r16_keepdims0", "onnx")
    for uses_runtime_optimizer in [False] if is_miscompiled else [False, True]:
        actual_outputs = run_model(case.model, inputs, uses_runtime_optimizer)
        for name, expected in expected_outputs.items():
            tolerance = get_case_tolerance(case.path, expected.dtype)
            assert compute_relative_error(actual_outputs[name], expected) <= tolerance


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("error")
def test_the_session_gives_the_expected_outputs(path):
    inputs, expected_outputs = load_case_data(path)
    actual_outputs = ortnorm.InferenceSession(path).run(list(expected_outputs), inputs)
    for actual, expected in zip(actual_outputs, expected_outputs.values(), strict=True):
        assert compute_relative_error(actual, expected) <= get_case_tolerance(path, expected.dtype)


def test_the_check_accepts_every_rewrite_and_optimization_is_idempotent(case):
    checked_result = ortnorm.optimize(case.path, case.target)
    assert checked_result.model == case.model
    assert checked_result.report.refused == case.report.refused
    second_result = ortnorm.optimize(checked_result.model, case.target)
    assert second_result.model.SerializeToString() == checked_result.model.SerializeToString()


def test_the_interface_and_the_metadata_are_preserved(case):
    original = onnx.load(case.path)
    optimized = case.model
    assert optimized.graph.input == original.graph.input
    assert optimized.graph.output == original.graph.output
    for field in "ir_version", "producer_name", "domain", "model_version":
        assert getattr(optimized, field) == getattr(original, field)

    metadata = get_metadata(optimized)
    loading_instructions = metadata.pop("ortnorm", "")
    assert bool(loading_instructions) == any(opset.domain == "ai.ortnorm" for opset in optimized.opset_import)
    assert metadata == get_metadata(original)
    assert optimized.doc_string == "\n\n".join(filter(None, [original.doc_string, loading_instructions]))

    assert get_opsets(original) <= get_opsets(optimized)
    if case.target == "onnx":
        assert len(optimized.opset_import) == len(original.opset_import)
    if case.path.stem not in ("r20_groupnorm_opset18", "simplified_layer_norm", "legacy_mvn"):
        onnx.checker.check_model(optimized)


@pytest.mark.parametrize("path", [path for path in CASES if is_fully_fusible(path)], ids=lambda path: path.stem)
def test_no_reduction_or_square_root_remains(optimize_case, path):
    case = optimize_case(path, "ortnorm")
    op_counts = count_ops(case.model)
    if "inside_if" in path.stem:
        op_counts -= Counter(ReduceSum=1)  # This ReduceSum computes the condition of the If.
    assert not op_counts.keys() & (STATISTICS_OP_TYPES | get_op_types(Trait.NORM) | {"ReduceMin", "ReduceMax"})
    assert not case.report.refused


@pytest.mark.parametrize(
    "path", [path for path in CASES if "attention" in path.parent.name], ids=lambda path: path.stem
)
def test_no_part_of_an_attention_remains(optimize_case, path):
    op_counts = count_ops(optimize_case(path, "ortnorm").model)
    assert op_counts["FusedAttention"] > 0
    assert not op_counts.keys() & {"Softmax", "Attention", "MatMul", "IsNaN", "Erf", "Sqrt", "Neg"}
