"""Reads and validates tensor shapes, pads and other per-axis inputs. An invalid one fails the call."""

from typing import NamedTuple

from custom_ops.drivers.resampling import FeatureMaps
from custom_ops.dsl.memory import FloatPointer, Pointer, WordPointer, allocate_stack, c_string, view_pixels
from custom_ops.primitives.padding import PaddedAxis, Padding
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import Triple, count_elements
from ortnorm.planning.norm_partition import NormShape
from ortnorm.schemas.common import PadMode
from ortnorm.schemas.schema import MAX_RANK, MIN_RANK, DataFormat, Op

_MAX_AXIS_VALUE = 1 << 20
"""The limit for a pad, a window size, a stride or a factor."""
_MAX_ELEMENTS = 2.0**56


class TensorShape(NamedTuple):
    batch_size: int
    channels: int
    spatial_shape: Triple
    """It has leading ones if the rank is less than MAX_RANK."""
    rank: int
    channels_last: bool


class Pads(NamedTuple):
    before: Triple
    after: Triple


NO_PADS = Pads((0, 0, 0), (0, 0, 0))


def read_triple(values: Pointer[int], count: int, fill: int) -> Triple:
    """Prepend `fill` to fewer than three values."""
    return (
        values[count - 3] if count > 2 else fill,
        values[count - 2] if count > 1 else fill,
        values[count - 1] if count > 0 else fill,
    )


def _get_first_spatial_axis(channels_last: bool) -> int:
    return 1 if channels_last else 2


def get_channel_axis(rank: int, channels_last: bool) -> int:
    return rank - 1 if channels_last else 1


def create_shape(dims: Pointer[int], rank: int, channels_last: bool) -> TensorShape:
    spatial_shape = read_triple(dims[_get_first_spatial_axis(channels_last) :], rank - 2, 1)
    return TensorShape(dims[0], dims[get_channel_axis(rank, channels_last)], spatial_shape, rank, channels_last)


def read_input_shape(node: Op[Tensor], context: KernelContext) -> TensorShape:
    if node.x.rank < MIN_RANK:
        context.report_error(c_string("x has rank %lld, not %lld to %lld"), (node.x.rank, MIN_RANK, MAX_RANK))
    return create_shape(node.x.dims, max(node.x.rank, MIN_RANK), node.data_format == DataFormat.NHWC)


def to_norm_shape(shape: TensorShape) -> NormShape:
    return NormShape(shape.batch_size, shape.channels, count_elements(shape.spatial_shape), shape.channels_last)


def count_tensor_elements(shape: TensorShape) -> int:
    return shape.batch_size * shape.channels * count_elements(shape.spatial_shape)


def has_spatial_axis(rank: int, axis: int) -> bool:
    """`axis` is an index into a Triple."""
    return axis >= MAX_RANK - rank


def _write_dims(shape: TensorShape, dims: Pointer[int]) -> None:
    dims[0] = shape.batch_size
    dims[get_channel_axis(shape.rank, shape.channels_last)] = shape.channels
    for index in range(shape.rank - 2):
        dims[_get_first_spatial_axis(shape.channels_last) + index] = shape.spatial_shape[MAX_RANK - shape.rank + index]


def allocate_dims(context: KernelContext, index: int, dims: Pointer[int], rank: int) -> FloatPointer:
    element_count = 1.0  # An integer could overflow.
    for axis in range(rank):
        element_count *= max(dims[axis], 1)
    if element_count > _MAX_ELEMENTS:
        context.report_error(c_string("output %lld would have more than 2^56 elements"), (index,))
    return context.allocate_output(index, dims, rank)


def allocate_output(context: KernelContext, index: int, shape: TensorShape) -> FloatPointer:
    dims = allocate_stack(MAX_RANK, 0)
    _write_dims(shape, dims)
    return allocate_dims(context, index, dims, shape.rank)


def allocate_feature_maps(
    node: Op[Tensor], context: KernelContext, shape: TensorShape, output_shape: Triple
) -> FeatureMaps:
    y = allocate_output(context, 0, shape._replace(spatial_shape=output_shape))
    return FeatureMaps(
        x=view_pixels(node.x.data, shape.spatial_shape, shape.channels),
        y=view_pixels(y, output_shape, shape.channels),
        batch_size=shape.batch_size,
        channels=shape.channels,
        input_shape=shape.spatial_shape,
        output_shape=output_shape,
    )


def is_present(tensor: Tensor) -> bool:
    """An empty tensor of a higher rank is present, and takes part in broadcasting."""
    return tensor.size > 0 or tensor.rank > 1


def require_rank(context: KernelContext, tensor: Tensor, rank: int) -> None:
    if tensor.rank != rank:
        context.report_error(c_string("%s has rank %lld, not %lld"), (tensor.name, tensor.rank, rank))


def read_optional_tensor(context: KernelContext, tensor: Tensor, shape: TensorShape) -> FloatPointer:
    """Return null if `tensor` is empty. Otherwise it must have `shape`."""
    if not tensor.size:
        return FloatPointer(0)
    require_rank(context, tensor, shape.rank)
    dims = allocate_stack(MAX_RANK, 0)
    _write_dims(shape, dims)
    for axis in range(shape.rank):
        if tensor.dims[axis] != dims[axis]:
            values = tensor.name, tensor.dims[axis], axis, dims[axis]
            context.report_error(c_string("%s has size %lld on axis %lld, not %lld"), values)
    return tensor.data


def _validate_values(context: KernelContext, tensor: Tensor, count: int, minimum: int) -> bool:
    """Return whether the int64 `tensor` has `count` values, from `minimum` to _MAX_AXIS_VALUE."""
    if tensor.size != count:
        context.report_error(c_string("%s has %lld values, not %lld"), (tensor.name, tensor.size, count))
        return False
    for index in range(count):
        value = WordPointer(tensor.data)[index]
        if not minimum <= value <= _MAX_AXIS_VALUE:
            template = c_string("%s[%lld] is %lld, not %lld to %lld")
            context.report_error(template, (tensor.name, index, value, minimum, _MAX_AXIS_VALUE))
            return False
    return True


def read_pads(context: KernelContext, pads: Tensor, rank: int, minimum: int) -> Pads:
    spatial_rank = rank - 2
    if not pads.size or not _validate_values(context, pads, 2 * spatial_rank, minimum):
        return NO_PADS
    values = WordPointer(pads.data)
    return Pads(read_triple(values, spatial_rank, 0), read_triple(values[spatial_rank:], spatial_rank, 0))


def read_axis_values(context: KernelContext, tensor: Tensor, rank: int) -> Triple:
    """Read one positive value for each spatial axis."""
    count = rank - 2 if _validate_values(context, tensor, rank - 2, 1) else 0
    return read_triple(WordPointer(tensor.data), count, 1)


def _create_padded_axis(shape: TensorShape, pads: Pads, upsample: int, axis: int) -> PaddedAxis:
    size = shape.spatial_shape[axis]
    factor = upsample if has_spatial_axis(shape.rank, axis) else 1
    return PaddedAxis(size, factor, pads.before[axis], size * factor + pads.before[axis] + pads.after[axis])


def create_padding(shape: TensorShape, pads: Pads, upsample: int, mode: PadMode, value: float) -> Padding:
    return Padding(
        depth=_create_padded_axis(shape, pads, upsample, 0),
        height=_create_padded_axis(shape, pads, upsample, 1),
        width=_create_padded_axis(shape, pads, upsample, 2),
        mode=mode,
        value=value,
    )


def require_constant_padding(context: KernelContext, mode: PadMode) -> None:
    if mode != PadMode.constant:
        context.report_error(c_string("x has an empty axis, so pad_mode must be constant"))
