"""Infers the output types and shapes that ONNX Runtime's kernels produce.

If the kernels disagree with ONNX's shape inference, or differ between versions, the dim is left symbolic: ONNX Runtime
would report a conflict if the optimized model declared the kernel's actual size.

A rule may raise if a shape or an argument that it needs is unknown. `infer_output_types` then uses fallback inference.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import (
    BroadcastDim,
    Dim,
    Shape,
    SymbolicDim,
    broadcast_shapes,
    create_symbolic_dim,
    has_only_positive_coefficients,
    is_static,
    truncate_divide,
)
from ortnorm.optimizer.analysis.fallback_inference import InferredType, infer_with_onnx, infer_with_runtime
from ortnorm.optimizer.analysis.graph_analysis import SEQUENCE_LENGTH_HINT, GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    get_permutation,
    has_trait,
    is_custom_op,
    iter_subgraphs,
    parse_equation,
)
from ortnorm.optimizer.analysis.op_arguments import (
    END_OF_AXIS,
    create_slice,
    get_frame_length,
    get_input_shape,
    get_resize_axes,
    get_resize_scales,
    keeps_aspect_ratio,
    read_pads,
)
from ortnorm.optimizer.analysis.polynomial import Expression, Polynomial, divide_exactly, get_atoms, is_integral
from ortnorm.optimizer.analysis.windows import read_window
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.planning.geometry import compute_output_size
from ortnorm.schemas.schema import broadcast_dims

_MAX_INTEGER_SCALE = 64


def _replace_unknown_dims(dims: Iterable[Dim | None]) -> Shape:
    """Replace each None in `dims` with a new symbolic dim."""
    return tuple(create_symbolic_dim() if dim is None else dim for dim in dims)


def _read_shape_input(analysis: GraphAnalysis, value: ir.Value) -> Shape:
    """Return the shape that the 1-D tensor `value` contains."""
    contents = analysis.get_contents(value)
    return _replace_unknown_dims([None] * analysis.get_shape(value)[0] if contents is None else contents.tolist())


def _infer_same_shape(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape | None:
    return input_shape


def _infer_broadcast(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape:
    return broadcast_shapes(map(analysis.get_shape, get_inputs(node)))


def _infer_matmul(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    other_shape = get_input_shape(analysis, node, 1)
    column_dims = other_shape[-1:] if len(other_shape) > 1 else ()
    return *broadcast_shapes([input_shape[:-2], other_shape[:-2]]), *input_shape[-2:-1], *column_dims


def _infer_einsum(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape | None:
    if not (equation := parse_equation(node)):
        return None
    shapes = map(analysis.get_shape, get_inputs(node))
    pairs = [
        pair for term, shape in zip(equation.inputs, shapes, strict=True) for pair in zip(term, shape, strict=True)
    ]
    return tuple(broadcast_dims(dim for index, dim in pairs if index == letter) for letter in equation.output)


def _infer_tile(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    repeats = _read_shape_input(analysis, get_input(node, 1))
    return tuple(dim * count for dim, count in zip(input_shape, repeats, strict=True))


def _infer_range_length(analysis: GraphAnalysis, node: ir.Node) -> Dim:
    """Return a new dim unless the step is 1 and the length is a sum of dims, which cannot be negative."""
    infos = [analysis[value] for value in get_inputs(node)]
    start, limit, step = map(analysis.get_scalar, node.inputs)
    if infos[0].dtype == ir.DataType.INT64 and None not in (start, limit) and step == 1:
        length = limit - start
        has_only_dims = all(isinstance(atom, SymbolicDim | BroadcastDim) for atom in get_atoms(length))
        is_exact = is_integral(length) and not any(info.is_rounded for info in infos)
        if length != 0 and is_exact and has_only_dims and has_only_positive_coefficients(length):
            return length
    return create_symbolic_dim(SEQUENCE_LENGTH_HINT)  # It usually indexes the frames of a sequence.


def _infer_expand(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    return broadcast_shapes([input_shape, _read_shape_input(analysis, get_input(node, 1))])


def _infer_constant_of_shape(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape:
    return _read_shape_input(analysis, get_input(node, 0))


def _infer_flatten(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    axis = get_attribute(node, "axis", 1)
    return math.prod(input_shape[:axis]), math.prod(input_shape[axis:])


def _infer_transpose(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    return tuple(input_shape[axis] for axis in get_permutation(node, len(input_shape)))


def _infer_reshape(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape:
    dims = analysis.get_argument(node, "shape", 1) or [None] * get_input_shape(analysis, node, 1)[0]
    if not get_attribute(node, "allowzero"):
        for axis, dim in enumerate(dims):
            if dim == 0:
                dims[axis] = input_shape[axis] if input_shape else None
    if -1 in dims:
        inferred_axis = dims.index(-1)
        if input_shape is None or None in dims:
            dims[inferred_axis] = None
        else:
            other_dims = dims[:inferred_axis] + dims[inferred_axis + 1 :]
            dims[inferred_axis] = divide_exactly(math.prod(input_shape), math.prod(other_dims))
    return _replace_unknown_dims(dims)


def _infer_squeeze(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape | None:
    """Omitted `axes` select every axis of size 1. So does an empty list in ONNX Runtime, but not in ONNX."""
    unit_axes = [axis for axis, dim in enumerate(input_shape) if dim == 1] if is_static(*input_shape) else None
    axes = analysis.get_argument(node, "axes", 1, default=unit_axes)
    if axes is None or (axes == [] and unit_axes != []):
        return None
    if not input_shape:
        return ()
    squeezed_axes = {axis % len(input_shape) for axis in axes}
    return tuple(dim for axis, dim in enumerate(input_shape) if axis not in squeezed_axes)


def _infer_sliced_dim(dim: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if is_static(dim) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        axis_slice = create_slice(dim, start, end, step)
        return create_symbolic_dim(dim) if axis_slice is None else len(range(dim)[axis_slice])
    reaches_end = end == dim or (isinstance(end, int) and end >= END_OF_AXIS)
    return dim if start == 0 and step == 1 and reaches_end else create_symbolic_dim(dim)


def _infer_slice(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    starts = analysis.get_argument(node, "starts", 1)
    ends = analysis.get_argument(node, "ends", 2)
    axes = analysis.get_argument(node, "axes", 3, default=None if starts is None else range(len(starts)))
    steps = analysis.get_argument(node, "steps", 4, default=[1] * len(axes))
    dims = list(input_shape)
    for index, axis in enumerate(axes):
        start, end, step = (values[index] if values else None for values in (starts, ends, steps))
        dims[axis] = _infer_sliced_dim(input_shape[axis], start, end, step)
    return tuple(dims)


def _infer_concat(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape:
    """The dims of an empty input need not match the other inputs, so only a non-empty input determines them alone."""
    shapes = [analysis.get_shape(value) for value in get_inputs(node)]
    known_shapes = [shape for shape in shapes if shape is not None]
    are_all_known = len(known_shapes) == len(shapes)
    dims_by_axis = list(zip(*known_shapes, strict=True))
    if nonempty_shapes := [shape for shape in known_shapes if is_static(*shape) and 0 not in shape]:
        output_dims = list(nonempty_shapes[0])
    else:
        output_dims = [
            dims[0] if are_all_known and len(set(dims)) == 1 else create_symbolic_dim(dims[0]) for dims in dims_by_axis
        ]
    concat_axis = get_attribute(node, "axis")
    output_dims[concat_axis] = sum(dims_by_axis[concat_axis]) if are_all_known else create_symbolic_dim()
    return tuple(output_dims)


def _infer_pad(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    rank = len(input_shape)
    pads = read_pads(analysis, node, rank)
    return tuple(
        create_symbolic_dim(dim) if pad_begin is None or pad_end is None else dim + pad_begin + pad_end
        for dim, pad_begin, pad_end in zip(input_shape, pads[:rank], pads[rank:], strict=True)
    )


def _scale_dim(dim: Dim, scale: Expression) -> Dim:
    if scale in range(1, _MAX_INTEGER_SCALE + 1):
        return dim * int(scale)
    if not isinstance(scale, float):
        return create_symbolic_dim(dim)
    # The kernel multiplies in float32 and ONNX in float64, so the dim is known only if both give the same result.
    if is_static(dim) and int(dim * scale) == int(np.float32(dim) * np.float32(scale)):
        return int(dim * scale)
    return create_symbolic_dim(dim * scale)


def _infer_resize(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape | None:
    if get_attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    sizes = analysis.get_argument(node, "sizes", 3)
    if not sizes or keeps_aspect_ratio(node):
        return tuple(map(_scale_dim, input_shape, get_resize_scales(analysis, node, input_shape)))
    dims = list(input_shape)
    for axis, size in zip(get_resize_axes(node, len(input_shape)), sizes, strict=True):
        dims[axis] = create_symbolic_dim(input_shape[axis]) if size is None else size
    return tuple(dims)


def _infer_pooled_dim(dim: Dim, pad_begin: int, pad_end: int, window_extent: int, stride: int, ceil_mode: bool) -> Dim:
    """`window_extent` is the number of input elements that the dilated kernel spans."""
    pad_sum = pad_begin + pad_end
    excess = dim + pad_sum - window_extent
    effective_padding = pad_sum + stride - 1 if ceil_mode else pad_sum
    output_dim = compute_output_size(dim, window_extent, stride, 1, effective_padding, False)
    if is_static(dim):
        # Versions of ONNX Runtime differ on a last window that would start in the padding.
        last_window_starts_in_input = (output_dim - 1) * stride < dim + pad_begin
        return output_dim if excess >= 0 and last_window_starts_in_input else create_symbolic_dim(output_dim)
    if ceil_mode:
        return create_symbolic_dim(output_dim)
    # Unlike a Conv, a pool accepts an input that is smaller than its window, for which `excess` is negative.
    may_be_undersized = window_extent - pad_sum > 1
    return truncate_divide(excess, stride) + 1 if may_be_undersized else output_dim


def _infer_window_op(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape | None) -> Shape:
    """Infer a Conv, a ConvTranspose or a pool."""
    weight_shape = get_input_shape(analysis, node, 1)
    window = read_window(node, get_attribute(node, "kernel_shape") or (weight_shape or ())[2:])
    spatial_rank = len(window.kernel_shape)
    is_pool = "Pool" in get_op_type(node)
    ceil_mode = bool(get_attribute(node, "ceil_mode"))
    input_shape = input_shape or tuple(create_symbolic_dim() for _ in range(2 + spatial_rank))
    if is_pool:
        output_channels = input_shape[1]
    elif window.is_transposed:
        output_channels = weight_shape[1] * get_attribute(node, "group", 1)
    else:
        output_channels = weight_shape[0]

    begin_pads = window.explicit_pads[:spatial_rank]
    end_pads = window.explicit_pads[spatial_rank:]
    spatial_shape = []
    is_dilated = False
    for dim, kernel_size, stride, dilation, pad_begin, pad_end in zip(
        input_shape[2:], window.kernel_shape, window.strides, window.dilations, begin_pads, end_pads, strict=True
    ):
        is_dilated |= kernel_size > 1 and dilation > 1
        if is_pool and not window.is_same_padded:
            window_extent = (kernel_size - 1) * dilation + 1
            output_dim = _infer_pooled_dim(dim, pad_begin, pad_end, window_extent, stride, ceil_mode)
        else:
            if window.is_same_padded and not window.is_transposed:
                kernel_size = 1  # SAME padding gives the output size of an unpadded kernel of size 1.
            output_dim = compute_output_size(
                dim, kernel_size, stride, dilation, pad_begin + pad_end, window.is_transposed
            )
        spatial_shape.append(output_dim)

    is_ambiguous = (
        (window.is_same_padded and (window.is_transposed or is_dilated))
        or "output_shape" in node.attributes
        or (ceil_mode and window.auto_pad != "NOTSET")
    )
    if is_ambiguous:
        spatial_shape = [create_symbolic_dim(dim) for dim in spatial_shape]
    return input_shape[0], output_channels, *spatial_shape


def _infer_stft(analysis: GraphAnalysis, node: ir.Node, input_shape: Shape) -> Shape:
    """This rule exists because ONNX's inference rejects the rank-2 signal that exporters produce."""
    signal_length = input_shape[1]
    frame_step = analysis.get_scalar(get_input(node, 1))
    frame_count_hint = signal_length // frame_step if is_static(frame_step) and frame_step > 0 else signal_length
    bin_count = get_frame_length(analysis, node)
    if bin_count and get_attribute(node, "onesided", 1):
        bin_count = bin_count // 2 + 1
    return input_shape[0], create_symbolic_dim(frame_count_hint), bin_count or create_symbolic_dim(), 2


SHAPE_RULES: dict[str, Callable[[GraphAnalysis, ir.Node, Any], Shape | None]] = {
    **dict.fromkeys(get_op_types(Trait.UNARY), _infer_same_shape),
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization", "Softmax"], _infer_same_shape),
    **dict.fromkeys([*get_op_types(Trait.BINARY | Trait.COMPARISON), "Where"], _infer_broadcast),
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"], _infer_window_op),
    **dict.fromkeys(["Resize", "Upsample"], _infer_resize),
    "Concat": _infer_concat,
    "ConstantOfShape": _infer_constant_of_shape,
    "Einsum": _infer_einsum,
    "Expand": _infer_expand,
    "Flatten": _infer_flatten,
    "MatMul": _infer_matmul,
    "Pad": _infer_pad,
    "Reshape": _infer_reshape,
    "Slice": _infer_slice,
    "Squeeze": _infer_squeeze,
    "STFT": _infer_stft,
    "Tile": _infer_tile,
    "Transpose": _infer_transpose,
}
"""Maps an op type to a function of (analysis, node, shape of input 0 or None) that returns the shape of output 0."""


def _infer_dtype(analysis: GraphAnalysis, node: ir.Node) -> ir.DataType | None:
    """Return the dtype of output 0 of `node`, whose op must be in SHAPE_RULES."""
    op_type = get_op_type(node)
    if has_trait(node, Trait.COMPARISON):
        return ir.DataType.BOOL
    if op_type == "ConvInteger":
        return ir.DataType.INT32
    if op_type == "ConstantOfShape":
        return get_attribute(node, "value").dtype if "value" in node.attributes else ir.DataType.FLOAT
    if op_type == "Concat" or (has_trait(node, Trait.WEIGHTED | Trait.BINARY) and op_type != "Pow"):
        # All inputs have the same dtype, so the first known one is used.
        return next(filter(None, (analysis[value].dtype for value in get_inputs(node))), None)
    return analysis[get_input(node, 1 if op_type == "Where" else 0)].dtype


def _infer_with_rule(analysis: GraphAnalysis, node: ir.Node) -> list[InferredType] | None:
    """Apply the rule of a custom op, or an entry of SHAPE_RULES. Return None if no rule gives a shape."""
    if op := analysis.get_custom_op(node):
        dtype = analysis[get_input(node, 0)].dtype
        return [InferredType(dtype, shape) for shape in analysis.get_op_info(op).infer_output_shapes()]
    rule = SHAPE_RULES.get(get_op_type(node))
    if rule is None:
        return None
    shape = rule(analysis, node, get_input_shape(analysis, node, 0))
    if shape is None or not all(isinstance(dim, int | Polynomial) for dim in shape):
        return None
    indices_type = InferredType(ir.DataType.INT64, shape)  # Only a MaxPool has a second output, its indices.
    return [InferredType(_infer_dtype(analysis, node), shape)] + [indices_type] * (len(node.outputs) - 1)


def _infer_standard_op_with_onnx(analysis: GraphAnalysis, node: ir.Node) -> list[InferredType]:
    """Return the result of ONNX's inference, without the parts that are not trusted."""
    op_type = get_op_type(node)
    output_types = infer_with_onnx(analysis, node)
    if op_type == "Range":
        dtype, shape = output_types[0]
        if shape and not is_static(*shape):
            return [InferredType(dtype, (_infer_range_length(analysis, node),))]
    if op_type not in SHAPE_RULES:
        return output_types
    # The op's rule gave no shape, so at most the rank from ONNX is trusted.
    is_rank_trusted = op_type != "Squeeze"
    return [
        InferredType(dtype, tuple(map(create_symbolic_dim, shape)) if is_rank_trusted and shape else None)
        for dtype, shape in output_types
    ]


def infer_output_types(analysis: GraphAnalysis, node: ir.Node) -> list[InferredType]:
    with suppress(ArithmeticError, TypeError, ValueError, IndexError):
        if (output_types := _infer_with_rule(analysis, node)) is not None:
            return output_types
    # ONNX Runtime enforces the dtypes that a model declares, but not the shapes.
    declared_types = [InferredType(analysis.get_declared_info(value).dtype, None) for value in node.outputs]
    if is_custom_op(node) or any(iter_subgraphs(node)):
        return declared_types
    if not (get_op_type(node) and onnx.defs.has(node.op_type, analysis.opset)):
        return infer_with_runtime(analysis, node) or declared_types
    with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return _infer_standard_op_with_onnx(analysis, node)
    return declared_types
