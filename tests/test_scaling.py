"""Plans follow the session's thread count, weights are prepacked once, and the simulation schedules tasks correctly."""

import os

import onnxruntime as ort
import pytest

import ortnorm
from benchmarks.recording import install_recorder, record_node_timings
from benchmarks.replaying import simulate_parallel_loop
from ortnorm.schemas.norm_conv import NormConv
from tests.support.layers import SHARED_TRANSFORM_LAYERS, Layer, create_conv_node
from tests.support.native import create_op_model, create_planning_options, create_session
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_linux


def _record_task_counts(session, node):
    """Run the single-node `session` once, and return the task count of each parallel loop."""
    [timing] = record_node_timings(lambda: session.run(None, {"x": node["x"]}))
    return tuple(map(len, timing.loops))


def _record_warm_task_counts(session, node):
    """Return the task counts of the second run, which does not prepack the weights."""
    session.run(None, {"x": node["x"]})
    return _record_task_counts(session, node)


def _check_plans_follow_thread_count():
    install_recorder()
    node = create_conv_node(Layer(256, (3, 3), (24, 24)))
    model = create_op_model(NormConv, node)
    expected_task_counts = {}
    for thread_count in 1, 2, 16, 64:
        session = create_session(model, options=create_planning_options(thread_count))
        expected_task_counts[thread_count] = _record_warm_task_counts(session, node)
    assert len(set(expected_task_counts.values())) == 4
    assert expected_task_counts[64][-1] >= 32

    options = ort.SessionOptions()  # All of the following sessions reuse this object.
    for thread_count in 16, 1, 64, 2:
        options.intra_op_num_threads = thread_count
        task_counts = _record_warm_task_counts(ortnorm.InferenceSession(model, options), node)
        assert task_counts == expected_task_counts[thread_count]
    options.intra_op_num_threads = 0
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert _record_warm_task_counts(ortnorm.InferenceSession(model, options), node) == expected_task_counts[1]

    # These layers run one loop for the shared input transform, and one for the remaining work.
    for layer in SHARED_TRANSFORM_LAYERS:
        node = create_conv_node(layer)
        session = create_session(create_op_model(NormConv, node), options=create_planning_options(16))
        assert len(_record_warm_task_counts(session, node)) == 2, layer


@needs_linux
def test_the_plan_follows_the_session_thread_count_or_else_the_cpu_affinity():
    assert run_in_subprocess(_check_plans_follow_thread_count).stderr == ""


def _check_first_run_packs_no_weights():
    install_recorder()
    node = create_conv_node(Layer(256, (3, 3), (1, 1)))
    session = create_session(create_op_model(NormConv, node), options=create_planning_options(16))
    assert _record_task_counts(session, node) == _record_task_counts(session, node) != []


@needs_linux
def test_weights_are_packed_before_the_first_run():
    run_in_subprocess(_check_first_run_packs_no_weights)


@pytest.mark.parametrize(
    ("task_seconds", "thread_count", "expected_seconds"),
    [([1] * 16, 1, 16), ([1] * 16, 16, 1), ([1] * 17, 16, 2), ([1, 1, 1, 5], 2, 6), ([5, 1, 1, 1], 2, 5), ([3], 64, 3)],
)
def test_the_simulated_loop_ends_with_its_last_thread(task_seconds, thread_count, expected_seconds):
    assert simulate_parallel_loop(task_seconds, thread_count) == expected_seconds
