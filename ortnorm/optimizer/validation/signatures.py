"""Describes a rewrite without its names, so that the differential check runs once for equal layers of a model."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import FusedNode, Operand
from ortnorm.optimizer.analysis.weight_matrices import WEIGHT_MATRIX
from ortnorm.optimizer.validation.regions import is_data_input, is_shape_input

Source = ir.Value | np.ndarray


def _get_operands(node: ir.Node) -> Sequence[Operand]:
    return list(node.op.inputs.values()) if type(node) is FusedNode else node.inputs


def _describe_attributes(node: ir.Node) -> Hashable:
    if type(node) is FusedNode:
        return node.op.data_format, *node.op.attribute_values.items()
    return tuple(ir.serde.serialize_attribute(attribute).SerializeToString() for attribute in node.attributes.values())


class _SignatureBuilder:
    def __init__(self, analysis: GraphAnalysis, inputs: Sequence[ir.Value]) -> None:
        self._analysis = analysis
        self._inputs = {value for value in inputs if is_data_input(analysis, value)}

    def _get_producer(self, source: Source) -> ir.Node | None:
        """Return None where the region ends."""
        if isinstance(source, np.ndarray) or source in self._inputs or self._analysis[source].tensor is not None:
            return None
        return None if is_shape_input(self._analysis, source) else source.producer()

    def iter_sources(self, outputs: Iterable[ir.Value]) -> Iterator[Source]:
        """Yield each tensor of the region once, in an order that depends only on the region's structure."""
        visited = set[int]()
        stack: list[Source] = list(outputs)
        while stack:
            source = stack.pop()
            if id(source) not in visited:
                visited.add(id(source))
                yield source
                if producer := self._get_producer(source):
                    stack += [operand for operand in _get_operands(producer) if operand is not None]

    def describe_source(self, source: Source, indices: Mapping[int, int], is_shared: bool) -> Hashable:
        if producer := self._get_producer(source):
            operands = tuple(None if operand is None else indices[id(operand)] for operand in _get_operands(producer))
            output_index = next(index for index, output in enumerate(producer.outputs) if output is source)
            return producer.op_identifier(), _describe_attributes(producer), operands, output_index
        if isinstance(source, np.ndarray):
            return _describe_constant(source, is_shared)
        info = self._analysis[source]
        if info.tensor is not None:
            return self._analysis.get_source_dtype(source), _describe_constant(info.tensor, is_shared)
        contents = self._analysis.get_contents(source)
        return info.dtype, _describe_dims(info.shape), None if contents is None else _describe_dims(contents.ravel())


def _describe_dims(dims: Iterable | None) -> Hashable:
    return None if dims is None else tuple(int(dim) if is_static(dim) else None for dim in dims)


def _describe_constant(tensor: np.ndarray | ir.TensorProtocol, is_shared: bool) -> Hashable:
    """The values of a float tensor do not matter if the original and the rewrite both read that very tensor."""
    dtype = tensor.dtype if isinstance(tensor, np.ndarray) else tensor.dtype.numpy()
    if is_shared and tensor.size > 1 and dtype.kind in "fu":
        return dtype, _describe_dims(tensor.shape)
    array = tensor if isinstance(tensor, np.ndarray) else read_weight(tensor)
    return dtype, array.shape, hashlib.sha1(np.ascontiguousarray(array).data, usedforsecurity=False).digest()


def compute_signature(
    analysis: GraphAnalysis, value_map: Mapping[ir.Value, ir.Value], inputs: Sequence[ir.Value]
) -> Hashable:
    """Two rewrites have equal signatures if they differ only in names, free sizes and weights that pass through."""
    builder = _SignatureBuilder(analysis, inputs)
    old_sources, new_sources = (set(map(id, builder.iter_sources(side))) for side in (value_map, value_map.values()))
    outputs = [*value_map, *value_map.values()]
    sources = list(builder.iter_sources(outputs))
    indices = {id(source): index for index, source in enumerate(sources)}
    shared = old_sources & new_sources
    for source in sources:  # Packed weights pass through too.
        if isinstance(source, ir.Value) and (matrix := source.meta.get(WEIGHT_MATRIX)):
            shared |= {id(source), id(matrix.source)}
    descriptions = tuple(builder.describe_source(source, indices, id(source) in shared) for source in sources)
    return descriptions, tuple(indices.get(id(value)) for value in (*outputs, *inputs))
