"""Serializes an onnx_ir model to a ModelProto, with its weights either inline or streamed to a data file."""

from collections.abc import Callable
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.io import round_trip
from ortnorm.io.error_context import add_error_context
from ortnorm.io.external import DATA_FILES
from ortnorm.io.traversal import iter_tensor_uses

MAX_INLINE_BYTES = 2_000_000_000
"""The limit on inline tensor data. It leaves a margin for the graph below protobuf's limit of 2 GiB."""

_MIN_EXTERNAL_BYTES = 1024  # Shape inference reads small tensors, and cannot read external ones.
_ALIGNMENT_BYTES = 64


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return a self-contained copy of `model`, with its external data inlined."""
    with add_error_context("cannot make a ModelProto"):
        if exceeds_protobuf_limit(model):
            raise OrtnormError("the model is over 2 GB, which protobuf cannot hold; save it to a file instead")
        return serialize_model(model)


def exceeds_protobuf_limit(model: ir.Model) -> bool:
    return sum(use.tensor.nbytes for use in iter_tensor_uses(model)) > MAX_INLINE_BYTES


def needs_data_file(model: ir.Model) -> bool:
    return (
        bool(model.meta.get(DATA_FILES))  # This holds even if every external tensor has since been folded.
        or any(isinstance(use.tensor, ir.ExternalTensor) for use in iter_tensor_uses(model))
        or exceeds_protobuf_limit(model)
    )


def can_externalize(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _MIN_EXTERNAL_BYTES


def serialize_model(model: ir.Model, substitutes: dict[int, ir.TensorProtocol] | None = None) -> onnx.ModelProto:
    """Serialize `model`, writing `substitutes[id(tensor)]` for each tensor that has a substitute, and the rest inline.

    `model` is modified during the call, and restored afterwards.
    """
    substitutes = substitutes or {}
    modified_uses = []
    try:
        for use in list(iter_tensor_uses(model)):
            substitute = substitutes.get(id(use.tensor))
            if substitute is None and isinstance(use.tensor, ir.ExternalTensor):
                substitute = _create_inline_tensor(use.tensor)
            if substitute is not None:
                modified_uses.append(use)
                use.set_tensor(substitute)
        return round_trip.from_ir(model)
    finally:
        for use in modified_uses:
            use.set_tensor(use.tensor)


def create_external_tensor(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """Return a substitute for `tensor` that refers to data at `offset` in the file `location`."""
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, **_get_tensor_properties(tensor))


def write_weights(model: ir.Model, file: BinaryIO, get_location: Callable[[], str]) -> onnx.ModelProto:
    """Stream the weights of `model` to `file`, and return a ModelProto that refers to them as external data.

    `get_location` returns the data file's name. It is called after the data is flushed, so it may read the file.
    """
    uses = list(iter_tensor_uses(model))
    inline_ids = {id(use.tensor) for use in uses if not use.is_weight}
    tensors = {id(use.tensor): use.tensor for use in uses}
    offsets = {}
    for tensor_id, tensor in tensors.items():
        if tensor_id not in inline_ids and can_externalize(tensor):
            padding_length = -file.tell() % _ALIGNMENT_BYTES
            file.write(bytes(padding_length))
            offsets[tensor_id] = file.tell()
            _write_tensor(tensor, file)
    file.flush()
    location = get_location()
    substitutes: dict[int, ir.TensorProtocol] = {
        tensor_id: create_external_tensor(tensors[tensor_id], location, offset) for tensor_id, offset in offsets.items()
    }
    return serialize_model(model, substitutes)


def _write_tensor(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    start_offset = file.tell()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())  # NumPy's `tofile` would hide the cause of a failed write.
    if file.tell() - start_offset != tensor.nbytes:
        raise OrtnormError(f"the data of the tensor {tensor.name!r} does not match its type and shape")


def _create_inline_tensor(tensor: ir.ExternalTensor) -> ir.LazyTensor:
    """Wrap `tensor`, so that onnx_ir serializes its data instead of its location."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, **_get_tensor_properties(tensor))


def _get_tensor_properties(tensor: ir.TensorProtocol) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in ("shape", "name", "doc_string", "metadata_props")}
