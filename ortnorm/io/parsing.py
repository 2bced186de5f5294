"""Parses a ModelProto, and identifies the format of a file that is not an ONNX model."""

import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ortnorm.errors import OrtnormError
from ortnorm.io.structure import NESTING_ERROR_MESSAGE

MODEL_FIRST_BYTE = b"\x08"
"""The tag of `ir_version`, the first field that protobuf writes."""

_PROTOBUF_LIMIT_BYTES = 2**31
_HEADER_BYTES = 512
# Each entry holds an offset, the magic bytes at that offset, and a description for the error message.
_FORMAT_SIGNATURES = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model; fetch it with `git lfs pull`"),
    (4, b"ORTM", "in ONNX Runtime's .ort format; use the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model; convert it to ONNX first"),
    (0, b"PK\x03\x04", "a zip archive or a PyTorch checkpoint; unpack it or export it to ONNX first"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it first"),
    (0, b"BZh", "a bzip2 archive; unpack it first"),
    (0, b"\xfd7zXZ", "an xz archive; unpack it first"),
    (0, b"\x28\xb5\x2f\xfd", "a zstd archive; unpack it first"),
    (0, b"7z\xbc\xaf", "a 7z archive; unpack it first"),
    (257, b"ustar", "a tar archive; unpack it first"),
    (0, b"<!doctype html", "a web page, not the model; download the raw file"),
    (0, b"<html", "a web page, not the model; download the raw file"),
]


def read_model_file(path: Path) -> onnx.ModelProto:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OrtnormError("is a directory, not a model" if path.is_dir() else "is not a regular file")
    if status.st_size >= _PROTOBUF_LIMIT_BYTES:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        raise _create_format_error(header, "is over 2 GB, which an ONNX file cannot be without external data")
    return parse_model_bytes(path.read_bytes())


def parse_model_bytes(data: bytes) -> onnx.ModelProto:
    if not data:
        raise OrtnormError("is empty")
    cause = "is truncated or corrupt" if data.startswith(MODEL_FIRST_BYTE) else "is not an ONNX model"
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise _create_format_error(data, NESTING_ERROR_MESSAGE if "MaxDepth" in str(error) else cause) from error
    if not proto.HasField("graph"):
        raise _create_format_error(data, cause)
    return proto


def _create_format_error(data: bytes, default_message: str) -> OrtnormError:
    """Return an error that names the format of `data`, or has `default_message` if no signature matches."""
    header = data[:_HEADER_BYTES].lower()
    for offset, magic, description in _FORMAT_SIGNATURES:
        if header.startswith(magic.lower(), offset):
            return OrtnormError(f"is {description}")
    return OrtnormError(default_message)
