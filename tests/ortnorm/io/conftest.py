from pathlib import Path

import pytest

from tests.ortnorm.io.helpers import write_external_model


@pytest.fixture
def source_path(tmp_path):
    """The path of a weighted model with external data, which outputs 15."""
    return write_external_model(tmp_path / "in" / "model.onnx")


@pytest.fixture
def hugging_face_path(source_path, tmp_path):
    """The model at `source_path`, moved into the symlinks and blobs of a Hugging Face cache."""
    snapshot_directory = tmp_path / "snapshots" / "main"
    blob_directory = tmp_path / "blobs"
    snapshot_directory.mkdir(parents=True)
    blob_directory.mkdir()
    for index, path in enumerate(list(source_path.parent.iterdir())):
        path.rename(blob_directory / str(index))
        (snapshot_directory / path.name).symlink_to(Path(f"../../blobs/{index}"))
    return snapshot_directory / source_path.name
