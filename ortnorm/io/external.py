"""External tensors that are read from their data file on demand.

onnx_ir's own external tensors reject the symlinks of a Hugging Face cache. They also keep the data in memory once it
has been read, and hold one file descriptor per tensor.
"""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.io.error_context import add_error_context
from ortnorm.io.file_handle import FileHandle

DATA_FILES = "ortnorm.data_files"
"""The `model.meta` key for the resolved paths of the data files that the model was loaded with."""
DATA_LOCATIONS = "ortnorm.data_locations"
"""The `model.meta` key for the `location` strings by which the model refers to its data files."""

MANAGED_DATA_NAME = re.compile(r"(?P<model_name>.+)\.ortnorm-[0-9a-f]{16}\.data", re.DOTALL)
"""Matches the names of *managed* data files: those that ortnorm has saved, and that a later save may delete."""
_CHUNK_BYTES = 2**23


def format_managed_data_name(model_name: str, digest: str) -> str:
    return f"{model_name}.ortnorm-{digest[:16]}.data"


class DataFile:
    """An external data file, which must be inside its model's directory."""

    def __init__(self, model_path: Path, location: str) -> None:
        self.label = f"external data {location!r}"
        outside_error = OrtnormError(f"{self.label} points outside the model's directory")
        # This test precedes any file system access, because on Windows `location` could name a network share.
        if Path(location).anchor or os.pardir in Path(os.path.normpath(location)).parts:
            raise outside_error
        self.path = Path(os.path.realpath(model_path.parent / location))
        # In a Hugging Face cache, the model and its data are both symlinks into one directory of blobs.
        allowed_directories = (model_path.parent.resolve(), model_path.resolve().parent)
        if not any(self.path.is_relative_to(directory) for directory in allowed_directories):
            raise outside_error
        if not self.path.is_file():
            raise OrtnormError(f"{self.label} is missing; it belongs beside the model")
        with add_error_context(self.label), self.path.open("rb") as file:
            self.byte_count = os.fstat(file.fileno()).st_size
            # A managed file is kept open, because a later save may delete it. Other files are opened for each read,
            # because a model may have thousands of them.
            self._handle = FileHandle(self.path) if MANAGED_DATA_NAME.fullmatch(self.path.name) else None

    def __deepcopy__(self, memo: object) -> "DataFile":
        return self

    def copy_range(self, offset: int, length: int, destination: BinaryIO) -> None:
        end = offset + length
        for chunk_offset in range(offset, end, _CHUNK_BYTES):
            destination.write(self._read_chunk(chunk_offset, min(_CHUNK_BYTES, end - chunk_offset)))

    def _read_chunk(self, offset: int, length: int) -> bytes:
        with add_error_context(str(self.path)):
            chunk = (self._handle or FileHandle(self.path)).read_range(offset, length)
            if len(chunk) < length:
                raise OrtnormError("was truncated after the model was loaded")
            return chunk


class FileTensor(ir.ExternalTensor):
    """An external tensor that reads its data file on every access, and caches nothing."""

    def __init__(self, tensor: ir.ExternalTensor, data_file: DataFile) -> None:
        super().__init__(
            data_file.path.name,
            tensor.offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
            base_dir=data_file.path.parent,
        )
        end = (tensor.offset or 0) + tensor.nbytes
        if end > data_file.byte_count:
            raise OrtnormError(
                f"{data_file.label} is truncated or a Git LFS pointer: it has {data_file.byte_count:,} bytes, "
                f"and the tensor {tensor.name!r} ends at {end:,}"
            )
        self._data_file = data_file

    def tofile(self, file: BinaryIO) -> None:
        self._data_file.copy_range(self.offset or 0, self.nbytes, file)

    def tobytes(self) -> bytes:
        buffer = io.BytesIO()
        self.tofile(buffer)
        return buffer.getvalue()

    def numpy(self) -> np.ndarray:
        dims = self.shape.numpy()
        if self.dtype.bitwidth < 8:  # Several elements share a byte, and onnx_ir unpacks them.
            proto = onnx.TensorProto(data_type=self.dtype.value, dims=dims, raw_data=self.tobytes())
            return ir.serde.TensorProtoTensor(proto).numpy()
        return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(dims)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy().astype(self.dtype.numpy() if dtype is None else dtype, copy=bool(copy))
