"""Simulate how ortnorm's custom ops scale to many threads.

Each model runs on one core with the plan for N threads, and every task is timed. The tasks are then scheduled on N
simulated threads as ONNX Runtime would schedule them. The rest of a node's time counts as serial. ONNX Runtime's
built-in ops are excluded.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import ortnorm
from benchmarks.common import print_table
from benchmarks.recording import NodeTiming, install_recorder, record_node_timings
from benchmarks.replaying import simulate_parallel_loop
from benchmarks.sizes import fetch_model_and_inputs
from ortnorm.runtime import THREADS_ENTRY
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.sessions import create_session_options
from ortnorm.tools.measurement.timing import format_seconds
from ortnorm.tools.zoo.catalog import ZooModel, select_models

_DEFAULT_MODELS = ("vae-decoder", "nnunet", "kokoro", "segresnet", "cyclegan", "piper", "yolo")
_DEFAULT_THREAD_COUNTS = (4, 8, 16, 32, 64)
_LOOP_OVERHEAD_SECONDS = 5e-6
"""The assumed cost of dispatching a parallel loop to the threads and joining them."""
_WARMUP_ROUND_COUNT = 2
"""The first runs prepack the weights and allocate memory."""
_MAX_LISTED_NODE_COUNT = 20


def _simulate_node(timing: NodeTiming, thread_count: int) -> float:
    """Return the seconds that the node would take on `thread_count` threads."""
    overhead_seconds = _LOOP_OVERHEAD_SECONDS if thread_count > 1 else 0.0
    loop_seconds = (simulate_parallel_loop(tasks, thread_count) + overhead_seconds for tasks in timing.loops)
    return timing.serial_seconds + sum(loop_seconds)


def _compute_median_loop(task_seconds: np.ndarray) -> list[float]:
    """Split a loop's median total time in proportion to each task's median share of the total.

    `task_seconds` has one row per round. The medians keep sporadic delays from appearing as load imbalance.
    """
    totals = task_seconds.sum(axis=1, keepdims=True)
    shares = np.median(task_seconds / totals, axis=0)
    return (np.median(totals) * shares / shares.sum()).tolist()


def _compute_median_timing(samples: Sequence[NodeTiming]) -> NodeTiming:
    """Combine the `samples` of one node, one per round."""
    serial_seconds = float(np.median([sample.serial_seconds for sample in samples]))
    samples_by_loop = zip(*(sample.loops for sample in samples), strict=True)
    loops = [_compute_median_loop(np.array(loop_samples)) for loop_samples in samples_by_loop]
    return NodeTiming(serial_seconds, loops)


def _create_session(path: Path, planned_thread_count: int) -> ortnorm.InferenceSession:
    """Return a single-threaded session that partitions its work for `planned_thread_count` threads."""
    options = create_session_options(1)
    options.add_session_config_entry(THREADS_ENTRY, str(planned_thread_count))
    return ortnorm.InferenceSession(path, options)


def _measure_model(model: ZooModel, thread_counts: Sequence[int], round_count: int) -> dict[int, list[NodeTiming]]:
    """Return the median timing of each custom-op node, by planned thread count. The plans run in interleaved rounds."""
    path, inputs = fetch_model_and_inputs(model, "default")
    runners = {count: partial(_create_session(path, count).run, None, inputs) for count in thread_counts}
    rounds = [
        {thread_count: record_node_timings(runner) for thread_count, runner in runners.items()}
        for _ in range(_WARMUP_ROUND_COUNT + round_count)
    ]
    median_timings = {}
    for thread_count in thread_counts:
        samples_by_node = zip(*(timings[thread_count] for timings in rounds[_WARMUP_ROUND_COUNT:]), strict=True)
        median_timings[thread_count] = [_compute_median_timing(samples) for samples in samples_by_node]
    return median_timings


def _print_worst_scaling_nodes(
    single_thread_timings: list[NodeTiming], parallel_timings: list[NodeTiming], thread_count: int
) -> None:
    """Print the nodes whose simulated time on `thread_count` threads exceeds the ideal time by the largest amount."""
    ranked_rows = []
    for index, (single_thread_timing, timing) in enumerate(zip(single_thread_timings, parallel_timings, strict=True)):
        ideal_seconds = _simulate_node(single_thread_timing, 1) / thread_count
        balanced_seconds = _simulate_node(timing, 1) / thread_count
        simulated_seconds = _simulate_node(timing, thread_count)
        durations = ideal_seconds, balanced_seconds, simulated_seconds, timing.serial_seconds
        task_counts = " ".join(str(len(tasks)) for tasks in timing.loops)
        row = [str(index), *map(format_seconds, durations), task_counts]
        ranked_rows.append((ideal_seconds - simulated_seconds, row))
    headers = ["node", "ideal", "perfectly balanced", "simulated", "serial", "tasks in each loop"]
    print_table(headers, [row for _, row in sorted(ranked_rows)[:_MAX_LISTED_NODE_COUNT]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_DEFAULT_MODELS)
    parser.add_argument("--threads", type=int, nargs="+", default=_DEFAULT_THREAD_COUNTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--nodes", action="store_true", help="list the nodes that scale worst at the last thread count")
    arguments = parser.parse_args()
    thread_counts = arguments.threads
    install_recorder()
    rows = []
    for model in select_models(arguments.models):
        timings = _measure_model(model, [1, *thread_counts], arguments.rounds)
        seconds = {count: sum(_simulate_node(timing, count) for timing in timings[count]) for count in timings}
        efficiencies = [f"{seconds[1] / (count * seconds[count]):.0%}" for count in thread_counts]
        rows.append([model.name, format_seconds(seconds[1]), *efficiencies])
        if arguments.nodes:
            _print_worst_scaling_nodes(timings[1], timings[thread_counts[-1]], thread_counts[-1])
    print(f"Simulated efficiency: the time on one thread, over N times that on N. {describe_machine()}\n")
    print_table(["model", "our ops, 1 thread", *(f"{count} threads" for count in thread_counts)], rows)


if __name__ == "__main__":
    main()
