"""Workers of a server optimize a model once, and share its weights."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import ortnorm
from ortnorm.session import cache
from tests.support.drop_in import FEEDS, assert_matches_runtime
from tests.support.models import create_conv_weights, parse_model
from tests.support.subprocesses import run_in_subprocess
from tests.support.systems import needs_linux

_WORKER_SOURCE = """import sys, time, ortnorm
from ortnorm.session import preparing

optimize_model = preparing.optimize_model

def optimize_slowly(*args, **kwargs):
    print("optimized")
    time.sleep(1)
    return optimize_model(*args, **kwargs)

preparing.optimize_model = optimize_slowly
print(flush=True)
sys.stdin.read()
assert ortnorm.InferenceSession(sys.argv[1]).report.fused
"""
_NOBODY = 65534


@pytest.mark.exhaustive
def test_one_of_three_workers_optimizes_the_model(model_path):
    command = [sys.executable, "-c", _WORKER_SOURCE, model_path]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert "".join(worker.stdout.read() for worker in workers) == "optimized\n"
    assert [worker.wait() for worker in workers] == [0] * 3
    assert len(list(cache.get_entries_directory().iterdir())) == 1


def _load_as_another_user(model_path):
    from ortnorm.session import inference_session, loading  # noqa: F401 - That user may be unable to read the source.

    cache._compute_software_digest()
    sys.modules["ortnorm.session.preparing"] = None
    os.seteuid(_NOBODY)
    session = ortnorm.InferenceSession(model_path)
    print(session.report is not None, session.run(None, FEEDS)[0].shape == FEEDS["x"].shape)


@needs_linux
@pytest.mark.skipif(sys.platform == "linux" and os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(("mode", "is_used"), [("a+rX", True), ("a+rwX", False)])
def test_another_user_reads_a_cache_that_only_root_can_write(model_path, monkeypatch, mode, is_used):
    with tempfile.TemporaryDirectory() as directory:  # Only their owner can enter pytest's directories.
        monkeypatch.setenv("ORTNORM_CACHE", directory)
        path = shutil.copy(model_path, directory)
        assert_matches_runtime(path)
        subprocess.run(["chmod", "-R", mode, directory], check=True)
        assert run_in_subprocess(_load_as_another_user, path).stdout == f"{is_used} True\n"


def _create_wide_model():
    weights = create_conv_weights(1024, 1024, 3, 3)
    return parse_model("(float[1,1024,16,16] x) => (float[] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }", w=weights)


def _assert_forked_worker_shares_weights(model_path):
    weight_bytes = Path(model_path).stat().st_size
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 1024, 16, 16), np.float32)}
    session = ortnorm.InferenceSession(model_path)
    assert session.report.counts() == {"convolution": 1}
    mapped_bytes = sum(region.rss for region in psutil.Process().memory_maps() if region.path.endswith(cache.DATA_NAME))
    assert mapped_bytes < weight_bytes / 4
    if not (pid := os.fork()):
        session.run(None, feeds)
        os._exit(psutil.Process().memory_full_info().uss > weight_bytes)
    assert os.waitpid(pid, 0)[1] == 0


@needs_linux
def test_a_forked_worker_shares_the_packed_weights(tmp_path):
    onnx.save(_create_wide_model(), path := tmp_path / "wide.onnx")
    ortnorm.InferenceSession(path)
    run_in_subprocess(_assert_forked_worker_shares_weights, str(path))


RESAMPLER = "(float[1,1,1,W] x) => (float[] y) { c = Conv <strides = [1, 2]> (x, w)  y = Mul (c, gain) }"


def test_a_tiny_filter_given_as_bytes_does_not_import_the_optimizer():
    model = parse_model(RESAMPLER, w=create_conv_weights(1, 1, 1, 28), gain=(1,))
    code = f"""import sys, ortnorm
assert "it is tiny" in ortnorm.InferenceSession({model.SerializeToString()}).report.format_counts()
assert "onnx_ir" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "body", ["y = InstanceNormalization (x, g, g)", "m = Mul (x, k)  a = Add (m, k)  y = Relu (a)", "y = Conv (x, w)"]
)
def test_a_tiny_model_with_a_norm_or_a_layer_is_optimized(body):
    text = f"(float[1,8,64,64] x) => (float[] y) {{ {body} }}"
    model = parse_model(text, g=(8,), k=(8, 1, 1), w=create_conv_weights(8, 8, 5, 5))
    assert ortnorm.InferenceSession(model.SerializeToString()).report.fused
