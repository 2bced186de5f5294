"""The Transpose that moves the channels from first to last, or back. ONNX Runtime's own is several times slower."""

import numpy as np

from ortnorm.schemas.schema import UNVERSIONED, Array, DataFormat, Op, Shape, TensorInfo, declare_schema


@declare_schema
class Reformat[T](Op[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x",)
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    to: DataFormat = DataFormat.NHWC

    def infer_shape(self: "Reformat[TensorInfo]") -> Shape:
        batch_size, *dims = self.x.shape
        return (batch_size, *dims[1:], dims[0]) if self.to == DataFormat.NHWC else (batch_size, dims[-1], *dims[:-1])

    def compute_reference(self: "Reformat[Array]") -> list[Array]:
        return [np.moveaxis(self.x, 1, -1) if self.to == DataFormat.NHWC else np.moveaxis(self.x, -1, 1)]
