"""A Resize by integer factors."""

import numpy as np

from ortnorm.schemas.dtypes import DType
from ortnorm.schemas.schema import (
    UNVERSIONED,
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    declare_input,
    declare_schema,
)


class Sampling(EnumAttribute):
    """All but the first interpolate linearly, and are named for ONNX's `coordinate_transformation_mode`."""

    nearest, half_pixel, align_corners, asymmetric = range(4)


@declare_schema
class Enlarge[T](Op[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "factors")
    FORMATS = (DataFormat.NHWC,)

    factors: T = declare_input(DType.INT64)
    data_format: DataFormat = DataFormat.NHWC
    sampling: Sampling = Sampling.nearest

    def infer_shape(self: "Enlarge[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        return (
            batch_size,
            *(size * factor for size, factor in zip(spatial_shape, self.factors.values, strict=True)),
            channels,
        )

    def compute_reference(self: "Enlarge[Array]") -> list[Array]:
        x = self.x
        for axis, factor in enumerate(self.factors.tolist(), 1):
            size = x.shape[axis]
            if self.sampling == Sampling.nearest or factor == 1:
                x = x.repeat(factor, axis)
                continue
            index = np.arange(size * factor, dtype=np.float32)  # ONNX Runtime computes coordinates in float32.
            coordinates = {
                Sampling.half_pixel: (index + 0.5) / factor - 0.5,
                Sampling.align_corners: index * (size - 1) / (size * factor - 1),
                Sampling.asymmetric: index / factor,
            }[self.sampling].clip(0, size - 1)
            lower = coordinates.astype(int)
            upper = np.minimum(lower + 1, size - 1)
            weight = (coordinates - lower).reshape(-1, *[1] * (x.ndim - 1 - axis))
            x = x.take(lower, axis) * (1 - weight) + x.take(upper, axis) * weight
        return [x]
