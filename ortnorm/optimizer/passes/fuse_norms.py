"""Replaces each matched norm with a custom op, or with a standard norm op where no custom op applies."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from ortnorm.optimizer.analysis.nodes import Operand
from ortnorm.optimizer.matchers.moments import Divisor
from ortnorm.optimizer.matchers.norms import (
    ANCHOR_OPS,
    LayoutValue,
    NormMatch,
    NormOutput,
    find_norm,
    get_varying_factors,
    is_anchor,
)
from ortnorm.optimizer.matchers.response_norm import ResponseNormMatch
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.replacement import ReplacementSubgraph
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.norm_forms import EmittedNorm, NormForm, NormPlan, iter_norm_forms, select_norm_plan
from ortnorm.optimizer.transforms.rearrangement import LayoutBuilder
from ortnorm.optimizer.transforms.standard_norms import emit_standard_norm
from ortnorm.report import MatchFailure
from ortnorm.schemas.clamped_norm import ClampedNorm
from ortnorm.schemas.common import StatisticsOp
from ortnorm.schemas.fused_batch_norm import FusedBatchNorm
from ortnorm.schemas.global_response_norm import GlobalResponseNorm
from ortnorm.schemas.instance_norm_affine import InstanceNormAffine
from ortnorm.schemas.moments import Moments


def _create_statistics_op[OpT: StatisticsOp](op_class: type[OpT], x: ir.Value, form: NormForm, divisor: Divisor) -> OpT:
    return op_class(
        x=x,
        data_format=form.data_format,
        epsilon=divisor.epsilon,
        epsilon_outside=divisor.epsilon_outside,
        correction=divisor.correction,
        centered=divisor.centered,
    )


def _emit_custom_norm(replacement: ReplacementSubgraph, norm: NormMatch, plan: NormPlan) -> EmittedNorm:
    form = plan.form
    result = plan.result
    builder = LayoutBuilder(replacement, plan.source.value)
    x = builder.convert_layout(plan.source, form.layout)
    op = _create_statistics_op(form.op_class, x, form, norm.divisor)
    if isinstance(op, InstanceNormAffine):
        op = replace(op, groups=form.group_count)
    elif isinstance(op, FusedBatchNorm):
        op = replace(op, is_training=True)
    elif isinstance(op, ClampedNorm):
        op = replace(op, least_deviation=norm.divisor.min_deviation, flat_is_zero=norm.divisor.flat_is_zero)
    if plan.fuses_affine and result.gamma != 1:
        op = replace(op, gamma=builder.emit_parameter(result.gamma, form.batch_axis, form.channel_axis))
    if plan.fuses_affine and result.beta != 0:
        op = replace(op, beta=builder.emit_parameter(result.beta, form.batch_axis, form.channel_axis))
    [y] = replacement.add_custom_op(op)

    output_layout = result.output.layout
    output = builder.convert_layout(LayoutValue(y, form.layout), output_layout)
    if not plan.fuses_affine:
        output = builder.apply_affine(LayoutValue(output, output_layout), result.gamma, result.beta)
    return EmittedNorm(y.producer(), output)


def _must_stay_float16(rewriter: GraphRewriter, x: ir.Value) -> bool:
    """Return whether `x` is float16, possibly cast to float32 for its statistics, and promotion is skipped."""
    return "float16" in rewriter.skipped and rewriter.analysis.get_source_dtype(x) == ir.DataType.FLOAT16


def _explain_required_exactness(sensitivity: RoundingSensitivity, norm: NormMatch, result: NormOutput) -> str:
    """Return why `norm` must keep its arithmetic, or "" if it may be replaced.

    A centered norm outputs exactly 0 at the mean, and an RMS norm exactly 1 for a single value. Consumers cannot rely
    on that after a non-scalar beta or gamma, respectively.
    """
    parameter = result.beta if norm.divisor.centered else result.gamma
    return "" if get_varying_factors(parameter) else sensitivity.explain_sensitivity(result.output.value)


def _fuse_norm(rewriter: GraphRewriter, sensitivity: RoundingSensitivity, anchor: ir.Node, norm: NormMatch) -> None:
    plan = select_norm_plan(norm)
    report_kind = plan.form.get_report_kind(norm.divisor.centered)
    old_output = plan.result.output.value
    is_supported = rewriter.is_supported_value(plan.source.value)
    uses_custom_op = is_supported and not _must_stay_float16(rewriter, norm.views[0].value)
    if norm.is_standard_op and not uses_custom_op:
        rewriter.remarks.record_kept(report_kind, anchor, f"it is a standard {norm.anchor_op_type} already")
        return
    with rewriter.attempt_rewrite(report_kind, anchor) as replacement:
        if reason := _explain_required_exactness(sensitivity, norm, plan.result):
            raise MatchFailure(reason)
        output_name = rewriter.remarks.get_original_name(old_output)
        if uses_custom_op:
            emitted = _emit_custom_norm(replacement, norm, plan)
        else:
            emitted = emit_standard_norm(replacement, norm, plan, is_portable=rewriter.target == "onnx")
        rewriter.commit_replacement(replacement, {old_output: emitted.output}, norm.inputs)
        rewriter.remarks.record_fusion(report_kind, output_name, emitted.norm_node)
        if norm.remark:
            rewriter.remarks.record_partial_fusion(
                output_name, f"{norm.remark}, so only the division by the root is fused"
            )


def _iter_instance_forms(norm: NormMatch) -> Iterator[tuple[LayoutValue, NormForm]]:
    """Yield each view of the input in which `norm` reduces exactly the spatial axes, with its form."""
    reduced_factors = norm.divisor.reduced_factors.get_leaves()
    for view in norm.views:
        for form in iter_norm_forms(view.layout, reduced_factors, parameter_factors=set()):
            if form.op_class is InstanceNormAffine and not form.group_count:
                yield view, form


def _fuse_response_norm(
    rewriter: GraphRewriter,
    sensitivity: RoundingSensitivity,
    anchor: ir.Node,
    norm: NormMatch,
    match: ResponseNormMatch,
) -> None:
    report_kind = "global response norm"
    channel_factors = match.response.mean.reduced_factors.get_leaves()
    candidates = (
        (view, form) for view, form in _iter_instance_forms(norm) if set(form.channel_axis) == channel_factors
    )
    with rewriter.attempt_rewrite(report_kind, anchor) as replacement:
        view, form = next(candidates, (None, None))
        if not view or not form or not rewriter.is_supported_value(view.value):
            raise MatchFailure("no op computes it for this target, type or layout")
        if reason := sensitivity.explain_sensitivity(match.value):
            raise MatchFailure(reason)
        output_name = rewriter.remarks.get_original_name(match.value)
        builder = LayoutBuilder(replacement, view.value)
        gamma = builder.emit_parameter(match.gamma, form.batch_axis, form.channel_axis)
        beta = builder.emit_parameter(match.beta, form.batch_axis, form.channel_axis)
        op: GlobalResponseNorm[Operand] = GlobalResponseNorm(
            x=view.value,
            data_format=form.data_format,
            gamma=gamma,
            beta=beta,
            epsilon=match.response.epsilon,
            passed=match.passed,
        )
        [y] = replacement.add_custom_op(op)
        output = builder.convert_layout(LayoutValue(y, form.layout), match.layout)
        rewriter.commit_replacement(replacement, {match.value: output}, norm.inputs)
        rewriter.remarks.record_fusion(report_kind, output_name, y.producer())


def _fuse_statistics(rewriter: GraphRewriter, replacement: ReplacementSubgraph, norm: NormMatch) -> None:
    """Replace a mean and a standard deviation that normalize nothing, as for AdaIN's style input, with Moments."""
    view, form = next(_iter_instance_forms(norm), (None, None))
    has_deviation = any(output_index == 1 for _, output_index in norm.statistics)
    if not (view and form and norm.divisor.centered and has_deviation and rewriter.is_supported_value(view.value)):
        if norm.remark:
            raise MatchFailure(norm.remark)
        return
    moments = replacement.add_custom_op(_create_statistics_op(Moments, view.value, form, norm.divisor))
    reduced_factors = norm.divisor.reduced_factors.get_leaves()
    moments_layout = tuple(() if set(axis) & reduced_factors else axis for axis in form.layout)

    builder = LayoutBuilder(replacement, view.value)
    statistic_values = {statistic.value for statistic, _ in norm.statistics}
    new_values: dict[ir.Value, ir.Value] = {}
    for statistic, output_index in norm.statistics:
        has_other_consumers = any(node.outputs[0] not in statistic_values for node in statistic.value.consumers())
        if has_other_consumers or statistic.value.is_graph_output():
            new_value = builder.convert_layout(LayoutValue(moments[output_index], moments_layout), statistic.layout)
            if new_value in new_values.values():  # Each new value inherits the name of one old value.
                new_value = replacement.add_op("Identity", new_value)
            new_values[statistic.value] = new_value
    rewriter.commit_replacement(replacement, new_values, norm.inputs)
    rewriter.remarks.record_fusion("statistics", replacement.name_prefix, moments[0].producer())
    if norm.remark:
        rewriter.remarks.record_partial_fusion(
            replacement.name_prefix, f"{norm.remark}, so only the statistics are fused"
        )


def _fuse_at_anchor(rewriter: GraphRewriter, sensitivity: RoundingSensitivity, anchor: ir.Node) -> None:
    with rewriter.attempt_rewrite("near miss", anchor) as replacement:
        norm = find_norm(rewriter.analysis, anchor)
        if norm is None:
            return
        if norm.outputs:
            _fuse_norm(rewriter, sensitivity, anchor, norm)
        elif norm.response:
            _fuse_response_norm(rewriter, sensitivity, anchor, norm, norm.response)
        else:
            _fuse_statistics(rewriter, replacement, norm)


def fuse_norms(rewriter: GraphRewriter) -> None:
    sensitivity = RoundingSensitivity(rewriter.analysis)
    for anchor in rewriter.iter_nodes(*ANCHOR_OPS):
        if not is_anchor(rewriter.analysis, anchor):
            continue
        # Several norms may share one square root, so repeat until the anchor is removed or nothing changes.
        previous_commit_count = None
        while anchor.graph is not None and previous_commit_count != rewriter.commit_count:
            previous_commit_count = rewriter.commit_count
            _fuse_at_anchor(rewriter, sensitivity, anchor)
