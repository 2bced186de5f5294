"""`masked_outputs="zero"` works through every interface, and `verify` and `bench` understand it."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortnorm
from tests.support.measuring import run_cli
from tests.support.models import run_model
from tests.support.transformers import create_encoder, create_feeds

FEEDS = create_feeds(np.random.default_rng(1), 4, 9)


@pytest.fixture
def model_path(tmp_path):
    onnx.save(create_encoder(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_sessions_cache_each_choice_separately(model_path):
    kept = run_model(create_encoder(), FEEDS)["y"]
    zeroed = kept * FEEDS["attention_mask"][..., None]
    with ortnorm.patch(masked_outputs="zero"):
        patched_session = ort.InferenceSession(model_path)
    for session, expected in [
        (patched_session, zeroed),
        (ortnorm.InferenceSession(model_path), kept),
        (ortnorm.InferenceSession(model_path, masked_outputs="zero"), zeroed),
    ]:
        np.testing.assert_allclose(session.run(None, FEEDS)[0], expected, atol=2e-5)


def test_verify_expects_zeros_exactly_at_the_padded_positions(model_path):
    zeroed_path = model_path.with_stem("zeroed")
    run_cli("optimize", model_path, zeroed_path, "--masked-outputs", "zero")
    result = run_cli("verify", model_path, zeroed_path)
    assert result.returncode == 0
    assert "ones for texts of 16 to 128 tokens" in result.stdout
    assert "The padded positions of y must be zeros" in result.stdout

    unzeroed = ortnorm.optimize(model_path).model
    unzeroed.metadata_props.extend(entry for entry in onnx.load(zeroed_path).metadata_props if entry.key != "ortnorm")
    onnx.save(unzeroed, zeroed_path)
    assert run_cli("verify", model_path, zeroed_path).returncode == 1


def test_bench_takes_the_option(model_path):
    result = json.loads(run_cli("bench", model_path, "--masked-outputs", "zero", "--seconds", 0, "--json").stdout)
    assert (result["verdict"], result["fused"]["masked outputs"]) == ("same", 1)
