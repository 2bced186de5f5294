"""The mean and the deviation of each sample's channels."""

from ortnorm.schemas.common import StatisticsOp
from ortnorm.schemas.schema import UNVERSIONED, Array, Shape, TensorInfo, declare_schema


@declare_schema
class Moments[T](StatisticsOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x",)
    OUTPUTS = ("mean", "deviation")

    def infer_shape(self: "Moments[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        return batch_size, *[1] * len(spatial_shape), channels

    def compute_reference(self: "Moments[Array]") -> list[Array]:
        return list(self.compute_moments(self.x, tuple(range(1, self.x.ndim - 1))))
