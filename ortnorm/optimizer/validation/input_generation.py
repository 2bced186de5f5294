"""Generates the deterministic inputs that the differential check runs a region on."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis import dims
from ortnorm.optimizer.analysis.polynomial import create_atom, get_atoms
from ortnorm.optimizer.validation.regions import Region
from ortnorm.report import MatchFailure

Feeds = dict[str, np.ndarray]

OUTLIER_VALUES = {"float16": 1e2, "float32": 1e7, "float64": 1e10}
"""The value that `insert_outlier` writes, by dtype."""

_MAX_ELEMENT_COUNT = 1 << 27
"""No larger input is generated."""
_SHRINK_THRESHOLD = 1 << 16
"""If an input has more elements than this, smaller shapes are tried first."""
_SMALL_EXTENT = 12
_BATCH_EXTENT = 2
_MAX_ASSIGNED_EXTENT = 4096
_LARGE_EXTENTS_BY_RANK = {2: 1024, 3: 1024, 4: 96, 5: 32}
_NOISE_LENGTH = 1_000_003
"""A prime, so that the period of the repeated noise aligns with no axis."""
_NOISE_OFFSET_PER_INPUT = 1009


def iter_noise_feeds(region: Region, min_extent: int = _SMALL_EXTENT) -> Iterator[Feeds]:
    """Yield feeds for `region` in which each dynamic axis but the batch axis has at least `min_extent` elements.

    The full shapes come last. Large shapes are first yielded with smaller spatial axes, for NCHW and then for NHWC,
    unless `region` has shape inputs.
    """
    assignment = _assign_symbolic_dims(region, min_extent)

    def evaluate_dim(dim: dims.Dim) -> int:
        return round(dims.evaluate_dim(dim, assignment))

    analysis = region.analysis
    shapes = [[evaluate_dim(dim) for dim in analysis.get_shape(value)] for value in region.data_inputs]
    evaluate_dims = np.vectorize(evaluate_dim, otypes=[np.int64])
    shape_feeds = {value.name or "": evaluate_dims(analysis.get_contents(value)) for value in region.shape_inputs}
    if not shape_feeds and any(math.prod(shape) > _SHRINK_THRESHOLD for shape in shapes):
        for first_spatial_axis in (2, 1):
            smaller_shapes = _shrink_spatial_axes(shapes, first_spatial_axis)
            if smaller_shapes != shapes:
                yield _create_noise_feeds(region, smaller_shapes)
    yield shape_feeds | _create_noise_feeds(region, shapes)


def iter_fallback_feeds(region: Region) -> Iterator[Feeds]:
    """Yield feeds with guessed shapes, for a region that rejects those of `iter_noise_feeds`.

    The region may require dims to be equal or 1 although the analysis knows of no relation between them.
    """
    shapes = [region.analysis.get_shape(value) for value in region.data_inputs]
    first_shape = shapes[0]

    def create_feeds(extents: dict[dims.Dim, int], default_extent: int) -> Feeds:
        static_shapes = (
            [dim if dims.is_static(dim) else extents.get(dim, default_extent) for dim in shape] for shape in shapes
        )
        return _create_noise_feeds(region, static_shapes)

    if len(first_shape) > 1 and not dims.is_static(first_shape[1]):
        # The length of a vector parameter is likely to be the channel count.
        for channel_count in {tensor.dims[0] for tensor in region.constants if len(tensor.dims) == 1} - {0}:
            yield create_feeds({first_shape[1]: channel_count}, _SMALL_EXTENT)
    for other_extent in (_SMALL_EXTENT, 1):
        yield create_feeds(dict.fromkeys(first_shape, _SMALL_EXTENT), other_extent)
    # A filter with a large receptive field needs long spatial axes.
    yield from iter_noise_feeds(region, _LARGE_EXTENTS_BY_RANK.get(len(first_shape), _SMALL_EXTENT))


def create_pixel_pattern(template: np.ndarray) -> np.ndarray:
    """Return integers in [0, 255] with the shape and dtype of `template`, including a band of 0s and a band of 1s."""
    pixels = np.resize((255 - np.arange(256) * 41) % 256, template.shape).astype(template.dtype)
    rows = np.moveaxis(pixels, min(2, template.ndim - 1), 0)  # Axis 2 is spatial in both NCHW and NHWC.
    band_height = len(rows) // 3
    rows[1 : 1 + band_height] = 0
    rows[1 + band_height : 1 + 2 * band_height] = 1
    return pixels


def insert_outlier(array: np.ndarray) -> np.ndarray:
    """Return a copy of `array` with a very large value at its centre."""
    result = array.copy()
    result[tuple(extent // 2 for extent in array.shape)] = OUTLIER_VALUES[array.dtype.name]
    return result


def _assign_dim(assignment: dict[Any, int], dim: dims.Dim, required_extent: int) -> None:
    """Assign the smallest value to the free atoms of `dim` that makes it at least `required_extent`."""
    atoms = dims.get_free_atoms(dim, assignment)
    for candidate in range(1, _MAX_ASSIGNED_EXTENT if atoms else 0):
        assignment |= dict.fromkeys(atoms, candidate)
        if dims.evaluate_dim(dim, assignment) >= required_extent:
            return


def _assign_equal_dims(assignment: dict[Any, int], group: list[dims.Dim], min_extent: int) -> None:
    """The dim with the fewest possible values sets the extent: one that is known, or else the most complex."""

    def rank_dim(dim: dims.Dim) -> tuple[bool, bool]:
        return bool(dims.get_free_atoms(dim, assignment)), dim in map(create_atom, get_atoms(dim))

    if group:
        first_dim = min(group, key=rank_dim)
        _assign_dim(assignment, first_dim, min_extent)
        for dim in group:
            _assign_dim(assignment, dim, round(dims.evaluate_dim(first_dim, assignment)))


def _assign_symbolic_dims(region: Region, min_extent: int) -> dict[Any, int]:
    """Assign small values to the free atoms of the input shapes, so that each spatial extent is at least `min_extent`.

    The inputs are visited in order, so the dims of later inputs follow from those of the first where possible.
    """
    assignment: dict[Any, int] = {}
    # Each axis gets another extent, so that swapped axes show. Groups that have a static dim go first.
    for index, group in sorted(enumerate(region.equal_dims), key=lambda item: not any(map(dims.is_static, item[1]))):
        _assign_equal_dims(assignment, group, _BATCH_EXTENT + index**2)
    for value in region.data_inputs:
        for axis, dim in enumerate(region.analysis.get_shape(value)):
            _assign_dim(assignment, dim, min_extent + axis if axis else _BATCH_EXTENT)
    return assignment


def _shrink_spatial_axes(shapes: list[list[int]], first_spatial_axis: int) -> list[list[int]]:
    """Divide each spatial axis by the largest power of two that leaves `_SMALL_EXTENT` of each extent above 1."""
    smaller_shapes = [shape.copy() for shape in shapes]
    for axis in range(first_spatial_axis, first_spatial_axis + max(map(len, shapes)) - 2):
        spatial_shapes = [shape for shape in smaller_shapes if axis < first_spatial_axis + len(shape) - 2]
        min_extent = min((shape[axis] for shape in spatial_shapes if shape[axis] > 1), default=1)
        divisor = 1
        while min_extent >= 2 * divisor * _SMALL_EXTENT:
            divisor *= 2
        for shape in spatial_shapes:
            shape[axis] = math.ceil(shape[axis] / divisor)
    return smaller_shapes


@cache
def _get_noise_pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_NOISE_LENGTH, np.float32)


def _create_noise(shape: list[int], dtype: ir.DataType, input_index: int) -> np.ndarray:
    element_count = math.prod(shape)
    if element_count > _MAX_ELEMENT_COUNT:
        raise MatchFailure(
            f"it cannot be checked on an input of {element_count} values; --no-check makes it all the same"
        )
    offset = input_index * _NOISE_OFFSET_PER_INPUT
    noise = _get_noise_pool()[offset:][:element_count]
    if dtype == ir.DataType.BOOL:
        return np.resize(noise > 0, shape)
    # Input 0 is the data. The other inputs may be scales or variances, so they are positive.
    values = noise * 2 + 0.5 if input_index == 0 else np.abs(noise) + 0.5
    return np.resize(values, shape).astype(dtype.numpy(), copy=False)


def _create_noise_feeds(region: Region, shapes: Iterable[list[int]]) -> Feeds:
    feeds = {}
    for input_index, (value, shape) in enumerate(zip(region.data_inputs, shapes, strict=True)):
        dtype = region.analysis[value].dtype
        assert dtype is not None
        feeds[value.name or ""] = _create_noise(shape, dtype, input_index)
    return feeds
