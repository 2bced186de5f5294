"""Linear."""

from typing import NamedTuple

from custom_ops.drivers.layer_norm import read_layer_affine
from custom_ops.drivers.linear import LinearProblem, run_linear
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, Pointer, add_axis, allocate_stack, c_string, get_address
from custom_ops.dsl.scratchpad import Allocator, bind_scratchpad, get_scratchpad_size
from custom_ops.microkernels.copy import copy_elements
from custom_ops.op_kernels.broadcasting import broadcast_dims, expand_tensor
from custom_ops.op_kernels.parameters import read_activation, read_affine, read_live_rows
from custom_ops.op_kernels.shapes import allocate_dims, is_present
from custom_ops.primitives.descriptors import Epilogue
from custom_ops.primitives.int16_gemm import Int16Weights, allocate_int16_weights
from custom_ops.primitives.linear import LinearLayer, Projection, RowNorm, quantize_projection
from custom_ops.primitives.statistics import create_variance_params
from custom_ops.runtime.context import PREPACKED_WEIGHTS, KernelContext, overlaps_input
from custom_ops.runtime.node import Tensor
from ortnorm.planning.arithmetic import LANES, Triple, ceil_div
from ortnorm.schemas.common import Precision, ResidualPosition
from ortnorm.schemas.linear import MAX_PROJECTIONS, Linear, RowNormKind
from ortnorm.schemas.packed_weights import WeightFormat
from ortnorm.schemas.schema import MAX_RANK


def _validate_weights(node: Linear[Tensor], context: KernelContext, input_channels: int) -> None:
    row_bytes = LANES * FLOAT_BYTES // (1 if node.weight_format == WeightFormat.float32 else 2)
    for weight, columns in (node.weight, node.columns), (node.weight2, node.columns2), (node.weight3, node.columns3):
        shape = ceil_div(columns, LANES), input_channels, row_bytes
        if columns and (weight.rank != 3 or (weight.dims[0], weight.dims[1], weight.dims[2]) != shape):
            template = c_string("%s must have the shape [%lld, %lld, %lld]")
            context.report_error(template, (weight.name, shape[0], input_channels, row_bytes))
    is_fused = is_present(node.multiplier) or is_present(node.residual) or node.output_norm != RowNormKind.none
    if is_fused and (node.columns2 or node.columns3):
        context.report_error(c_string("multiplier, residual and output_norm need columns2 and columns3 to be 0"))


class _Int16Layout(NamedTuple):
    input_channels: int
    column_counts: Triple


def _bind_int16_weights(layout: _Int16Layout, allocator: Allocator) -> tuple[Int16Weights, Int16Weights, Int16Weights]:
    channels, (columns, columns2, columns3) = layout
    return (
        allocate_int16_weights((channels, columns), allocator),
        allocate_int16_weights((channels, columns2), allocator),
        allocate_int16_weights((channels, columns3), allocator),
    )


def _get_int16_layout(node: Linear[Tensor]) -> _Int16Layout:
    return _Int16Layout(node.weight.dims[1], (node.columns, node.columns2, node.columns3))


def prepack_constants(node: Linear[Tensor], context: KernelContext) -> None:
    """The layer runs in int16 only if this has made an int16 copy of its weights."""
    weights = node.weight, node.weight2, node.weight3
    is_constant = node.weight.is_constant and node.weight2.is_constant and node.weight3.is_constant
    if not (node.precision == Precision.int16 and context.has_fast_int16 and is_constant):
        return
    layout = _get_int16_layout(node)
    _validate_weights(node, context, layout.input_channels)
    if context.allocate_prepacked(PREPACKED_WEIGHTS, get_scratchpad_size(_bind_int16_weights, layout)):
        targets = bind_scratchpad(_bind_int16_weights, layout, context.prepacked[PREPACKED_WEIGHTS])
        for index in range(MAX_PROJECTIONS):
            shape = layout.input_channels, layout.column_counts[index]
            quantize_projection(weights[index].data, node.weight_format, shape, targets[index])


def _read_row_norm(
    context: KernelContext, kind: RowNormKind, epsilon: float, gamma: Tensor, beta: Tensor, channels: int
) -> RowNorm:
    affine = read_affine(context, gamma, beta, channels, 1)
    has_norm = kind != RowNormKind.none
    return RowNorm(
        is_present=has_norm,
        variance_params=create_variance_params(kind == RowNormKind.layer, epsilon, 0.0),
        affine=read_layer_affine(context, affine, channels if has_norm and not context.has_failed() else 0),
    )


def _count_rows(dims: Pointer[int], rank: int) -> int:
    row_count = 1
    for axis in range(rank - 1):
        row_count *= dims[axis]
    return row_count


def _expand_rows(context: KernelContext, tensor: Tensor, dims: Pointer[int], rank: int, channels: int) -> FloatPointer:
    """Return `tensor` with the rows of `dims` and `channels` columns, or null if it is absent."""
    if not is_present(tensor):
        return FloatPointer(0)
    dims[rank - 1] = channels
    return expand_tensor(context, tensor.data, tensor, dims, _count_rows(dims, rank) * channels)


def _allocate_projections(
    node: Linear[Tensor],
    context: KernelContext,
    dims: Pointer[int],
    int16_weights: tuple[Int16Weights, ...],
    projections: Pointer[Projection],
) -> int:
    """Allocate all outputs, fill `projections` for those that have columns, and return their number."""
    rank = node.x.rank
    count = 0
    first_parameter = 0
    weights = node.weight, node.weight2, node.weight3
    for index, columns in enumerate((node.columns, node.columns2, node.columns3)):
        dims[rank - 1] = columns
        y = allocate_dims(context, index, dims if columns else dims[rank - 1 :], rank if columns else 1)
        if columns:
            projections[count] = Projection(
                weights[index].data, int16_weights[index], columns, first_parameter, add_axis(y, columns)
            )
            count += 1
            first_parameter += columns
    return count


def _protect_input(context: KernelContext, problem: LinearProblem) -> FloatPointer:
    """Return `x`, or a copy of it if the caller has bound a later output to the memory of an input."""
    element_count = problem.row_count * problem.layer.input_channels
    for index in range(1, problem.projection_count):
        y = problem.projections[index].y
        if overlaps_input(context, get_address(y[0]), get_address(y[problem.row_count])):
            copy = FloatPointer(context.allocate_temporary(FLOAT_BYTES * element_count))
            if not context.has_failed():
                copy_elements(problem.layer.x, copy, element_count)
            return copy
    return problem.layer.x


def compute_outputs(node: Linear[Tensor], context: KernelContext) -> None:
    rank = node.x.rank
    if not rank or not node.x.dims[rank - 1]:
        context.report_error(c_string("x must have at least one axis and one channel"))
        return
    input_channels = node.x.dims[rank - 1]
    _validate_weights(node, context, input_channels)
    dims = allocate_stack(MAX_RANK, 0)
    for axis in range(rank - 1):
        dims[axis] = node.x.dims[axis]
    dims[rank - 1] = node.columns
    for operand in node.multiplier, node.residual:
        if is_present(operand):
            broadcast_dims(context, dims, rank, operand)
    if dims[rank - 1] != node.columns:
        context.report_error(c_string("multiplier or residual has %lld channels, not 1"), (dims[rank - 1],))

    int16_weights = bind_scratchpad(_bind_int16_weights, _get_int16_layout(node), context.prepacked[PREPACKED_WEIGHTS])
    example = Projection(node.x.data, int16_weights[0], 0, 0, add_axis(node.x.data, 0))
    projections = allocate_stack(MAX_PROJECTIONS, example)
    projection_count = _allocate_projections(node, context, dims, int16_weights, projections)
    row_count = _count_rows(dims, rank)
    if context.has_failed() or not row_count:
        return
    columns = node.columns + node.columns2 + node.columns3
    epilogue = Epilogue(
        multiplier=_expand_rows(context, node.multiplier, dims, rank, columns),
        multiplier_offset=-0.0,
        residual=_expand_rows(context, node.residual, dims, rank, columns),
        adds_before_activation=node.add_residual == ResidualPosition.before,
        activation=read_activation(context, node.activation, node.activation_a, node.activation_b, columns),
    )
    layer = LinearLayer(
        x=_expand_rows(context, node.x, dims, rank, input_channels),
        input_channels=input_channels,
        input_norm=_read_row_norm(context, node.input_norm, node.epsilon, node.gamma, node.beta, input_channels),
        weight_format=node.weight_format,
        is_int16=context.prepacked[PREPACKED_WEIGHTS] != 0,
        affine=read_affine(context, node.scale, node.bias, columns, 1),
        epilogue=epilogue,
        output_norm=_read_row_norm(
            context, node.output_norm, node.output_epsilon, node.output_gamma, node.output_beta, columns
        ),
    )
    if not context.has_failed():
        live_rows = read_live_rows(node.live_rows, row_count)
        problem = LinearProblem(layer, projections, projection_count, row_count, live_rows)
        run_linear(context, problem._replace(layer=layer._replace(x=_protect_input(context, problem))))
