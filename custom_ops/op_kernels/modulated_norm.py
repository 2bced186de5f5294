"""ModulatedNorm.

A per-channel scale is merged into gamma and beta. Any other is the multiplier of the epilogue.
"""

from custom_ops.drivers.norm import NormProblem, run_norm
from custom_ops.dsl.memory import FLOAT_BYTES, FloatPointer, allocate_stack, create_view3d
from custom_ops.op_kernels.broadcasting import broadcast_dims, expand_tensor
from custom_ops.op_kernels.parameters import (
    create_epilogue,
    read_instance_norm,
    read_norm,
    read_norm_activation,
    read_stored_norm,
)
from custom_ops.op_kernels.shapes import (
    TensorShape,
    allocate_output,
    count_tensor_elements,
    create_shape,
    get_channel_axis,
    read_input_shape,
    to_norm_shape,
)
from custom_ops.primitives.descriptors import (
    AffineParams,
    Epilogue,
    NormParams,
    Parameter,
    StatisticsKind,
    create_affine_norm,
    create_constant_parameter,
    create_identity_affine,
    create_identity_epilogue,
)
from custom_ops.primitives.padding import create_identity_padding
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.modulated_norm import ModulatedNorm, NormKind
from ortnorm.schemas.schema import MAX_RANK


def _read_modulated_norm(node: ModulatedNorm[Tensor], context: KernelContext, channels: int) -> NormParams:
    if node.over == NormKind.instance:
        return read_instance_norm(node, context, node.groups, channels, 1)
    if node.over == NormKind.stored:
        return read_stored_norm(node, context, channels)
    statistics = StatisticsKind.LAYER if node.over == NormKind.layer else StatisticsKind.BATCH
    return read_norm(node, context, statistics, channels, 1)


def _is_per_channel(tensor: Tensor, shape: TensorShape) -> bool:
    """It may vary by sample too."""
    channels = tensor.dims[get_channel_axis(shape.rank, shape.channels_last)]
    return channels == shape.channels and tensor.size == tensor.dims[0] * channels


def _view_parameter(tensor: Tensor, channels: int) -> Parameter:
    return create_view3d(tensor.data, (channels if tensor.dims[0] > 1 else 0, 1))


def _merge_modulation(
    node: ModulatedNorm[Tensor], context: KernelContext, shape: TensorShape, affine: AffineParams, shift: Parameter
) -> AffineParams:
    scale = _view_parameter(node.scale, shape.channels)
    buffer = FloatPointer(context.allocate_temporary(2 * FLOAT_BYTES * shape.batch_size * shape.channels))
    gamma = create_view3d(buffer, (shape.channels, 1))
    beta = gamma[shape.batch_size :]
    if not context.has_failed():
        for sample in range(shape.batch_size):
            for channel in range(shape.channels):
                factor = scale[sample][channel][0] + node.scale_offset
                gamma[sample][channel][0] = affine.gamma[0][channel][0] * factor
                beta[sample][channel][0] = affine.beta[0][channel][0] * factor + shift[sample][channel][0]
    return AffineParams(gamma, beta, has_gamma=True, has_beta=True)


def _run_unpadded_norm(
    context: KernelContext, x: FloatPointer, y: FloatPointer, shape: TensorShape, norm: NormParams, epilogue: Epilogue
) -> None:
    if not context.has_failed():
        padding = create_identity_padding(shape.spatial_shape)
        run_norm(context, x, NormProblem(y, to_norm_shape(shape), norm, epilogue, padding, prepacked_table=0))


def compute_outputs(node: ModulatedNorm[Tensor], context: KernelContext) -> None:
    shape = read_input_shape(node, context)
    has_residual = node.residual.rank > 1 or node.residual.size > 0
    dims = allocate_stack(MAX_RANK, 0)
    for axis in range(MAX_RANK):
        dims[axis] = node.x.dims[axis]
    broadcast_dims(context, dims, shape.rank, node.scale)
    if has_residual:
        broadcast_dims(context, dims, shape.rank, node.residual)
    output_shape = create_shape(dims, shape.rank, shape.channels_last)
    output_size = count_tensor_elements(output_shape)
    norm = _read_modulated_norm(node, context, shape.channels)
    epilogue = create_epilogue(node, FloatPointer(0), read_norm_activation(node, context, shape.channels))
    y = allocate_output(context, 0, output_shape)
    if context.has_failed() or not output_size:
        return

    has_per_sample_tables = node.over in (NormKind.instance, NormKind.layer)
    if output_shape == shape and has_per_sample_tables and _is_per_channel(node.scale, shape):
        shift = create_constant_parameter(0)
        if has_residual and epilogue.adds_before_activation and _is_per_channel(node.residual, shape):
            shift = _view_parameter(node.residual, shape.channels)
            has_residual = False
        norm = norm._replace(affine=_merge_modulation(node, context, shape, norm.affine, shift))
    else:
        multiplier = expand_tensor(context, node.scale.data, node.scale, dims, output_size)
        epilogue = epilogue._replace(multiplier=multiplier, multiplier_offset=node.scale_offset)
    if has_residual:
        epilogue = epilogue._replace(
            residual=expand_tensor(context, node.residual.data, node.residual, dims, output_size)
        )

    x = node.x.data
    if output_shape != shape:  # The output is larger than `x`, which is normalized first and then expanded.
        normalized = FloatPointer(context.allocate_temporary(FLOAT_BYTES * node.x.size))
        _run_unpadded_norm(context, x, normalized, shape, norm, create_identity_epilogue())
        x = expand_tensor(context, normalized, node.x, dims, output_size)
        norm = create_affine_norm(create_identity_affine())
    _run_unpadded_norm(context, x, y, output_shape, norm, epilogue)
