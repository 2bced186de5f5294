"""The on-disk cache of built-in models, in the directory layout of the ONNX Model Zoo."""

import tempfile
from importlib import import_module
from pathlib import Path

from ortnorm.directories import get_cache_directory
from ortnorm.errors import OrtnormError
from ortnorm.io.datasets import write_data_set
from ortnorm.tools.zoo.catalog import InputSize, ZooModel

_EXTRA_BY_GROUP = {
    "published": "zoo",
    "pytorch": "zoo-pytorch",
    "transformers": "zoo-pytorch",
    "quantized": "zoo-pytorch",
    "tensorflow": "zoo-tensorflow",
}


def fetch_model(model: ZooModel, input_size: InputSize | None = None) -> Path:
    """Return the path of `model`'s ONNX file, building it on first use.

    If `input_size` is set, the model is exported for that size instead of `model.input_size`, and cached separately.
    """
    if input_size is None:
        model_directory = get_cache_directory() / "zoo" / model.name
    else:
        model_directory = get_cache_directory() / "sizes" / f"{model.name}-{'x'.join(map(str, input_size))}"
    path = model_directory / "model.onnx"
    if not path.exists():
        try:
            _build_model_directory(model, input_size or model.input_size, model_directory)
        except ModuleNotFoundError as error:
            extra = _EXTRA_BY_GROUP[model.group]
            raise OrtnormError(f"{model.name} needs {error.name}: install ortnorm's extra [{extra}]") from error
    return path


def _build_model_directory(model: ZooModel, input_size: InputSize, model_directory: Path) -> None:
    builder = import_module(f"ortnorm.tools.zoo.builders.{model.group}")
    model_directory.parent.mkdir(parents=True, exist_ok=True)
    # The rename is atomic, so neither an interruption nor a concurrent run leaves an incomplete model.
    with tempfile.TemporaryDirectory(dir=model_directory.parent, prefix=".") as temporary_directory:
        staging_directory = Path(temporary_directory, "staging")
        staging_directory.mkdir()
        data_set = builder.build_model(model, input_size, staging_directory / "model.onnx")
        write_data_set(staging_directory / "test_data_set_0", data_set)
        try:
            staging_directory.rename(model_directory)
        except OSError:
            if not (model_directory / "model.onnx").exists():
                raise
