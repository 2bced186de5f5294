"""Packs all weights of a convolution. The tasks split the panels."""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, View4D, get_stride
from custom_ops.dsl.parallel import Runtime, parallel_kernel
from custom_ops.dsl.scratchpad import bind_nothing
from custom_ops.primitives.conv.weight_packing import pack_conv_panel
from ortnorm.planning.arithmetic import split_range
from ortnorm.planning.geometry import ConvDescriptor, count_panels
from ortnorm.planning.norm_partition import choose_task_count


class _PackingParams(NamedTuple):
    descriptor: ConvDescriptor
    weights: FloatPointer
    packed: View4D
    task_count: int


@parallel_kernel(bind_nothing)
def _pack_panels(params: _PackingParams, task: int, _: int) -> None:
    descriptor = params.descriptor
    start, end = split_range(descriptor.group_count * count_panels(descriptor), params.task_count, task)
    for index in range(start, end):
        group, panel = divmod(index, count_panels(descriptor))
        pack_conv_panel(descriptor, params.weights, group, panel, params.packed[index])


def pack_conv_weights(runtime: Runtime, descriptor: ConvDescriptor, weights: FloatPointer, packed: View4D) -> None:
    panel_count = descriptor.group_count * count_panels(descriptor)
    task_count = choose_task_count(panel_count, panel_count * get_stride(packed), TUNING)
    if runtime.thread_count == 1:
        task_count = 1
    _pack_panels(runtime, _PackingParams(descriptor, weights, packed, task_count), task_count)
