"""Emits a norm as standard ops of the model's opset.

Instance, group and batch-statistics norms all become InstanceNormalization. ONNX Runtime expands GroupNormalization
into a chain that is inaccurate for a large mean, and few runtimes support BatchNormalization in training mode.
"""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.polynomial import Expression
from ortnorm.optimizer.matchers.axes import Factor, Layout, flatten_layout, get_axis_size, get_layout_shape
from ortnorm.optimizer.matchers.moments import Divisor
from ortnorm.optimizer.matchers.norms import LayoutValue, NormMatch, get_varying_factors
from ortnorm.optimizer.matchers.scale_shift import FLOAT_DTYPES
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.transforms.norm_forms import EmittedNorm, NormForm, NormPlan, are_constant
from ortnorm.optimizer.transforms.rearrangement import LayoutBuilder
from ortnorm.report import MatchFailure
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.small_models import create_plain_session, create_small_model

_IR_VERSION = 8


@cache
def _is_supported_by_runtime(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Return whether `opset` has the norm `op_type`, and ONNX Runtime has a kernel for it in `dtype`."""
    input_names = ["x", "ones"] if op_type == "RMSNormalization" else ["x", "ones", "ones"]
    node = onnx.helper.make_node(op_type, input_names, ["y"])
    x = onnx.helper.make_tensor_value_info("x", dtype, [1, 2, 2])
    ones = onnx.numpy_helper.from_array(np.ones(2, dtype.numpy()), "ones")
    try:
        onnx.defs.get_schema(op_type, opset)  # ONNX Runtime accepts some ops in opsets that do not define them.
        create_plain_session(create_small_model([node], [x], "y", [ones], {"": opset}, _IR_VERSION))
    except Exception:  # ONNX Runtime's exceptions have no more specific common base class.
        return False
    return True


def _select_op_type(form: NormForm, is_centered: bool, opset: int, dtype: ir.DataType) -> str:
    if not is_centered:
        candidates = ["RMSNormalization"]
    elif form.op_class is LayerNormAffine:
        candidates = ["LayerNormalization"]
    else:
        candidates = ["InstanceNormalization", "LayerNormalization"]
    for op_type in candidates:
        if _is_supported_by_runtime(op_type, opset, dtype):
            return op_type
    raise MatchFailure(f"opset {opset} has no {' or '.join(candidates)} that ONNX Runtime runs at {dtype.numpy()}")


def _standardize_divisor(divisor: Divisor, gamma: Expression) -> tuple[Expression, float]:
    """Return the gamma and epsilon with which a division by `sqrt(biased variance + epsilon)` equals the norm."""
    if divisor.is_clamped:
        raise MatchFailure("no standard op clamps the deviation")
    if divisor.epsilon_outside:
        raise MatchFailure("no standard op adds epsilon outside the root")
    if not divisor.correction:
        return gamma, divisor.epsilon
    element_count = get_axis_size(divisor.reduced_factors.get_leaves())
    if not is_static(element_count):
        raise MatchFailure("no standard op takes the unbiased variance over axes of unknown size")
    variance_ratio = (element_count - divisor.correction) / element_count
    return gamma * variance_ratio**0.5, divisor.epsilon * variance_ratio


def _get_instance_norm_layout(form: NormForm, reduced_factors: frozenset[Factor]) -> Layout:
    """Return a layout with a batch axis, a channel axis of static size, and then the reduced axes."""
    layout = form.layout
    if len(layout) > 2:
        if set(flatten_layout(layout[2:])) == reduced_factors and is_static(get_axis_size(layout[1])):
            return layout
        if set(flatten_layout(layout[1:-1])) == reduced_factors and is_static(get_axis_size(layout[-1])):
            return layout[0], layout[-1], *layout[1:-1]
    factors = flatten_layout(layout)
    outer_factors = [factor for factor in factors if factor not in reduced_factors]
    channel_axis = tuple(factor for factor in outer_factors if factor in form.channel_axis and is_static(factor.size))
    batch_axis = tuple(factor for factor in outer_factors if factor not in channel_axis)
    reduced_axis = tuple(factor for factor in factors if factor in reduced_factors)
    return batch_axis, channel_axis, reduced_axis


def _get_layer_norm_layout(form: NormForm, reduced_factors: frozenset[Factor]) -> Layout:
    """Return a layout whose last axis consists of `reduced_factors`."""
    layout = form.layout
    if set(form.channel_axis) == reduced_factors:
        return layout if form.is_channels_last else (layout[0], *layout[2:], layout[1])
    factors = flatten_layout(layout)
    outer_axis = tuple(factor for factor in factors if factor not in reduced_factors)
    reduced_axis = tuple(factor for factor in factors if factor in reduced_factors)
    return outer_axis, reduced_axis


def _find_closest_view(norm: NormMatch, layout: Layout) -> LayoutValue:
    """Return the view of the input that has `layout`, else one with the same memory order, else the input itself."""
    factor_order = flatten_layout(layout)
    return min(norm.views, key=lambda view: (view.layout != layout, flatten_layout(view.layout) != factor_order))


def emit_standard_norm(
    replacement: ReplacementSubgraph, norm: NormMatch, plan: NormPlan, is_portable: bool
) -> EmittedNorm:
    """Add standard ops that compute `norm`. If `is_portable`, they must be accurate on other runtimes too."""
    analysis = replacement.analysis
    dtype = analysis[plan.source.value].dtype
    if dtype is None or dtype not in FLOAT_DTYPES:
        raise MatchFailure("its input is not known to be float16, float32 or float64")
    gamma, epsilon = _standardize_divisor(norm.divisor, plan.result.gamma)
    beta = plan.result.beta
    op_type = _select_op_type(plan.form, norm.divisor.centered, analysis.opset, dtype)
    is_instance_norm = op_type == "InstanceNormalization"
    # ONNX Runtime's CPU kernels do compute these statistics in float64.
    if dtype == ir.DataType.DOUBLE and not is_instance_norm and is_portable:
        raise MatchFailure(f"the standard lets {op_type} take float64 statistics in float32")

    reduced_factors = norm.divisor.reduced_factors.get_leaves()
    if is_instance_norm:
        layout = _get_instance_norm_layout(plan.form, reduced_factors)
        channel_axis = layout[1]
    else:
        layout = _get_layer_norm_layout(plan.form, reduced_factors)
        channel_axis = layout[-1]
    channel_count = get_axis_size(channel_axis)
    if not is_static(channel_count):
        raise MatchFailure(f"{op_type} needs to know how many values there are along its axes")

    builder = LayoutBuilder(replacement, plan.source.value)
    x = builder.convert_layout(_find_closest_view(norm, layout), layout)
    # An empty spatial axis would crash ONNX Runtime's InstanceNormalization.
    if is_instance_norm and any(analysis.may_be_empty(factor.size) for factor in reduced_factors):
        x = builder.flatten_spatial_axes(x, layout)

    def create_parameter(expression: Expression) -> np.ndarray:
        constant = builder.emit_expression(expression, (channel_axis,))
        assert isinstance(constant, np.ndarray)
        return np.broadcast_to(constant, channel_count)

    fuses_gamma = are_constant(gamma, beta) and get_varying_factors(gamma, beta) <= set(channel_axis)
    fuses_beta = fuses_gamma and norm.divisor.centered
    parameters = [create_parameter(gamma if fuses_gamma else 1)]
    if norm.divisor.centered:  # RMSNormalization has no bias input.
        parameters.append(create_parameter(beta if fuses_beta else 0))

    # InstanceNormalization has no `stash_type`, and its sums would overflow in float16.
    needs_float32 = is_instance_norm and dtype == ir.DataType.FLOAT16
    if needs_float32:
        x = replacement.add_op("Cast", x, to=ir.DataType.FLOAT)
        parameters = [parameter.astype(np.float32) for parameter in parameters]
    y = replacement.add_op(op_type, x, *parameters, epsilon=epsilon)
    output = replacement.add_op("Cast", y, to=dtype) if needs_float32 else y

    output_layout = plan.result.output.layout
    output = builder.reshape_value(output, get_layout_shape(layout))
    output = builder.convert_layout(LayoutValue(output, layout), output_layout)
    remaining_gamma = 1 if fuses_gamma else gamma
    remaining_beta = 0 if fuses_beta else beta
    output = builder.apply_affine(LayoutValue(output, output_layout), remaining_gamma, remaining_beta)
    return EmittedNorm(y.producer(), output)
