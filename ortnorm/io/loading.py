"""Loads a path, bytes or a ModelProto as a validated, topologically sorted onnx_ir model."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.io import parsing, round_trip, structure
from ortnorm.io.error_context import add_error_context, describe_source
from ortnorm.io.external import DATA_FILES, DATA_LOCATIONS, DataFile, FileTensor
from ortnorm.io.traversal import iter_tensor_uses, list_root_graphs
from ortnorm.io.versions import check_versions

type Source = str | os.PathLike | bytes | onnx.ModelProto
SPARSE_OUTPUTS = "ortnorm.sparse_outputs"
"""The `model.meta` key for the names of the sparse outputs that loading has converted to dense ones."""


class _DataLength(NamedTuple):
    actual: int
    """The length of the data that a tensor stores."""
    expected: int
    """The length that the tensor's shape requires."""
    unit: str


def load(source: Source, data_directory: Path | None = None) -> ir.Model:
    """Load a model, leaving its external data on disk. Raise `OrtnormError` if the model is unusable.

    External data locations are relative to `data_directory`, which defaults to the directory of the model file.
    """
    assumed_path = data_directory / "model.onnx" if data_directory else None
    if isinstance(source, onnx.ModelProto):
        with add_error_context(describe_source(source)):
            structure.check_limits(source)  # CopyFrom is recursive, so the nesting depth is checked first.
            proto = onnx.ModelProto()
            proto.CopyFrom(source)
            return _build_model(proto, assumed_path)
    if isinstance(source, bytes):
        with add_error_context(describe_source(source)):
            return _build_model(parsing.parse_model_bytes(source), assumed_path)
    if not isinstance(source, str | os.PathLike):
        raise OrtnormError(f"source must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    file_name = describe_source(source)
    with add_error_context(file_name):
        path = Path(file_name)
        return _build_model(parsing.read_model_file(path), assumed_path or path)


def _build_model(proto: onnx.ModelProto, model_path: Path | None) -> ir.Model:
    if not proto.HasField("graph"):
        raise OrtnormError("has no graph")
    structure.check_limits(proto)
    sparse_outputs = structure.find_sparse_outputs(proto.graph)
    structure.densify_sparse_tensors(proto)
    round_trip.check_supported(proto)
    for body in (proto.graph, *proto.functions):
        structure.check_names(body)
    model = round_trip.to_ir(proto)
    check_versions(proto)
    _sort_nodes(model)
    _load_tensors(model, model_path)
    model.meta[SPARSE_OUTPUTS] = sparse_outputs
    return model


def _sort_nodes(model: ir.Model) -> None:
    try:
        for graph in list_root_graphs(model):
            graph.sort()
    except ValueError as error:
        raise OrtnormError("its graph has a cycle") from error


def _load_tensors(model: ir.Model, model_path: Path | None) -> None:
    """Validate every tensor of `model`, and bind each external tensor to its data file."""
    data_files: dict[str, DataFile] = {}
    for use in iter_tensor_uses(model):
        tensor = use.tensor
        _check_tensor(tensor)
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            round_trip.clear_duplicate_metadata(tensor)
        elif isinstance(tensor, ir.ExternalTensor):
            location = os.fsdecode(tensor.location)
            if model_path is None:
                raise OrtnormError(f"has external data in {location!r}; pass the model's path, so that it can be found")
            if location not in data_files:
                data_files[location] = DataFile(model_path, location)
            use.set_tensor(FileTensor(tensor, data_files[location]))
    model.meta[DATA_FILES] = {data_file.path for data_file in data_files.values()}
    model.meta[DATA_LOCATIONS] = list(data_files)


def _check_tensor(tensor: ir.TensorProtocol) -> None:
    dims = list(tensor.shape.numpy())
    is_external_string = tensor.dtype == ir.DataType.STRING and isinstance(tensor, ir.ExternalTensor)
    if tensor.dtype == ir.DataType.UNDEFINED or is_external_string or min(dims, default=0) < 0:
        raise OrtnormError(f"the tensor {tensor.name!r} has an invalid type or shape: {tensor.dtype} {dims}")
    length = _compute_data_length(tensor, math.prod(dims))
    if length.actual != length.expected:
        raise OrtnormError(
            f"the tensor {tensor.name!r} holds {length.actual:,} {length.unit}, "
            f"but {tensor.dtype} {dims} needs {length.expected:,}"
        )


def _compute_data_length(tensor: ir.TensorProtocol, element_count: int) -> _DataLength:
    if isinstance(tensor, ir.StringTensor):
        return _DataLength(len(tensor.string_data()), element_count, "strings")
    byte_count = (element_count * tensor.dtype.bitwidth + 7) // 8
    if isinstance(tensor, ir.ExternalTensor):
        return _DataLength(tensor.length or byte_count, byte_count, "bytes")
    proto = tensor.raw
    if proto.HasField("raw_data"):
        return _DataLength(len(proto.raw_data), byte_count, "bytes")

    if tensor.dtype.bitwidth in (2, 4):  # Each stored value is one byte of packed elements.
        value_count = byte_count
    elif tensor.dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        value_count = 2 * element_count
    else:
        value_count = element_count
    stored_values = getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type))
    return _DataLength(len(stored_values), value_count, "values")
