"""Temporary memory. A *binder* is a function that allocates its buffers from an `Allocator`, and returns their views.

It runs once on address 0 to compute the size, and again on the real memory. So sizes and offsets cannot disagree.
"""

from collections.abc import Callable
from typing import Any

from custom_ops.dsl.memory import (
    CACHE_LINE_BYTES,
    DoublePointer,
    FloatPointer,
    Matrix,
    Pointer,
    View3D,
    add_axis,
    copy_to_stack,
    create_pointer,
    create_view3d,
    get_address,
)
from custom_ops.dsl.structs import Struct
from ortnorm.planning.arithmetic import LANES, align_up


class Allocator(Struct):
    """A bump allocator. Every buffer starts at a cache line."""

    next_address: int

    def allocate_array[T](self, count: int, example: T) -> Pointer[T]:
        array = create_pointer(self.next_address, example)
        self.next_address += align_up(get_address(array[count:]) - self.next_address, CACHE_LINE_BYTES)
        return array

    def allocate_floats(self, count: int) -> FloatPointer:
        """The buffer is a whole number of vectors."""
        return FloatPointer(self.allocate_array(align_up(count, LANES) // 2, 0))

    def allocate_doubles(self, count: int) -> DoublePointer:
        """The buffer is a whole number of vectors."""
        return DoublePointer(self.allocate_array(align_up(count, LANES), 0))

    def allocate_matrix(self, row_count: int, row_stride: int) -> Matrix:
        return add_axis(self.allocate_floats(row_count * row_stride), row_stride)

    def allocate_matrices(self, matrix_count: int, matrix_stride: int, row_stride: int) -> View3D:
        return create_view3d(self.allocate_floats(matrix_count * matrix_stride), (matrix_stride, row_stride))


def bind_scratchpad[Params, Buffers](
    binder: Callable[[Params, Allocator], Buffers], params: Params, address: int
) -> Buffers:
    return binder(params, Allocator(copy_to_stack(address)))


def get_scratchpad_size[Params](binder: Callable[[Params, Allocator], object], params: Params) -> int:
    allocator = Allocator(copy_to_stack(0))
    binder(params, allocator)
    return allocator.next_address


def bind_nothing(params: Any, allocator: Allocator) -> int:
    return 0
