"""Converts to and from onnx_ir. Content that onnx_ir would lose is either preserved here or rejected."""

import onnx
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.io.traversal import iter_model_bodies, iter_opset_imports

_MAP_TYPE_KEY = "ortnorm.map_type"
_SPARSE_ATTRIBUTE_TYPES = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)
_GRAPH_ATTRIBUTE_TYPES = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def check_supported(proto: onnx.ModelProto) -> None:
    if proto.training_info:
        raise OrtnormError("holds training_info, which ortnorm cannot keep; export the model for inference")
    for body in iter_model_bodies(proto):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        for attribute in attributes:
            if attribute.type in _SPARSE_ATTRIBUTE_TYPES:
                raise OrtnormError(f"the attribute {attribute.name!r} is sparse, which ortnorm cannot keep")
            if attribute.type == onnx.AttributeProto.UNDEFINED:
                raise OrtnormError(f"the attribute {attribute.name!r} has no type")
            if attribute.ref_attr_name and attribute.type in _GRAPH_ATTRIBUTE_TYPES:
                raise OrtnormError("passes a subgraph to a local function, which ortnorm cannot keep")


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`. This modifies `proto`, and the returned model takes ownership of it."""
    # onnx_ir has no map types, but every scikit-learn classifier returns a map. Such a value is left untyped, with its
    # type stored in its metadata until `from_ir` restores it.
    for info in _list_value_infos(proto):
        if _contains_map(info.type):
            info.metadata_props.add(key=_MAP_TYPE_KEY, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    # onnx_ir normalizes the name of the default domain on nodes, but not in opset imports.
    for opset in iter_opset_imports(proto):
        if opset.domain == "ai.onnx":
            opset.domain = ""
    model = ir.serde.deserialize_model(proto)
    # onnx_ir ignores the value_info of a function's inputs.
    for function in proto.functions:
        inputs = model.functions[function.domain, function.name, function.overload].inputs
        inputs_by_name = {value.name: value for value in inputs}
        for info in function.value_info:
            if info.name in inputs_by_name:
                ir.serde.deserialize_value_info_proto(info, inputs_by_name[info.name])
    return model


def clear_duplicate_metadata(tensor: ir.serde.TensorProtoTensor) -> None:
    """Clear the metadata in the proto of `tensor`. onnx_ir writes its own copy too, so each save would double it."""
    tensor.raw.ClearField("metadata_props")


def from_ir(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for info in _list_value_infos(proto):
        for entry in [entry for entry in info.metadata_props if entry.key == _MAP_TYPE_KEY]:
            info.type.CopyFrom(onnx.TypeProto.FromString(bytes.fromhex(entry.value)))
            info.metadata_props.remove(entry)
    return proto


def _list_value_infos(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    infos: list[onnx.ValueInfoProto] = []
    for body in iter_model_bodies(proto):
        infos += body.value_info
        if isinstance(body, onnx.GraphProto):
            infos += [*body.input, *body.output]
    return infos


def _contains_map(type_proto: onnx.TypeProto) -> bool:
    while (field_name := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_proto = getattr(type_proto, field_name).elem_type
    return field_name == "map_type"
