"""Transposes a batch of matrices. Each is cut into tiles along its longer axis."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, add_axis
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import bind_nothing
from custom_ops.microkernels.copy import copy_elements
from custom_ops.primitives.transpose import transpose_tile
from ortnorm.planning.arithmetic import ceil_div, split_range


class TransposeParams(NamedTuple):
    x: FloatPointer
    y: FloatPointer
    batch_size: int
    height: int
    width: int
    """With `height`, the shape of each matrix of `x`."""


def _count_tiles(params: TransposeParams) -> int:
    tile_length = max(TUNING.transpose_block_elements // min(params.height, params.width), TUNING.min_block_columns)
    return ceil_div(max(params.height, params.width), tile_length)


def _count_tasks(params: TransposeParams) -> int:
    element_count = params.batch_size * params.height * params.width
    return min(params.batch_size * _count_tiles(params), ceil_div(element_count, TUNING.min_task_elements))


@parallel_kernel(bind_nothing)
def _transpose_tiles(params: TransposeParams, task: int, _: int) -> None:
    height = params.height
    width = params.width
    tile_count = _count_tiles(params)
    first_tile, end_tile = split_range(params.batch_size * tile_count, _count_tasks(params), task)
    for index in range(first_tile, end_tile):
        sample, tile = divmod(index, tile_count)
        x = add_axis(params.x[sample * height * width :], width)
        y = add_axis(params.y[sample * height * width :], height)
        start, end = split_range(max(height, width), tile_count, tile)
        if min(height, width) == 1:
            copy_elements(x[0][start:], y[0][start:], end - start)
        elif height > width:
            transpose_tile(x[start:], end - start, width, y[:, start:])
        else:
            transpose_tile(x[:, start:], height, end - start, y[start:])


def run_transpose(runtime: Runtime, params: TransposeParams) -> None:
    _transpose_tiles(runtime, params, _count_tasks(params))
