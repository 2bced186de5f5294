"""Integer arithmetic on sizes and indices."""

from collections.abc import Iterable

LANES = 16
"""The number of float32 values in a vector, on every instruction set."""

Triple = tuple[int, int, int]
"""A value for the depth, the height and the width."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def align_down(value: int, alignment: int) -> int:
    """Round down to a multiple of `alignment`, which must be a power of two."""
    return value & -alignment


def align_up(value: int, alignment: int) -> int:
    """Round up to a multiple of `alignment`, which must be a power of two."""
    return align_down(value + alignment - 1, alignment)


def compute_padded_stride(element_count: int) -> int:
    """Round `element_count` up to an odd multiple of LANES, so that consecutive rows map to different cache sets."""
    return align_up(element_count, LANES) | LANES


def has_bit(mask: int, index: int) -> bool:
    return (mask >> index) & 1 == 1


def split_range(length: int, part_count: int, part: int) -> tuple[int, int]:
    """Split `range(length)` into nearly equal parts, and return the start and the end of the one with index `part`."""
    return length * part // part_count, length * (part + 1) // part_count


def to_triple(values: Iterable[int], fill: int = 1) -> Triple:
    """Prepend `fill` to fewer than three values. Kernels cannot call this."""
    *_, depth, height, width = fill, fill, *values
    return depth, height, width


def count_elements(shape: Triple) -> int:
    return shape[0] * shape[1] * shape[2]


def unravel_index(index: int, shape: Triple) -> Triple:
    """Convert a row-major index to coordinates."""
    if not index:  # Most shapes have one element, and a division is slow.
        return 0, 0, 0
    row, x = divmod(index, shape[2])
    z, y = divmod(row, shape[1])
    return z, y, x


def replace_axis(values: Triple, axis: int, value: int) -> Triple:
    return value if axis == 0 else values[0], value if axis == 1 else values[1], value if axis == 2 else values[2]
