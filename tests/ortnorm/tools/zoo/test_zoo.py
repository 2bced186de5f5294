import json
import os

import pytest
from typer.testing import CliRunner

from ortnorm import OrtnormError, io
from ortnorm.tools.cli.app import app
from ortnorm.tools.measurement.bench import TimingComparison
from ortnorm.tools.measurement.isolation import run_in_fresh_process
from ortnorm.tools.measurement.timing import Speedup
from ortnorm.tools.measurement.verify import Verdict
from ortnorm.tools.zoo import suite
from ortnorm.tools.zoo.chains import find_norm_chains
from ortnorm.tools.zoo.report import render_html
from ortnorm.tools.zoo.results import Results, compare_with_baseline, read_baseline
from ortnorm.tools.zoo.suite import ModelResult
from tests.support.measuring import NORM_GRAPH, RELU_GRAPH, run_cli, write_model


def create_results(speedup=2.0, fusion_count=3, chain_count=0, name="net", machine="machine A"):
    timing = TimingComparison(speedup, 1, 5, Speedup(speedup, speedup * 0.97, speedup * 1.03))
    fusions = {"group norm": fusion_count}
    result = ModelResult(name, verdict=Verdict.SAME, error=0.0, fusions=fusions, chains_left=chain_count, timing=timing)
    return Results(machine, 2, [result])


def test_an_invalid_model_does_not_stop_the_other_models(tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    write_model(tmp_path / "net" / "model.onnx", NORM_GRAPH)
    json_path = tmp_path / "results.json"
    html_path = tmp_path / "results.html"
    process = run_cli("zoo", tmp_path, "--seconds", 0, "--json", json_path, "--html", html_path)
    invalid_result, valid_result = json.loads(json_path.read_text())["models"]
    assert process.returncode == 1
    assert invalid_result["problems"]
    assert valid_result["problems"] == []
    assert valid_result["fusions"] == {"instance norm": 1}
    assert valid_result["chains_left"] == 0
    assert "1 of 2 models passed" in html_path.read_text()


def test_a_missing_fusion_fails_against_the_baseline(tmp_path, monkeypatch):
    # The test above covers process isolation, so this test starts no subprocess.
    monkeypatch.setattr(suite, "run_in_fresh_process", lambda function, *arguments: function(*arguments))
    command = ["zoo", str(tmp_path), "--seconds", "0"]
    baseline_path = str(tmp_path / "baseline.json")
    write_model(tmp_path / "net.onnx", NORM_GRAPH)
    assert CliRunner().invoke(app, [*command, "--save-baseline", baseline_path]).exit_code == 0
    write_model(tmp_path / "net.onnx", RELU_GRAPH)
    result = CliRunner().invoke(app, [*command, "--baseline", baseline_path], catch_exceptions=False)
    assert result.exit_code == 1
    assert "regression: fused 0 x instance norm" in result.stdout


@pytest.mark.parametrize(
    ("changes", "is_regression"),
    [
        ({"speedup": 1.9}, False),
        ({"speedup": 1.5}, True),
        ({"speedup": 1.5, "machine": "machine B"}, False),
        ({"fusion_count": 4}, False),
        ({"chain_count": 1}, True),
        ({"name": "other"}, True),
    ],
)
def test_regressions_are_detected(changes, is_regression):
    results = create_results(**changes)
    compare_with_baseline(results, create_results(), is_complete_run=True)
    assert bool(results.failed) == is_regression


@pytest.mark.parametrize(("scale_shift_count", "is_regression"), [(3, False), (2, True)])
def test_a_released_baseline_counts_scales_and_shifts_as_batch_norms(scale_shift_count, is_regression):
    results = create_results()
    results.models[0].fusions = {"batch norm": 1, "scale and shift": scale_shift_count}
    baseline = create_results()
    baseline.models[0].fusions = {"batch norm": 4}
    compare_with_baseline(results, baseline, is_complete_run=True)
    assert bool(results.failed) == is_regression


def test_a_baseline_round_trips_and_an_invalid_one_is_rejected(tmp_path):
    expected = create_results()
    expected.models[0].error = float("inf")
    path = tmp_path / "baseline.json"
    path.write_text(expected.as_json())
    assert read_baseline(path) == expected
    path.write_text('{"models": 3}')
    with pytest.raises(OrtnormError, match="not a baseline"):
        read_baseline(path)


def test_the_baseline_format_keeps_its_released_keys():
    timing = {"before_seconds": 2, "after_seconds": 1, "rounds": 5, "speedup": {"median": 2, "low": 1.94, "high": 2.06}}
    result = {
        "name": "net",
        "weights": "",
        "verdict": "same",
        "error": 0,
        "fusions": {"group norm": 3},
        "chains_left": 0,
        "race": timing,
        "problems": [],
        "notes": [],
    }
    assert json.loads(create_results().as_json()) == {"machine": "machine A", "threads": 2, "models": [result]}


def test_a_crash_terminates_only_the_subprocess():
    with pytest.raises(OrtnormError, match="crashed"):
        run_in_fresh_process(os._exit, 1)


def test_only_the_square_root_of_a_reduction_is_a_norm_chain(tmp_path):
    assert find_norm_chains(io.load(write_model(tmp_path / "norm.onnx", NORM_GRAPH))) == ["r"]
    assert find_norm_chains(io.load(write_model(tmp_path / "sqrt.onnx", RELU_GRAPH.replace("Relu", "Sqrt")))) == []


def test_model_names_are_escaped_in_the_html_report():
    html = render_html(create_results(name="<script>"))
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
