"""The format in which a file holds the weights of a linear layer. The kernels read it in place on any processor.

A matrix of [input channels, output channels] is padded with zeros to whole *panels* of 16 output channels, and is
stored as the little-endian bytes of [panels, input channels, 16].
"""

import numpy as np

from ortnorm.schemas.schema import Array, EnumAttribute

PANEL_COLUMNS = 16
_BFLOAT16_SHIFT = 16


class WeightFormat(EnumAttribute):
    float32, float16, bfloat16 = range(3)


def _narrow_weights(weights: Array, weight_format: WeightFormat) -> Array:
    """Return an array whose bytes are `weights` in `weight_format`."""
    if weight_format == WeightFormat.bfloat16:
        return (weights.astype("<f4", copy=False).view("<u4") >> _BFLOAT16_SHIFT).astype("<u2")
    with np.errstate(over="ignore"):
        return weights.astype("<f2" if weight_format == WeightFormat.float16 else "<f4", copy=False)


def _widen_weights(data: Array, weight_format: WeightFormat) -> Array:
    if weight_format == WeightFormat.bfloat16:
        return (data.view("<u2").astype("<u4") << _BFLOAT16_SHIFT).view("<f4")
    return data.view("<f2" if weight_format == WeightFormat.float16 else "<f4")


def choose_weight_format(weights: Array) -> WeightFormat:
    """Return a format of 16 bits if it holds every value of `weights` exactly, and otherwise float32."""
    if weights.dtype == np.float16:
        return WeightFormat.float16
    for weight_format in WeightFormat.float16, WeightFormat.bfloat16:
        # The first row rules out most matrices cheaply.
        parts = weights[:1], weights
        if all((_widen_weights(_narrow_weights(part, weight_format), weight_format) == part).all() for part in parts):
            return weight_format
    return WeightFormat.float32


def get_packed_shape(input_channels: int, output_channels: int, weight_format: WeightFormat) -> tuple[int, int, int]:
    element_bytes = 4 if weight_format == WeightFormat.float32 else 2
    return -(-output_channels // PANEL_COLUMNS), input_channels, PANEL_COLUMNS * element_bytes


def pack_weights(weights: Array, weight_format: WeightFormat) -> Array:
    input_channels, output_channels = weights.shape
    narrowed = _narrow_weights(weights, weight_format)
    if padding := -output_channels % PANEL_COLUMNS:
        narrowed = np.pad(narrowed, [(0, 0), (0, padding)])
    panels = narrowed.reshape(input_channels, narrowed.shape[1] // PANEL_COLUMNS, PANEL_COLUMNS).swapaxes(0, 1)
    return np.ascontiguousarray(panels).view(np.uint8)


def unpack_weights(data: Array, weight_format: WeightFormat, output_channels: int) -> Array:
    panels = _widen_weights(np.ascontiguousarray(data), weight_format)
    return np.hstack(list(panels))[:, :output_channels]
