"""How an algorithm tiles one axis of a convolution.

After the input transform, the remaining work at each point is a direct convolution, called the *inner* one.

| Kernel       | The input transform reads              | The inner kernel has                    |
|--------------|----------------------------------------|-----------------------------------------|
| plain        | one tile                               | one tap                                 |
| dilated by d | d interleaved tiles                    | one tap, at d positions                 |
| strided by s | a tile of each of s interleaved phases | s taps at stride s, which sum them      |
| transposed   | one tile                               | s taps, one for each phase of an output |

The tiles that are transformed together are a *tile group*. With the direct algorithm, that is one window position.
"""

from typing import NamedTuple

from ortnorm.planning.algorithms import ALGORITHMS, DIRECT, AlgorithmFamily, count_tile_outputs
from ortnorm.planning.arithmetic import Triple, ceil_div, replace_axis
from ortnorm.planning.geometry import AxisWindow, ConvDescriptor, compute_input_extent, get_axis_window


class AxisTiling(NamedTuple):
    algorithm: int
    """An index into ALGORITHMS."""
    tile_size: int
    """The number of inner positions that one tile yields."""
    point_count: int
    rows_per_group: int
    """The number of GEMM rows for each tile group."""
    output_shift: int
    """How far before output 0 the first tile group starts."""
    outer: AxisWindow
    """Its positions are the tile groups."""
    inner: AxisWindow


Tilings = tuple[AxisTiling, AxisTiling, AxisTiling]


def is_transformed(tiling: AxisTiling) -> bool:
    return tiling.algorithm != DIRECT


def count_phase_taps(descriptor: ConvDescriptor, axis: int) -> int:
    """Return the largest number of taps in one phase of the stride."""
    return ceil_div(descriptor.kernel_shape[axis], descriptor.strides[axis])


def is_candidate(descriptor: ConvDescriptor, axis: int, algorithm_index: int) -> bool:
    """Return whether the algorithm can compute `axis`, and none with the same tile length does so more cheaply."""
    if algorithm_index == DIRECT:
        return True
    algorithm = ALGORITHMS[algorithm_index]
    kernel_size = descriptor.kernel_shape[axis]
    stride = descriptor.strides[axis]
    dilation = descriptor.dilations[axis]
    tap_count = count_phase_taps(descriptor, axis)
    if tap_count == 1 or kernel_size < stride or (axis == 2 and descriptor.pixels_per_vector > 1):
        return False
    if algorithm.family == AlgorithmFamily.UPSAMPLED_TOOM_COOK:
        return descriptor.is_upsampled_2x and kernel_size == algorithm.tap_count and stride == dilation == 1
    is_best_fit = tap_count == algorithm.tap_count
    if algorithm.family == AlgorithmFamily.FOURIER:
        previous = ALGORITHMS[algorithm_index - 1]
        fits_previous = previous.input_count == algorithm.input_count and tap_count <= previous.tap_count
        is_best_fit = 3 < tap_count <= algorithm.tap_count and not fits_previous
    return is_best_fit and min(stride, dilation) == 1


def create_tiling(descriptor: ConvDescriptor, axis: int, algorithm_index: int) -> AxisTiling:
    if algorithm_index == DIRECT:
        window = get_axis_window(descriptor, axis)
        return AxisTiling(algorithm_index, 1, 1, rows_per_group=1, output_shift=0, outer=window, inner=window)
    algorithm = ALGORITHMS[algorithm_index]
    stride = descriptor.strides[axis]
    dilation = descriptor.dilations[axis]
    tile_size = count_tile_outputs(algorithm)
    if descriptor.is_transposed:
        first_position, output_shift = divmod(descriptor.crop[axis], stride)
        start = first_position + 1 - count_phase_taps(descriptor, axis)
        outer = AxisWindow(tile_size * stride, tile_size, start, algorithm.input_count, phase_count=1, tap_count=1)
        inner = AxisWindow(output_count=stride, stride=1, start=0, extent=1, phase_count=stride, tap_count=stride)
        return AxisTiling(algorithm_index, tile_size, algorithm.point_count, 1, output_shift, outer, inner)
    output_count = tile_size * dilation
    extent = algorithm.input_count * stride * dilation
    outer = AxisWindow(output_count, output_count * stride, start=0, extent=extent, phase_count=1, tap_count=1)
    inner = AxisWindow(output_count=1, stride=stride, start=0, extent=stride, phase_count=1, tap_count=stride)
    return AxisTiling(algorithm_index, tile_size, algorithm.point_count, dilation, 0, outer, inner)


def create_tilings(descriptor: ConvDescriptor, algorithms: Triple) -> Tilings:
    return (
        create_tiling(descriptor, 0, algorithms[0]),
        create_tiling(descriptor, 1, algorithms[1]),
        create_tiling(descriptor, 2, algorithms[2]),
    )


def create_inner_descriptor(descriptor: ConvDescriptor, axes: Tilings) -> ConvDescriptor:
    kernel_shape = descriptor.kernel_shape
    dilations = descriptor.dilations
    crop = descriptor.crop
    for axis in range(3):
        if is_transformed(axes[axis]):
            kernel_shape = replace_axis(kernel_shape, axis, descriptor.strides[axis])
            dilations = replace_axis(dilations, axis, 1)
            crop = replace_axis(crop, axis, 0)
    return descriptor._replace(kernel_shape=kernel_shape, dilations=dilations, crop=crop)


def count_tile_groups(tiling: AxisTiling, output_size: int) -> int:
    return ceil_div(output_size + tiling.output_shift, tiling.outer.output_count)


def compute_tile_grid(axes: Tilings, output_shape: Triple) -> Triple:
    """Return the number of tile groups along each axis."""
    return (
        count_tile_groups(axes[0], output_shape[0]),
        count_tile_groups(axes[1], output_shape[1]),
        count_tile_groups(axes[2], output_shape[2]),
    )


def compute_input_shape(axes: Tilings, grid: Triple) -> Triple:
    """Return the shape of the padded input that a `grid` of tile groups reads."""
    return (
        compute_input_extent(axes[0].outer, grid[0]),
        compute_input_extent(axes[1].outer, grid[1]),
        compute_input_extent(axes[2].outer, grid[2]),
    )


def compute_inner_extent(tiling: AxisTiling, tile_group_count: int) -> int:
    """Return the length of the inner convolution's input."""
    return compute_input_extent(tiling.inner, tile_group_count * tiling.rows_per_group)


def get_last_transformed_axis(axes: Tilings) -> int:
    """Return 0 if no axis is transformed."""
    return 2 if is_transformed(axes[2]) else 1 if is_transformed(axes[1]) else 0


def count_points(axes: Tilings) -> int:
    return axes[0].point_count * axes[1].point_count * axes[2].point_count


def get_inner_tap_counts(axes: Tilings) -> Triple:
    return axes[0].inner.tap_count, axes[1].inner.tap_count, axes[2].inner.tap_count


def get_phase_counts(axes: Tilings) -> Triple:
    return axes[0].inner.phase_count, axes[1].inner.phase_count, axes[2].inner.phase_count


def count_rows_per_group(axes: Tilings) -> int:
    return axes[0].rows_per_group * axes[1].rows_per_group * axes[2].rows_per_group


def count_rows(axes: Tilings, grid: Triple) -> int:
    """Count the GEMM rows of a `grid` of tile groups."""
    return grid[0] * grid[1] * grid[2] * count_rows_per_group(axes)
