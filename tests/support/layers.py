"""Small convolution layers that together select every algorithm, on every instruction set."""

from typing import NamedTuple

import numpy as np

from ortnorm.planning.arithmetic import to_triple
from ortnorm.planning.geometry import create_conv_descriptor
from tests.support.nodes import create_normal


class Layer(NamedTuple):
    channels: int
    """The channel count of both the input and the output."""
    kernel_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    """The spatial dims of the output."""
    is_upsampled_2x: bool = False


LAYERS = [
    Layer(256, (2,), (150,)),
    *(Layer(48, (kernel_size,), (150,)) for kernel_size in (9, 16, 32)),
    *(Layer(32, (kernel_size,), (400,)) for kernel_size in (7, 9, 11)),
    *(Layer(32, (kernel_size,), (1500,)) for kernel_size in (7, 9, 16)),
    *(Layer(32, (kernel_size,), (4000,)) for kernel_size in (5, 7, 11)),
    *(Layer(32, kernel_shape, (30, 30)) for kernel_shape in ((2, 2), (2, 3))),
    *(Layer(32, kernel_shape, (16, 16)) for kernel_shape in ((2, 3), (11, 3))),
    *(Layer(32, kernel_shape, (12, 12)) for kernel_shape in ((4, 4), (5, 5))),
    Layer(64, (2, 2), (16, 16)),
    Layer(96, (3, 3), (12, 12)),
    Layer(32, (3, 3), (24, 24), is_upsampled_2x=True),
    Layer(32, (5, 5), (54, 54)),
    Layer(80, (3, 3, 3), (4, 8, 8)),
]

SHARED_TRANSFORM_LAYERS = [
    Layer(256, (3, 3), (30, 21)),
    Layer(200, (11,), (1000,)),
    Layer(144, (3, 3, 3), (7, 12, 11)),
    Layer(272, (3, 3), (26, 18), is_upsampled_2x=True),
]
"""Layers that use the shared input transform when they are planned for many threads."""


def create_conv_node(layer: Layer):
    if layer.is_upsampled_2x:
        input_shape = np.array(layer.output_shape) // 2
        upsampling = {"upsample": 2, "pads": np.ones(2 * len(layer.kernel_shape), np.int64)}
    else:
        input_shape = np.add(layer.output_shape, layer.kernel_shape) - 1
        upsampling = {}
    rng = np.random.default_rng(0)
    x = create_normal(rng, 1, *input_shape, layer.channels)
    weight = create_normal(rng, layer.channels, layer.channels, *layer.kernel_shape)
    return {"x": x, "weight": weight} | upsampling


def create_descriptor(input_channels, output_channels, kernel_shape, strides=(1, 1, 1)):
    return create_conv_descriptor(
        weight_dims=(output_channels, input_channels),
        group_count=1,
        kernel_shape=to_triple(kernel_shape),
        strides=strides,
        dilations=(1, 1, 1),
        is_transposed=False,
        crop=(0, 0, 0),
        is_upsampled_2x=False,
    )
