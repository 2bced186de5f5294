"""Prepares a block's input for the GEMM: normalized, activated, padded and transformed."""

from custom_ops.dsl.memory import (
    FloatPointer,
    add_axis,
    allocate_stack,
    create_view3d,
    create_view4d,
    get_stride,
    view_pixels,
)
from custom_ops.microkernels.copy import copy_elements
from custom_ops.microkernels.magnitudes import compute_magnitudes
from custom_ops.microkernels.transforms import TransformKind
from custom_ops.primitives.conv.block import Block, get_input_origin, get_interleave_counts, plan_input_slabs
from custom_ops.primitives.conv.problem import ConvProblem, is_plain_input
from custom_ops.primitives.conv.scratchpad import ConvScratchpad, get_chunk_input
from custom_ops.primitives.conv.tensor_io import pack_input_window
from custom_ops.primitives.conv.transform_passes import (
    PASS_COUNT,
    TransformStrides,
    create_empty_pass,
    plan_passes,
    run_passes,
)
from custom_ops.primitives.padding import Window, get_source_shape, is_padded
from ortnorm.planning.arithmetic import Triple, count_elements, replace_axis
from ortnorm.planning.conv_plan import ConvPlan, count_chunk_channels, count_chunks, has_transform
from ortnorm.planning.tiling import is_transformed


def _pack_box(problem: ConvProblem, block: Block, chunk: int, start: Triple, end: Triple, target: FloatPointer) -> None:
    """`start` and `end` are relative to the block's input."""
    z = get_input_origin(block, 0)
    y = get_input_origin(block, 1)
    x = get_input_origin(block, 2)
    slices = create_view4d(target, block.layout.strides.spatial)
    first_channel = chunk * block.plan.chunk_channels
    channel_count = count_chunk_channels(block.plan, chunk)
    for index in range(start[0], end[0]):
        window = Window(z + index, top=y + start[1], bottom=y + end[1], left=x + start[2], right=x + end[2])
        pack_input_window(problem, block.outputs.sample, first_channel, channel_count, window, slices[index - start[0]])


def _record_magnitudes(
    block: Block, chunk: int, start: Triple, end: Triple, packed: FloatPointer, result: FloatPointer, accumulate: bool
) -> None:
    _, height, width = block.layout.shape
    slices = create_view4d(packed, block.layout.strides.spatial)
    magnitudes = create_view3d(result, (height * width, width))
    channel_count = count_chunk_channels(block.plan, chunk)
    for z in range(start[0], end[0]):
        for y in range(start[1], end[1]):
            pixels = slices[z - start[0]][y - start[1]]
            compute_magnitudes(pixels, end[2] - start[2], channel_count, magnitudes[z][y][start[2] :], accumulate)


def _get_layer_counts(block: Block) -> Triple:
    depth, height, _ = block.plan.axes
    return (
        block.grid[0] if is_transformed(depth) else block.layout.shape[0],
        block.grid[1] if is_transformed(height) else block.layout.shape[1],
        block.grid[2],
    )


def count_layers(block: Block) -> int:
    """Count them along the axis of `plan_input_slabs`."""
    return _get_layer_counts(block)[plan_input_slabs(block).axis]


def transform_layers(
    problem: ConvProblem,
    block: Block,
    scratchpad: ConvScratchpad,
    chunk: int,
    layer_range: tuple[int, int],
    accumulate_magnitudes: bool,
) -> tuple[int, int]:
    """Return the range of the magnitudes that were recorded, without those that the following layers record too.

    for slab:  # It stays in cache.
        move the overlap with the previous slab to the front
        pack the other positions, and record their magnitudes
        transform the slab
    """
    shape, strides = block.layout
    axis, slab_layers, layer_stride, overlap = plan_input_slabs(block)
    interleave_counts = get_interleave_counts(block.plan, TransformKind.INPUT)
    layer_counts = _get_layer_counts(block)
    slab = add_axis(scratchpad.slab, strides.spatial[axis])
    layers = add_axis(get_chunk_input(block, scratchpad, chunk), interleave_counts[axis] * strides.transformed[axis])
    passes = allocate_stack(PASS_COUNT, create_empty_pass())
    first_layer, end_layer = layer_range
    layer = first_layer
    while layer < end_layer:
        layer_count = min(slab_layers, end_layer - layer)
        reused_count = overlap if layer > first_layer else 0
        if reused_count:
            copy_elements(slab[slab_layers * layer_stride], slab[0], reused_count * strides.spatial[axis])
        start = replace_axis((0, 0, 0), axis, layer * layer_stride + reused_count)
        end = replace_axis(shape, axis, (layer + layer_count) * layer_stride + overlap)
        _pack_box(problem, block, chunk, start, end, slab[reused_count])
        _record_magnitudes(block, chunk, start, end, slab[reused_count], scratchpad.magnitudes, accumulate_magnitudes)
        grid = replace_axis(layer_counts, axis, layer_count)
        plan_passes(block.plan.axes, grid, interleave_counts, strides, scratchpad.intermediate_buffer, passes)
        run_passes(passes, TransformKind.INPUT, scratchpad.slab, layers[layer])
        layer += layer_count
    pixels_per_position = count_elements(replace_axis(shape, axis, 1))
    end_position = end_layer * layer_stride + (overlap if end_layer == layer_counts[axis] else 0)
    return first_layer * layer_stride * pixels_per_position, end_position * pixels_per_position


def pack_block_input(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad) -> None:
    for chunk in range(count_chunks(block.plan)):
        if has_transform(block.plan):
            transform_layers(problem, block, scratchpad, chunk, (0, count_layers(block)), chunk > 0)
        else:
            _pack_box(problem, block, chunk, (0, 0, 0), block.layout.shape, scratchpad.transformed_input)


def can_alias_input(problem: ConvProblem, plan: ConvPlan) -> bool:
    """Return whether the GEMM can read the input tensor itself."""
    conv_input = problem.input
    descriptor = problem.descriptor
    reads_padding = is_padded(conv_input.padding) or descriptor.pixels_per_vector > 1 or descriptor.is_transposed
    return is_plain_input(conv_input) and not reads_padding and not has_transform(plan)


def alias_input(problem: ConvProblem, block: Block, scratchpad: ConvScratchpad) -> tuple[Block, ConvScratchpad]:
    """Return `block` and `scratchpad`, changed so that they refer to the input tensor."""
    sample, group = divmod(block.outputs.sample, problem.descriptor.group_count)
    shape = get_source_shape(problem.input.padding)
    x = view_pixels(problem.input.tensors[0].data, shape, problem.input.channels)
    origin = x[sample * shape[0] + get_input_origin(block, 0)][get_input_origin(block, 1)][get_input_origin(block, 2)]
    strides = get_stride(x), get_stride(x[0]), problem.input.channels
    return (
        block._replace(layout=block.layout._replace(strides=TransformStrides(strides, strides, point=0))),
        scratchpad._replace(transformed_input=origin[group * problem.descriptor.input_channels :]),
    )
