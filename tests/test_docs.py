"""The examples in the docs run, the tables are complete, and the links resolve."""

import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ortnorm.rewrites import REWRITES
from ortnorm.tools import demo
from tests.support.measuring import run_cli
from tests.support.native import ALL_OPS
from tests.support.systems import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
APP_SOURCE = """import numpy, onnxruntime
onnxruntime.InferenceSession("model.onnx").run(None, dict(numpy.load("inputs.npz")))"""


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def find_commands(page):
    """Return the arguments of each `ortnorm` command in `page` that needs no download."""
    lines = (shlex.split(line, comments=True) for block in find_code_blocks(page, "sh") for line in block.splitlines())
    return [tokens[1:] for tokens in lines if tokens[:1] == ["ortnorm"] and "--only" not in tokens]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    model, inputs = demo.build_demo_model(block_count=1, channel_count=32)
    (tmp_path / "models").mkdir()
    for directory in tmp_path, tmp_path / "models":
        onnx.save(model, directory / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **inputs)
    (tmp_path / "app.py").write_text(APP_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, working_directory):
    subprocess.run([sys.executable, "-c", "\n".join(find_code_blocks(page, "python"))], check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)], ids=lambda page: page.name)
def test_commands_run(page, working_directory):
    for arguments in find_commands(page):
        timing_options = ["--seconds", "0"] if arguments[0] in ("zoo", "bench") else []
        result = run_cli(*arguments, *timing_options)
        assert result.returncode == 0, (arguments, result.stderr)


def find_undocumented_names(names, page):
    text = page.read_text("utf-8")
    return [name for name in names if f"`{name}`" not in text]


def test_the_docs_list_every_op_input_attribute_and_choice():
    names = [name for op in ALL_OPS for name in (op.__name__, *op.INPUTS, *op.get_attribute_specs())]
    names += [choice for op in ALL_OPS for spec in op.get_attribute_specs().values() for choice in spec.choices]
    assert find_undocumented_names(names, ROOT / "docs/ops.md") == []
    assert find_undocumented_names(REWRITES, ROOT / "docs/commands.md") == []


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
