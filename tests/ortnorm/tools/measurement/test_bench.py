"""The `bench` command, and the timing and profiling behind it."""

import json
from functools import partial

import numpy as np
import pytest

from ortnorm.tools.measurement.bench import TimingComparison
from ortnorm.tools.measurement.profile import categorize_op, profile_categories
from ortnorm.tools.measurement.timing import Speedup, time_interleaved
from tests.support.measuring import NORM_GRAPH, RELU_GRAPH, run_cli, write_model


def test_runners_are_interleaved_in_rotating_order():
    call_order = []

    def record_call(name):
        if call_order[-1:] != [name]:
            call_order.append(name)

    times = time_interleaved({name: partial(record_call, name) for name in "abc"}, 0)
    assert "".join(call_order) == "abc" + "abc" + "bca" + "cab"
    assert [len(samples) for samples in times.values()] == [3, 3, 3]


def test_a_temporary_slowdown_cancels_out():
    assert Speedup.from_samples([2, 20, 2], [1, 10, 1]) == Speedup(2, 2, 2)


@pytest.mark.parametrize(
    ("op_type", "expected"),
    [("NormConv", "Conv"), ("InstanceNormAffine", "norm"), ("ReorderInput", "layout"), ("RandomNormalLike", "other")],
)
def test_ops_are_categorized_by_type(op_type, expected):
    assert categorize_op(op_type) == expected


def test_the_profile_contains_the_ops_that_ran(tmp_path):
    path = write_model(tmp_path / "a.onnx", RELU_GRAPH.replace("2,4", "512,512"))
    assert profile_categories(path, {"x": np.ones((512, 512), np.float32)}, 1)["elementwise"] == 1


@pytest.mark.parametrize(
    ("graph", "expected_text"),
    [(NORM_GRAPH, "1 x instance norm"), (RELU_GRAPH, "Nothing to gain")],
    ids=["norm", "relu"],
)
def test_bench_prints_the_fusions_or_that_there_is_no_gain(tmp_path, graph, expected_text):
    result = run_cli("bench", write_model(tmp_path / "a.onnx", graph), "--seconds", 0, "--threads", 1)
    assert result.returncode == 0, result.stderr
    assert expected_text in result.stdout
    assert "peak memory" in result.stdout


@pytest.mark.parametrize("round_count", [3, 4])
def test_the_quotient_of_the_reported_times_is_the_speedup(round_count):
    timing = TimingComparison.from_samples([293, 200, 500, 280][:round_count], [400, 183, 388, 200][:round_count])
    assert (timing.before_seconds, timing.after_seconds, timing.speedup.median) == (200, 183, 200 / 183)


@pytest.mark.parametrize(
    ("extra_arguments", "expected_fusions"), [([], {"instance norm": 1}), (["--skip", "norm"], {}), (["b.onnx"], None)]
)
def test_bench_prints_json_for_one_model_and_for_two(tmp_path, monkeypatch, extra_arguments, expected_fusions):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "a.onnx", NORM_GRAPH)
    write_model(tmp_path / "b.onnx", NORM_GRAPH)
    result = json.loads(run_cli("bench", "a.onnx", *extra_arguments, "--seconds", 0, "--json").stdout)
    assert (result["fused"], result["verdict"]) == (expected_fusions, "same")
    assert result["speedup"]["median"] == result["before"]["seconds"] / result["after"]["seconds"]
