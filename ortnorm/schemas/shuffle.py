"""DepthToSpace and SpaceToDepth."""

import numpy as np

from ortnorm.schemas.schema import (
    UNVERSIONED,
    Array,
    DataFormat,
    EnumAttribute,
    Op,
    Shape,
    TensorInfo,
    declare_range,
    declare_schema,
)

MAX_BLOCK_SIZE = 64


class ShuffleMode(EnumAttribute):
    """ONNX's `mode`: in the channel axis, DCR has the block's pixels outermost, and CRD the channels."""

    DCR, CRD = range(2)


@declare_schema
class Shuffle[T](Op[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x",)
    FORMATS = (DataFormat.NHWC,)

    data_format: DataFormat = DataFormat.NHWC
    block: int = declare_range(1, MAX_BLOCK_SIZE, default=2)
    packing: ShuffleMode = ShuffleMode.DCR
    to_depth: bool = False

    def infer_shape(self: "Shuffle[TensorInfo]") -> Shape:
        batch_size, *spatial_shape, channels = self.x.shape
        if self.to_depth:
            return batch_size, *(size // self.block for size in spatial_shape), channels * self.block**2
        return batch_size, *(size * self.block for size in spatial_shape), channels // self.block**2

    def compute_reference(self: "Shuffle[Array]") -> list[Array]:
        output_shape = self.map_inputs(lambda _, x: TensorInfo(x.shape, None)).infer_shape()
        batch_size, height, width, depth = output_shape if self.to_depth else self.x.shape
        blocked_shape = batch_size, height, self.block, width, self.block, depth // self.block**2
        permutation = (0, 1, 3, 2, 4, 5) if self.packing == ShuffleMode.DCR else (0, 1, 3, 5, 2, 4)
        if self.to_depth:
            return [self.x.reshape(blocked_shape).transpose(permutation).reshape(output_shape)]
        blocks = self.x.reshape([blocked_shape[axis] for axis in permutation])
        return [blocks.transpose(np.argsort(permutation)).reshape(output_shape)]
