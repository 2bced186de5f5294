"""Coefficient tables for the epilogue microkernel. A table has one row for each coefficient, indexed by channel."""

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FloatPointer, Matrix, View3D, get_stride
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.dsl.vector import to_float32
from custom_ops.microkernels.activations import count_parameters
from custom_ops.microkernels.copy import copy_elements, fill_elements, repeat_elements
from custom_ops.microkernels.epilogue import EpilogueCoefficients
from custom_ops.primitives.descriptors import ActivationParams, NormParams, StatisticsKind
from custom_ops.primitives.epilogue import Coefficients
from custom_ops.primitives.statistics import compute_deviation, create_variance_params
from ortnorm.planning.arithmetic import LANES, round_up
from ortnorm.planning.norm_partition import compute_period

_ROW_COUNT = len(EpilogueCoefficients._fields)


def allocate_tables(table_count: int, width: int, allocator: Allocator) -> View3D:
    row_stride = round_up(width, LANES)
    return allocator.allocate_matrices(table_count, _ROW_COUNT * row_stride, row_stride)


def bind_periodic_table(channels: int, allocator: Allocator) -> Matrix:
    """Allocate a table whose channels repeat to `compute_period`."""
    return allocate_tables(1, compute_period(channels, TUNING), allocator)[0]


def get_coefficients(table: Matrix, first_channel: int) -> Coefficients:
    rows = table[:, first_channel:]
    return EpilogueCoefficients(center=rows[0], scale=rows[1], shift=rows[2], a=rows[3], b=rows[4])


def set_coefficients(coefficients: Coefficients, index: int, mean: float, scale: float, shift: float) -> None:
    coefficients.center[index] = mean
    coefficients.scale[index] = scale
    coefficients.shift[index] = shift + (to_float32(mean) - mean) * scale


def _expand_parameter(values: Matrix, channels: int, target: FloatPointer) -> None:
    if get_stride(values):
        copy_elements(values[0], target, channels)
    else:
        fill_elements(target, channels, values[0][0])


def complete_table(table: Matrix, activation: ActivationParams, first_channel: int, channels: int, width: int) -> None:
    """Add the activation's parameters from `first_channel` on, and repeat all rows to `width`."""
    coefficients = get_coefficients(table, 0)
    for row in (coefficients.center, coefficients.scale, coefficients.shift):
        repeat_elements(row, channels, width)
    if count_parameters(activation.kind):
        for row, values in ((coefficients.a, activation.a[0]), (coefficients.b, activation.b[0])):
            _expand_parameter(values[first_channel:], channels, row)
            repeat_elements(row, channels, width)


def fill_table(
    table: Matrix, sample: int, channels: int, width: int, norm: NormParams, activation: ActivationParams
) -> None:
    """Fill the table of a norm that has stored statistics. Any other statistics are ignored."""
    coefficients = get_coefficients(table, 0)
    gamma = norm.affine.gamma[sample]
    if norm.statistics == StatisticsKind.STORED:
        params = create_variance_params(True, norm.variance_params.epsilon, norm.variance_params.epsilon_outside)
        for channel in range(channels):
            deviation = compute_deviation(params, norm.stored_variance[0][channel][0], 1.0)
            coefficients.scale[channel] = gamma[channel][0] / deviation
    else:
        _expand_parameter(gamma, channels, coefficients.scale)
    _expand_parameter(norm.stored_mean[0], channels, coefficients.center)
    _expand_parameter(norm.affine.beta[sample], channels, coefficients.shift)
    complete_table(table, activation, 0, channels, width)


def fill_periodic_table(table: Matrix, channels: int, norm: NormParams, activation: ActivationParams) -> None:
    """`table` is from `bind_periodic_table`."""
    fill_table(table, 0, channels, compute_period(channels, TUNING), norm, activation)
