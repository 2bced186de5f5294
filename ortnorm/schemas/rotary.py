"""A rotary position embedding, which pairs each channel of the first half of a head with one of the second.

y = x * cosine + concat(-x[second half], x[first half]) * sine
"""

import numpy as np

from ortnorm.schemas.dtypes import TypeVariable
from ortnorm.schemas.fused_attention import HeadLayout
from ortnorm.schemas.schema import (
    Array,
    DataFormat,
    Op,
    Shape,
    TensorInfo,
    broadcast_equal_ranks,
    declare_input,
    declare_schema,
)


@declare_schema
class Rotary[T](Op[T]):
    INPUTS = ("x", "cosine", "sine")
    LAYOUT_SENSITIVE_INPUTS = ()
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    input_layout: HeadLayout = HeadLayout.BHSD
    """The layout of `x`. The other inputs and the output are BHSD."""
    cosine: T = declare_input(TypeVariable.DATA)
    sine: T = declare_input(TypeVariable.DATA)
    """Both have as many channels as `x`, and broadcast with it along the other three axes."""

    def infer_shape(self: "Rotary[TensorInfo]") -> Shape:
        shape = tuple(self.x.shape[axis] for axis in self.input_layout.axes)
        return broadcast_equal_ranks([shape, self.cosine.shape, self.sine.shape])

    def compute_reference(self: "Rotary[Array]") -> list[Array]:
        x = self.x.transpose(self.input_layout.axes)
        first_half, second_half = np.split(x, 2, -1)
        return [x * self.cosine + np.concatenate([-second_half, first_half], -1) * self.sine]
