"""Runs a function in a separate process."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ortnorm.errors import OrtnormError


def run_in_fresh_process[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a new process, which has a clean heap and no threads, and isolates a native crash."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise OrtnormError("the process that ran the model crashed or ran out of memory") from error
