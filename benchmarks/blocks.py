"""Time norm blocks against ONNX Runtime, OpenVINO, ncnn and PyTorch, with a copy of the input as the lower bound."""

import ctypes
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, TypedDict

import numpy as np
import typer

from benchmarks.block_cases import CASES, DECOMPOSED_CASE, BlockCase
from benchmarks.block_peers import COPY, RUNNER_FACTORIES, Block
from benchmarks.common import ORT, ORTNORM, print_table, summarize_error, write_json
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import Speedup, format_seconds, time_interleaved

_MIN_LARGE_BLOCK_BYTES = 500_000
_SEPARATELY_SUMMARIZED_KINDS = ("l2", "response", "adaln", "spade", "frn")
_ERROR_TOLERANCE = 1e-2
"""The tolerance is loose, so that a peer with imprecise statistics is still timed."""
_ERROR_SAMPLE_COUNT = 2**20

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


class BlockResult(TypedDict):
    """One row of the JSON output. The dictionaries are keyed by peer name."""

    case: str
    kind: str
    family: str
    """The group of cases that this case is summarized with. It is empty for plain blocks."""
    bytes: int
    threads: int
    seconds: dict[str, float]
    speedup_over: dict[str, float]
    errors: dict[str, float]
    absent: dict[str, str]
    """The reason why a peer was not timed."""


def main(
    case: Annotated[list[str] | None, typer.Option(help="Only cases whose name contains this. Repeatable.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(RUNNER_FACTORIES)}. Repeatable.")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="Thread counts. By default 1 and 2.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to time each case for.")] = 1.2,
    json: Path = Path("build/blocks.json"),
) -> None:
    if unknown_peers := set(peer or ()) - RUNNER_FACTORIES.keys():
        raise typer.BadParameter(f"peer is {min(unknown_peers)!r}, but must be one of {', '.join(RUNNER_FACTORIES)}")
    _retain_freed_memory()
    peers = [name for name in RUNNER_FACTORIES if not peer or name in peer]
    thread_counts = threads or [1, 2]
    results = []
    for block_case in CASES:
        if not case or any(substring in block_case.name for substring in case):
            print(block_case.name, file=sys.stderr)
            block = Block(block_case)
            results += [_measure_block(block, peers, thread_count, seconds) for thread_count in thread_counts]
            write_json(json, results)
    print(describe_machine(), end="\n\n")
    for thread_count in thread_counts:
        print(f"### Threads: {thread_count}\n")
        matching_results = [result for result in results if result["threads"] == thread_count]
        _print_timings(matching_results, peers)
        _print_summary(matching_results)


def _retain_freed_memory() -> None:
    """Keep freed memory mapped, so that PyTorch and ncnn, which allocate each output, incur no page faults per call."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_MAX, 0)


def _measure_block(block: Block, peers: list[str], thread_count: int, seconds: float) -> BlockResult:
    runners = {}
    errors = {}
    skip_reasons = {}
    for peer in peers:
        try:
            runner = RUNNER_FACTORIES[peer](block, thread_count)
            actual = runner.to_array(runner.run())
            errors[peer] = 0.0 if peer == COPY else _compute_max_error(actual, block.expected_output)
            if not errors[peer] < _ERROR_TOLERANCE:  # This form also rejects NaN.
                raise ValueError(f"wrong output: the error is {errors[peer]:.1e}, but must be below {_ERROR_TOLERANCE}")
            runners[peer] = runner.run
        except Exception as error:
            if peer == ORTNORM:
                raise
            skip_reasons[peer] = summarize_error(error)
    times = time_interleaved(runners, seconds)
    speedups = {}
    if ORTNORM in times:
        speedups = {peer: Speedup.from_samples(times[peer], times[ORTNORM]).median for peer in times if peer != ORTNORM}
    return BlockResult(
        case=block.case.name,
        kind=block.case.kind,
        family=_get_family(block.case),
        bytes=block.case.input_bytes,
        threads=thread_count,
        seconds={peer: median(samples) for peer, samples in times.items()},
        speedup_over=speedups,
        errors=errors,
        absent=skip_reasons,
    )


def _get_family(case: BlockCase) -> str:
    if case.is_float16:
        return "float16"
    return case.kind if case.kind in _SEPARATELY_SUMMARIZED_KINDS else ""


def _compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum error over all elements of a small output, or over about a million of a large one."""
    stride = expected.size // _ERROR_SAMPLE_COUNT
    if stride % 2 == 0:
        stride += 1
    actual_samples = actual.reshape(expected.shape).flat[::stride]
    expected_samples = expected.flat[::stride]
    return float(np.max(np.abs(actual_samples - expected_samples) / (1 + np.abs(expected_samples))))


def _get_speedup_over_fastest_peer(result: BlockResult) -> float | None:
    return min((speedup for peer, speedup in result["speedup_over"].items() if peer != COPY), default=None)


def _is_plain_batch_norm(result: BlockResult) -> bool:
    """A plain batch norm computes no statistics, so the summary compares it with the copy instead of with the peers."""
    return result["kind"] == "batch" and not result["family"]


def _print_timings(results: list[BlockResult], peers: list[str]) -> None:
    rows = []
    for result in results:
        times = [format_seconds(result["seconds"][peer]) if peer in result["seconds"] else "-" for peer in peers]
        speedup = _get_speedup_over_fastest_peer(result)
        rows.append([result["case"], f"{result['bytes'] / 2**20:.3g}", *times, f"{speedup:.2f}x" if speedup else "-"])
    print_table(["block", "MiB", *peers, "over the fastest peer"], rows)


def _print_summary(results: list[BlockResult]) -> None:
    large_speedups_by_family: dict[str, dict[str, float]] = {result["family"]: {} for result in results}
    small_speedups = {}
    for result in results:
        if result["bytes"] < _MIN_LARGE_BLOCK_BYTES:
            if ORT in result["speedup_over"]:
                small_speedups[result["case"]] = result["speedup_over"][ORT]
        elif not _is_plain_batch_norm(result) and (speedup := _get_speedup_over_fastest_peer(result)):
            large_speedups_by_family[result["family"]][result["case"]] = speedup
    for family, speedups in large_speedups_by_family.items():
        _print_speedup_statistics(f"From 0.5 MB up, {family or 'plain'} blocks over the fastest peer", speedups)
    _print_speedup_statistics("Below 0.5 MB, over ONNX Runtime", small_speedups)

    for result in results:
        if result["case"] == DECOMPOSED_CASE.name and ORT in result["speedup_over"]:
            print(f"- {result['case']}: {result['speedup_over'][ORT]:.2f}x ONNX Runtime")
    for result in results:
        if _is_plain_batch_norm(result) and COPY in result["speedup_over"]:
            print(f"- {result['case']}: {1 / result['speedup_over'][COPY]:.2f}x the time of the copy")
    for peer, reason in dict.fromkeys(item for result in results for item in result["absent"].items()):
        print(f"- Missing times of {peer}: {reason}")
    print()


def _print_speedup_statistics(title: str, speedups_by_case: dict[str, float]) -> None:
    if speedups_by_case:
        mean_speedup = geometric_mean(speedups_by_case.values())
        min_speedup, case_name = min((speedup, name) for name, speedup in speedups_by_case.items())
        print(f"- {title}: geometric mean {mean_speedup:.2f}x, least {min_speedup:.2f}x ({case_name})")


if __name__ == "__main__":
    typer.run(main)
