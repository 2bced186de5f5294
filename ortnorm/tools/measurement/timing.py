"""Timing that is robust on a shared machine: runners are interleaved, and compared round by round."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_MIN_SAMPLE_SECONDS = 0.005
_SHORT_CALL_SECONDS = 4 * _MIN_SAMPLE_SECONDS
_MIN_SHORT_CALL_COUNT = 3
_SPIN_TIMEOUT_SECONDS = 0.3
_POLL_INTERVAL_SECONDS = 0.0005


@dataclass(frozen=True)
class Speedup:
    """The median and the quartiles of the per-round time ratios. The field names are JSON keys."""

    median: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, before: Sequence[float], after: Sequence[float]) -> "Speedup":
        """Compare two lists from `time_interleaved`.

        A temporary slowdown of the machine affects both times of a round, so it cancels out in their ratio.
        """
        median, low, high = np.quantile(np.divide(before, after), [0.5, 0.25, 0.75])
        return cls(float(median), float(low), float(high))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


def time_interleaved(
    runners: Mapping[str, Callable[[], object]], seconds: float, min_rounds: int = 3
) -> dict[str, list[float]]:
    """Return the seconds per call of each of `runners`, with one sample per round.

    After a warm-up call, rounds repeat until `seconds` have passed and `min_rounds` are complete. The order of the
    runners rotates by one in every round.
    """
    names = list(runners)
    for name in names:
        _wait_for_other_threads()
        runners[name]()
    times: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    round_count = 0
    while names and (round_count < min_rounds or time.perf_counter() < deadline):
        first_index = round_count % len(names)
        for name in names[first_index:] + names[:first_index]:
            _wait_for_other_threads()
            times[name].append(_measure_sample(runners[name]))
        round_count += 1
    return times


def _measure_sample(runner: Callable[[], object]) -> float:
    """Return the median duration of consecutive calls of `runner`.

    A short call is repeated often enough for the median to exclude the first, which wakes threads and fills caches.
    """
    durations: list[float] = []
    sample_start = call_start = time.perf_counter()
    while True:
        runner()
        call_end = time.perf_counter()
        durations.append(call_end - call_start)
        call_start = call_end
        needs_more_calls = len(durations) < _MIN_SHORT_CALL_COUNT and durations[0] < _SHORT_CALL_SECONDS
        if call_end - sample_start >= _MIN_SAMPLE_SECONDS and not needs_more_calls:
            return statistics.median(durations)


def _wait_for_other_threads() -> None:
    """Wait until the other threads sleep. Thread pools spin after their work, on cores that the next runner needs."""
    deadline = time.perf_counter() + _SPIN_TIMEOUT_SECONDS
    while _is_other_thread_running() and time.perf_counter() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def _is_other_thread_running() -> bool:
    """Return whether another thread of this process is running. The result is always False outside Linux.

    That limit affects only other runtimes, because `create_session_options` stops the spinning when a run ends.
    """
    current_thread_id = str(threading.get_native_id())
    for stat_path in Path("/proc/self/task").glob("*/stat"):
        if stat_path.parent.name == current_thread_id:
            continue
        with suppress(OSError):  # The thread may have exited.
            fields_after_name = stat_path.read_bytes().rpartition(b") ")[2]
            if fields_after_name.startswith(b"R"):  # The first of these fields is the state.
                return True
    return False


def format_seconds(seconds: float) -> str:
    # The thresholds are the smallest values that round up to the next unit.
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"
