"""Finds the dims that a custom op needs to be equal, although the analysis knows of no relation between them."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, get_broadcast_operands
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.schemas.extended_conv import ExtendedConv
from ortnorm.schemas.fused_attention import FusedAttention
from ortnorm.schemas.linear import Linear
from ortnorm.schemas.quantized_conv import QuantizedConv
from ortnorm.schemas.rotary import Rotary
from ortnorm.schemas.schema import DataFormat, TensorInfo


def _iter_attention_groups(op: FusedAttention[TensorInfo]) -> Iterator[list[Dim]]:
    layouts = (op.x, op.query_layout), (op.key, op.key_layout), (op.value, op.value_layout)
    query, key, value = ([info.shape[axis] for axis in layout.axes] for info, layout in layouts)
    masks = [info.shape for info in (op.bias, op.mask) if info.is_present]
    yield [shape[0] for shape in (query, key, value, *masks)]
    yield [key[1] * op.head_repeats, value[1] * op.head_repeats, *(shape[1] for shape in (query, *masks))]
    yield [shape[2] for shape in (query, *masks)]
    yield [key[2], value[2], *(shape[3] for shape in masks)]
    yield [query[3], key[3]]


def _iter_linear_groups(op: Linear[TensorInfo]) -> Iterator[list[Dim]]:
    row_shapes = [info.shape[:-1] for info in (op.x, op.multiplier, op.residual) if info.is_present]
    yield from map(list, zip(*row_shapes, strict=True))
    yield [op.x.shape[-1], op.weight.shape[1]]


def _iter_rotary_groups(op: Rotary[TensorInfo]) -> Iterator[list[Dim]]:
    yield from map(
        list, zip((op.x.shape[axis] for axis in op.input_layout.axes), op.cosine.shape, op.sine.shape, strict=True)
    )


def _iter_conv_groups(op: ExtendedConv[TensorInfo]) -> Iterator[list[Dim]]:
    if not op.x2.is_present:
        input_channels = op.weight.shape[0] if op.transposed else op.weight.shape[1] * op.filter_groups
        yield [op.x.shape[1 if op.data_format == DataFormat.NCHW else -1], input_channels]


_GROUP_ITERATORS: dict[type, Callable[[Any], Iterator[list[Dim]]]] = {
    ExtendedConv: _iter_conv_groups,
    FusedAttention: _iter_attention_groups,
    Linear: _iter_linear_groups,
    QuantizedConv: _iter_conv_groups,
    Rotary: _iter_rotary_groups,
}


def iter_equal_dims(analysis: GraphAnalysis, node: ir.Node) -> Iterator[list[Dim]]:
    """Yield groups of dims with which `node` runs if those of each group are equal. No dim is 1 or a broadcast."""
    op = analysis.get_custom_op(node)
    if op and (iter_groups := _GROUP_ITERATORS.get(type(op))):
        for group in iter_groups(analysis.get_op_info(op)):
            yield [operand for dim in group for operand in get_broadcast_operands(dim) if operand != 1]
