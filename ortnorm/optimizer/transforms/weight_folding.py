"""Folds a chain of constant scales and shifts into the weights of its producer.

    (W·x + b) * scale + offset = (W * scale)·x + (b * scale + offset)

The new weights are computed in float64 and get new names. The original weights stay for their other consumers.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Dim, estimate_element_count, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    get_sole_consumer,
    is_used,
    uses_batch_statistics,
)
from ortnorm.optimizer.analysis.permutations import PermutedValue, identity_permutation, invert_permutation
from ortnorm.optimizer.matchers.scale_shift import ScaleShift
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.report import MatchFailure

type _FoldFunction = Callable[[ReplacementSubgraph, ir.Node, ScaleShift], ir.Value]

_MEGABYTE = 2**20
_MAX_WEIGHT_BYTES = 128 * _MEGABYTE
_MAX_COPIED_BYTES = 16 * _MEGABYTE
"""The limit on the total size of the copies of a weight that has more than two consumers."""
_MIN_SAFE_SCALE = 1e-20
_MAX_SAFE_SCALE = 1e20


class FoldResult(NamedTuple):
    op_type: str
    """The op type of the producer that the chain was folded into."""
    output: ir.Value
    """The result of the chain, in the axis order of the chain's input."""


def _count_consumers(analysis: GraphAnalysis, weight: ir.Value) -> int:
    """Return how many nodes consume `weight`, or any other view or cast of the constant that it derives from."""
    root = weight
    while (producer := root.producer()) and get_inputs(producer):
        root = max(get_inputs(producer), key=lambda value: estimate_element_count(analysis.get_shape(value) or ()))
    consumer_count = 0
    pending = [root]
    visited = set[ir.Node]()
    while pending:
        for node in set(pending.pop().consumers()) - visited:
            visited.add(node)
            if analysis[node.outputs[0]].is_constant:
                pending.extend(node.outputs)
            else:
                consumer_count += 1
    return consumer_count


def _round_to_dtype(exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `exact` as `dtype`. Raise MatchFailure if a finite element overflows."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
        if np.isinf(rounded).sum() > np.isinf(exact).sum():
            raise MatchFailure(f"the folded values would overflow {rounded.dtype}")
    return rounded


def _validate_scaled_range(tensor: ir.TensorProtocol, scale: np.ndarray, dtype: np.dtype) -> None:
    """Raise MatchFailure if `tensor * scale` overflows `dtype`, or a whole channel loses precision to underflow."""
    # Only float16 or an extreme scale can leave the range of `dtype`, so the weight need not be read otherwise.
    magnitudes = np.abs(scale)
    min_nonzero_magnitude = magnitudes[scale != 0].min(initial=1)
    if dtype != np.float16 and _MIN_SAFE_SCALE < min_nonzero_magnitude <= magnitudes.max() < _MAX_SAFE_SCALE:
        return
    exact = read_weight(tensor) * scale
    broadcast_axes = tuple(axis for axis in range(-exact.ndim, 0) if -axis > scale.ndim or scale.shape[axis] == 1)
    max_error = np.abs(_round_to_dtype(exact, dtype) - exact).max(broadcast_axes)
    max_magnitude = np.abs(exact).max(broadcast_axes)
    if (max_error > np.finfo(dtype).eps * max_magnitude).any():
        raise MatchFailure(f"the folded values would be too small for {dtype}")


def _scale_weight(replacement: ReplacementSubgraph, weight: ir.Value, scale: np.ndarray) -> ir.Value:
    """Return `weight * scale`. For an external or lazy `weight`, the product is computed only when it is read."""
    if (scale == 1).all():
        return weight
    analysis = replacement.analysis
    weight_info = analysis[weight]
    if not weight_info.is_constant:
        is_quantized = get_op_type(weight.producer()) == "DequantizeLinear"
        raise MatchFailure("the weight is quantized, and stays so" if is_quantized else "the weight is not a constant")
    assert weight_info.dtype is not None
    dtype = weight_info.dtype.numpy()
    consumer_count = _count_consumers(analysis, weight)
    if consumer_count > 2:
        copied_bytes = (consumer_count - 1) * estimate_element_count(analysis.get_shape(weight)) * dtype.itemsize
        if copied_bytes > _MAX_COPIED_BYTES:
            raise MatchFailure(f"{consumer_count} nodes share the weight, and each would need a copy")
    tensor = weight_info.tensor
    if tensor is None:  # ONNX Runtime constant-folds this Mul when it loads the model, so the file does not grow.
        return replacement.add_op("Mul", weight, _round_to_dtype(scale, dtype))
    if tensor.nbytes > _MAX_WEIGHT_BYTES:
        raise MatchFailure(f"the weight is larger than {_MAX_WEIGHT_BYTES // _MEGABYTE} MB")
    _validate_scaled_range(tensor, scale, dtype)

    def compute_product() -> ir.Tensor:
        original = read_weight(tensor)
        product = np.multiply(original, scale, out=np.empty_like(original), dtype=np.float64, casting="same_kind")
        return ir.Tensor(product)

    if isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
        lazy_product = ir.LazyTensor(compute_product, weight_info.dtype, tensor.shape, cache=False)
        return replacement.add_constant(lazy_product, "weight")
    return replacement.add_constant(compute_product().numpy(), "weight")


def _fold_bias(
    analysis: GraphAnalysis, bias: ir.Value | None, chain: ScaleShift, channel_count: Dim, bias_scale: float = 1.0
) -> np.ndarray:
    """Return `chain` applied to `bias * bias_scale`, for each channel. An absent `bias` counts as 0."""
    old_bias = np.zeros(1) if bias is None else analysis.get_array(bias)
    if old_bias is None or not is_static(channel_count):
        raise MatchFailure("the bias is not a constant")
    exact = (old_bias.astype(np.float64) * bias_scale - chain.center) * chain.scale + chain.shift
    dtype = analysis[bias or chain.x].dtype
    assert dtype is not None
    return _round_to_dtype(exact + np.zeros(channel_count), dtype.numpy())


def _fold_into_conv(replacement: ReplacementSubgraph, node: ir.Node, chain: ScaleShift) -> ir.Value:
    analysis = replacement.analysis
    x, weight, bias = (get_input(node, index) for index in range(3))
    weight_shape = analysis.get_shape(weight)
    channel_count = analysis.get_shape(node.outputs[0])[1]
    new_bias = _fold_bias(analysis, bias, chain, channel_count)
    scale = np.broadcast_to(chain.scale, channel_count)[:, None]
    if get_op_type(node) == "ConvTranspose":  # Its weight is [input channels, output channels per group, ...].
        group_count = get_attribute(node, "group", 1)
        scale = scale.reshape(group_count, -1).repeat(weight_shape[0] // group_count, axis=0)
    scale = np.expand_dims(scale, tuple(range(2, len(weight_shape))))
    return replacement.clone_node(node, [x, _scale_weight(replacement, weight, scale), new_bias])


def _fold_into_gemm(replacement: ReplacementSubgraph, node: ir.Node, chain: ScaleShift) -> ir.Value:
    analysis = replacement.analysis
    x, weight, bias = (get_input(node, index) for index in range(3))
    scale = chain.scale[:, None] if get_attribute(node, "transB") else chain.scale
    new_weight = _scale_weight(replacement, weight, scale)
    column_count = analysis.get_shape(node.outputs[0])[1]
    new_bias = _fold_bias(analysis, bias, chain, column_count, bias_scale=get_attribute(node, "beta", 1.0))
    return replacement.clone_node(node, [x, new_weight, new_bias], beta=1.0)


def _fold_into_matmul(replacement: ReplacementSubgraph, node: ir.Node, chain: ScaleShift) -> ir.Value:
    analysis = replacement.analysis
    x = get_input(node, 0)
    weight = _scale_weight(replacement, get_input(node, 1), chain.scale)
    if not chain.offset.any():
        return replacement.clone_node(node, [x, weight])
    bias = _fold_bias(analysis, None, chain, analysis.get_shape(weight)[-1])
    if len(analysis.get_shape(x)) == 2:
        return replacement.add_op("Gemm", x, weight, bias)
    return replacement.add_op("Add", replacement.clone_node(node, [x, weight]), bias)


def _fold_into_norm(replacement: ReplacementSubgraph, node: ir.Node, chain: ScaleShift) -> ir.Value:
    analysis = replacement.analysis
    x, gamma, beta = (get_input(node, index) for index in range(3))
    [channel_count] = analysis.get_shape(gamma)
    if get_op_type(node) == "RMSNormalization":  # It has no bias input.
        return replacement.clone_node(node, [x, _scale_weight(replacement, gamma, chain.scale)])
    new_beta = _fold_bias(analysis, beta, chain, channel_count)
    return replacement.clone_node(node, [x, _scale_weight(replacement, gamma, chain.scale), new_beta, *node.inputs[3:]])


def _select_fold_function(
    analysis: GraphAnalysis, node: ir.Node, chain: ScaleShift, axis: int | None
) -> _FoldFunction | None:
    """Return the function that folds `chain` into `node`, or None. `chain` varies along `axis` of the node's output."""
    x = get_input(node, 0)
    weight = get_input(node, 1)
    if x is None or weight is None or analysis.get_shape(x) is None:
        return None
    output_shape = analysis.get_shape(node.outputs[0])
    weight_shape = analysis.get_shape(weight)
    if output_shape is None or weight_shape is None or not is_static(*weight_shape) or math.prod(weight_shape) == 0:
        return None

    op_type = get_op_type(node)
    fits_channel_axis = axis in (None, 1)
    fits_last_axis = axis in (None, len(output_shape) - 1)
    if op_type in ("Conv", "ConvTranspose"):
        return _fold_into_conv if fits_channel_axis else None
    if op_type == "Gemm":
        return _fold_into_gemm if fits_last_axis else None
    if op_type == "MatMul" and len(weight_shape) == 2 and fits_last_axis:
        has_scale = (chain.scale != 1).any()
        # A product of two activations, as in attention, has no weight to scale.
        if has_scale and not analysis[weight].is_constant:
            return None
        is_profitable = has_scale or len(chain.nodes) > 1 or len(output_shape) == 2
        return _fold_into_matmul if is_profitable else None
    if op_type == "LayerNormalization" or (op_type == "RMSNormalization" and not chain.offset.any()):
        return _fold_into_norm if fits_last_axis and weight_shape == output_shape[-1:] else None
    is_training_batch_norm = op_type == "BatchNormalization" and uses_batch_statistics(node)
    if op_type in ("InstanceNormalization", "GroupNormalization") or is_training_batch_norm:
        return _fold_into_norm if fits_channel_axis and weight_shape == output_shape[1:2] else None
    return None


def fold_into_producer(replacement: ReplacementSubgraph, chain: ScaleShift) -> FoldResult | None:
    """Fold `chain` into the node that produces its input, possibly through Transposes. Return None if none applies."""
    source = PermutedValue(chain.x, identity_permutation(len(chain.permutation))).skip_producer_transposes()
    node = source.value.producer()
    if not node or not get_sole_consumer(source.value):
        return None
    if source.value is not node.outputs[0] or any(map(is_used, node.outputs[1:])):
        return None
    axis = None if chain.axis is None else source.permutation.index(chain.axis)
    fold_function = _select_fold_function(replacement.analysis, node, chain, axis)
    if fold_function is None:
        return None
    output = fold_function(replacement, node, chain)
    return FoldResult(node.op_type, replacement.add_transpose(output, invert_permutation(source.permutation)))
