"""Generates inputs that a model accepts, with a description of each."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

import numpy as np
import onnx_ir as ir

from ortnorm.errors import OrtnormError
from ortnorm.io.datasets import DataSet
from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.inference import analyze_model
from ortnorm.optimizer.analysis.input_shapes import get_required_inputs
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type
from ortnorm.optimizer.op_traits import Trait, get_op_types

_MAX_TOTAL_BYTES = 2**30
_MAX_RANK = 32
_SEQUENCE_LENGTH = 64
_PADDED_BATCH_SIZE = 8
_WAVEFORM_LENGTH = 16_000
_SPATIAL_SIZE_BY_RANK = {3: 128, 4: 256, 5: 64}
"""The sizes are powers of two, so that every downsampling stage of a U-Net divides them evenly."""
_MAX_CONTROL_INPUT_ELEMENTS = 4
_VALUE_PRESERVING_OPS = {
    *get_op_types(Trait.VIEW),
    "Cast",
    "Transpose",
    "Slice",
    "Expand",
    "Tile",
    "Concat",
    "Pad",
    "Where",
}
_LENGTH_KEYWORDS = ("len", "lens", "length", "lengths")
_SUPPORTED_DTYPE_KINDS = "fiub"

Shape = tuple[int, ...]


class _GeneratedInput(NamedTuple):
    array: np.ndarray
    description: str


def _has_keyword(value: ir.Value, *keywords: str) -> bool:
    """Return whether one of `keywords` is a word in the name of `value`, which may be in snake case or camel case."""
    spaced_name = re.sub("(?<=[a-z])(?=[A-Z])", " ", value.name or "")
    words = re.findall("[a-z]+", spaced_name.lower())
    return any(keyword in words for keyword in keywords)


def _is_padding_mask(value: ir.Value) -> bool:
    return _has_keyword(value, "mask") and _has_keyword(value, "attention") and len(value.shape or ()) == 2


def _generate_padding_mask(shape: Shape) -> _GeneratedInput:
    """The first text fills its row, and the others are shorter by equal steps."""
    batch_size, length = shape
    lengths = np.ceil(np.linspace(length, 0, batch_size, endpoint=False))
    description = f"ones for texts of {lengths.min():.0f} to {length} tokens" if batch_size > 1 else "ones"
    return _GeneratedInput(np.arange(length) < lengths[:, None], description)


def _get_dtype(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in _SUPPORTED_DTYPE_KINDS:
        raise OrtnormError(f"input {value.name} is of type {value.type}, for which values cannot be generated safely")
    return value.type.dtype.numpy()


def _is_fixed_dim(dim: object) -> TypeGuard[int]:
    """Return whether the declared `dim` is a concrete size. A negative integer declares a dynamic dim."""
    return isinstance(dim, int) and dim >= 0


def _is_named_dim(dim: object) -> bool:
    return isinstance(dim, ir.SymbolicDim) and dim.value not in (None, "", "?")


def _find_conv_channel_count(analysis: GraphAnalysis, value: ir.Value) -> int | None:
    """Return the input channel count of a Conv that consumes `value`, or None if there is no such Conv."""
    for node, input_index in value.uses():
        if get_op_type(node) == "Conv" and input_index == 0:
            weight_shape = analysis.get_shape(get_input(node, 1))
            if weight_shape and len(weight_shape) > 1 and is_static(weight_shape[1]):
                return weight_shape[1] * get_attribute(node, "group", 1)
    return None


def _choose_dim_size(
    analysis: GraphAnalysis, value: ir.Value, dims: list[object], axis: int, may_be_waveform: bool
) -> int:
    """Return the default size of the dynamic dim `dims[axis]`, where `dims` is the declared shape of `value`."""
    rank = len(dims)
    dim_name = str(dims[axis])
    if dim_name.startswith("past") and "+" not in dim_name:  # A decoder's KV cache is empty at the first step.
        return 0
    if axis == 1 and (channel_count := _find_conv_channel_count(analysis, value)):
        return channel_count
    is_signal = _get_dtype(value).kind == "f" and not _has_keyword(value, "mask")
    if axis == 0 and (rank > 1 or "batch" in dim_name.lower() or _has_keyword(value, *_LENGTH_KEYWORDS)):
        return 1
    non_batch_dims = dims[1:] if rank > 1 else dims
    non_unit_dims = [dim for dim in non_batch_dims if dim != 1]
    if may_be_waveform and is_signal and rank <= 3 and len(non_unit_dims) == 1:
        return _WAVEFORM_LENGTH
    return _SPATIAL_SIZE_BY_RANK.get(rank, _SEQUENCE_LENGTH)


def _find_matrix_dim_names(inputs: list[ir.Value]) -> set[str]:
    """Return the names of the dims that share one of `inputs` with another dynamic dim, other than its batch dim.

    If such a dim had the length of a waveform, that input would be quadratically large.
    """
    matrix_dims: list[object] = []
    for value in inputs:
        dims = list[object](value.shape or ())
        dynamic_dims = [dim for dim in dims[1:] if not _is_fixed_dim(dim)]
        if dynamic_dims:
            matrix_dims.append(dims[0])
        if len(dynamic_dims) > 1:
            matrix_dims += dynamic_dims
    return {str(dim) for dim in matrix_dims if _is_named_dim(dim)}


def _choose_shapes(
    analysis: GraphAnalysis, inputs: list[ir.Value], user_shapes: Mapping[ir.Value, Shape]
) -> dict[ir.Value, Shape]:
    """Return a concrete shape for each of `inputs`. Dynamic dims with the same name get the same size."""
    sizes_by_dim_name: dict[str, int] = {}
    for mask in filter(_is_padding_mask, inputs):
        batch_dim = list[object](mask.shape or ())[0]
        if _is_named_dim(batch_dim):
            sizes_by_dim_name[str(batch_dim)] = _PADDED_BATCH_SIZE
    for value, shape in user_shapes.items():
        for dim, size in zip(value.shape or (), shape, strict=False):
            if _is_named_dim(dim):
                sizes_by_dim_name[str(dim)] = size
    matrix_dim_names = _find_matrix_dim_names(inputs)

    def choose_shape(value: ir.Value) -> Shape:
        if value.shape is None:
            raise OrtnormError(f"the rank of input {value.name} is not declared")
        dims = list[object](value.shape)
        sizes = []
        for axis, dim in enumerate(dims):
            if _is_fixed_dim(dim):
                sizes.append(dim)
                continue
            size = _choose_dim_size(analysis, value, dims, axis, may_be_waveform=str(dim) not in matrix_dim_names)
            sizes.append(sizes_by_dim_name.setdefault(str(dim), size) if _is_named_dim(dim) else size)
        return tuple(sizes)

    return {value: user_shapes[value] if value in user_shapes else choose_shape(value) for value in inputs}


def _find_table_row_count(analysis: GraphAnalysis, value: ir.Value) -> int | None:
    """Return the row count of the smallest lookup table that `value` indexes, or None if it indexes none."""
    row_counts = []
    worklist = [value]
    visited = {value}
    while worklist:
        for node, input_index in worklist.pop().uses():
            op_type = get_op_type(node)
            if node.op_type in ("Gather", "GatherBlockQuantized") and input_index == 1:
                table_shape = analysis.get_shape(get_input(node, 0))
                axis = get_attribute(node, "axis", get_attribute(node, "gather_axis", 0))
                if table_shape and is_static(table_shape[axis]):
                    row_counts.append(table_shape[axis])
            elif node.op_type == "EmbedLayerNormalization" and input_index < 2:
                # Inputs 0 and 1 are the token and segment ids, and inputs 2 and 3 are their tables.
                table = get_input(node, input_index + 2)
                if table and (table_shape := analysis.get_shape(table)):
                    row_counts.append(table_shape[0])
            elif op_type in _VALUE_PRESERVING_OPS and (input_index == 0 or op_type in ("Concat", "Where")):
                worklist += set(node.outputs) - visited
                visited.update(node.outputs)
    return min(filter(None, row_counts), default=None)


def _get_sequence_length(shapes: Mapping[ir.Value, Shape]) -> int:
    """Return the size of the largest input's last dynamic dim if that exceeds 1, and else of its longest dim."""
    largest_input = max(shapes, key=lambda value: math.prod(shapes[value]))
    shape = shapes[largest_input]
    declared_dims = largest_input.shape or ()
    dynamic_sizes = [size for dim, size in zip(declared_dims, shape, strict=False) if not _is_fixed_dim(dim)]
    if dynamic_sizes and dynamic_sizes[-1] > 1:
        return dynamic_sizes[-1]
    return max(shape, default=1)


def _is_control_input(shape: Shape, shapes: Mapping[ir.Value, Shape]) -> bool:
    """Return whether `shape` is that of a few scalars beside a larger input, such as a speed or a speaker id."""
    max_element_count = max(map(math.prod, shapes.values()))
    return len(shape) < 2 and math.prod(shape) <= _MAX_CONTROL_INPUT_ELEMENTS < max_element_count


def _generate_floats(
    analysis: GraphAnalysis, value: ir.Value, shapes: Mapping[ir.Value, Shape], rng: np.random.Generator
) -> _GeneratedInput:
    shape = shapes[value]
    is_attention_mask = _has_keyword(value, "mask") and _has_keyword(value, "attention")
    if _is_control_input(shape, shapes) or is_attention_mask:
        return _GeneratedInput(np.ones(shape), "ones")
    noise = rng.standard_normal(shape, np.float32)
    is_vector = len(shape) == 2 and value.shape and value.shape.is_static(1)
    if is_vector and any(_find_table_row_count(analysis, other_input) for other_input in shapes):
        # A vector beside token ids is an embedding, such as that of a voice.
        return _GeneratedInput(noise / math.sqrt(shape[1] or 1), "noise of about unit length")
    return _GeneratedInput(noise, "normal noise")


def _generate_integers(
    analysis: GraphAnalysis, value: ir.Value, shapes: Mapping[ir.Value, Shape], rng: np.random.Generator
) -> _GeneratedInput:
    """Generate an integer or boolean input."""
    shape = shapes[value]
    dtype = _get_dtype(value)
    row_count = _find_table_row_count(analysis, value)
    if _has_keyword(value, "mask"):
        return _GeneratedInput(np.ones(shape, dtype), "ones")
    if dtype.kind == "b":
        return _GeneratedInput(np.zeros(shape, dtype), "false")
    if shape and _has_keyword(value, "position", "positions"):
        positions = np.arange(shape[-1]) % (row_count or shape[-1] or 1)
        return _GeneratedInput(np.resize(positions, shape), "positions from 0")
    if row_count:
        id_count = min(row_count, np.iinfo(dtype).max + 1)
        return _GeneratedInput(rng.integers(0, id_count, shape, dtype), f"ids below {id_count}")
    if _has_keyword(value, *_LENGTH_KEYWORDS):
        length = _get_sequence_length(shapes)
        return _GeneratedInput(np.full(shape, length), f"the length {length}")
    if dtype.itemsize == 1:
        limits = np.iinfo(dtype)
        array = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return _GeneratedInput(array, f"values from {limits.min} to {limits.max}")
    if _is_control_input(shape, shapes):
        return _GeneratedInput(np.ones(shape, dtype), "ones")
    return _GeneratedInput(rng.integers(0, 2, shape, dtype), "zeros and ones")


def _generate_input(
    analysis: GraphAnalysis, value: ir.Value, shapes: Mapping[ir.Value, Shape], rng: np.random.Generator
) -> _GeneratedInput:
    dtype = _get_dtype(value)
    generate_values = _generate_floats if dtype.kind == "f" else _generate_integers
    if _is_padding_mask(value):
        array, description = _generate_padding_mask(shapes[value])
    else:
        array, description = generate_values(analysis, value, shapes, rng)
    return _GeneratedInput(np.asarray(array).astype(dtype, copy=False), description)


def _validate_size_limits(shapes: Mapping[ir.Value, Shape]) -> None:
    total_bytes = 0
    for value, shape in shapes.items():
        # A dim of 0 counts as 1, because NumPy also rejects an empty array whose other dims are too large.
        total_bytes += _get_dtype(value).itemsize * math.prod(max(size, 1) for size in shape)
    if total_bytes > _MAX_TOTAL_BYTES or any(len(shape) > _MAX_RANK for shape in shapes.values()):
        limits = f"{_MAX_TOTAL_BYTES // 2**30} GiB and {_MAX_RANK} axes"
        raise OrtnormError(f"generated inputs are limited to {limits}, and this model's would be larger")


def generate_inputs(model: ir.Model, user_shapes: Mapping[ir.Value, Shape], seed: int) -> DataSet:
    """Generate every required input of `model`. An input that is not in `user_shapes` gets a default shape."""
    analysis = analyze_model(model)
    shapes = _choose_shapes(analysis, get_required_inputs(model), user_shapes)
    _validate_size_limits(shapes)
    rng = np.random.default_rng(seed)
    generated = {str(value.name): _generate_input(analysis, value, shapes, rng) for value in shapes}
    inputs = {name: array for name, (array, _) in generated.items()}
    descriptions = [f"{name} {list(array.shape)}: {description}" for name, (array, description) in generated.items()]
    return DataSet(inputs, origin=f"generated with seed {seed}", input_descriptions=descriptions)
