"""Distinguishes learned weights from designed ones, such as masks and counters, which must give exact results."""

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import estimate_element_count
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis, read_weight
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_op_type, has_trait
from ortnorm.optimizer.op_traits import Trait

_MIN_LEARNED_ELEMENT_COUNT = 64
_DEAD_FILTER_RATIO = 2.0**-10
"""A filter whose peak magnitude is at most this fraction of the median peak is dead, and its values are ignored."""
_MASKED_CHANNEL_DENSITY = 0.75
"""A filter is masked if it has nonzero weights in at most this fraction of the channels that any filter uses."""
_SMALL_INTEGER_BITS = 8
_MIN_WEIGHT_TO_SUM_RATIO = 2.0**-14
"""A fast algorithm's error can exceed a weight below this fraction of its filter's sum, and flip a result's sign."""


def _is_per_filter_scaling(analysis: GraphAnalysis, node: ir.Node, weight: ir.Value) -> bool:
    """Return whether `node`, which produces `weight`, multiplies or divides by a factor that varies only on axis 0."""
    factor_shape = analysis.get_shape(get_input(node, 1)) if get_op_type(node) in ("Mul", "Div") else None
    if factor_shape is None:
        return False
    has_filter_axis = len(factor_shape) == len(analysis.get_shape(weight))
    other_dims = factor_shape[1:] if has_filter_axis else factor_shape
    return all(dim == 1 for dim in other_dims)


def _read_unscaled_weight(analysis: GraphAnalysis, weight: ir.Value) -> np.ndarray | None:
    """Return the values of `weight` up to a scale factor for each filter, or None if they cannot be read."""
    while analysis[weight].tensor is None and analysis.get_array(weight) is None and (node := weight.producer()):
        if get_op_type(node) not in ("Cast", "Identity") and not _is_per_filter_scaling(analysis, node, weight):
            return None
        source = get_input(node, 0)
        if analysis.get_shape(source) != analysis.get_shape(weight):
            return None
        weight = source
    tensor = analysis[weight].tensor
    return analysis.get_array(weight) if tensor is None else read_weight(tensor)


def _is_masked(filters: np.ndarray) -> bool:
    """Return whether structured zeros hide part of a window from an output. Unstructured pruning does not count."""
    if filters.all():
        return False
    is_nonzero = filters != 0
    is_channel_used = is_nonzero.any(axis=(0, 2))
    is_nonzero = is_nonzero[:, is_channel_used]
    every_filter_uses_every_tap = is_nonzero.any(axis=1).all()
    every_channel_uses_every_tap = is_nonzero.any(axis=0).all()
    if not (every_filter_uses_every_tap and every_channel_uses_every_tap):
        return True
    channel_densities = is_nonzero.any(axis=2).mean(axis=1)
    return bool(channel_densities.min() <= _MASKED_CHANNEL_DENSITY)


def _has_small_integer_filter(filters: np.ndarray, peaks: np.ndarray, is_live: np.ndarray) -> bool:
    """Return whether a live filter consists of small integers times one power of two."""
    _, peak_exponents = np.frexp(peaks)
    units = 2.0 ** (peak_exponents - _SMALL_INTEGER_BITS)
    # Testing a few weights of each filter first rules out nearly all learned filters cheaply.
    is_candidate = is_live & (filters[:, :4, :4] % units[:, None, None] == 0).all(axis=(1, 2))
    return bool((filters[is_candidate] % units[is_candidate, None, None] == 0).all(axis=(1, 2)).any())


def classify_filters(filters: np.ndarray) -> str:
    """Implement `classify_weights` for an array whose axes are (filter, channel, tap)."""
    minima = filters.min(axis=(1, 2)).astype(np.float64)
    maxima = filters.max(axis=(1, 2)).astype(np.float64)
    peaks = np.maximum(-minima, maxima)
    if not np.isfinite(peaks).all():
        return "its weights are not all finite"
    is_live = peaks > _DEAD_FILTER_RATIO * np.median(peaks)
    if not is_live.any():
        return ""
    if _is_masked(filters if is_live.all() else filters[is_live]):
        return "its filters are masked"
    if _has_small_integer_filter(filters, peaks, is_live):
        return "its weights are small integers, or fractions like them"
    has_one_sign = (minima >= 0) | (maxima <= 0)
    magnitudes = np.abs(filters[is_live & has_one_sign], dtype=np.float64)
    if (magnitudes.min(axis=(1, 2)) < _MIN_WEIGHT_TO_SUM_RATIO * magnitudes.sum(axis=(1, 2))).any():
        return "a filter has weights of one sign"
    return ""


def _classify_weight_value(analysis: GraphAnalysis, weight: ir.Value, is_transposed: bool) -> str:
    """`is_transposed` means that axis 1 of `weight` indexes the filters, instead of axis 0."""
    info = analysis[weight]
    array = _read_unscaled_weight(analysis, weight) if info.is_constant and info.shape is not None else None
    if array is None or array.ndim < 2 or not array.size:
        return "its weights cannot be read"
    filters = array.reshape(*array.shape[:2], -1)
    return classify_filters(filters.swapaxes(0, 1) if is_transposed else filters)


def classify_weights(analysis: GraphAnalysis, node: ir.Node) -> str:
    """Return the reason to treat the weights of a convolution or a matrix product as designed, or "" if none."""
    weight = get_input(node, 1)
    is_transposed = get_op_type(node) != "Conv" and not get_attribute(node, "transB")
    cache_key = weight, is_transposed
    if cache_key not in analysis.weight_class_cache:
        analysis.weight_class_cache[cache_key] = _classify_weight_value(analysis, weight, is_transposed)
    return analysis.weight_class_cache[cache_key]


def is_learned(analysis: GraphAnalysis, node: ir.Node) -> bool:
    """Return whether `node` sums many products with learned weights, so that its results depend on summation order."""
    if not has_trait(node, Trait.WEIGHTED):
        return False
    weight_info = analysis[get_input(node, 1)]
    if not weight_info.is_constant or weight_info.shape is None:
        return False
    is_large = estimate_element_count(weight_info.shape) >= _MIN_LEARNED_ELEMENT_COUNT
    return is_large and not classify_weights(analysis, node)
