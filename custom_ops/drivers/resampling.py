"""What pooling and resizing share. Both have their channels last, and a task writes consecutive output pixels."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import View4D
from ortnorm.planning.arithmetic import Triple, count_elements, split_range, unravel_index
from ortnorm.planning.norm_partition import choose_task_count


class FeatureMaps(NamedTuple):
    x: View4D
    y: View4D
    batch_size: int
    channels: int
    input_shape: Triple
    output_shape: Triple


class RowSegment(NamedTuple):
    """Consecutive pixels of one output row."""

    sample: int
    z: int
    y: int
    left: int
    right: int


def count_resampling_tasks(maps: FeatureMaps) -> int:
    pixel_count = maps.batch_size * count_elements(maps.output_shape)
    element_count = maps.channels * (pixel_count + maps.batch_size * count_elements(maps.input_shape))
    return choose_task_count(min(pixel_count, TUNING.max_chunk_count), element_count, TUNING)


def get_task_pixels(maps: FeatureMaps, task: int) -> tuple[int, int]:
    return split_range(maps.batch_size * count_elements(maps.output_shape), count_resampling_tasks(maps), task)


def get_row_segment(maps: FeatureMaps, pixel: int, end_pixel: int) -> RowSegment:
    """Return the segment from the flat index `pixel` to the end of its row, or to `end_pixel` if that comes first."""
    sample, sample_pixel = divmod(pixel, count_elements(maps.output_shape))
    z, y, left = unravel_index(sample_pixel, maps.output_shape)
    return RowSegment(sample, z, y, left, min(maps.output_shape[2], left + end_pixel - pixel))
