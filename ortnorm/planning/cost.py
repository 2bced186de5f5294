"""The cost model: the time of a convolution as a built-in op and as a custom op, and the time of a copy.

A time is a weighted sum of *terms*, each of which counts one kind of work. The unit is one multiply-add at the
processor's peak. `benchmarks/convs.py` fits the weights to measurements and reports their error. They are those of AVX2
on every machine, so that a model always gives the same file.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from ortnorm.planning.arithmetic import LANES, ceil_div, count_elements, replace_axis, round_up
from ortnorm.planning.conv_plan import has_transform, select_dense_conv
from ortnorm.planning.geometry import ConvDescriptor, count_input_channels, count_output_channels
from ortnorm.planning.tuning import AVX2
from ortnorm.planning.unpacked_plan import (
    count_depthwise_phases,
    count_mean_taps,
    has_aliased_pixels,
    is_pointwise_faster,
    partition_pointwise,
)
from ortnorm.planning.windows import SlidingWindow, count_output_rows, create_pointwise_window

# For each element.
_CACHED_COPY_COST = 24
_UNCACHED_COPY_COST = 48
NODE_OVERHEAD = 200_000
"""The fixed cost of a node."""

MIN_SPEEDUP = 1.03
_MIN_UNCERTAIN_SPEEDUP = 1.15
_INT16_SPEEDUP = 1.5

_NCHWC_BLOCK_SIZE = 8
"""The channels in a block of ONNX Runtime's blocked layout."""
_NCHWC_BLOCKS_PER_PASS = 4
_MIN_DEPTHWISE_WIDTH = 7


class BuiltinTerms(NamedTuple):
    """ONNX Runtime convolves images in its blocked layout if it can, and all else as a GEMM for each group."""

    nodes: float = 0
    inputs: float = 0
    outputs: float = 0
    weights: float = 0
    uncached_values: float = 0
    blocked_products: float = 0
    blocked_broadcasts: float = 0
    """The input values that it loads. One load serves up to four blocks of output channels."""
    blocked_rows: float = 0
    depthwise_products: float = 0
    depthwise_rows: float = 0
    gemm_calls: float = 0
    gemm_products: float = 0
    gemm_packed_values: float = 0
    im2col_values: float = 0
    im2col_strided_values: float = 0
    im2col_rows: float = 0
    col2im_values: float = 0
    col2im_volume_values: float = 0


class CustomTerms(NamedTuple):
    """The terms that end in `_plan` are the planner's own estimates."""

    nodes: float = 0
    inputs: float = 0
    outputs: float = 0
    weights: float = 0
    uncached_values: float = 0
    rows: float = 0
    pointwise_plan: float = 0
    dense_nodes: float = 0
    dense_outputs: float = 0
    direct_plan: float = 0
    transformed_plan: float = 0
    indirect_plan: float = 0
    depthwise_products: float = 0
    depthwise_pixels: float = 0
    depthwise_aliased_inputs: float = 0
    depthwise_short_products: float = 0
    """Those in rows that are too short to fill the microkernel, or whose pixels share no inputs."""
    interleaved_outputs: float = 0
    """Those of a depthwise convolution that has a channel multiplier."""


BUILTIN_WEIGHTS = BuiltinTerms(
    nodes=919000.0,
    inputs=0.0,
    outputs=4.34,
    weights=4.21,
    uncached_values=3.48,
    blocked_products=0.678,
    blocked_broadcasts=12.6,
    blocked_rows=190.0,
    depthwise_products=1.89,
    depthwise_rows=206.0,
    gemm_calls=2880.0,
    gemm_products=1.18,
    gemm_packed_values=7.82,
    im2col_values=3.27,
    im2col_strided_values=18.6,
    im2col_rows=237.0,
    col2im_values=56.2,
    col2im_volume_values=1.2,
)
CUSTOM_WEIGHTS = CustomTerms(
    nodes=1120000.0,
    inputs=0.0,
    outputs=8.89,
    weights=0.0,
    uncached_values=3.6,
    rows=4020.0,
    pointwise_plan=0.829,
    dense_nodes=328000.0,
    dense_outputs=4.01,
    direct_plan=0.961,
    transformed_plan=1.24,
    indirect_plan=0.804,
    depthwise_products=1.77,
    depthwise_pixels=0.638,
    depthwise_aliased_inputs=15.1,
    depthwise_short_products=1.49,
    interleaved_outputs=30.8,
)


class ConvLayer(NamedTuple):
    descriptor: ConvDescriptor
    window: SlidingWindow
    spatial_rank: int
    batch_size: int
    saved_pass_count: int = 0
    """The passes over the input that fusing a norm, a Resize or a Pad saves."""
    has_separate_activation: bool = False
    """Whether an activation follows that ONNX Runtime runs as a separate node."""
    continues_block: bool = False
    """Whether it would join the node that computes its input, in an inverted residual block."""

    @property
    def pixel_count(self) -> int:
        return self.batch_size * count_elements(self.window.output_shape)

    @property
    def input_pixel_count(self) -> int:
        return self.batch_size * count_elements(self.window.input_shape)

    @property
    def input_count(self) -> int:
        return self.input_pixel_count * count_input_channels(self.descriptor)

    @property
    def output_count(self) -> int:
        return self.pixel_count * count_output_channels(self.descriptor)

    @property
    def weight_count(self) -> int:
        descriptor = self.descriptor
        return descriptor.input_channels * count_output_channels(descriptor) * count_elements(descriptor.kernel_shape)

    @property
    def uncached_count(self) -> int:
        return max(self.input_count + self.output_count + self.weight_count - AVX2.cache_elements, 0)

    @property
    def is_pointwise(self) -> bool:
        window = self.window
        return window.kernel_shape == window.strides == (1, 1, 1) and window.input_shape == window.output_shape


class _Groups(NamedTuple):
    """The groups as ONNX defines them, with the channels of each."""

    group_count: int
    input_channels: int
    output_channels: int


def estimate_copy_cost(element_count: float) -> float:
    return element_count * (_CACHED_COPY_COST if element_count <= AVX2.cache_elements else _UNCACHED_COPY_COST)


def _add_common_terms[Terms: (BuiltinTerms, CustomTerms)](terms: Terms, layer: ConvLayer) -> Terms:
    return terms._replace(
        nodes=1,
        inputs=layer.input_count,
        outputs=layer.output_count,
        weights=layer.weight_count,
        uncached_values=layer.uncached_count,
    )


def _get_groups(descriptor: ConvDescriptor) -> _Groups:
    if descriptor.is_depthwise:
        return _Groups(descriptor.output_channels, 1, descriptor.group_count)
    return _Groups(descriptor.group_count, descriptor.input_channels, descriptor.output_channels)


def _is_blocked(layer: ConvLayer, groups: _Groups) -> bool:
    group_count, input_channels, output_channels = groups
    if layer.spatial_rank != 2 or layer.descriptor.is_transposed:
        return False
    if group_count == 1:
        return input_channels < _NCHWC_BLOCK_SIZE or input_channels % 4 == 0
    if input_channels == output_channels == 1:
        return group_count % 4 == 0
    return input_channels % _NCHWC_BLOCK_SIZE == output_channels % _NCHWC_BLOCK_SIZE == 0


def _count_blocked_terms(layer: ConvLayer, groups: _Groups) -> BuiltinTerms:
    group_count, input_channels, output_channels = groups
    tap_count = layer.pixel_count * count_mean_taps(layer.window)
    row_count = count_output_rows(layer.window, layer.batch_size)
    if group_count > 1 and input_channels == 1:
        channels = round_up(group_count, _NCHWC_BLOCK_SIZE)
        return BuiltinTerms(depthwise_products=tap_count * channels, depthwise_rows=row_count * channels)
    block_count = ceil_div(output_channels, _NCHWC_BLOCK_SIZE)
    pass_count = group_count * ceil_div(block_count, _NCHWC_BLOCKS_PER_PASS)
    return BuiltinTerms(
        blocked_products=tap_count * input_channels * group_count * block_count * _NCHWC_BLOCK_SIZE,
        blocked_broadcasts=tap_count * input_channels * pass_count,
        blocked_rows=0 if layer.is_pointwise else row_count * pass_count * ceil_div(input_channels, _NCHWC_BLOCK_SIZE),
    )


def _count_gemm_terms(layer: ConvLayer, groups: _Groups) -> BuiltinTerms:
    """The pixels are the GEMM's columns. It runs after im2col, or before col2im if the convolution is transposed."""
    group_count, input_channels, output_channels = groups
    window = layer.window
    kernel_size = count_elements(window.kernel_shape)
    call_count = layer.batch_size * group_count
    is_transposed = layer.descriptor.is_transposed
    column_count = count_elements(window.input_shape if is_transposed else window.output_shape)
    products = call_count * round_up(column_count, LANES) * kernel_size * input_channels * output_channels
    terms = BuiltinTerms(gemm_calls=call_count, gemm_products=products)
    if is_transposed:
        values = call_count * column_count * kernel_size * output_channels
        terms = terms._replace(gemm_packed_values=layer.input_count, col2im_values=values)
        return terms._replace(col2im_volume_values=0 if layer.spatial_rank == 2 else values)
    values = call_count * column_count * kernel_size * input_channels
    if layer.is_pointwise:
        return terms._replace(gemm_packed_values=values)
    return terms._replace(
        gemm_packed_values=values,
        im2col_values=values,
        im2col_strided_values=values if window.strides[2] > 1 else 0,
        im2col_rows=values / window.output_shape[2],
    )


def count_builtin_terms(layer: ConvLayer) -> BuiltinTerms:
    groups = _get_groups(layer.descriptor)
    terms = _count_blocked_terms(layer, groups) if _is_blocked(layer, groups) else _count_gemm_terms(layer, groups)
    return _add_common_terms(terms, layer)


def _count_depthwise_terms(layer: ConvLayer) -> CustomTerms:
    descriptor = layer.descriptor
    window = layer.window
    shares_inputs = count_depthwise_phases(window) == window.dilations[2] and window.strides[2] == 1
    lane_count = descriptor.group_count * round_up(descriptor.output_channels, LANES // 2)
    products = layer.pixel_count * count_mean_taps(window) * lane_count
    return CustomTerms(
        rows=count_output_rows(window, layer.batch_size),
        depthwise_products=products,
        depthwise_pixels=layer.pixel_count * descriptor.group_count,
        depthwise_aliased_inputs=layer.input_count * has_aliased_pixels(window, descriptor.output_channels, AVX2),
        depthwise_short_products=0 if shares_inputs and window.output_shape[2] >= _MIN_DEPTHWISE_WIDTH else products,
        interleaved_outputs=layer.output_count if descriptor.group_count > 1 else 0,
    )


def _count_dense_terms(layer: ConvLayer) -> CustomTerms:
    window = layer.window
    batch_size = layer.batch_size
    if layer.is_pointwise:
        window = create_pointwise_window((1, 1, layer.pixel_count))
        batch_size = 1
    elif layer.spatial_rank < 3:  # The kernel treats the samples as the slices of one volume.
        window = window._replace(
            input_shape=replace_axis(window.input_shape, 0, batch_size),
            output_shape=replace_axis(window.output_shape, 0, batch_size),
        )
        batch_size = 1
    selection = select_dense_conv(layer.descriptor, window, batch_size, not layer.saved_pass_count, AVX2)
    cost = selection.cost * LANES
    terms = CustomTerms(rows=count_output_rows(window, batch_size), dense_nodes=1, dense_outputs=layer.output_count)
    if selection.is_indirect:
        return terms._replace(indirect_plan=cost)
    return terms._replace(transformed_plan=cost) if has_transform(selection.plan) else terms._replace(direct_plan=cost)


@lru_cache(1024)
def count_custom_terms(layer: ConvLayer) -> CustomTerms:
    descriptor = layer.descriptor
    if descriptor.is_depthwise:
        terms = _count_depthwise_terms(layer)
    elif layer.is_pointwise and is_pointwise_faster(descriptor):
        partition = partition_pointwise(
            layer.pixel_count, descriptor.input_channels, descriptor.output_channels, 1, AVX2
        )
        lane_count = round_up(descriptor.output_channels, LANES // 2)
        terms = CustomTerms(pointwise_plan=partition.cost * lane_count / ceil_div(lane_count, LANES))
    else:
        terms = _count_dense_terms(layer)
    return _add_common_terms(terms, layer)


def estimate_builtin_cost(layer: ConvLayer) -> float:
    """It includes the nodes that a custom op would absorb."""
    cost = math.sumprod(count_builtin_terms(layer), BUILTIN_WEIGHTS)
    cost += layer.saved_pass_count * (estimate_copy_cost(layer.input_count) + NODE_OVERHEAD)
    if layer.has_separate_activation:  # It is one pass, and another because it ends the blocked layout.
        cost += 2 * estimate_copy_cost(layer.output_count) + NODE_OVERHEAD
    return cost


def estimate_custom_cost(layer: ConvLayer) -> float:
    terms = count_custom_terms(layer)
    if layer.continues_block:  # Its input is never written to memory.
        terms = terms._replace(
            nodes=0,
            outputs=terms.outputs - layer.input_count,
            uncached_values=max(terms.uncached_values - 2 * layer.input_count, 0),
            depthwise_aliased_inputs=0,
            # A gate's time is that of fetching its weights.
            pointwise_plan=terms.pointwise_plan if layer.pixel_count > layer.batch_size else 0,
        )
    return max(math.sumprod(terms, CUSTOM_WEIGHTS), 1.0)


def estimate_int16_cost(layer: ConvLayer) -> float:
    """Estimate a direct convolution of a quantized input on the int16 GEMM, or return infinity if none can run it."""
    descriptor = layer.descriptor
    if descriptor.is_depthwise or not is_pointwise_faster(descriptor):
        return math.inf
    sum_length = count_elements(descriptor.kernel_shape) * round_up(descriptor.input_channels, 2)
    partition = partition_pointwise(layer.pixel_count, sum_length, descriptor.output_channels, 1, AVX2)
    terms = CustomTerms(pointwise_plan=partition.cost * LANES / _INT16_SPEEDUP)
    return math.sumprod(_add_common_terms(terms, layer), CUSTOM_WEIGHTS)


def get_min_speedup(layer: ConvLayer) -> float:
    """Return the estimated speedup that the custom op needs. It is higher where the estimates are less accurate."""
    is_plain_gemm = layer.is_pointwise and is_pointwise_faster(layer.descriptor)
    return MIN_SPEEDUP if is_plain_gemm or layer.continues_block else _MIN_UNCERTAIN_SPEEDUP
