"""The `optimize`, `explain`, `demo` and `library` commands, and behavior that all commands share."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest

import ortnorm
from ortnorm.tools.cli.options import parse_shapes
from tests.support.measuring import run_cli, run_cli_in_subprocess
from tests.support.models import count_ops, create_conv_weights, create_instance_norm, get_case_path, parse_model
from tests.support.systems import CAN_SYMLINK, needs_posix, remove_wine_warning


@pytest.mark.exhaustive
def test_demo_prints_the_difference_and_the_speedup(monkeypatch):
    monkeypatch.setattr("ortnorm.tools.demo._TIMING_SECONDS", 0)
    result = run_cli("demo")
    assert result.returncode == 0
    assert all(text in result.stdout for text in ("instance norm ->", "Largest difference: ", "Speed-up: "))


def test_optimize_prints_what_it_fused_and_may_overwrite_its_input(tmp_path):
    path = tmp_path / "mon modèle [1].ONNX"
    path.write_bytes(create_instance_norm().SerializeToString())
    result = run_cli("optimize", path, path)
    assert "1 x instance norm -> InstanceNormAffine\nNodes: 7 before, 1 after" in result.stdout
    assert count_ops(onnx.load_from_string(path.read_bytes())) == {"InstanceNormAffine": 1}


def test_optimize_accepts_the_options_common_among_onnx_optimizers(tmp_path):
    model = create_instance_norm("N,4,H,W")
    model.graph.input[0].name = "x:0"
    model.graph.node.insert(0, onnx.helper.make_node("Relu", ["x:0"], ["x"]))
    onnx.save(model, tmp_path / "in.onnx")
    options = ["--target", "onnx", "--input-shape", "x:0:1,4,8,8", "--skip", "fold,pad", "--no-check", "--json"]
    report = json.loads(run_cli("optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", *options).stdout)
    assert report["fused"] == [{"kind": "instance norm", "at": "y", "outcome": "InstanceNormalization"}]
    dims = onnx.load(tmp_path / "out.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [1, 4, 8, 8]


def test_explain_gives_the_reason_for_a_near_miss():
    result = run_cli("explain", get_case_path("torch_legacy__trap_axes_differ"))
    assert "mean over axes 2,3 but variance over 1,2,3" in result.stdout


def test_markup_and_control_characters_in_tensor_names_are_escaped(tmp_path):
    model = create_instance_norm()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "[red]\x1b[2J\nNodes: 0"
    onnx.save(model, tmp_path / "model.onnx")
    assert r"at [red]\x1b[2J\nNodes: 0: InstanceNormAffine" in run_cli("explain", tmp_path / "model.onnx").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "missing.onnx"], "missing.onnx"),
        (["explain", __file__], "test_cli.py"),
        (["optimize", get_case_path("r26_metadata"), "no/such/directory/out.onnx"], "there is no directory"),
        (["explain", get_case_path("r26_metadata"), "--input-shape", "1;2"], "invalid shape 1;2"),
        (["explain", get_case_path("r26_metadata"), "--target", "gpu"], "target must be"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_status_2(arguments, cause, capfd, caplog):
    result = run_cli(*arguments)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert remove_wine_warning(capfd.readouterr().err) == "" and not caplog.records  # Both would add lines to stderr.
    assert result.returncode == 2


def test_characters_that_stdout_cannot_encode_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    onnx.save(create_instance_norm(), path := tmp_path / "ไทย.onnx")
    for arguments, expected_escape in (
        (["optimize", path, tmp_path / "ไว.bin"], r"\u0e44"),
        (["bench", path, "--seconds", 0.1], r"\xb5s"),
        (["zoo", tmp_path, "--seconds", 0], r"\u0e44"),
    ):
        result = run_cli_in_subprocess(*arguments)
        assert result.returncode == 0, result.stderr
        assert expected_escape in result.stdout


def test_library_prints_the_path_of_a_library_that_does_not_link_python():
    library = Path(run_cli("library").stdout.strip()).read_bytes()
    assert b"RegisterCustomOps" in library
    assert b"libpython" not in library and b"PyErr_" not in library


def test_help_imports_no_large_dependency():
    code = "import sys, ortnorm.tools.cli.app; assert not {'numpy', 'onnx', 'onnxruntime', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_version_prints_the_installed_version():
    assert run_cli_in_subprocess("--version").stdout == f"ortnorm {version('ortnorm')}\n"


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        *((dims, "") for dims in ("1,3,224", "1x3x224", "[1,3,224]", "(1, 3, 224)")),
        *((f"x{dims}", "x") for dims in (":1x3x224", "=1,3,224", "[1,3,224]", ":[1, 3, 224]")),
        *((f"in:0{dims}", "in:0") for dims in (":1,3,224", "[1,3,224]")),
    ],
)
def test_shapes_are_parsed_in_the_syntaxes_of_other_tools(spec, name):
    assert parse_shapes([spec]) == {name: (1, 3, 224)}


def write_conv_chain(path, conv_count=3):
    """Save a chain of Convs with external data at `path`, and return `path`."""
    body = "  ".join(f"x{index + 1} = Conv <pads = [1, 1, 1, 1]> (x{index}, w)" for index in range(conv_count))
    graph = f"(float[N,64,H,W] x0) => (float[] x{conv_count}) {{ {body} }}"
    model = parse_model(graph, w=create_conv_weights(64, 64, 3, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data")
    return path


@pytest.mark.exhaustive
def test_a_shape_hint_selects_the_op_and_keeps_the_dims_dynamic(tmp_path):
    for hint, op_type in ("1x64x100x100", "NormConv"), ("1x64x2x2", "Conv"):
        path = write_conv_chain(tmp_path / op_type / "a.onnx")
        assert run_cli("optimize", path, tmp_path / "b.onnx", "--shape-hint", hint).returncode == 0
        model = onnx.load(tmp_path / "b.onnx")
        assert count_ops(model)[op_type] == 3
        assert [dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim] == ["N", "", "H", "W"]


@pytest.mark.exhaustive
def test_explain_groups_similar_findings_and_gives_the_reason_for_an_unfused_conv(tmp_path):
    path = write_conv_chain(tmp_path / "a.onnx")
    assert "  3 x convolution: conv is skipped\n" in run_cli("explain", path, "--skip", "conv").stdout
    assert run_cli("explain", path, "--all").stdout.count("  convolution at x") == 3


@pytest.mark.exhaustive
def test_a_directory_is_copied_with_its_models_optimized(tmp_path):
    source = tmp_path / "export"
    output = tmp_path / "fast"
    write_conv_chain(source / "onnx" / "model.onnx")
    (tmp_path / "blob").write_text("{}")
    link_or_copy = os.symlink if CAN_SYMLINK else shutil.copy
    link_or_copy(tmp_path / "blob", source / "config.json")
    assert list(json.loads(run_cli("optimize", source, output, "--json").stdout)) == ["onnx/model.onnx"]
    assert count_ops(onnx.load(output / "onnx" / "model.onnx"))["NormConv"] == 3
    assert (output / "config.json").read_text() == "{}" and not (output / "config.json").is_symlink()
    assert not (output / "onnx" / "model.onnx_data").exists()
    assert "exists already" in run_cli("optimize", source, output).stderr
    assert "lies inside" in run_cli("optimize", source, source / "fast").stderr

    (source / "broken.onnx").write_bytes(b"junk")
    for output_directory in tmp_path / "again", source:
        result = run_cli("optimize", source, output_directory)
        assert result.returncode == 2 and "broken.onnx" in result.stderr
        assert (output_directory / "broken.onnx").read_bytes() == b"junk"
        assert count_ops(onnx.load(output_directory / "onnx" / "model.onnx"))["NormConv"] == 3


def test_a_model_that_gains_nothing_is_copied_unchanged_with_its_data(tmp_path):
    source = tmp_path / "export"
    source.mkdir()
    model = parse_model("(float[600] x) => (float[600] y) { y = Max (x, w) }", w=(600,))
    onnx.save(model, source / "model.onnx", save_as_external_data=True, location="weights")
    assert "no norm, convolution" in run_cli("optimize", source, tmp_path / "fast").stdout
    for name in "model.onnx", "weights":
        assert (tmp_path / "fast" / name).read_bytes() == (source / name).read_bytes()


def test_the_summary_says_why_nothing_is_fused(tmp_path):
    optimized = ortnorm.optimize(write_conv_chain(tmp_path / "a.onnx")).model
    assert "optimized by ortnorm already" in ortnorm.optimize(optimized).report.format_counts()
    assert (
        "any provider but the CPU's"
        in ortnorm.optimize(tmp_path / "a.onnx", "onnx", skip=["norm"]).report.format_counts()
    )
    quantized = parse_model("(uint8[4,4] x) => (int32[4,4] y) { y = MatMulInteger (x, x) }")
    assert "it is quantized" in ortnorm.optimize(quantized).report.format_counts()


@needs_posix
def test_a_progress_bar_is_drawn_only_on_a_terminal(tmp_path):
    path = write_conv_chain(tmp_path / "a.onnx")
    assert run_cli_in_subprocess("explain", path).stderr == ""
    master_fd, terminal_fd = os.openpty()
    command = [sys.executable, "-m", "ortnorm", "explain", path]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal_fd, env=environment) as child:
        stdout = child.stdout.read()
    assert b"Fuse norms" in os.read(master_fd, 65_536)
    assert stdout.startswith(b"Fused:")
