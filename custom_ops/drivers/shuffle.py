"""DepthToSpace and SpaceToDepth. One pixel of the *depth* tensor holds a block of pixels of the *space* tensor."""

from typing import NamedTuple

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, view_pixels
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import bind_nothing
from custom_ops.microkernels.copy import copy_elements
from ortnorm.planning.arithmetic import split_range
from ortnorm.planning.norm_partition import choose_task_count
from ortnorm.schemas.shuffle import ShuffleMode


class ShuffleParams(NamedTuple):
    depth_tensor: FloatPointer
    space_tensor: FloatPointer
    row_count: int
    """The rows of the depth tensor, over all samples."""
    width: int
    """The width of the depth tensor."""
    channels: int
    """The channels of the space tensor."""
    block_size: int
    mode: ShuffleMode
    to_depth: bool


def _count_tasks(params: ShuffleParams) -> int:
    element_count = params.row_count * params.width * params.channels * params.block_size * params.block_size
    return choose_task_count(min(params.row_count, TUNING.max_chunk_count), element_count, TUNING)


@always_inline
def _copy_strided(depth: FloatPointer, depth_stride: int, space: FloatPointer, count: int, to_depth: bool) -> None:
    if to_depth:
        for index in range(count):
            depth[index * depth_stride] = space[index]
    else:
        for index in range(count):
            space[index] = depth[index * depth_stride]


@parallel_kernel(bind_nothing)
def _shuffle_rows(params: ShuffleParams, task: int, _: int) -> None:
    size = params.block_size
    block_row_length = size * params.channels
    depth_pixels = view_pixels(params.depth_tensor, (params.row_count, 1, params.width), size * block_row_length)
    space_blocks = view_pixels(params.space_tensor, (params.row_count, size, params.width), block_row_length)
    first_row, end_row = split_range(params.row_count, _count_tasks(params), task)
    for row in range(first_row, end_row):
        for pixel in range(params.width):
            for block_y in range(size):
                depth = depth_pixels[row][0][pixel]
                space = space_blocks[row][block_y][pixel]
                if params.mode == ShuffleMode.DCR:
                    depth = depth[block_y * block_row_length :]
                    source, target = (space, depth) if params.to_depth else (depth, space)
                    copy_elements(source, target, block_row_length)
                    continue
                for block_x in range(size):
                    first_channel = depth[block_y * size + block_x :]
                    space_pixel = space[block_x * params.channels :]
                    _copy_strided(first_channel, size * size, space_pixel, params.channels, params.to_depth)


def run_shuffle(runtime: Runtime, params: ShuffleParams) -> None:
    _shuffle_rows(runtime, params, _count_tasks(params))
