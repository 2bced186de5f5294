"""Selects an op for a matched norm, and a layout in which that op reduces the right axes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import is_static
from ortnorm.optimizer.analysis.nodes import get_op_type
from ortnorm.optimizer.analysis.polynomial import Expression, get_atoms
from ortnorm.optimizer.matchers.axes import Axis, Factor, Layout, flatten_layout, get_axis_size
from ortnorm.optimizer.matchers.norms import LayoutValue, NormMatch, NormOutput, get_varying_factors
from ortnorm.schemas.clamped_norm import ClampedNorm
from ortnorm.schemas.common import NormOp
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.layer_norm_affine import LayerNormAffine
from ortnorm.schemas.schema import MAX_RANK, MIN_RANK, DataFormat


@dataclass(frozen=True)
class NormForm:
    """A norm op, and the layout of the input on which it computes a matched norm."""

    op_class: type[NormOp]
    layout: Layout
    is_channels_last: bool
    group_count: int = 0
    """The number of groups of a group norm, and 0 for all other norms."""

    @property
    def batch_axis(self) -> Axis:
        return self.layout[0]

    @property
    def channel_axis(self) -> Axis:
        return self.layout[-1 if self.is_channels_last else 1]

    @property
    def data_format(self) -> DataFormat:
        return DataFormat.NHWC if self.is_channels_last else DataFormat.NCHW

    def get_report_kind(self, is_centered: bool) -> str:
        if not is_centered:
            return "L2 norm" if self.op_class is ClampedNorm else "RMS norm"
        if self.op_class is InstanceNormAffine:
            return "group norm" if self.group_count else "instance norm"
        return "layer norm" if issubclass(self.op_class, LayerNormAffine) else "batch-statistics norm"


@dataclass(frozen=True)
class NormPlan:
    """Describes a rewrite: convert `source` to the layout of `form`, apply its op, and replace `result`."""

    source: LayoutValue
    form: NormForm
    result: NormOutput
    fuses_affine: bool
    """Whether the op applies gamma and beta. Otherwise they stay a separate Mul and Add."""


class EmittedNorm(NamedTuple):
    """The outcome of emitting a NormPlan."""

    norm_node: ir.Node | None
    output: ir.Value
    """The replacement for the plan's result, after any layout conversion and separate gamma and beta."""


class _ConversionCost(NamedTuple):
    """Counts the distinct arrangements among a plan's source, op and result. A count of 1 means no conversion."""

    memory_order_count: int
    """Each further memory order needs a Transpose."""
    layout_count: int
    """Each further layout needs at least a Reshape."""


def are_constant(gamma: Expression, beta: Expression) -> bool:
    return all(parameter.array is not None for parameter in get_atoms(gamma) | get_atoms(beta))


def _needs_dynamic_tiling(axis_factors: set[Factor], parameter_factors: set[Factor]) -> bool:
    """Return whether the parameters vary over part of an axis, and the size of the rest of it is symbolic."""
    return bool(parameter_factors & axis_factors) and not is_static(get_axis_size(axis_factors - parameter_factors))


def iter_norm_forms(
    layout: Layout,
    reduced_factors: frozenset[Factor],
    parameter_factors: set[Factor],
    prefers_channels_first: bool = False,
    is_existing_layout: bool = True,
) -> Iterator[NormForm]:
    """Yield the forms that reduce an input of `layout` over `reduced_factors`, the likeliest first.

    `parameter_factors` are the factors over which gamma or beta varies. `is_existing_layout` says whether the graph
    already has the input in `layout`.
    """
    if not MIN_RANK <= len(layout) <= MAX_RANK:
        return
    batch_factors = set(layout[0])
    for is_channels_last in (False, True) if prefers_channels_first else (True, False):
        channel_axis = layout[-1 if is_channels_last else 1]
        channel_factors = set(channel_axis)
        spatial_factors = set(flatten_layout(layout)) - batch_factors - channel_factors
        if any(_needs_dynamic_tiling(factors, parameter_factors) for factors in (batch_factors, channel_factors)):
            continue

        has_channel_parameters = parameter_factors <= channel_factors
        if reduced_factors == channel_factors and has_channel_parameters:
            yield NormForm(LayerNormAffine, layout, is_channels_last)

        reduces_per_sample = spatial_factors <= reduced_factors and not batch_factors & reduced_factors
        # Without spatial axes, an instance norm's per-sample parameters would be as large as the data.
        has_small_parameters = bool(spatial_factors) or (is_existing_layout and not parameter_factors & batch_factors)
        if reduces_per_sample and has_small_parameters and not parameter_factors & spatial_factors:
            group_axis = tuple(factor for factor in channel_axis if factor not in reduced_factors)
            if group_axis == channel_axis:
                yield NormForm(InstanceNormAffine, layout, is_channels_last)
            elif channel_axis[: len(group_axis)] == group_axis and is_static(get_axis_size(group_axis)):
                yield NormForm(InstanceNormAffine, layout, is_channels_last, group_count=get_axis_size(group_axis))

        if reduced_factors == batch_factors | spatial_factors and has_channel_parameters:
            yield NormForm(FusedBatchNorm, layout, is_channels_last)


def _iter_groupings(factors: Axis) -> Iterator[Layout]:
    """Yield every layout of rank 2, and then of rank 3, that has `factors` in the same order."""
    split_indices = range(len(factors) + 1)
    for index in split_indices:
        yield factors[:index], factors[index:]
    for first, second in itertools.combinations_with_replacement(split_indices, 2):
        yield factors[:first], factors[first:second], factors[second:]


def _iter_candidate_layouts(norm: NormMatch, output_layout: Layout) -> Iterator[tuple[LayoutValue, Layout]]:
    """Yield views of the input, each with a layout to convert it to, in order of increasing data movement."""
    x = norm.views[0]
    for view in sorted(norm.views, key=lambda view: view.layout != output_layout):
        yield view, view.layout
    yield x, output_layout
    for view in norm.views:
        for layout in _iter_groupings(flatten_layout(view.layout)):
            yield view, layout
    reduced_factors = norm.divisor.reduced_factors.get_leaves()
    reduced_last = sorted(flatten_layout(x.layout), key=lambda factor: factor in reduced_factors)
    for layout in _iter_groupings(tuple(reduced_last)):
        yield x, layout


def _iter_plans(norm: NormMatch, result: NormOutput, fuses_affine: bool) -> Iterator[NormPlan]:
    """Yield the plans that compute `result`, in order of increasing data movement."""
    reduced_factors = norm.divisor.reduced_factors.get_leaves()
    parameter_factors = get_varying_factors(result.gamma, result.beta) if fuses_affine else set()
    # A reduced last axis may be the time axis of an instance norm, or the channel axis of a layer norm.
    follows_conv = get_op_type(norm.views[0].value.producer()).startswith("Conv")
    prefers_channels_first = follows_conv or norm.anchor_op_type in ("InstanceNormalization", "GroupNormalization")

    def get_sort_key(form: NormForm) -> tuple[bool, bool]:
        contradicts_anchor = (form.op_class is FusedBatchNorm) != (norm.anchor_op_type == "BatchNormalization")
        return contradicts_anchor, form.group_count == 1

    for view, layout in _iter_candidate_layouts(norm, result.output.layout):
        is_existing_layout = layout == view.layout
        forms = iter_norm_forms(layout, reduced_factors, parameter_factors, prefers_channels_first, is_existing_layout)
        for form in sorted(forms, key=get_sort_key):
            if not norm.divisor.is_clamped:
                yield NormPlan(view, form, result, fuses_affine)
            elif form.op_class is LayerNormAffine:
                yield NormPlan(view, replace(form, op_class=ClampedNorm), result, fuses_affine)


def _get_conversion_cost(plan: NormPlan) -> _ConversionCost:
    layouts = {plan.source.layout, plan.form.layout, plan.result.output.layout}
    return _ConversionCost(memory_order_count=len(set(map(flatten_layout, layouts))), layout_count=len(layouts))


def _is_profitable(plan: NormPlan, unfused_plan: NormPlan) -> bool:
    """Return whether fusing gamma and beta as in `plan` is worth the conversions that it adds to `unfused_plan`.

    It is never worth a Transpose. It is worth a Reshape only for constants: any other such operand is a residual.
    """
    cost = _get_conversion_cost(plan)
    unfused_cost = _get_conversion_cost(unfused_plan)
    if are_constant(plan.result.gamma, plan.result.beta):
        return cost.memory_order_count <= unfused_cost.memory_order_count
    return cost <= unfused_cost


def select_norm_plan(norm: NormMatch) -> NormPlan:
    """Return the plan that fuses as much of the scale and shift as is profitable, with the fewest conversions."""
    fused_plans = []
    for _, results in itertools.groupby(reversed(norm.outputs), key=lambda result: (result.gamma, result.beta)):
        plans = [plan for result in results if (plan := next(_iter_plans(norm, result, fuses_affine=True), None))]
        if plans:
            fused_plans.append(min(plans, key=_get_conversion_cost))
    unfused_plan = next(_iter_plans(norm, norm.outputs[0], fuses_affine=False))
    return next((plan for plan in fused_plans if _is_profitable(plan, unfused_plan)), unfused_plan)
