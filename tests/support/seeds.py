"""Repeats a test with many seeds, for cases that a random generator builds from one integer."""

import functools
import inspect
import zlib


def repeat_with_seeds(test):
    """Call `test` with consecutive values of its parameter `seed`, as many as the option `--seeds` says.

    The first seed is a hash of the test's name and parameters, so editing or moving the test does not change its cases.
    """

    @functools.wraps(test)
    def run_all_seeds(request, **arguments):
        first_seed = zlib.crc32(request.node.name.encode())
        for seed in range(first_seed, first_seed + request.config.getoption("seeds")):
            try:
                test(seed=seed, **arguments)
            except Exception as error:
                error.add_note(f"The failing seed is {seed}.")
                raise

    # pytest reads the signature to find the fixtures that a test needs.
    names = ["request" if name == "seed" else name for name in inspect.signature(test).parameters]
    run_all_seeds.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    return run_all_seeds
