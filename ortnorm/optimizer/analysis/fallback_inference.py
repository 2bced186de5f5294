"""Type and shape inference by ONNX or ONNX Runtime, for the ops that have no rule in `shapes`.

Their shape arithmetic sometimes differs from the kernels', so it is trusted only where a test compares the two.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, Shape, create_symbolic_dim, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, RuntimeOutputType
from ortnorm.optimizer.analysis.nodes import get_inputs, has_trait
from ortnorm.optimizer.op_traits import Trait
from ortnorm.small_models import create_plain_session, create_small_model

_MAX_ARGUMENT_ELEMENT_COUNT = 64
"""The size limit for an integer constant, such as a list of axes, whose contents are passed to ONNX."""


class InferredType(NamedTuple):
    """The result of inference for one output. A field is None if it is unknown."""

    dtype: ir.DataType | None
    shape: Shape | None


_UNKNOWN_TYPE = InferredType(None, None)


class _InferenceQuery:
    """A standalone copy of a node and its input types, in which each symbolic dim is a `dim_param`."""

    def __init__(self, analysis: GraphAnalysis, node: ir.Node, static_dim_limit: float) -> None:
        """A static dim that is `static_dim_limit` or greater becomes a `dim_param` too."""
        self._static_dim_limit = static_dim_limit
        self._dim_params: dict[Dim, str] = {}
        input_names = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
        output_names = [f"out{index}" if value.name else "" for index, value in enumerate(node.outputs)]
        self.node = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=input_names, output=output_names)
        self.node.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        self.inputs = {name: value for name, value in zip(input_names, node.inputs, strict=True) if value is not None}
        self.input_types = {}
        for name, value in self.inputs.items():
            info = analysis[value]
            dims = None if info.shape is None else [self._encode_dim(dim) for dim in info.shape]
            self.input_types[name] = onnx.helper.make_tensor_type_proto(info.dtype or ir.DataType.UNDEFINED, dims)

    def _encode_dim(self, dim: Dim) -> int | str:
        if is_static(dim) and dim < self._static_dim_limit:
            return dim
        return self._dim_params.setdefault(dim, f"size{len(self._dim_params)}")

    def decode_dim(self, encoded_dim: int | str | None) -> Dim:
        """Convert a dim of an inferred output shape. An unrecognized `encoded_dim` becomes a new symbolic dim."""
        if isinstance(encoded_dim, int) and encoded_dim >= 0:
            return encoded_dim
        for dim, dim_param in self._dim_params.items():
            if dim_param == encoded_dim:
                return dim
        return create_symbolic_dim()


def _get_static_dim_limit(node: ir.Node, schema: onnx.defs.OpSchema) -> float:
    """Return the exclusive upper bound on the static dims that are passed to ONNX as numbers."""
    if has_trait(node, Trait.EXACT_INFERENCE):
        return math.inf
    # A dim of 1 affects broadcasting, so it is passed, except to an op that would slide a window over it.
    return 0 if "strides" in schema.attributes else 2


def _decode_onnx_type(query: _InferenceQuery, tensor_type: onnx.TypeProto.Tensor) -> InferredType:
    dtype = ir.DataType(tensor_type.elem_type) or None
    if not tensor_type.HasField("shape"):
        return InferredType(dtype, None)
    encoded_dims = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor_type.shape.dim)
    return InferredType(dtype, tuple(map(query.decode_dim, encoded_dims)))


def infer_with_onnx(analysis: GraphAnalysis, node: ir.Node) -> list[InferredType]:
    schema = onnx.defs.get_schema(node.op_type, analysis.opset)
    query = _InferenceQuery(analysis, node, _get_static_dim_limit(node, schema))
    input_data = {}
    for name, value in query.inputs.items():
        shape = analysis.get_shape(value)
        is_small = shape is not None and is_static(*shape) and math.prod(shape) <= _MAX_ARGUMENT_ELEMENT_COUNT
        if is_small and (array := analysis.get_array(value)) is not None and array.dtype.kind == "i":
            input_data[name] = onnx.numpy_helper.from_array(array)
            query.input_types[name] = onnx.helper.make_tensor_type_proto(input_data[name].data_type, shape)
    opset_imports = [onnx.helper.make_opsetid("", analysis.opset)]
    output_types = onnx.shape_inference.infer_node_outputs(
        schema, query.node, query.input_types, input_data, opset_imports=opset_imports
    )
    return [
        _decode_onnx_type(query, output_types[name].tensor_type) if name in output_types else _UNKNOWN_TYPE
        for name in query.node.output
    ]


def _query_runtime(analysis: GraphAnalysis, query: _InferenceQuery) -> dict[str, RuntimeOutputType]:
    """Return the output types by name. The result is empty if ONNX Runtime rejects the node."""
    inputs = [onnx.helper.make_value_info(name, input_type) for name, input_type in query.input_types.items()]
    model = create_small_model(
        [query.node], inputs, query.node.output, (), analysis.model.opset_imports, analysis.model.ir_version
    )
    cache_key = model.SerializeToString()
    if cache_key not in analysis.inference_cache:
        output_types = {}
        with suppress(Exception):  # ONNX Runtime's exceptions have no narrower common base class.
            outputs = create_plain_session(model).get_outputs()
            output_types = {output.name: RuntimeOutputType(output.type, output.shape) for output in outputs}
        analysis.inference_cache[cache_key] = output_types
    return analysis.inference_cache[cache_key]


def _decode_runtime_type(
    query: _InferenceQuery, output_type: RuntimeOutputType, first_input_shape: Shape | None
) -> InferredType:
    """Static dims are trusted only if the output shape equals `first_input_shape`."""
    dtype = ir.DataType.__members__.get(output_type.type_name.removeprefix("tensor(").removesuffix(")").upper())
    if not dtype or not output_type.dims:  # ONNX Runtime reports an unknown rank in the same way as a scalar.
        return InferredType(dtype, None)
    shape = tuple(map(query.decode_dim, output_type.dims))
    if shape != first_input_shape:
        shape = tuple(create_symbolic_dim(dim) if is_static(dim) else dim for dim in shape)
    return InferredType(dtype, shape)


def infer_with_runtime(analysis: GraphAnalysis, node: ir.Node) -> list[InferredType] | None:
    """Infer the outputs of an op that only ONNX Runtime defines. Return None if an input is unknown or it fails."""
    input_infos = [analysis[value] for value in get_inputs(node)]
    if not input_infos or any(info.dtype is None or info.shape is None for info in input_infos):
        return None
    query = _InferenceQuery(analysis, node, static_dim_limit=math.inf)
    output_types = _query_runtime(analysis, query)
    if not output_types:
        return None
    return [
        _decode_runtime_type(query, output_types[name], input_infos[0].shape) if name in output_types else _UNKNOWN_TYPE
        for name in query.node.output
    ]
