"""The fallback to standard ops on a platform that has no custom-op library."""

import onnx
import onnxruntime as ort
import pytest

import ortnorm
from ortnorm import runtime
from tests.support.drop_in import assert_matches_runtime, create_block_model
from tests.support.models import count_ops, create_instance_norm

pytestmark = pytest.mark.filterwarnings("ignore:ortnorm has no library")


@pytest.fixture
def remove_library(monkeypatch, tmp_path):
    return lambda: monkeypatch.setattr(runtime, "_LIBRARY", tmp_path / "missing")


def test_optimize_writes_standard_ops_and_warns(remove_library):
    remove_library()
    with pytest.warns(RuntimeWarning, match="no library for this platform"):
        result = ortnorm.optimize(create_instance_norm())
    assert result.report.target == "onnx"
    assert count_ops(result.model) == {"InstanceNormalization": 1}
    options = ort.SessionOptions()
    ortnorm.register(options)
    assert ort.InferenceSession(result.model.SerializeToString(), options).get_inputs()
    with pytest.raises(ortnorm.OrtnormError, match="no library"):
        ortnorm.get_library_path()


def test_a_session_ignores_cache_entries_that_need_the_library(remove_library, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(create_block_model(), path)
    assert_matches_runtime(path)
    remove_library()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="no library for this platform"):
            assert assert_matches_runtime(path).session.report.target == "onnx"
