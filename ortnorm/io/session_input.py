"""Converts a model to the bytes or the path that `onnxruntime.InferenceSession` takes."""

import io
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from ortnorm.directories import CANNOT_DELETE_OPEN_FILES, create_temporary_directory
from ortnorm.errors import OrtnormError
from ortnorm.io.error_context import add_error_context
from ortnorm.io.serializing import (
    can_externalize,
    create_external_tensor,
    exceeds_protobuf_limit,
    needs_data_file,
    serialize_model,
    write_weights,
)
from ortnorm.io.traversal import iter_graph_tensor_uses, iter_nested_bodies, iter_tensor_uses

_MAX_SKELETON_WEIGHT_BYTES = 2**14


@contextmanager
def create_session_input(model: ir.Model, path: Path | None = None, inline: bool = False) -> Iterator[bytes | Path]:
    """Yield the first argument for an `InferenceSession`, which must be created inside the block.

    ONNX Runtime maps a data file, which is faster than parsing inline weights. So the model is written to `path` if
    possible. Otherwise a model with external data is written to a temporary directory, and any other becomes bytes.
    Windows cannot delete the data file while the session exists, so there only a model over protobuf's limit is written
    to files. If `inline` is true, the result is always bytes.
    """
    if inline and exceeds_protobuf_limit(model):
        raise OrtnormError("it is over 2 GB, and its weights may not be written to a data file")
    prefers_files = not inline and (exceeds_protobuf_limit(model) or not CANNOT_DELETE_OPEN_FILES)
    with ExitStack() as stack:
        source: bytes | Path | None = None
        if prefers_files and path:
            with suppress(OSError):
                source = _write_files(model, path)
        if prefers_files and source is None and needs_data_file(model):
            with add_error_context(f"cannot write the model to the temporary directory {tempfile.gettempdir()}"):
                directory = stack.enter_context(create_temporary_directory())
                source = _write_files(model, directory / "model.onnx")
        if source is None:
            with add_error_context("cannot serialize the model"):
                source = _serialize_incrementally(model)
        del model  # This lets the caller free the weights inside the block.
        yield source


def _write_files(model: ir.Model, path: Path) -> Path:
    """Write `model` to `path` and its weights to a `.data` file beside it. On an OSError, remove both files."""
    data_path = path.with_suffix(".data")
    try:
        with data_path.open("wb") as file:
            path.write_bytes(write_weights(model, file, lambda: data_path.name).SerializeToString())
    except OSError:
        data_path.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise
    return path


def _serialize_without_data(model: ir.Model, omitted_tensors: Iterable[ir.TensorProtocol]) -> onnx.ModelProto:
    """Serialize `model`, with each of `omitted_tensors` replaced by an external tensor that has an empty location."""
    return serialize_model(model, {id(tensor): create_external_tensor(tensor, "", 0) for tensor in omitted_tensors})


def _serialize_incrementally(model: ir.Model) -> bytes:
    """Serialize `model` one initializer at a time. A complete ModelProto would need three copies of all the weights."""
    use_counts = Counter(id(use.tensor) for use in iter_tensor_uses(model))
    deferred_weights = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        # A tensor with another use is not deferred, because that use needs the data too.
        if tensor is not None and can_externalize(tensor) and use_counts[id(tensor)] == 1:
            deferred_weights[name] = tensor

    proto = _serialize_without_data(model, deferred_weights.values())
    initializers = list(proto.graph.initializer)
    proto.graph.ClearField("initializer")
    buffer = io.BytesIO()
    buffer.write(proto.SerializeToString())
    # Protobuf merges concatenated messages, so each fragment appends one initializer to the graph.
    for initializer in initializers:
        fragment = onnx.ModelProto(graph=onnx.GraphProto(initializer=[initializer]))
        if initializer.name in deferred_weights:
            tensor_proto = fragment.graph.initializer[0]
            tensor_proto.raw_data = deferred_weights[initializer.name].tobytes()
            tensor_proto.ClearField("external_data")
            tensor_proto.ClearField("data_location")
        buffer.write(fragment.SerializeToString())
    return buffer.getvalue()


def serialize_skeleton(model: ir.Model) -> bytes:
    """Serialize the *skeleton* of `model`, in which graph inputs replace the large weights.

    ONNX Runtime processes the skeleton's graph as it would the model's, but in far less time.
    """
    large_weights = (
        use.tensor
        for use in iter_graph_tensor_uses(model.graph)
        if use.is_weight and can_externalize(use.tensor) and use.tensor.nbytes > _MAX_SKELETON_WEIGHT_BYTES
    )
    proto = _serialize_without_data(model, large_weights)
    original_input_names = {value.name for value in proto.graph.input}

    def add_weight_input(name: str, weight: onnx.TensorProto) -> onnx.NodeProto:
        """Add a graph input of the type and shape of `weight`, and return an Identity node that renames it `name`."""
        input_name = f"ortnorm_weight_{len(proto.graph.input)}"
        proto.graph.input.append(onnx.helper.make_tensor_value_info(input_name, weight.data_type, weight.dims))
        return onnx.helper.make_node("Identity", [input_name], [name])

    for graph, depth in list(iter_nested_bodies(proto.graph)):
        assert isinstance(graph, onnx.GraphProto)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].t.external_data:
                node.CopyFrom(add_weight_input(node.output[0], node.attribute[0].t))
        for index, weight in reversed(list(enumerate(graph.initializer))):
            if weight.external_data:
                is_graph_input = depth == 0 and weight.name in original_input_names
                if not is_graph_input:
                    graph.node.insert(0, add_weight_input(weight.name, weight))
                del graph.initializer[index]
    return proto.SerializeToString()
