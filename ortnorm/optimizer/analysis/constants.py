"""Constant propagation: evaluates the values that depend only on constants and shapes. The graph is not modified."""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import as_factor, has_only_positive_coefficients, is_static, truncate_divide
from ortnorm.optimizer.analysis.graph_analysis import MAX_CONSTANT_ELEMENT_COUNT, GraphAnalysis, ValueInfo
from ortnorm.optimizer.analysis.nodes import get_attribute, get_inputs, get_op_type, get_permutation, has_trait
from ortnorm.optimizer.analysis.op_arguments import create_slice
from ortnorm.optimizer.analysis.polynomial import Expression, Polynomial, divide_exactly, is_integral
from ortnorm.optimizer.op_traits import Trait

_MAX_SYMBOLIC_ELEMENT_COUNT = 64
"""The size limit for an output that is computed from expressions."""
_WEIGHT_ELEMENT_THRESHOLD = 4096
"""A larger tensor is assumed to be a weight, unless it is a vector."""

_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Pow": np.power,
    "Not": np.logical_not,
    "Greater": np.greater,
    "Less": np.less,
    "Where": np.where,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
}


def _divide_elements(dividend: Expression, divisor: Expression, is_integer_division: bool) -> Expression:
    if not is_integer_division:
        return dividend * as_factor(divisor) ** -1
    return truncate_divide(dividend, divisor) if divisor > 0 else -truncate_divide(dividend, -divisor)


def _are_elements_equal(left: Expression, right: Expression) -> bool:
    """Raises ValueError if the result is unknown until run time."""
    if (left == right and left is not None) or is_static(left, right):
        return bool(left == right)
    if is_static(right) and right < 0 and has_only_positive_coefficients(left):  # Exporters compare dims with -1.
        return False
    raise ValueError("the equality of left and right is unknown until run time")


def _is_exact_integer_expression(data: np.ndarray, output_info: ValueInfo) -> bool:
    """Return whether `data` is symbolic, and rounding it to integers would not change it."""
    return not output_info.is_rounded and data.dtype == object and all(map(is_integral, data.flat))


def _evaluate_cast(
    analysis: GraphAnalysis, node: ir.Node, output_info: ValueInfo, data: np.ndarray
) -> np.ndarray | None:
    """Return `data`, which the caller converts, or None if it is symbolic and the cast could change its values."""
    dtype = output_info.dtype
    assert dtype is not None
    if dtype == analysis[get_inputs(node)[0]].dtype or data.dtype != object:
        return data
    is_integer = _is_exact_integer_expression(data, output_info)
    preserves_values = dtype.is_floating_point() or (dtype in (ir.DataType.INT32, ir.DataType.INT64) and is_integer)
    return data if preserves_values else None


def _evaluate_slice(analysis: GraphAnalysis, node: ir.Node, data: np.ndarray) -> np.ndarray:
    starts = analysis.get_argument(node, "starts", 1)
    ends = analysis.get_argument(node, "ends", 2)
    axes = analysis.get_argument(node, "axes", 3, default=range(len(starts)))
    steps = analysis.get_argument(node, "steps", 4, default=[1] * len(starts))
    slices: list[Any] = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = create_slice(data.shape[axis], start, end, step)
    return data[tuple(slices)]


def _evaluate_reduction(analysis: GraphAnalysis, node: ir.Node, output_info: ValueInfo, data: np.ndarray) -> Any:
    axes = analysis.get_argument(node, "axes", 1, default=[])
    if axes is None:
        return None
    if data.shape == output_info.shape:
        return data
    reduce = np.prod if get_op_type(node) == "ReduceProd" else np.sum
    return np.reshape(reduce(data, tuple(axes) or None), output_info.shape)


def _evaluate_op(analysis: GraphAnalysis, node: ir.Node, output_info: ValueInfo, arrays: list[Any]) -> Any:
    """Return the output of `node` for the inputs `arrays`, or None if it cannot be computed."""
    assert output_info.dtype is not None
    op_type = get_op_type(node)
    data = arrays[0]
    is_symbolic = any(array.dtype == object for array in arrays)
    if has_trait(node, Trait.VIEW):
        return data.reshape(output_info.shape)
    if op_type in _ELEMENTWISE_FUNCTIONS:
        return _ELEMENTWISE_FUNCTIONS[op_type](*arrays)
    match op_type:
        case "Cast" | "CastLike":
            return _evaluate_cast(analysis, node, output_info, data)
        case "Div" | "Reciprocal":
            dividend, divisor = arrays if op_type == "Div" else (1, data)
            if is_symbolic or output_info.dtype.is_integer():
                return np.frompyfunc(_divide_elements, 3, 1)(dividend, divisor, output_info.dtype.is_integer())
            return dividend / divisor
        case "Ceil" | "Floor":
            if is_symbolic:
                return data if _is_exact_integer_expression(data, output_info) else None
            return np.ceil(data) if op_type == "Ceil" else np.floor(data)
        case "Mod" if not is_symbolic and not get_attribute(node, "fmod") and arrays[1].all():
            return np.mod(*arrays)
        case "Equal":
            return np.frompyfunc(_are_elements_equal, 2, 1)(*arrays) if is_symbolic else np.equal(*arrays)
        case "ReduceProd" | "ReduceSum":
            return _evaluate_reduction(analysis, node, output_info, data)
        case "Concat":
            return np.concatenate(arrays, get_attribute(node, "axis"))
        case "Gather":
            return np.take(data, arrays[1], get_attribute(node, "axis", 0))
        case "Slice":
            return _evaluate_slice(analysis, node, data)
        case "Transpose":
            return data.transpose(get_permutation(node, data.ndim))
        case "Expand":
            return np.broadcast_to(data, output_info.shape or ())
        case "Range" if data.dtype.kind == "i":
            return np.arange(*arrays)
        case "Tile":
            return np.tile(*arrays)
    return None


def _compute_fill_value(analysis: GraphAnalysis, node: ir.Node) -> Expression:
    """Return the value that every element of the output of `node` has, or None if none is known."""
    op_type = get_op_type(node)
    if op_type == "ConstantOfShape":
        return get_attribute(node, "value").numpy().item() if "value" in node.attributes else 0.0
    inputs = get_inputs(node)
    is_arithmetic = op_type in ("Add", "Sub", "Mul")
    operand_count = 2 if is_arithmetic else 1
    scalars = [analysis.get_scalar(value) for value in inputs[:operand_count]]
    if None in scalars:
        return None
    if is_arithmetic:
        return _ELEMENTWISE_FUNCTIONS[op_type](*scalars)
    if op_type == "ReduceSum":
        input_element_count = math.prod(analysis.get_shape(inputs[0]))
        output_element_count = math.prod(analysis.get_shape(node.outputs[0]))
        return scalars[0] * divide_exactly(input_element_count, output_element_count)
    is_exact_cast = op_type == "Cast" and scalars[0] in (0, 1)
    preserves_values = has_trait(node, Trait.VIEW) or op_type in ("Transpose", "Expand") or is_exact_cast
    return scalars[0] if preserves_values else None


def _get_cached_contents(analysis: GraphAnalysis, value: ir.Value) -> np.ndarray | None:
    """Return the contents of `value`. They are cached if it has several uses, so that views of them share memory."""
    info = analysis[value]
    if info.computed_contents is not None:
        return info.computed_contents
    contents = analysis.get_contents(value)
    if len(value.uses()) > 1:
        info.computed_contents = contents
    return contents


def _compute_contents(analysis: GraphAnalysis, node: ir.Node, output_info: ValueInfo) -> Any:
    """Return the contents of the output of `node`, whose shape must be static, or None if they are unknown."""
    op_type = get_op_type(node)
    inputs = get_inputs(node)
    if op_type in ("Shape", "Size"):
        dims = analysis.get_shape(inputs[0])[get_attribute(node, "start", 0) : get_attribute(node, "end")]
        return np.array(dims if op_type == "Shape" else math.prod(dims), object)
    assert output_info.shape is not None and output_info.dtype is not None
    if op_type == "ConstantOfShape":
        fill_value = np.array(_compute_fill_value(analysis, node), output_info.dtype.numpy())
        return np.broadcast_to(fill_value, output_info.shape)
    element_count = math.prod(output_info.shape)
    if op_type == "Cast" and element_count > max((_WEIGHT_ELEMENT_THRESHOLD, *output_info.shape)):
        return None  # The input is a float16 weight. Casting all those of a model would exhaust `constant_budget`.
    arrays = [_get_cached_contents(analysis, value) for value in inputs]
    may_be_symbolic = element_count <= _MAX_SYMBOLIC_ELEMENT_COUNT
    if op_type == "Concat" and may_be_symbolic and output_info.dtype == ir.DataType.INT64:
        # The output is probably a shape, which is useful even if some of its elements are unknown.
        arrays = [
            np.full(analysis.get_shape(value), None) if array is None else array
            for value, array in zip(inputs, arrays, strict=True)
        ]
    if any(array is None or (array.dtype == object and not may_be_symbolic) for array in arrays):
        return None
    analysis.constant_budget -= element_count
    return _evaluate_op(analysis, node, output_info, arrays)


def _store_contents(info: ValueInfo, contents: np.ndarray) -> None:
    """Store `contents` in `info`, converted to its dtype unless an element is symbolic or unknown."""
    assert info.dtype is not None
    if contents.dtype == object and any(item is None or isinstance(item, Polynomial) for item in contents.flat):
        info.computed_contents = contents
        known_items = (item for item in contents.flat if item is not None)
        # In floating point, `n / 41 * 41` may be less than `n`.
        info.is_rounded |= info.dtype.bitwidth < 32 or not all(map(is_integral, known_items))
    else:
        info.computed_contents = contents.astype(info.dtype.numpy(), copy=False)


def propagate_constants(analysis: GraphAnalysis, node: ir.Node, output_info: ValueInfo) -> None:
    """Set the contents or the fill value in `output_info`, which describes the only output of `node`, if known."""
    shape = output_info.shape
    if shape is None or output_info.dtype is None or output_info.dtype == ir.DataType.STRING:
        return
    # Symbolic dims have no ordering, and the model may be invalid. If evaluation raises, the contents stay unknown.
    with suppress(ArithmeticError, TypeError, ValueError, IndexError, AttributeError), np.errstate(all="ignore"):
        if is_static(*shape) and math.prod(shape) <= min(MAX_CONSTANT_ELEMENT_COUNT, analysis.constant_budget):
            output_info.is_rounded = any(analysis[value].is_rounded for value in get_inputs(node))
            contents = _compute_contents(analysis, node, output_info)
            if contents is not None:
                _store_contents(output_info, np.asarray(contents))
                return
        analysis[node.outputs[0]] = output_info  # The fill value of a ReduceSum depends on its output shape.
        output_info.fill_value = _compute_fill_value(analysis, node) if output_info.is_shape_derived else None
