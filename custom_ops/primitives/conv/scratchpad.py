"""The temporary buffers of a convolution task."""

from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Pointer, View3D
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.gemm import TapOffset
from custom_ops.microkernels.transforms import TransformKind
from custom_ops.primitives.conv.block import (
    Block,
    compute_input_layout,
    compute_transformed_input_size,
    count_inner_positions,
    get_interleave_counts,
    get_output_strides,
)
from custom_ops.primitives.conv.transform_passes import compute_intermediate_size
from custom_ops.primitives.conv.weight_transform import (
    WeightScratchpad,
    allocate_transformed_weights,
    bind_weight_scratchpad,
)
from ortnorm.planning.arithmetic import LANES, Triple, compute_padded_stride, count_elements
from ortnorm.planning.conv_plan import ConvPlan, has_transform
from ortnorm.planning.tiling import count_rows, get_inner_tap_counts


class ConvScratchpad(NamedTuple):
    transformed_input: FloatPointer
    """The inner convolution's input, indexed by chunk and point. With the direct algorithm it is the packed input."""
    slab: FloatPointer
    """A slab of the input before its transform, and later a slab of the output after its transform."""
    intermediate_buffer: FloatPointer
    magnitudes: FloatPointer
    row_offsets: Pointer[int]
    tap_offsets: Pointer[TapOffset]
    accumulators: FloatPointer
    transformed_weights: View3D
    weight_scratchpad: WeightScratchpad


def bind_conv_scratchpad(plan: ConvPlan, grid: Triple, allocator: Allocator) -> ConvScratchpad:
    """It serves any block of up to `grid` tile groups."""
    layout = compute_input_layout(plan, grid)
    input_strides = layout.strides.spatial
    tile_channels = plan.tile_panels * LANES
    output_strides = get_output_strides(plan, grid, tile_channels, 0).spatial
    intermediate_size = max(
        compute_intermediate_size(plan.axes, get_interleave_counts(plan, TransformKind.INPUT), input_strides),
        compute_intermediate_size(plan.axes, get_interleave_counts(plan, TransformKind.OUTPUT), output_strides),
    )
    slab_size = magnitude_count = 0
    if has_transform(plan):
        # `compute_magnitudes` reads up to LANES pixels past the last one.
        input_size = layout.shape[0] * input_strides[0] + LANES * input_strides[2]
        slab_size = max(input_size, count_inner_positions(plan.axes[0], 1) * output_strides[0])
        magnitude_count = 2 * (count_elements(layout.shape) + LANES)
    row_count = count_rows(plan.axes, grid)
    # Where pixels share a vector, a second matrix takes the recomputed sums.
    matrix_count = max(plan.point_count, 2 if plan.inner.pixels_per_vector > 1 else 1)
    return ConvScratchpad(
        transformed_input=allocator.allocate_floats(compute_transformed_input_size(plan, layout)),
        slab=allocator.allocate_floats(slab_size),
        intermediate_buffer=allocator.allocate_floats(intermediate_size),
        magnitudes=allocator.allocate_floats(magnitude_count),
        row_offsets=allocator.allocate_array(row_count, 0),
        tap_offsets=allocator.allocate_array(count_elements(get_inner_tap_counts(plan.axes)), TapOffset(0, 0)),
        accumulators=allocator.allocate_floats(matrix_count * compute_padded_stride(row_count * tile_channels)),
        transformed_weights=allocate_transformed_weights(plan, allocator),
        weight_scratchpad=bind_weight_scratchpad(plan, allocator),
    )


def get_chunk_input(block: Block, scratchpad: ConvScratchpad, chunk: int) -> FloatPointer:
    return scratchpad.transformed_input[chunk * block.plan.point_count * block.layout.strides.point :]
