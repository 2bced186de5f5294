"""Fills the norm, activation and epilogue descriptors from a node. An invalid input fails the call."""

from custom_ops.dsl.memory import FloatPointer, c_string, create_view3d
from custom_ops.microkernels.activations import count_parameters
from custom_ops.op_kernels.shapes import TensorShape, read_optional_tensor
from custom_ops.primitives.descriptors import (
    ActivationParams,
    AffineParams,
    Epilogue,
    NormParams,
    Parameter,
    StatisticsKind,
    create_affine_norm,
    create_constant_parameter,
    create_identity_affine,
)
from custom_ops.primitives.statistics import VarianceParams
from custom_ops.runtime.context import KernelContext
from custom_ops.runtime.node import Tensor
from ortnorm.schemas.activations import Activation
from ortnorm.schemas.common import AffineOp, ResidualPosition, StatisticsOp
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.inverted_residual import InvertedResidual
from ortnorm.schemas.modulated_norm import ModulatedNorm


def read_parameter(context: KernelContext, tensor: Tensor, channels: int, batch_size: int, default: int) -> Parameter:
    """Pass a `batch_size` of 1 if the parameter must be the same for all samples."""
    if not tensor.size:
        return create_constant_parameter(default)
    is_per_sample = tensor.size == batch_size * channels and tensor.dims[0] == batch_size
    if tensor.size != 1 and tensor.size != channels and not is_per_sample:
        template = c_string("%s has %lld values, which does not fit %lld channels")
        context.report_error(template, (tensor.name, tensor.size, channels))
    return create_view3d(tensor.data, (channels if tensor.size > channels else 0, 1 if tensor.size > 1 else 0))


def read_live_rows(tensor: Tensor, row_count: int) -> FloatPointer:
    """Return null, which means that all rows are live, unless `tensor` has one value for each."""
    return tensor.data if tensor.size == row_count else FloatPointer(0)


def read_affine(context: KernelContext, gamma: Tensor, beta: Tensor, channels: int, batch_size: int) -> AffineParams:
    return AffineParams(
        gamma=read_parameter(context, gamma, channels, batch_size, 1),
        beta=read_parameter(context, beta, channels, batch_size, 0),
        has_gamma=gamma.size > 0,
        has_beta=beta.size > 0,
    )


def read_bias(context: KernelContext, bias: Tensor, channels: int) -> NormParams:
    """Return the norm that only adds `bias`."""
    beta = read_parameter(context, bias, channels, 1, 0)
    return create_affine_norm(create_identity_affine()._replace(beta=beta, has_beta=True))


def read_activation(context: KernelContext, kind: Activation, a: Tensor, b: Tensor, channels: int) -> ActivationParams:
    required_count = 0 if kind == Activation.Swish else count_parameters(kind)
    for index in range(required_count):
        tensor = b if index else a
        if not tensor.size:
            context.report_error(c_string("the activation needs %s"), (tensor.name,))
    return ActivationParams(
        kind, read_parameter(context, a, channels, 1, 1), read_parameter(context, b, channels, 1, 1)
    )


def read_norm_activation(node: AffineOp[Tensor], context: KernelContext, channels: int) -> ActivationParams:
    """Read the activation that follows the node's norm."""
    return read_activation(context, node.activation, node.activation_a, node.activation_b, channels)


def read_variance_params(node: StatisticsOp[Tensor]) -> VarianceParams:
    return VarianceParams(
        node.centered, node.correction, node.epsilon, node.epsilon_outside, min_deviation=0.0, clamped_deviation=0.0
    )


def read_norm(
    node: AffineOp[Tensor], context: KernelContext, statistics: StatisticsKind, channels: int, batch_size: int
) -> NormParams:
    """`batch_size` is as for `read_parameter`. For INSTANCE statistics, each channel is a group."""
    return create_affine_norm(read_affine(context, node.gamma, node.beta, channels, batch_size))._replace(
        statistics=statistics,
        group_size=1 if statistics == StatisticsKind.INSTANCE else 0,
        variance_params=read_variance_params(node),
    )


def read_instance_norm(
    node: AffineOp[Tensor], context: KernelContext, group_count: int, channels: int, batch_size: int
) -> NormParams:
    """If `group_count` is 0, each channel is a group."""
    if group_count and channels % group_count:
        context.report_error(c_string("groups is %lld, which does not divide %lld channels"), (group_count, channels))
    norm = read_norm(node, context, StatisticsKind.INSTANCE, channels, batch_size)
    return norm._replace(group_size=channels // group_count) if group_count else norm


def read_stored_norm(
    node: FusedBatchNorm[Tensor] | ModulatedNorm[Tensor], context: KernelContext, channels: int
) -> NormParams:
    if channels and not (node.mean.size and node.variance.size):
        context.report_error(c_string("mean and variance are needed for stored statistics"))
    return read_norm(node, context, StatisticsKind.STORED, channels, 1)._replace(
        stored_mean=read_parameter(context, node.mean, channels, 1, 0),
        stored_variance=read_parameter(context, node.variance, channels, 1, 1),
    )


def create_epilogue(
    node: AffineOp[Tensor] | InvertedResidual[Tensor], residual: FloatPointer, activation: ActivationParams
) -> Epilogue:
    return Epilogue(
        multiplier=FloatPointer(0),
        multiplier_offset=0.0,
        residual=residual,
        adds_before_activation=node.add_residual == ResidualPosition.before,
        activation=activation,
    )


def read_epilogue(
    node: AffineOp[Tensor], context: KernelContext, shape: TensorShape, activation: ActivationParams
) -> Epilogue:
    """The residual must have `shape`."""
    return create_epilogue(node, read_optional_tensor(context, node.residual, shape), activation)
