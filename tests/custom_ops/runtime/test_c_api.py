"""The library in a C host, and its copy of the layout in ONNX Runtime's header."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import ortnorm
from custom_ops.runtime import c_api
from ortnorm.schemas.dtypes import DType
from ortnorm.tools import demo
from tests.support.models import run_model
from tests.support.programs import INSTALLED_RUNTIME, compile_c, get_header_directory, run_program
from tests.support.systems import ROOT

pytestmark = pytest.mark.slow

_REGISTER_CALL = "check(ort->RegisterCustomOpsLibrary_V2(options, argv[1]));"

# Prints a function's type in the notation of `dsl/ffi.py`.
_SIGNATURE_PRINTER = """#include <cstddef>
#include <cstdio>
#include <string>
#include <onnxruntime_c_api.h>
template <class T> std::string type_name() { return sizeof(T) == 8 ? "word" : sizeof(T) == 4 ? "int" : "other"; }
template <> std::string type_name<void>() { return "void"; }
template <class R, class... A> void print_signature(size_t offset, R (*)(A...)) {
  std::string arguments;
  ((arguments += (arguments.empty() ? "" : ", ") + type_name<A>()), ...);
  printf("%zu %s(%s)\\n", offset / 8, type_name<R>().c_str(), arguments.c_str());
}
"""


def test_the_copy_of_the_c_api_matches_the_header(tmp_path):
    tables = {"OrtApi": c_api.FUNCTIONS, "OrtApiBase": c_api.BASE_FUNCTIONS}
    numbers = {f"offsetof(OrtCustomOp, {name}) / 8": index for name, index in c_api.CUSTOM_OP.items()}
    numbers |= c_api.CONSTANTS | {"offsetof(OrtCustomOp, ReleaseAliasMap) / 8 + 1": c_api.CUSTOM_OP_WORDS}
    numbers |= {f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{TensorProto.DataType.Name(dtype)}": dtype.value for dtype in DType}
    expected = {f'printf("%ld\\n", (long)({expression}));': str(number) for expression, number in numbers.items()}
    for table, functions in tables.items():
        for name, (index, signature) in functions.items():
            expected[f"print_signature(offsetof({table}, {name}), {table}{{}}.{name});"] = f"{index} {signature}"
    (source := tmp_path / "layout.cc").write_text(f"{_SIGNATURE_PRINTER}int main() {{ {''.join(expected)} }}")
    run_program("c++", "-std=c++17", source, "-I", get_header_directory(), "-o", tmp_path / "layout")
    assert dict(zip(expected, run_program(tmp_path / "layout", text=True).splitlines(), strict=True)) == expected


@pytest.fixture(scope="module", params=["installed", "oldest"])
def runtime_package(request, tmp_path_factory):
    if request.param == "installed":
        return INSTALLED_RUNTIME
    directory = tmp_path_factory.mktemp("oldest")
    run_program(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--python-version=3.13",  # Only the library is used, and this version has no wheel for a newer Python.
        "--target",
        directory,
        f"onnxruntime==1.{c_api.API_VERSION}.*",
    )
    return directory / "onnxruntime"


def test_the_c_example_runs_an_optimized_model(tmp_path, runtime_package):
    model, inputs = demo.build_demo_model()
    ortnorm.optimize(model).save(tmp_path / "fast.onnx")
    program = compile_c(ROOT / "examples" / "run_model.c", tmp_path, runtime_package)
    command = program, ortnorm.get_library_path(), tmp_path / "fast.onnx"
    output = run_program(*command, input=inputs["x0"].tobytes(), env={"ORT_DISABLE_TELEMETRY": "1"})
    [expected] = run_model(model, inputs).values()
    np.testing.assert_allclose(np.frombuffer(output, np.float32), expected.ravel(), atol=1e-4)


def test_a_c_program_is_optimized_under_the_run_command(tmp_path, runtime_package):
    model, inputs = demo.build_demo_model()
    onnx.save(model, tmp_path / "model.onnx")
    example = (ROOT / "examples" / "run_model.c").read_text()
    [expected] = run_model(model, inputs).values()
    for name, text in ("registering", example), ("plain", example.replace(_REGISTER_CALL, "")):
        (directory := tmp_path / name).mkdir()
        (source := directory / "host.c").write_text(text)
        program = compile_c(source, directory, runtime_package), ortnorm.get_library_path(), tmp_path / "model.onnx"
        command = [sys.executable, "-m", "ortnorm", "run", "--report", "--skip", "conv", *program]
        process = subprocess.run(command, input=inputs["x0"].tobytes(), capture_output=True, check=True)
        np.testing.assert_allclose(np.frombuffer(process.stdout, np.float32), expected.ravel(), atol=1e-4)
        [report] = process.stderr.splitlines()
        assert b"x instance norm" in report and b"convolution" not in report


def test_registering_on_a_clone_of_registered_options(tmp_path, runtime_package):
    model, inputs = demo.build_demo_model(block_count=1)
    ortnorm.optimize(model).save(tmp_path / "fast.onnx")
    register = _REGISTER_CALL
    clone = "check(ort->CloneSessionOptions(options, &options));"
    example = (ROOT / "examples" / "run_model.c").read_text()
    assert register in example
    (source := tmp_path / "clone.c").write_text(example.replace(register, register + (clone + register * 2) * 2))
    command = compile_c(source, tmp_path, runtime_package), ortnorm.get_library_path(), tmp_path / "fast.onnx"
    output = run_program(*command, input=inputs["x0"].tobytes(), stderr=subprocess.STDOUT)
    assert len(output) == inputs["x0"].nbytes
