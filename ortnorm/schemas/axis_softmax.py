"""A Softmax along a short axis that is not the last. ONNX Runtime's own transposes that axis to the end and back."""

import numpy as np

from ortnorm.schemas.schema import MAX_RANK, Array, DataFormat, Op, declare_range, declare_schema


@declare_schema
class AxisSoftmax[T](Op[T]):
    INPUTS = ("x",)
    LAYOUT_SENSITIVE_INPUTS = ()
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    axis: int = declare_range(0, MAX_RANK - 1, default=1)

    def compute_reference(self: "AxisSoftmax[Array]") -> list[Array]:
        exponentials = np.exp(self.x - self.x.max(self.axis, keepdims=True, initial=-np.inf))
        return [exponentials / exponentials.sum(self.axis, keepdims=True)]
