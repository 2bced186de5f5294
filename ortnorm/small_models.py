"""Builds and loads the small models with which probes query ONNX Runtime."""

from collections.abc import Iterable, Mapping, Sequence

import onnx

from ortnorm.probing import PlainSession, create_unoptimized_options, open_probe
from ortnorm.runtime import register


def create_small_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Iterable[str],
    constants: Sequence[onnx.TensorProto] = (),
    opsets: Mapping[str, int] | None = None,
    ir_version: int = 7,
) -> onnx.ModelProto:
    """Build a model with untyped `outputs`. Every supported runtime loads the default opset and IR version."""
    output_infos = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    graph = onnx.helper.make_graph(nodes, "probe", inputs, output_infos, constants)
    versions = {"": 13, **(opsets or {})}
    opset_imports = [onnx.helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return onnx.helper.make_model(graph, opset_imports=opset_imports, ir_version=ir_version)


def serialize_identity_model(opsets: Mapping[str, int] | None = None, ir_version: int = 7) -> bytes:
    """Serialize a model that has no nodes and returns its input."""
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    return create_small_model([], [x], ["x"], opsets=opsets, ir_version=ir_version).SerializeToString()


def create_plain_session(model: onnx.ModelProto, thread_count: int = 1) -> PlainSession:
    """Create a session with the custom ops registered and all graph optimizations disabled."""
    options = create_unoptimized_options()
    register(options)
    return open_probe(model.SerializeToString(), options, thread_count)
