"""Randomly composed decompositions of norms, including combinations that no exporter emits yet."""

import itertools
import random

import pytest

from ortnorm.rewrites import TARGETS
from tests.support.decompositions import FAULTS, NormComposer
from tests.support.models import STATISTICS_OP_TYPES, count_ops, optimize_and_compare
from tests.support.seeds import repeat_with_seeds

TOLERANCE = 2e-4
VARIANT_OP_TYPES = {"l2": "ClampedNorm", "response": "GlobalResponseNorm"}


@repeat_with_seeds
def test_any_decomposition_becomes_one_op(seed):
    result = optimize_and_compare(NormComposer(seed).compose_model(), tolerance=TOLERANCE)
    op_counts = count_ops(result.model)
    assert not op_counts.keys() & STATISTICS_OP_TYPES
    assert sum(op_counts[op_type] for op_type in ("FusedBatchNorm", "InstanceNormAffine", "LayerNormAffine")) == 1
    assert not result.report.refused


@repeat_with_seeds
def test_any_decomposition_becomes_a_standard_op_or_is_reported_as_refused(seed):
    result = optimize_and_compare(NormComposer(seed).compose_model(), tolerance=TOLERANCE, target="onnx")
    assert all(node.domain == "" for node in result.model.graph.node)
    assert bool(count_ops(result.model).keys() & STATISTICS_OP_TYPES) == bool(result.report.refused)


@repeat_with_seeds
def test_a_decomposition_with_a_fault_keeps_its_outputs(seed):
    fault, target = random.Random(seed).choice(list(itertools.product(FAULTS, TARGETS)))
    optimize_and_compare(NormComposer(seed, fault).compose_model(), tolerance=TOLERANCE, target=target)


@repeat_with_seeds
def test_any_decomposition_of_an_l2_or_a_response_norm_becomes_one_op(seed):
    kind = random.Random(seed).choice(list(VARIANT_OP_TYPES))
    result = optimize_and_compare(NormComposer(seed).compose_model([kind]), tolerance=TOLERANCE)
    op_counts = count_ops(result.model)
    assert not op_counts.keys() & STATISTICS_OP_TYPES
    assert op_counts[VARIANT_OP_TYPES[kind]] == 1
    assert not result.report.refused


def assert_modulated_norm_is_fused(seed):
    model = NormComposer(seed).compose_model(["instance", "batch", "layer", "rms"], is_modulated=True)
    result = optimize_and_compare(model, tolerance=TOLERANCE)
    assert not count_ops(result.model).keys() & STATISTICS_OP_TYPES


@repeat_with_seeds
def test_any_decomposition_of_a_modulation_keeps_its_outputs(seed):
    assert_modulated_norm_is_fused(seed)


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="the differential check drops this rewrite")
def test_a_distributed_batch_norm_with_epsilon_outside_the_root_passes_the_check():
    assert_modulated_norm_is_fused(seed=6571188)
