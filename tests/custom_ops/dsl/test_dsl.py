"""Views, vectors, records and scratchpads, compiled for this process."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from numba import njit

from custom_ops.dsl.memory import DoublePointer, Float16Pointer, FloatPointer, create_view3d, get_address
from custom_ops.dsl.scratchpad import bind_scratchpad, get_scratchpad_size
from custom_ops.dsl.vector import load, store
from tests.support.systems import ROOT


def test_a_view_indexes_and_slices_as_an_array_does():
    @njit
    def read_elements(address):
        view = create_view3d(FloatPointer(address), (6 * 7, 7))
        return view[2][3][4], view[1::2][1][0][0], view[:, 5][3][1], view[1:, 2::3][2][1][0], view[..., 4:][1][1][1]

    x = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
    assert read_elements(x.ctypes.data) == (x[2, 3, 4], x[3, 0, 0], x[3, 5, 1], x[3, 5, 0], x[1, 1, 5])


@pytest.mark.parametrize(
    ("pointer_class", "dtype"), [(Float16Pointer, np.float16), (FloatPointer, np.float32), (DoublePointer, np.float64)]
)
def test_loads_and_stores_convert_and_access_only_their_lanes(pointer_class, dtype):
    @njit
    def square_lanes(source, target, lane_count):
        value = load(pointer_class(source), 1, lane_count)
        store(FloatPointer(target), 0, value * value, lane_count)

    x = np.arange(300, 317).astype(dtype)
    y = np.zeros(16, np.float32)
    square_lanes(x.ctypes.data, y.ctypes.data, 5)
    np.testing.assert_array_equal(y, [*np.arange(301, 306) ** 2, *[0] * 11])  # Float16 cannot hold these.


class Record(NamedTuple):
    size: int
    scale: float
    shape: tuple[int, int]


def test_replace_changes_only_the_named_fields_of_a_copy():
    @njit
    def replace_fields(record):
        return record._replace(shape=(record.size, 9), scale=2), record

    original = Record(1, 0.5, (3, 4))
    assert replace_fields(original) == (Record(1, 2.0, (1, 9)), original)


def test_a_binder_gets_the_size_that_it_allocates():
    @njit
    def bind_buffers(count, allocator):
        return (
            get_address(allocator.allocate_floats(count)),
            get_address(allocator.allocate_matrix(3, count)[2]),
            get_address(allocator.allocate_array(1, (0, 0))),
        )

    @njit
    def size_and_bind(count):
        return get_scratchpad_size(bind_buffers, count), bind_scratchpad(bind_buffers, count, 640)

    assert size_and_bind(17) == (128 + 256 + 64, (640, 640 + 128 + 2 * 17 * 4, 640 + 128 + 256))


MISTYPED_KERNEL = """
from custom_ops.dsl.memory import DoublePointer, FloatPointer, add_axis
from custom_ops.dsl.vector import load, store
from custom_ops.microkernels.copy import fill_elements
from custom_ops.primitives.statistics import compute_row_moments
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.moments import Moments

def run_kernel(node: Moments[Tensor], x: FloatPointer, sums: DoublePointer) -> None:
    compute_row_moments(add_axis(x, 4), 1, 4, True)
    compute_row_moments(x, 1, 4, True)  # error
    fill_elements(sums, 4, 0.0)  # error
    store(x, load(x, 0), 0)  # error
    fill_elements(node.gamma.data, 4, 0.0)  # error
    fill_elements(node.x.data, 4, node.epsilon)
"""


@pytest.mark.slow
def test_mypy_catches_a_wrong_argument_to_a_kernel_function(tmp_path):
    source = tmp_path / "mistyped.py"
    source.write_text(MISTYPED_KERNEL)
    command = [sys.executable, "-m", "mypy", source]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    actual = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert actual == {number for number, line in enumerate(MISTYPED_KERNEL.splitlines(), 1) if "# error" in line}, (
        report
    )
