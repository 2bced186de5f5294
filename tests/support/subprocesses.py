"""Runs a function in a new interpreter, for tests that may crash the process or change its global state."""

import os
import subprocess
import sys

from tests.support.systems import ROOT, remove_wine_warning


def run_in_subprocess(function, *arguments, wrapper=(), **environment):
    """Assert that `function(*arguments)` succeeds, and return the CompletedProcess.

    `arguments` are passed by their repr. `wrapper` is a command prefix, and `environment` extends `os.environ`.
    """
    code = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    command = [*wrapper, sys.executable, "-X", "faulthandler", "-c", code]
    environment = os.environ | environment
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1500)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    process.stderr = remove_wine_warning(process.stderr)
    return process
