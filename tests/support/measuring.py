"""Small models and command-line runners for the tests of the commands."""

import gc
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import onnx

from ortnorm.tools.cli import main
from tests.support.models import INSTANCE_NORM_BODY
from tests.support.systems import remove_wine_warning

NORM_GRAPH = "(float[1,4,8,8] x) => (float[1,4,8,8] y) <float eps = {1e-5}> {" + INSTANCE_NORM_BODY + "}"
RELU_GRAPH = "(float[2,4] x) => (float[2,4] y) { y = Relu(x) }"


def write_model(path: Path, graph: str) -> Path:
    """Save `graph`, which is in ONNX's text syntax, as a model at `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}'), path)
    return path


def run_cli(*arguments: object) -> subprocess.CompletedProcess[str]:
    """Run `ortnorm` with `arguments` in this process, which saves the startup time of an interpreter.

    Only output to `sys.stdout` and `sys.stderr` is captured. `ortnorm run` replaces its process, so it gets a new one.
    """
    if arguments[:1] == ("run",):
        return run_cli_in_subprocess(*arguments)
    argv = ["ortnorm", *map(str, arguments)]
    status = 0
    with (
        mock.patch.multiple(sys, argv=argv, excepthook=sys.excepthook),  # Typer replaces the hook.
        warnings.catch_warnings(),  # `main` replaces `warnings.showwarning`.
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as exit_request:
            status = exit_request.code or 0
    if sys.platform == "win32":
        gc.collect()  # Graphs keep their files open until they are collected, and Windows cannot replace an open file.
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


def run_cli_in_subprocess(*arguments: object, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
    """Run `ortnorm` with `arguments` in a new interpreter."""
    command = [sys.executable, "-m", "ortnorm", *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    result.stderr = remove_wine_warning(result.stderr)
    return result
