"""The planning functions, called as plain Python."""

import numpy as np
import pytest

from ortnorm.planning.algorithms import ALGORITHMS
from ortnorm.planning.conv_plan import partition_conv, select_plan
from ortnorm.planning.cost import ConvLayer, estimate_custom_cost
from ortnorm.planning.geometry import count_panels
from ortnorm.planning.norm_partition import NormShape, get_chunk, partition_norm
from ortnorm.planning.partition import count_tasks, get_max_block_shape, get_task_range
from ortnorm.planning.row_partition import RowCosts, RowWorkload, count_row_tasks, get_row_task, partition_rows
from ortnorm.planning.tuning import AVX2, TUNINGS
from ortnorm.planning.windows import SlidingWindow
from tests.support.layers import create_descriptor
from tests.support.seeds import repeat_with_seeds


@pytest.mark.parametrize("kernel_size", [1, 3])
@pytest.mark.parametrize("seed", range(30))
def test_the_tasks_cover_the_output_once_and_fit_the_largest_block(kernel_size, seed):
    rng = np.random.default_rng(seed)
    tuning = list(TUNINGS.values())[seed % len(TUNINGS)]
    descriptor = create_descriptor(*rng.integers(9, 200, 2).tolist(), (kernel_size,) * 3)
    output_shape = tuple(rng.integers(1, 40, 3).tolist())
    plan = select_plan(descriptor, 2, output_shape, tuning, direct_axes=0)
    partition = partition_conv(plan, 2, output_shape, int(rng.integers(1, 65)), tuning)
    coverage = np.zeros((2, *partition.workload.grid, count_panels(descriptor)), int)
    for task in range(count_tasks(partition)):
        sample, start, end, first_panel, end_panel = get_task_range(partition, task)
        coverage[sample, *map(slice, start, end), first_panel:end_panel] += 1
        assert (np.subtract(end, start) <= get_max_block_shape(partition)).all()
    assert (coverage == 1).all()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("computes_statistics", "group_size"), [(False, 0), (True, 0), (True, 1), (True, 4)])
@pytest.mark.parametrize("dims", [(1, 4, 1), (3, 8, 50), (2, 12, 70_001), (9, 64, 4099)])
def test_the_chunks_cover_the_input_once(dims, channels_last, computes_statistics, group_size):
    shape = NormShape(*dims, channels_last)
    partition = partition_norm(shape, computes_statistics, group_size, AVX2)
    coverage = np.zeros((shape.batch_size * (1 if channels_last else shape.channels), shape.spatial_size), int)
    for group in range(partition.group_count):
        for index in range(partition.chunk_count):
            chunk = get_chunk(partition, index, shape.spatial_size)
            slices = chunk.first_slice + np.arange(chunk.slice_count)
            coverage[group * partition.group_stride + slices * partition.slice_stride, chunk.start : chunk.end] += 1
    assert (coverage == 1).all()


@pytest.mark.parametrize(
    ("descriptor", "output_shape", "family_initials"),
    [
        (create_descriptor(64, 64, (3, 3, 3)), (8, 32, 32), "TTT"),
        (create_descriptor(64, 64, (1, 3, 3)), (8, 32, 32), "DTT"),
        (create_descriptor(64, 64, (1, 3, 3)), (1, 1, 1), "DDD"),
        (create_descriptor(64, 64, (1, 4, 4), (1, 2, 2)), (1, 64, 64), "DTT"),
        (create_descriptor(64, 64, (1, 1, 11)), (1, 1, 4000), "DDF"),
        (create_descriptor(64, 64, (1, 1, 11)), (1, 1, 4), "DDD"),
        (create_descriptor(3, 64, (1, 9, 9)), (1, 200, 200), "DFD"),
    ],
)
def test_the_cost_model_uses_the_algorithms_that_the_kernel_selects(descriptor, output_shape, family_initials):
    plan = select_plan(descriptor, 1, output_shape, AVX2, direct_axes=0)
    assert "".join(ALGORITHMS[tiling.algorithm].family.name[0] for tiling in plan.axes) == family_initials
    channel_pairs = descriptor.input_channels * descriptor.output_channels
    direct_cost = np.prod([*output_shape, *descriptor.kernel_shape, channel_pairs])
    input_shape = tuple(((np.array(output_shape) - 1) * descriptor.strides + descriptor.kernel_shape).tolist())
    window = SlidingWindow(input_shape, output_shape, descriptor.kernel_shape, descriptor.strides, (1, 1, 1), (0, 0, 0))
    cost = estimate_custom_cost(ConvLayer(descriptor, window, spatial_rank=3, batch_size=1))
    assert (cost < direct_cost) == (family_initials != "DDD")


@repeat_with_seeds
def test_the_row_tasks_cover_the_output_once_and_none_is_empty(seed):
    rng = np.random.default_rng(seed)
    row_count, max_task_rows, width, channels, thread_count = rng.integers(1, [70, 70, 30, 300, 40]).tolist()
    workload = RowWorkload(row_count, max_task_rows, width, int(rng.integers(1, width + 1)), channels, True)
    partition = partition_rows(workload, RowCosts(*10 ** rng.uniform(1, 5, 3)), thread_count, AVX2)
    coverage = np.zeros((row_count, width, channels), int)
    for task in (get_row_task(partition, index) for index in range(count_row_tasks(partition))):
        rows = coverage[task.first_row : task.end_row]
        tile = rows[:, task.first_pixel : task.end_pixel, task.first_channel : task.end_channel]
        assert tile.size and len(tile) <= max_task_rows
        tile += 1
    assert (coverage == 1).all()
