"""Stress tests with concurrent threads, many sessions, many runs and child processes."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

import ortnorm
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.norm_conv import NormConv
from ortnorm.tools import demo
from tests.support.native import ALL_OPS, create_op_model, create_session, is_bitwise_equal
from tests.support.nodes import create_normal, create_random_node
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import START_METHODS, needs_linux

MAX_RSS_GROWTH_BYTES = 2**20
SCRATCHPAD_BYTES = 2**24
"""The size of any scratchpad that needs more than 1 MB."""

rng = np.random.default_rng(0)
SMALL_NODES = {
    NormConv: {
        "x": create_normal(rng, 1, 6, 6, 16),
        "weight": create_normal(rng, 16, 16, 3, 3),
        "statistics": "instance",
    },
    FusedBatchNorm: {"x": create_normal(rng, 2, 300), "mean": create_normal(rng, 300), "variance": np.float32([2])},
    LayerNormAffine: {"x": create_normal(rng, 2, 300)},
}
"""Each of these nodes either allocates temporaries from the arena or holds prepacked data."""


@pytest.mark.parametrize("op", ALL_OPS)
def test_threads_that_share_a_session_get_identical_results(op):
    node = max((create_random_node(op, seed) for seed in range(20)), key=lambda node: node["x"].size)
    session = create_session(create_op_model(op, node))
    feed_sets = [{"x": node["x"] + np.float32(offset)} for offset in range(4)]
    expected_results = [session.run(None, feeds) for feeds in feed_sets]
    with ThreadPoolExecutor(8) as pool:
        actual_results = pool.map(partial(session.run, None), feed_sets * 20)
        for actual, expected in zip(actual_results, expected_results * 20, strict=True):
            assert is_bitwise_equal(actual, expected)


def test_first_runs_of_a_session_may_be_concurrent():
    node = {"x": create_normal(rng, 1, 4, 4, 256), "weight": create_normal(rng, 256, 256, 3, 3)}
    model = create_op_model(NormConv, node)
    feeds = {"x": node["x"]}
    expected = create_session(model).run(None, feeds)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            session = create_session(model)
            for actual in pool.map(partial(session.run, None), [feeds] * 16):
                np.testing.assert_array_equal(actual, expected)


def _run_in_new_session(model, feeds, thread_count=2):
    return create_session(model, thread_count).run(None, feeds)


def _register_from_many_threads():
    node = SMALL_NODES[LayerNormAffine]
    model = create_op_model(LayerNormAffine, node)
    with ThreadPoolExecutor(8) as pool:
        distinct_results = {y.tobytes() for [y] in pool.map(partial(_run_in_new_session, model), [node] * 32)}
    assert len(distinct_results) == 1


def test_first_registration_may_be_concurrent():
    run_in_subprocess(_register_from_many_threads)


def _measure_rss():
    gc.collect()
    return psutil.Process().memory_info().rss


def _measure_rss_growth(action, call_count):
    """Return the growth of the resident set in bytes over `call_count` calls of `action`, after a warm-up."""
    for _ in range(call_count // 5):
        action()
    initial_rss = _measure_rss()
    for _ in range(call_count):
        action()
    return _measure_rss() - initial_rss


def _create_many_sessions():
    for op, node in SMALL_NODES.items():
        action = partial(_run_in_new_session, create_op_model(op, node), {"x": node["x"]}, thread_count=1)
        assert _measure_rss_growth(action, 2000) < MAX_RSS_GROWTH_BYTES


def _run_one_session_many_times():
    for op, node in SMALL_NODES.items():
        session = create_session(create_op_model(op, node))
        assert _measure_rss_growth(partial(session.run, None, {"x": node["x"]}), 100_000) < MAX_RSS_GROWTH_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("workload", [_create_many_sessions, _run_one_session_many_times])
def test_memory_does_not_leak(workload):
    run_in_subprocess(workload)


def _run_demo_model():
    model, feeds = demo.build_demo_model(block_count=1, channel_count=16)
    return ortnorm.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def _run_in_worker_processes(start_method):
    expected = _run_demo_model()
    with ProcessPoolExecutor(2, multiprocessing.get_context(start_method)) as pool:
        futures = [pool.submit(_run_demo_model) for _ in range(2)]
        for future in futures:
            np.testing.assert_array_equal(future.result(), expected)


@pytest.mark.parametrize("start_method", START_METHODS)
def test_worker_processes_get_identical_results(start_method):
    run_in_subprocess(_run_in_worker_processes, start_method)


def _fork_during_first_runs():
    """A first run deduplicates prepacked weights under the library's lock, so large weights hold it for a long time."""
    large_node = {"x": create_normal(rng, 1, 1, 2048), "weight": create_normal(rng, 2048, 2048, 1)}
    large_model = create_op_model(NormConv, large_node)
    large_sessions = [create_session(large_model, thread_count=1) for _ in range(12)]
    small_node = SMALL_NODES[NormConv]
    small_session = create_session(create_op_model(NormConv, small_node), thread_count=1)
    with ThreadPoolExecutor(1) as pool:
        first_runs = pool.submit(lambda: [session.run(None, {"x": large_node["x"]}) for session in large_sessions])
        while not first_runs.done():
            child_pid = os.fork()
            if child_pid == 0:
                signal.alarm(20)  # It terminates the child if that deadlocks.
                small_session.run(None, {"x": small_node["x"]})
                os._exit(0)
            _, wait_status = os.waitpid(child_pid, 0)
            assert wait_status == 0


@needs_linux
def test_child_forked_during_the_first_run_of_another_thread_does_not_deadlock():
    run_in_subprocess(_fork_during_first_runs)


def _exit_with_live_session():
    model, feeds = demo.build_demo_model(block_count=1, channel_count=16)
    # A module attribute keeps the session alive until the interpreter shuts down.
    ortnorm.live_session = ortnorm.InferenceSession(model.SerializeToString())
    ortnorm.live_session.run(None, feeds)


def test_interpreter_exits_cleanly_with_a_live_session():
    assert run_in_subprocess(_exit_with_live_session).stderr == ""


def _destroy_a_session_with_a_large_scratchpad():
    node = {"x": np.ones((1, 4000, 512), np.float32), "weight": np.ones((64, 512, 7), np.float32)}
    node["x"][0, ::2] = 2
    model = create_op_model(NormConv, node)
    initial_bytes = _measure_mapped_heap_bytes()
    session = create_session(model, thread_count=1)
    session.run(None, {"x": node["x"]})
    assert _measure_mapped_heap_bytes() - initial_bytes >= SCRATCHPAD_BYTES
    del session
    assert _measure_mapped_heap_bytes() - initial_bytes < SCRATCHPAD_BYTES


def _measure_mapped_heap_bytes():
    return psutil.heap_info().mmap_used


@needs_linux
def test_destroying_a_session_frees_its_scratchpads():
    run_in_subprocess(_destroy_a_session_with_a_large_scratchpad, MALLOC_MMAP_THRESHOLD_=str(SCRATCHPAD_BYTES // 2))
