"""Copies and fills. They are inlined, because most rows are too short to pay for a call to the C library."""

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, allocate_stack
from custom_ops.dsl.vector import Vec, load, store, to_float32
from ortnorm.planning.arithmetic import LANES


@always_inline
def copy_elements(source: FloatPointer, target: FloatPointer, count: int) -> None:
    if count == 1:
        target[0] = source[0]
    elif count < LANES:
        for index in range(count):
            target[index] = source[index]
    else:
        for start in range(0, count, LANES):
            offset = min(start, count - LANES)  # The last vector overlaps the previous one.
            store(target, offset, load(source, offset))


@always_inline
def store_partial_vector(target: FloatPointer, value: Vec, lane_count: int) -> None:
    """Copy 8, 4, 2 and 1 lanes, by the bits of `lane_count`. A masked store is slower on some processors."""
    lanes = FloatPointer(allocate_stack(LANES, to_float32(0)))
    store(lanes, 0, value)
    offset = 0
    for width in 8, 4, 2, 1:
        if lane_count & width:
            for lane in range(width):
                target[offset + lane] = lanes[offset + lane]
            offset += width


def fill_elements(target: FloatPointer, count: int, value: float) -> None:
    for index in range(count):
        target[index] = value


def repeat_elements(values: FloatPointer, count: int, total_count: int) -> None:
    """Repeat the first `count` values until there are `total_count`."""
    filled_count = count
    while filled_count < total_count:
        copy_count = min(filled_count, total_count - filled_count)
        target = values[filled_count:]
        for index in range(copy_count):
            target[index] = values[index]
        filled_count += copy_count
