"""The `run` command."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from distlib.scripts import ScriptMaker

from ortnorm.rewrites import validate_choices
from ortnorm.runtime import PRELOAD_LIBRARY
from ortnorm.session import launcher
from ortnorm.tools.measurement.inputs import find_inputs
from tests.support.measuring import NORM_GRAPH, run_cli, run_cli_in_subprocess, write_model
from tests.support.systems import ROOT, START_METHODS, needs_linux, needs_posix, needs_windows

WITH_AND_WITHOUT_A_REPORT = pytest.mark.parametrize("options", [[], ["--report"]])
ECHO_SOURCE = """import json, sys
print(json.dumps([sys.argv[1:], __name__, sys.stdin.read(), "numpy" in sys.modules]))
print("program output", file=sys.stderr)
sys.exit(7)
"""
WORKERS_SOURCE = f"""import multiprocessing, subprocess, sys
from onnxruntime import InferenceSession

def check_session():
    assert InferenceSession("model.onnx").report.fused

if __name__ == "__main__":
    for method in {START_METHODS}:
        worker = multiprocessing.get_context(method).Process(target=check_session)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    subprocess.run([sys.executable, "-c", "import app; app.check_session()"], check=True)
"""
INFERENCE_TEMPLATE = """import numpy as np, onnxruntime as ort
session = ort.InferenceSession(%s)
for width in 3, 3, 4, 5, 6, 7:
    x = np.random.default_rng(width).standard_normal((1, 4, 8, width), np.float32)
    session.run(None, input_feed={"x": x.tolist() if width == 4 else x})
"""
INFERENCE_SOURCE = INFERENCE_TEMPLATE % repr("model.onnx")
PYTHON_ONLY_NOTICE = "ortnorm: on this platform, only the sessions that Python creates are optimized\n"
EXPECTED_REPORT = "ortnorm: model.onnx: 1 x instance norm"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_model(tmp_path / "model.onnx", NORM_GRAPH.replace("8,8", "8,W"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def write_script(directory, source):
    """Write `source` to app.py in `directory`, and return that file name."""
    (directory / "app.py").write_text(source)
    return "app.py"


@WITH_AND_WITHOUT_A_REPORT
@pytest.mark.parametrize("program_tokens", [["app.py"], ["-m", "app"], ["tool"], ["--", "app.py"]], ids=" ".join)
def test_arguments_streams_and_exit_status_are_passed_through(tmp_path, monkeypatch, options, program_tokens):
    write_script(tmp_path, ECHO_SOURCE)
    (tmp_path / "tool.py").write_text(f"#!python\n{ECHO_SOURCE}")
    maker = ScriptMaker(str(tmp_path), str(tmp_path / "bin"))  # pip creates commands with this class.
    maker.set_mode = True
    maker.make("tool.py")
    if os.name == "posix":
        (tmp_path / "bin" / "tool.py").rename(tmp_path / "bin" / "tool")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), os.pathsep)
    program_arguments = ["--", "--report", "-m", "a b", "", "--help", "--", "é"]
    result = run_cli_in_subprocess("run", *options, *program_tokens, *program_arguments, stdin="user input")
    assert json.loads(result.stdout) == [program_arguments, "__main__", "user input", False]
    expected_report = "ortnorm: the program made no session\n" if options else ""
    notice = "" if PRELOAD_LIBRARY.exists() or program_tokens != ["tool"] else PYTHON_ONLY_NOTICE
    assert result.stderr == f"{notice}program output\n{expected_report}"
    assert result.returncode == 7


@WITH_AND_WITHOUT_A_REPORT
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@needs_posix
def test_a_signal_reaches_the_program_and_terminates_the_command(tmp_path, options, signal_number):
    script = write_script(
        tmp_path, "import signal, time; signal.signal(2, signal.SIG_DFL); print(flush=True); time.sleep(60)"
    )
    command = [sys.executable, "-m", "ortnorm", "run", *options, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        child.stdout.readline()
        child.send_signal(signal_number)
        assert child.stdout.read() == b""
    assert child.returncode == -signal_number


# Without --report, the program is a child process only on Windows.
@pytest.mark.parametrize("options", [["--report"], []] if sys.platform == "win32" else [["--report"]])
def test_killing_the_command_kills_the_program(tmp_path, options):
    script = write_script(tmp_path, "import time; print(flush=True); time.sleep(60); print('survived')")
    with subprocess.Popen([sys.executable, "-m", "ortnorm", "run", *options, script], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.kill()
        assert child.stdout.read() == b""


@WITH_AND_WITHOUT_A_REPORT
@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
@needs_posix
def test_a_command_does_not_inherit_the_signals_that_python_ignores(options, name):
    result = run_cli("run", *options, "sh", "-c", f"ulimit -c 0; kill -{name} $$; echo survived")
    assert result.stdout == "" and result.returncode == -signal.Signals[f"SIG{name}"]


FINDERS = {
    "no find_spec": "pass",
    "delegating": """def find_spec(self, *arguments):
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (finder.find_spec(*arguments) for finder in other_finders)), None)""",
    "resolving": """def find_spec(self, name, path, target=None):
        return importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("onnxruntime") else None""",
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("finder", FINDERS.values(), ids=list(FINDERS))
@pytest.mark.parametrize("setup", ["sys.meta_path.insert(0, Finder())", "sys.meta_path = [Finder(), *sys.meta_path]"])
def test_a_program_with_a_custom_import_finder_is_optimized(tmp_path, finder, setup):
    source = f"import importlib.machinery, sys\nclass Finder:\n    {finder}\n{setup}\n{INFERENCE_SOURCE}"
    result = run_cli("run", "--report", write_script(tmp_path, source))
    assert (result.returncode, result.stderr) == (0, f"{EXPECTED_REPORT}\n")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["onnx", "ortnorm", "filelock", "blake3", "tarfile"])
def test_a_script_with_the_name_of_a_library_runs_once(tmp_path, name):
    (tmp_path / "scripts").mkdir()
    script = tmp_path / "scripts" / f"{name}.py"
    script.write_text(f"print('started')\n{INFERENCE_SOURCE}")
    result = run_cli("run", "--report", "--record", "recorded", script)
    assert (result.stdout, result.stderr) == ("started\n", f"{EXPECTED_REPORT}\n")


@pytest.mark.parametrize("file_name", ["onnx.py", "onnx/__init__.py"])
@pytest.mark.parametrize("first_line", ["", "import onnx"])
def test_a_program_keeps_its_own_module_with_the_name_of_a_library(tmp_path, monkeypatch, file_name, first_line):
    monkeypatch.setenv("ORTNORM_NO_CACHE", "1")
    module = tmp_path / "scripts" / file_name
    module.parent.mkdir(parents=True)
    module.write_text("print('imported'); is_program_module = True")
    source = f"{first_line}\n{INFERENCE_SOURCE}\nimport onnx; assert onnx.is_program_module\n{INFERENCE_SOURCE}"
    script_name = write_script(tmp_path / "scripts", source)
    result = run_cli("run", "--report", f"scripts/{script_name}")
    assert (result.stdout, result.stderr) == ("imported\n", f"{EXPECTED_REPORT} (2 sessions)\n")


@needs_windows
def test_the_exit_status_of_a_crash_is_preserved(tmp_path):
    script = write_script(tmp_path, "import os; os._exit(0xC0000005 - 2**32)")
    assert run_cli("run", script).returncode == 0xC0000005


def test_worker_processes_are_optimized_and_reported(tmp_path):
    result = run_cli("run", "--report", write_script(tmp_path, WORKERS_SOURCE))
    session_count = len(START_METHODS) + 1
    assert (result.returncode, result.stderr) == (0, f"{EXPECTED_REPORT} ({session_count} sessions)\n")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "first_line",
    [
        "import ortnorm; ortnorm.InferenceSession",
        "import ortnorm; ortnorm.patch().undo()",
        "import ortnorm; ortnorm.optimize",
    ],
)
def test_options_apply_to_a_program_that_imports_ortnorm(tmp_path, first_line):
    result = run_cli("run", "--skip", "norm", "--report", write_script(tmp_path, f"{first_line}\n{INFERENCE_SOURCE}"))
    assert (result.returncode, result.stderr) == (
        0,
        "ortnorm: model.onnx: nothing fused: skipping norm leaves nothing to rewrite\n",
    )


@needs_linux
def test_an_existing_preload_is_kept_and_a_nested_command_adds_none(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    result = run_cli("run", "-m", "ortnorm", "run", "sh", "-c", "echo $LD_PRELOAD")
    assert (result.stdout, result.stderr) == (f"libm.so.6:{PRELOAD_LIBRARY}\n", "")


@needs_linux
def test_the_preload_library_loads_from_a_path_with_a_space(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    library = tmp_path / "my project" / PRELOAD_LIBRARY.name
    shutil.copy(PRELOAD_LIBRARY, library)
    monkeypatch.setattr(launcher, "PRELOAD_LIBRARY", library)
    environment = launcher.RunConfig(validate_choices()).create_environment()
    assert str(library) in subprocess.check_output(["cat", "/proc/self/maps"], env=environment, text=True)


def test_an_existing_sitecustomize_still_runs(tmp_path, monkeypatch):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text("marker = 1")
    monkeypatch.setenv("PYTHONPATH", str(site_directory), os.pathsep)
    script = write_script(tmp_path, "import sitecustomize; print(sitecustomize.marker)")
    assert run_cli("run", script).stdout == "1\n"


def test_recorded_models_and_inputs_can_be_checked_by_the_zoo(tmp_path):
    assert run_cli("run", "--record", "recorded", write_script(tmp_path, INFERENCE_SOURCE)).stderr == ""
    [model] = (tmp_path / "recorded").glob("*/model.onnx")
    assert [data_set.inputs["x"].shape[-1] for data_set in find_inputs(model)] == [3, 4, 5, 6]
    assert "1 of 1 models passed" in run_cli("zoo", "recorded", "--seconds", 0).stdout


def test_a_model_passed_as_bytes_is_not_recorded(tmp_path):
    script = write_script(tmp_path, INFERENCE_TEMPLATE % "open('model.onnx', 'rb').read()")
    result = run_cli("run", "--record", "recorded", script)
    assert result.returncode == 0 and "given as bytes" in result.stderr
    assert not list((tmp_path / "recorded").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "no such file or command"),
        (["--skip", "all", "app.py"], "cannot skip"),
        (["--record", "model.onnx/in", "app.py"], "model.onnx"),
        ([], "required"),
    ],
)
def test_invalid_usage_exits_with_status_2(tmp_path, arguments, cause):
    write_script(tmp_path, "")
    result = run_cli("run", *arguments)
    assert result.returncode == 2 and cause in result.stderr
