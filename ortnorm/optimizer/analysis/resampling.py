"""Converts standard pools, spatial means, Resizes and pixel shuffles to custom ops, which can run channels-last."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import Operand, get_attribute, get_input, get_op_type
from ortnorm.optimizer.analysis.op_arguments import get_resize_scales
from ortnorm.optimizer.analysis.windows import Window, read_window
from ortnorm.schemas.enlarge import Enlarge, Sampling
from ortnorm.schemas.moments import Moments
from ortnorm.schemas.pool import Pool, Reduction
from ortnorm.schemas.schema import MAX_RANK, DataFormat, Op
from ortnorm.schemas.shuffle import MAX_BLOCK_SIZE, Shuffle, ShuffleMode

_REPLICATING_MODES = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("pytorch_half_pixel", "round_prefer_floor"),
    ("pytorch_half_pixel", "round_prefer_ceil"),
}
"""The (coordinate_transformation_mode, nearest_mode) pairs for which `y[i] == x[i // scale]` at an integer scale."""
_LINEAR_SAMPLING_BY_COORDINATE_MODE = {
    **{sampling.name: sampling for sampling in Sampling if sampling != Sampling.nearest},
    "pytorch_half_pixel": Sampling.half_pixel,
}
_MAX_SCALE_FACTOR = 64
_CLIPPED_AVERAGE_OPSET = 19
"""From this opset on, ONNX Runtime's `count_include_pad` excludes the part of a window that is beyond the padding."""


class IntegerResize(NamedTuple):
    sampling: Sampling
    factors: list[int]
    """The scale factor of each axis, including the batch and channel axes."""


def _read_sampling(node: ir.Node, opset: int) -> Sampling | None:
    """Return the Sampling that is equivalent to the Resize or Upsample `node` at integer scales, or None."""
    mode = get_attribute(node, "mode", "nearest")
    is_legacy = opset < 11
    coordinate_mode = "asymmetric" if is_legacy else get_attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        nearest_mode = get_attribute(node, "nearest_mode", "round_prefer_floor")
        return Sampling.nearest if is_legacy or (coordinate_mode, nearest_mode) in _REPLICATING_MODES else None
    if mode == "linear" and not get_attribute(node, "antialias") and not get_attribute(node, "exclude_outside"):
        return _LINEAR_SAMPLING_BY_COORDINATE_MODE.get(coordinate_mode)
    return None


def read_integer_resize(analysis: GraphAnalysis, node: ir.Node | None) -> IntegerResize | None:
    """Return None unless `node` is a Resize or an Upsample with a supported sampling and integer scale factors."""
    if node is None or get_op_type(node) not in ("Resize", "Upsample"):
        return None
    sampling = _read_sampling(node, analysis.opset)
    with suppress(TypeError, ValueError):  # The scales or the input shape may be unknown.
        scales = get_resize_scales(analysis, node, analysis.get_shape(get_input(node, 0)))
        if sampling is not None and all(scale in range(1, _MAX_SCALE_FACTOR + 1) for scale in scales):
            return IntegerResize(sampling, list(map(int, scales)))
    return None


def _may_exceed_padded_input(spatial_shape: Shape, window: Window, pads: list[int]) -> bool:
    """Return whether `window` may be larger than the padded input and still produce an output."""
    end_pads = pads[len(window.kernel_shape) :]
    for dim, kernel_size, stride, pad_begin, pad_end in zip(
        spatial_shape, window.kernel_shape, window.strides, pads, end_pads, strict=False
    ):
        min_size = dim if is_static(dim) else 1
        if stride > 1 and min_size + pad_begin + pad_end < kernel_size:
            return True
    return False


def _convert_pool(analysis: GraphAnalysis, node: ir.Node, x: ir.Value) -> Pool[Operand] | None:
    window = read_window(node, get_attribute(node, "kernel_shape", ()))
    if len(node.outputs) > 1 or get_attribute(node, "ceil_mode") or set(window.dilations) != {1}:
        return None
    spatial_shape = analysis.get_shape(x)[2:]
    pads = window.resolve_pads(spatial_shape)
    if not pads or not all(0 <= pad < size for pad, size in zip(pads, window.kernel_shape * 2, strict=True)):
        return None
    mean_reduction = Reduction.padded_mean if get_attribute(node, "count_include_pad") else Reduction.mean
    if mean_reduction == Reduction.padded_mean and analysis.opset >= _CLIPPED_AVERAGE_OPSET:
        if not any(pads):
            mean_reduction = Reduction.mean
        elif _may_exceed_padded_input(spatial_shape, window, pads):
            return None
    return Pool(
        x=x,
        data_format=DataFormat.NCHW,
        window=np.array(window.kernel_shape),
        strides=np.array(window.strides),
        pads=np.array(pads),
        reduction=Reduction.largest if get_op_type(node) == "MaxPool" else mean_reduction,
    )


def _convert_shuffle(node: ir.Node, x: ir.Value) -> Shuffle[Operand] | None:
    block_size = get_attribute(node, "blocksize", 0)
    mode = ShuffleMode.__members__.get(get_attribute(node, "mode", "DCR"))
    if mode is None or not 1 <= block_size <= MAX_BLOCK_SIZE:
        return None
    to_depth = get_op_type(node) == "SpaceToDepth"
    return Shuffle(x=x, data_format=DataFormat.NCHW, block=block_size, packing=mode, to_depth=to_depth)


def _is_spatial_mean(analysis: GraphAnalysis, node: ir.Node, rank: int) -> bool:
    """Return whether `node` averages over exactly the spatial axes of a channels-first input, and keeps the rank."""
    if get_op_type(node) == "GlobalAveragePool":
        return True
    if get_op_type(node) != "ReduceMean" or not get_attribute(node, "keepdims", 1):
        return False
    axes = analysis.get_argument(node, "axes", 1) or []
    return sorted(axis % rank for axis in axes) == list(range(2, rank))


def to_custom_op(analysis: GraphAnalysis, node: ir.Node | None) -> Op[Operand] | None:
    """Return a custom op whose first output equals that of the standard, channels-first `node`, or None."""
    if node is None or not analysis.allows_custom_resampling:
        return None
    x = get_input(node, 0)
    if x is None or analysis[x].dtype != ir.DataType.FLOAT or analysis.get_shape(node.outputs[0]) is None:
        return None
    input_shape = analysis.get_shape(x) or ()
    if not 3 <= len(input_shape) <= MAX_RANK:
        return None
    if get_op_type(node) in ("MaxPool", "AveragePool"):
        return _convert_pool(analysis, node, x)
    if get_op_type(node) in ("DepthToSpace", "SpaceToDepth"):
        return _convert_shuffle(node, x)
    if _is_spatial_mean(analysis, node, len(input_shape)):
        return None if any(map(analysis.may_be_empty, input_shape[2:])) else Moments(x=x)
    if (resize := read_integer_resize(analysis, node)) and resize.factors[:2] == [1, 1]:
        return Enlarge(x=x, data_format=DataFormat.NCHW, factors=np.array(resize.factors[2:]), sampling=resize.sampling)
    return None


def has_rounding_error(op: Op[Operand] | None) -> bool:
    """Return whether `op`, a result of `to_custom_op`, does arithmetic instead of only selecting input elements."""
    if isinstance(op, Pool):
        return op.reduction != Reduction.largest
    if isinstance(op, Enlarge):
        return op.sampling != Sampling.nearest
    return isinstance(op, Moments)
