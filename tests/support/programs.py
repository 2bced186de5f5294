"""Runs external programs, and compiles C against ONNX Runtime."""

import os
import subprocess
from pathlib import Path

import onnxruntime as ort

INSTALLED_RUNTIME = Path(ort.__file__).parent
"""The directory of the installed onnxruntime package."""


def run_program(*command, **options):
    """Return the program's stdout. `options` are passed to `subprocess.run`."""
    return subprocess.run([str(argument) for argument in command], check=True, stdout=subprocess.PIPE, **options).stdout


def get_header_directory():
    assert "ORT_INCLUDE" in os.environ, "set ORT_INCLUDE to the directory that contains onnxruntime_c_api.h"
    return os.environ["ORT_INCLUDE"]


def compile_c(source, output_directory, runtime_package=INSTALLED_RUNTIME):
    """Return the executable's path. It loads the library of `runtime_package` via a symlink in `output_directory`."""
    library = output_directory / "libonnxruntime.so.1"
    library.symlink_to(next(runtime_package.glob("capi/libonnxruntime.so.*")))
    executable = output_directory / "program"
    compile_flags = ["-Wall", "-Werror", "-I", get_header_directory()]
    run_program("cc", *compile_flags, source, library, f"-Wl,-rpath,{output_directory}", "-o", executable)
    return executable
