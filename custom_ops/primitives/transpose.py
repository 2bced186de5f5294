"""Transposes one tile, a square at a time."""

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import Matrix
from custom_ops.dsl.vector import transpose_square
from ortnorm.planning.arithmetic import ceil_div

_LARGE_SQUARE = 8
_SMALL_SQUARE = 4


@always_inline
def _transpose_squares(size: int, source: Matrix, height: int, width: int, target: Matrix) -> None:
    """The inner loop runs along the longer axis. The last square along each axis overlaps the previous one."""
    short_length = min(height, width)
    long_length = max(height, width)
    for outer in range(ceil_div(short_length, size)):
        short_index = min(outer * size, short_length - size)
        for inner in range(ceil_div(long_length, size)):
            long_index = min(inner * size, long_length - size)
            row, column = (long_index, short_index) if height > width else (short_index, long_index)
            if size == _LARGE_SQUARE:
                transpose_square(source[row:, column:], target[column:, row:], _LARGE_SQUARE)
            elif size == _SMALL_SQUARE:
                transpose_square(source[row:, column:], target[column:, row:], _SMALL_SQUARE)
            else:
                target[column][row] = source[row][column]


def transpose_tile(source: Matrix, height: int, width: int, target: Matrix) -> None:
    if min(height, width) >= _LARGE_SQUARE:
        _transpose_squares(_LARGE_SQUARE, source, height, width, target)
    elif min(height, width) >= _SMALL_SQUARE:
        _transpose_squares(_SMALL_SQUARE, source, height, width, target)
    else:
        _transpose_squares(1, source, height, width, target)
