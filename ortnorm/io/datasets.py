"""Inputs and reference outputs on disk: `.npz` files and the Model Zoo's `test_data_set_N` directories."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ortnorm.errors import OrtnormError

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class DataSet:
    inputs: Tensors
    outputs: Tensors = field(default_factory=dict)
    origin: str = ""
    input_descriptions: list[str] = field(default_factory=list)
    """A description of the shape and the values of each generated input."""


def read_npz(path: Path) -> DataSet:
    """Read an archive whose keys are the model's input names, or have the form `in:NAME` or `out:NAME`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise OrtnormError(f"cannot read {path} as an .npz file: {error}") from error
    inputs = {key.removeprefix("in:"): array for key, array in arrays.items() if not key.startswith("out:")}
    outputs = {key.removeprefix("out:"): array for key, array in arrays.items() if key.startswith("out:")}
    return DataSet(inputs, outputs, origin=str(path))


def list_data_set_directories(directory: Path) -> list[Path]:
    return _list_in_numeric_order(directory, "test_data_set_*")


def read_data_set(directory: Path, input_names: Sequence[str], output_names: Sequence[str]) -> DataSet:
    inputs = _read_tensors(directory, "input", input_names)
    outputs = _read_tensors(directory, "output", output_names)
    return DataSet(inputs, outputs, origin=str(directory))


def write_data_set(directory: Path, data_set: DataSet) -> None:
    directory.mkdir()
    for prefix, tensors in (("input", data_set.inputs), ("output", data_set.outputs)):
        for index, (name, array) in enumerate(tensors.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), directory / f"{prefix}_{index}.pb")


def _list_in_numeric_order(directory: Path, pattern: str) -> list[Path]:
    return sorted(directory.glob(pattern), key=lambda path: (len(path.name), path.name))


def _read_tensors(directory: Path, prefix: str, names: Sequence[str]) -> Tensors:
    named_arrays = [_read_tensor(path) for path in _list_in_numeric_order(directory, f"{prefix}_*.pb")]
    if all(name in names for name, _ in named_arrays):
        return dict(named_arrays)
    # Many Model Zoo files have an empty or outdated tensor name, and must be matched by position.
    return {name: array for name, (_, array) in zip(names, named_arrays, strict=False)}


def _read_tensor(path: Path) -> tuple[str, np.ndarray]:
    try:
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("it has external data")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, KeyError, DecodeError) as error:
        raise OrtnormError(f"cannot read {path} as a tensor: {error}") from error
