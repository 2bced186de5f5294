"""The weighted sum of a few rows."""

from custom_ops.dsl.jit import always_inline
from custom_ops.dsl.memory import FloatPointer, Pointer
from custom_ops.dsl.vector import load, store
from ortnorm.planning.arithmetic import LANES


@always_inline
def blend_rows(
    rows: Pointer[FloatPointer], weights: FloatPointer, row_count: int, length: int, target: FloatPointer
) -> None:
    if length < LANES:
        for offset in range(length):
            target[offset] = rows[0][offset] * weights[0]
            for row in range(1, row_count):
                target[offset] += rows[row][offset] * weights[row]
        return
    for start in range(0, length, LANES):
        offset = min(start, length - LANES)  # The last vector overlaps the previous one.
        total = load(rows[0], offset) * weights[0]
        for row in range(1, row_count):
            total += load(rows[row], offset) * weights[row]
        store(target, offset, total)
