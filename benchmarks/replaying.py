"""Simulate how ONNX Runtime's parallel loop schedules tasks of known duration on its threads."""

import heapq
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

_MAX_SHARD_COUNT = 8


def simulate_parallel_loop(task_seconds: Sequence[float], thread_count: int) -> float:
    """Return the time at which the last thread finishes.

    The tasks are split into contiguous shards. Each thread starts on its own shard, and then steals from the next ones.
    """
    task_count = len(task_seconds)
    active_thread_count = min(thread_count, task_count)
    shard_count = min(_MAX_SHARD_COUNT, active_thread_count)
    shard_size = task_count // shard_count
    boundaries = [*(index * shard_size for index in range(shard_count)), task_count]
    shards = [deque(task_seconds[start:end]) for start, end in pairwise(boundaries)]
    # Each heap entry holds the time at which a thread becomes idle, and the index of its current shard.
    thread_heap = [(0.0, thread_index % shard_count) for thread_index in range(active_thread_count)]
    for _ in range(task_count):
        start_time, shard_index = heapq.heappop(thread_heap)
        while not shards[shard_index]:
            shard_index = (shard_index + 1) % shard_count
        heapq.heappush(thread_heap, (start_time + shards[shard_index].popleft(), shard_index))
    return max(end_time for end_time, _ in thread_heap)
