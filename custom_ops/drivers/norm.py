"""Runs any norm from its descriptors: as an op of its own, or as the coefficient tables of a prologue."""

from typing import NamedTuple

from custom_ops.drivers.channel_norm import apply_tables, compute_tables, get_all_groups, run_channel_norm
from custom_ops.drivers.layer_norm import run_layer_norm
from custom_ops.drivers.tiny_planes import has_tiny_planes, run_tiny_plane_norm
from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, View3D, add_axis, cast_like, get_element_bytes, get_stride
from custom_ops.dsl.parallel import Runtime, bind_temporary
from custom_ops.dsl.scratchpad import Allocator, bind_scratchpad
from custom_ops.primitives.channel_norm import NormInput, NormOutput
from custom_ops.primitives.coefficients import allocate_tables, bind_periodic_table, fill_table
from custom_ops.primitives.descriptors import (
    ActivationParams,
    Epilogue,
    NormParams,
    StatisticsKind,
    computes_statistics,
    get_post_ops,
)
from custom_ops.primitives.epilogue import Operands
from custom_ops.primitives.padding import Padding, is_padded
from ortnorm.planning.norm_partition import (
    NormShape,
    compute_period,
    compute_sample_period,
    partition_norm,
    simplify_shape,
)


class NormProblem(NamedTuple):
    """y = pad(epilogue(norm(x))). All tensors have the dtype of `x`, which is passed separately."""

    y: FloatPointer
    shape: NormShape
    norm: NormParams
    epilogue: Epilogue
    padding: Padding
    prepacked_table: int
    """The address of a filled table from `bind_periodic_table`, or 0."""


class PrologueTables(NamedTuple):
    tables: View3D
    """A coefficient table for each sample."""
    period: int


def _bind_tables(counts: tuple[int, int], allocator: Allocator) -> View3D:
    return allocate_tables(counts[0], counts[1], allocator)


def _varies_by_sample(norm: NormParams) -> bool:
    return get_stride(norm.affine.gamma) != 0 or get_stride(norm.affine.beta) != 0


def _fill_constant_tables(
    runtime: Runtime, shape: NormShape, period: int, norm: NormParams, activation: ActivationParams
) -> View3D:
    """Return a table for each sample, without reading the input. Samples with equal parameters share one."""
    table_count = shape.batch_size if _varies_by_sample(norm) else 1
    tables = bind_temporary(runtime, _bind_tables, (table_count, period))
    if not runtime.has_failed():
        for sample in range(table_count):
            fill_table(tables[sample], sample, shape.channels, period, norm, activation)
    return tables if table_count > 1 else add_axis(tables[0], 0)


def compute_prologue_tables(
    runtime: Runtime, x: FloatPointer, shape: NormShape, norm: NormParams, activation: ActivationParams
) -> PrologueTables:
    """The input must have its channels last if `norm` computes statistics. It must not be a layer norm."""
    if not computes_statistics(norm) or not shape.channels * shape.spatial_size:
        period = (
            compute_sample_period(shape, TUNING) if _varies_by_sample(norm) else compute_period(shape.channels, TUNING)
        )
        return PrologueTables(_fill_constant_tables(runtime, shape, period, norm, activation), period)
    partition = partition_norm(shape, True, norm.group_size, TUNING)
    norm_input = NormInput(x, partition, norm.variance_params)
    tables = compute_tables(runtime, norm_input, norm.affine, activation, get_all_groups(partition))
    is_shared = norm.statistics != StatisticsKind.INSTANCE
    return PrologueTables(add_axis(tables[0], 0) if is_shared else tables, partition.table_width)


def run_norm(runtime: Runtime, x: FloatPointer, problem: NormProblem) -> None:
    """It is compiled for each pointer type of `x`, which must not be empty."""
    y, shape, norm, epilogue, padding, prepacked_table = problem
    prefetch_distance = 0
    if not is_padded(padding):
        shape = simplify_shape(shape)
        if shape.batch_size * shape.channels * shape.spatial_size >= TUNING.min_nontemporal_elements:
            prefetch_distance = TUNING.input_prefetch_elements
    operands = Operands(x, cast_like(y, x), cast_like(epilogue.residual, x), cast_like(epilogue.multiplier, x))
    output = NormOutput(operands, get_post_ops(epilogue, prefetch_distance), padding)
    if norm.statistics == StatisticsKind.LAYER:
        run_layer_norm(runtime, shape, norm, epilogue.activation, output)
        return
    if get_element_bytes(x) == FLOAT_BYTES and not is_padded(padding) and has_tiny_planes(shape, norm.group_size):
        float_operands = Operands(FloatPointer(x), y, epilogue.residual, epilogue.multiplier)
        run_tiny_plane_norm(
            runtime, shape, norm, epilogue.activation, NormOutput(float_operands, output.post_ops, padding)
        )
        return
    partition = partition_norm(shape, computes_statistics(norm), norm.group_size, TUNING)
    if computes_statistics(norm):
        run_channel_norm(
            runtime, NormInput(x, partition, norm.variance_params), norm.affine, epilogue.activation, output
        )
        return
    if prepacked_table:
        tables = add_axis(bind_scratchpad(bind_periodic_table, shape.channels, prepacked_table), 0)
    else:
        tables = _fill_constant_tables(runtime, shape, partition.table_width, norm, epilogue.activation)
    apply_tables(runtime, get_all_groups(partition), output, tables)
