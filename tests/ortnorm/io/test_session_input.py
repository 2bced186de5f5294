"""Passing a model to ONNX Runtime, and removing the temporary files that this needs."""

import shutil
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from ortnorm import directories
from ortnorm.directories import CANNOT_DELETE_OPEN_FILES, create_temporary_directory
from ortnorm.io import create_session_input, load, serializing, to_proto
from tests.ortnorm.io.helpers import create_weighted_model, pass_to_runtime, run_weighted_model


def test_the_bytes_for_the_runtime_parse_to_the_same_model():
    model = load(create_weighted_model())
    assert onnx.ModelProto.FromString(pass_to_runtime(model)) == to_proto(model)


@pytest.mark.parametrize("exceeds_protobuf_limit", [False, True])
def test_a_temporary_model_is_eventually_removed(source_path, tmp_path, monkeypatch, exceeds_protobuf_limit):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.setattr(serializing, "MAX_INLINE_BYTES", 5000 if exceeds_protobuf_limit else 10**9)
    with create_session_input(load(source_path)) as session_input:
        session = ort.InferenceSession(session_input)
    shutil.rmtree(source_path.parent)
    assert run_weighted_model(session) == 15
    if exceeds_protobuf_limit and CANNOT_DELETE_OPEN_FILES:
        del session
        monkeypatch.setattr(directories, "_LOCK_GRACE_SECONDS", -1)
        with create_temporary_directory():
            pass
    assert not list(temporary_directory.iterdir())


def test_a_directory_with_a_pending_deletion_is_removed_later(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(directories, "_LOCK_GRACE_SECONDS", -1)
    original_unlink = Path.unlink

    def unlink_unless_mapped(path, **options):
        if path.name != "mapped":
            original_unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_unless_mapped)
        with create_temporary_directory() as directory:
            (directory / "mapped").touch()
    (directory / "mapped").unlink()
    with create_temporary_directory():
        pass
    assert not list(tmp_path.iterdir())
