"""One tile of a linear layer, on one thread. Its rows are any ascending list, so that dead rows cost nothing.

normalize the rows into the scratchpad, if there is an input norm
scale the rows to int16, if the layer has that precision
for chunk of columns:
    multiply_chunks, into the output, and finish_tile

With dead rows, a scale or a multiplier, the product goes into the scratchpad instead, and `apply_epilogue` writes each
run of consecutive rows.
"""

from typing import NamedTuple

from custom_ops.dsl.link_constants import TUNING
from custom_ops.dsl.memory import (
    BFloat16Pointer,
    Float16Pointer,
    FloatPointer,
    Matrix,
    Pointer,
    add_axis,
    create_view3d,
)
from custom_ops.dsl.scratchpad import Allocator
from custom_ops.microkernels.copy import copy_elements
from custom_ops.microkernels.epilogue import LayerAffine, Tile, create_post_ops
from custom_ops.microkernels.output import EpilogueRows, StoreOps, create_plain_store
from custom_ops.primitives.coefficients import allocate_tables, fill_table, get_coefficients
from custom_ops.primitives.descriptors import ActivationParams, AffineParams, Epilogue, create_affine_norm, get_post_ops
from custom_ops.primitives.epilogue import Operands, apply_epilogue
from custom_ops.primitives.gemm import MatrixRows, multiply_chunks
from custom_ops.primitives.int16_gemm import (
    Int16Rows,
    Int16Weights,
    allocate_int16_rows,
    multiply_int16_blocks,
    quantize_rows,
    quantize_weights,
    select_columns,
)
from custom_ops.primitives.layer_epilogue import LayerEpilogue, OutputTile, create_store_ops, finish_tile
from custom_ops.primitives.layer_norm import (
    LayerNormParams,
    LayerNormScratchpad,
    bind_layer_norm_scratchpad,
    compute_layer_norm_tile,
)
from custom_ops.primitives.statistics import VarianceParams
from ortnorm.planning.arithmetic import LANES, align_up, ceil_div, compute_padded_stride
from ortnorm.planning.norm_partition import NormShape
from ortnorm.planning.row_partition import GEMM_ROW_MULTIPLE, choose_chunk_channels, split_aligned_range
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.packed_weights import WeightFormat

_NORM_BLOCK_ROWS = 8
_COLUMN_MULTIPLE = 4 * LANES
"""The most columns that one microkernel computes. It divides `linear_tile_columns`."""


class RowNorm(NamedTuple):
    is_present: bool
    variance_params: VarianceParams
    affine: LayerAffine[Matrix]


class Projection(NamedTuple):
    weights: FloatPointer
    """They are packed, and must be cast to the layer's `weight_format`."""
    int16_weights: Int16Weights
    """They are used instead if the layer `is_int16`."""
    column_count: int
    first_parameter: int
    """The index of its first column in the scale, the bias and the activation's parameters."""
    y: Matrix


class LinearLayer(NamedTuple):
    x: FloatPointer
    input_channels: int
    input_norm: RowNorm
    weight_format: WeightFormat
    is_int16: bool
    affine: AffineParams
    """The scale and the bias."""
    epilogue: Epilogue
    output_norm: RowNorm


class RowList(NamedTuple):
    indices: Pointer[int]
    row_count: int
    has_gaps: bool
    """Whether the layer has any dead rows. All its tiles then take the same path, and so round alike."""


class LinearInput(NamedTuple):
    """The rows that the weights multiply."""

    floats: MatrixRows
    int16: Int16Rows


class LinearScratchpad(NamedTuple):
    normalized: FloatPointer
    """The rows after the input norm, or a few rows before the output norm."""
    statistics: LayerNormScratchpad
    row_offsets: Pointer[int]
    int16_rows: Int16Rows
    output_offsets: Pointer[int]
    sums: Matrix
    table: Matrix


def bind_linear_scratchpad(layer: LinearLayer, tile_shape: tuple[int, int], allocator: Allocator) -> LinearScratchpad:
    row_count, column_count = tile_shape
    input_elements = row_count * layer.input_channels if layer.input_norm.is_present else 0
    output_elements = min(row_count, _NORM_BLOCK_ROWS) * column_count if layer.output_norm.is_present else 0
    chunk_columns = min(column_count, TUNING.linear_tile_columns)
    return LinearScratchpad(
        normalized=allocator.allocate_floats(max(input_elements, output_elements)),
        statistics=bind_layer_norm_scratchpad(_NORM_BLOCK_ROWS, allocator),
        row_offsets=allocator.allocate_array(row_count, 0),
        int16_rows=allocate_int16_rows(row_count if layer.is_int16 else 0, layer.input_channels, allocator),
        output_offsets=allocator.allocate_array(row_count, 0),
        sums=allocator.allocate_matrix(row_count, compute_padded_stride(chunk_columns)),
        table=allocate_tables(1, chunk_columns, allocator)[0],
    )


def _count_consecutive_rows(rows: RowList, start: int, max_count: int) -> int:
    end = start + 1
    while end < min(rows.row_count, start + max_count) and rows.indices[end] == rows.indices[end - 1] + 1:
        end += 1
    return end - start


def _normalize_rows(
    norm: RowNorm, source: FloatPointer, target: FloatPointer, shape: tuple[int, int], scratchpad: LayerNormScratchpad
) -> None:
    row_count, channels = shape
    params = LayerNormParams(
        shape=NormShape(1, channels, row_count, True),
        operands=Operands(source, target, source, source),
        variance_params=norm.variance_params,
        affine=norm.affine,
        activation_a=norm.affine.gamma[0],  # They are not used, but must be readable.
        activation_b=norm.affine.gamma[0],
        post_ops=create_post_ops(Activation.None_),
    )
    compute_layer_norm_tile(params, 0, 0, row_count, scratchpad)


def prepare_input(layer: LinearLayer, rows: RowList, scratchpad: LinearScratchpad) -> LinearInput:
    """Without an input norm, float32 rows are read in place."""
    channels = layer.input_channels
    has_norm = layer.input_norm.is_present
    start = 0
    while has_norm and start < rows.row_count:
        count = _count_consecutive_rows(rows, start, _NORM_BLOCK_ROWS)
        source = layer.x[rows.indices[start] * channels :]
        target = scratchpad.normalized[start * channels :]
        _normalize_rows(layer.input_norm, source, target, (count, channels), scratchpad.statistics)
        start += count
    for index in range(rows.row_count):
        scratchpad.row_offsets[index] = (index if has_norm else rows.indices[index]) * channels
    data = scratchpad.normalized if has_norm else layer.x
    floats = MatrixRows(data, scratchpad.row_offsets, rows.row_count, GEMM_ROW_MULTIPLE * channels)
    if layer.is_int16:
        quantize_rows(floats, channels, scratchpad.int16_rows)
    return LinearInput(floats, scratchpad.int16_rows)


def normalize_output(layer: LinearLayer, projection: Projection, rows: RowList, scratchpad: LinearScratchpad) -> None:
    """Apply the output norm to rows whose columns are all complete."""
    channels = projection.column_count
    start = 0
    while start < rows.row_count:
        count = _count_consecutive_rows(rows, start, _NORM_BLOCK_ROWS)
        y = projection.y[rows.indices[start]]
        copy_elements(y, scratchpad.normalized, count * channels)  # The epilogue microkernel cannot work in place.
        _normalize_rows(layer.output_norm, scratchpad.normalized, y, (count, channels), scratchpad.statistics)
        start += count


def _multiply_columns(
    layer: LinearLayer, weights: FloatPointer, x: MatrixRows, tile: OutputTile, store_ops: StoreOps
) -> None:
    channels = layer.input_channels
    panels = create_view3d(weights, (channels * LANES, LANES))[tile.first_channel // LANES :]
    chunk_channels = choose_chunk_channels(channels, TUNING.linear_chunk_channels)
    multiply_chunks(x, panels, (channels, tile.channel_count), chunk_channels, tile.data, store_ops)


def _multiply_tile(
    layer: LinearLayer, projection: Projection, x: LinearInput, tile: OutputTile, store_ops: StoreOps
) -> None:
    if layer.is_int16:
        weights = select_columns(projection.int16_weights, tile.first_channel)
        shape = tile.row_count, layer.input_channels, tile.channel_count
        multiply_int16_blocks(x.int16, weights, shape, tile.data, store_ops)
    elif layer.weight_format == WeightFormat.float16:
        _multiply_columns(layer, Float16Pointer(projection.weights), x.floats, tile, store_ops)
    elif layer.weight_format == WeightFormat.bfloat16:
        _multiply_columns(layer, BFloat16Pointer(projection.weights), x.floats, tile, store_ops)
    else:
        _multiply_columns(layer, projection.weights, x.floats, tile, store_ops)


def quantize_projection(
    weights: FloatPointer, weight_format: WeightFormat, shape: tuple[int, int], target: Int16Weights
) -> None:
    strides = shape[0] * LANES, LANES
    if weight_format == WeightFormat.float16:
        quantize_weights(create_view3d(Float16Pointer(weights), strides), shape, target)
    elif weight_format == WeightFormat.bfloat16:
        quantize_weights(create_view3d(BFloat16Pointer(weights), strides), shape, target)
    else:
        quantize_weights(create_view3d(weights, strides), shape, target)


def _fill_coefficients(layer: LinearLayer, first_parameter: int, column_count: int, table: Matrix) -> None:
    gamma, beta, _, _ = layer.affine
    affine = layer.affine._replace(gamma=gamma[:, first_parameter:], beta=beta[:, first_parameter:])
    kind, a, b = layer.epilogue.activation
    activation = ActivationParams(kind, a[:, first_parameter:], b[:, first_parameter:])
    fill_table(table, 0, column_count, column_count, create_affine_norm(affine), activation)


def _select_output_columns(layer: LinearLayer, projection: Projection, start: int, end: int) -> Tile:
    """Return these columns of the output and its operands, with all their rows."""
    y = projection.y[:, start:]
    residual = add_axis(layer.epilogue.residual, projection.column_count)[:, start:]
    multiplier = add_axis(layer.epilogue.multiplier, projection.column_count)[:, start:]
    return Tile(y, y, residual, multiplier, 0, end - start)


def _compute_unstaged(
    layer: LinearLayer, projection: Projection, x: LinearInput, tile: OutputTile, table: Matrix
) -> None:
    epilogue = LayerEpilogue(table[:, -tile.first_channel :], get_post_ops(layer.epilogue, 0))
    _multiply_tile(layer, projection, x, tile, create_store_ops(epilogue, tile, False))
    finish_tile(epilogue, tile)


def _store_runs(layer: LinearLayer, columns: Tile, rows: RowList, scratchpad: LinearScratchpad) -> None:
    start = 0
    while start < rows.row_count:
        row = rows.indices[start]
        tile = Tile(
            source=scratchpad.sums[start:],
            target=columns.target[row:],
            residual=columns.residual[row:],
            multiplier=columns.multiplier[row:],
            row_count=_count_consecutive_rows(rows, start, rows.row_count),
            column_count=columns.column_count,
        )
        apply_epilogue(tile, get_coefficients(scratchpad.table, 0), None, get_post_ops(layer.epilogue, 0))
        start += tile.row_count


def compute_linear_tile(
    layer: LinearLayer,
    projection: Projection,
    x: LinearInput,
    rows: RowList,
    column_range: tuple[int, int],
    scratchpad: LinearScratchpad,
) -> None:
    """Compute all but the output norm. `x` is from `prepare_input`, and `column_range` starts at a panel."""
    post_ops = get_post_ops(layer.epilogue, 0)
    is_staged = rows.has_gaps or layer.affine.has_gamma or post_ops.has_multiplier
    for index in range(rows.row_count if is_staged else 0):
        scratchpad.output_offsets[index] = rows.indices[index] * projection.column_count
    first_column, end_column = column_range
    chunk_count = ceil_div(end_column - first_column, TUNING.linear_tile_columns)
    for chunk in range(chunk_count):
        start, end = split_aligned_range(end_column - first_column, _COLUMN_MULTIPLE, chunk_count, chunk)
        start += first_column
        columns = _select_output_columns(layer, projection, start, first_column + end)
        _fill_coefficients(layer, projection.first_parameter + start, columns.column_count, scratchpad.table)
        row = rows.indices[0]
        tile = OutputTile(columns.target[row:], columns.residual[row:], rows.row_count, start, columns.column_count)
        if not is_staged:
            _compute_unstaged(layer, projection, x, tile, scratchpad.table)
            continue
        operand = columns.multiplier if post_ops.has_multiplier else columns.target
        operand = columns.residual if post_ops.adds_after_activation else operand
        epilogue_rows = EpilogueRows(scratchpad.output_offsets, columns.target[0], operand[0])
        sums = tile._replace(data=scratchpad.sums, channel_count=align_up(columns.column_count, LANES // 2))
        _multiply_tile(layer, projection, x, sums, create_plain_store(False)._replace(epilogue_rows=epilogue_rows))
        _store_runs(layer, columns, rows, scratchpad)
