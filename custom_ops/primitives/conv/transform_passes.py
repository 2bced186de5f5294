"""Transforms a box between the spatial domain and the transformed domain, with one pass for each axis.

The passes run depth first, so that the intermediate results stay in L1:

    for tile along the depth:
        transform it to the intermediate buffer
        for point: run the remaining passes on that point's slice
"""

from collections.abc import Callable
from typing import NamedTuple

from custom_ops.dsl.memory import FloatPointer, Matrix, Pointer, View4D, add_axis, create_view4d, get_stride
from custom_ops.microkernels.transforms import TransformKind, run_transform
from ortnorm.planning.algorithms import DIRECT
from ortnorm.planning.arithmetic import Triple, compute_padded_stride
from ortnorm.planning.tiling import Tilings, get_last_transformed_axis, is_transformed

PASS_COUNT = 3


class TransformStrides(NamedTuple):
    spatial: Triple
    transformed: Triple
    """The strides of the inner convolution's positions, within one point."""
    point: int


class TransformPass(NamedTuple):
    algorithm: int
    tile_group_count: int
    tile_size: int
    interleave_count: int
    """The interleaved tiles in a tile group."""
    point_count: int
    spatial_stride: int
    transformed_stride: int
    point_stride: int
    intermediate_buffer: FloatPointer
    is_last: bool
    """The axes after the last transformed one must have the same strides in both domains."""


def create_empty_pass() -> TransformPass:
    """Return an example for `allocate_stack`."""
    return TransformPass(0, 0, 0, 0, 0, 0, 0, 0, FloatPointer(0), False)


def _get_intermediate_size(axes: Tilings, axis: int, interleave_counts: Triple, spatial_strides: Triple) -> int:
    if not is_transformed(axes[axis]) or axis >= get_last_transformed_axis(axes):
        return 0
    return axes[axis].point_count * compute_padded_stride(interleave_counts[axis] * spatial_strides[axis])


def compute_intermediate_size(axes: Tilings, interleave_counts: Triple, spatial_strides: Triple) -> int:
    size = 0
    for axis in range(PASS_COUNT):
        size += _get_intermediate_size(axes, axis, interleave_counts, spatial_strides)
    return size


def plan_passes(
    axes: Tilings,
    grid: Triple,
    interleave_counts: Triple,
    strides: TransformStrides,
    intermediate_buffer: FloatPointer,
    passes: Pointer[TransformPass],
) -> None:
    """Fill `passes` for a `grid` of tile groups. `compute_intermediate_size` gives the size of the buffer."""
    point_stride = strides.point
    for axis in range(PASS_COUNT - 1, -1, -1):
        tiling = axes[axis]
        passes[axis] = TransformPass(
            algorithm=tiling.algorithm,
            tile_group_count=grid[axis],
            tile_size=tiling.tile_size,
            interleave_count=interleave_counts[axis],
            point_count=tiling.point_count,
            spatial_stride=strides.spatial[axis],
            transformed_stride=strides.transformed[axis],
            point_stride=point_stride,
            intermediate_buffer=intermediate_buffer,
            is_last=axis == get_last_transformed_axis(axes),
        )
        point_stride *= tiling.point_count
        intermediate_buffer = intermediate_buffer[
            _get_intermediate_size(axes, axis, interleave_counts, strides.spatial) :
        ]


def _apply_transform(algorithm: int, kind: TransformKind, spatial: View4D, transformed: View4D, counts: Triple) -> None:
    is_inverse = kind == TransformKind.OUTPUT
    run_transform(
        algorithm, kind, transformed if is_inverse else spatial, spatial if is_inverse else transformed, counts
    )


def _skip_passes(
    passes: Pointer[TransformPass], kind: TransformKind, spatial: Matrix, transformed: Matrix, box_count: int
) -> None:
    pass


def _create_pass_runner(axis: int) -> Callable[[Pointer[TransformPass], TransformKind, Matrix, Matrix, int], None]:
    """Numba cannot compile this recursion, so each axis gets a closure of its own."""
    run_later_passes = _create_pass_runner(axis + 1) if axis + 1 < PASS_COUNT else _skip_passes

    def run_pass(
        passes: Pointer[TransformPass], kind: TransformKind, spatial: Matrix, transformed: Matrix, box_count: int
    ) -> None:
        current = passes[axis]
        length = current.interleave_count * current.spatial_stride
        tiles = create_view4d(spatial[0], (get_stride(spatial), current.tile_size * length, length))
        tile_group_stride = current.interleave_count * current.transformed_stride
        points = create_view4d(transformed[0], (get_stride(transformed), tile_group_stride, current.point_stride))
        if current.is_last:
            _apply_transform(current.algorithm, kind, tiles, points, (box_count, current.tile_group_count, length))
            return
        intermediate = add_axis(current.intermediate_buffer, compute_padded_stride(length))
        intermediate_tile = add_axis(add_axis(intermediate, 0), 0)
        for box in range(box_count):
            if current.algorithm == DIRECT:
                run_later_passes(passes, kind, tiles[box][:, 0], points[box][:, 0], current.tile_group_count)
                continue
            for tile_group in range(current.tile_group_count):
                tile = tiles[box:, tile_group:]
                if kind != TransformKind.OUTPUT:
                    _apply_transform(current.algorithm, kind, tile, intermediate_tile, (1, 1, length))
                for phase in range(current.interleave_count):
                    phase_intermediate = intermediate[:, phase * current.spatial_stride :]
                    phase_points = points[box][tile_group][:, phase * current.transformed_stride :]
                    run_later_passes(passes, kind, phase_intermediate, phase_points, current.point_count)
                if kind == TransformKind.OUTPUT:
                    _apply_transform(current.algorithm, kind, tile, intermediate_tile, (1, 1, length))

    return run_pass


_run_first_pass = _create_pass_runner(0)


def run_passes(
    passes: Pointer[TransformPass], kind: TransformKind, spatial: FloatPointer, transformed: FloatPointer
) -> None:
    """An OUTPUT transform writes `spatial`, and the other kinds write `transformed`."""
    _run_first_pass(passes, kind, add_axis(spatial, 0), add_axis(transformed, 0), 1)
