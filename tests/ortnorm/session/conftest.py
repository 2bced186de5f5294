import onnx
import pytest

from tests.support.drop_in import create_block_model


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(create_block_model(), path)
    return path


@pytest.fixture
def external_model_path(tmp_path):
    """The path of a model whose external data is in the file `weights`."""
    path = tmp_path / "external.onnx"
    onnx.save(create_block_model(), path, save_as_external_data=True, location="weights")
    return path
