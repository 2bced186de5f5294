"""Matches the norms around an *anchor*: a square root or a standard norm op.

A backward walk from the anchor yields the tensors that could be x. For each candidate, a forward walk yields the
values that equal gamma · (x - E[x]) / √Divisor + beta.
"""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import estimate_element_count, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_input, get_inputs, get_op_type, has_trait, uses_batch_statistics
from ortnorm.optimizer.analysis.polynomial import (
    Expression,
    collect_coefficients,
    create_atom,
    get_atoms,
    get_terms,
    is_cancellation,
    substitute_atoms,
)
from ortnorm.optimizer.matchers.axes import Axis, Factor, Layout, flatten_layout, resolve_layout
from ortnorm.optimizer.matchers.evaluator import SUPPORTED_OPS, VALUE_PRESERVING_OPS, Evaluator
from ortnorm.optimizer.matchers.moments import Divisor, Mean, Parameter, X, contains_x, filter_atoms, is_statistic
from ortnorm.optimizer.matchers.response_norm import ResponseNormMatch, match_response_norm
from ortnorm.optimizer.matchers.scale_shift import has_large_rounding_error
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.report import MatchFailure

ANCHOR_OPS = ("Sqrt", "Pow", "ReduceL2", "BatchNormalization", *get_op_types(Trait.NORM))
_MAX_CHAIN_LENGTH = 96
_MAX_CANDIDATE_COUNT = 6
_MAX_VIEW_COUNT = 8
_MAX_TERM_COUNT = 12
_MAX_OUTPUT_COUNT = 12
_UNSPECIFIC_REASON_PREFIXES = ("there is no variance", "the values are weighted")


@dataclass(frozen=True)
class LayoutValue:
    value: ir.Value
    layout: Layout


@dataclass(frozen=True)
class NormOutput:
    """A value that is a norm of x. `gamma` and `beta` are polynomials in Parameters."""

    output: LayoutValue
    gamma: Expression
    beta: Expression


class StatisticOutput(NamedTuple):
    """A value that equals the mean or the standard deviation of x."""

    output: LayoutValue
    output_index: int
    """The corresponding output of the Moments op: 0 for the mean, 1 for the standard deviation."""


@dataclass(frozen=True)
class NormMatch:
    views: list[LayoutValue]
    """x, followed by its Reshapes and Transposes."""
    divisor: Divisor
    outputs: list[NormOutput]
    """A chain of norms, each computed from the previous one. The fusion may end at any of them.

    It is empty if the graph only computes the statistics.
    """
    statistics: list[StatisticOutput]
    inputs: list[ir.Value]
    anchor_op_type: str
    """The op type of the anchor node."""
    is_standard_op: bool
    """Whether the anchor is a standard op that computes the whole norm."""
    remark: str = ""
    """The reason why the match is partial, if it is."""
    response: ResponseNormMatch | None = None
    """The match as a global response norm, if there is no plain norm."""


def is_anchor(analysis: GraphAnalysis, node: ir.Node) -> bool:
    op_type = get_op_type(node)
    if op_type == "BatchNormalization":
        return uses_batch_statistics(node) or not analysis[get_input(node, 4)].is_shape_derived
    if op_type == "Pow":
        is_square_root = analysis.get_scalar(get_input(node, 1)) in (0.5, -0.5)
    else:
        is_square_root = op_type in ("Sqrt", "ReduceL2")
    return (is_square_root or has_trait(node, Trait.NORM)) and not analysis[node.outputs[0]].is_shape_derived


def _is_standard_norm(node: ir.Node) -> bool:
    return has_trait(node, Trait.NORM) or (get_op_type(node) == "BatchNormalization" and uses_batch_statistics(node))


def _find_latest_producer(analysis: GraphAnalysis, values: set[ir.Value], anchor: ir.Node) -> ir.Node | None:
    """Return the last producer of `values` in the graph of `anchor` that is a supported op and is not an anchor."""
    producers = [node for value in values if (node := value.producer()) and node.graph is anchor.graph]
    supported = [node for node in producers if get_op_type(node) in SUPPORTED_OPS and not is_anchor(analysis, node)]
    return max(supported, key=analysis.node_order.__getitem__, default=None)


def _find_largest_value(analysis: GraphAnalysis, values: set[ir.Value]) -> ir.Value | None:
    return min(
        (value for value in values if analysis.get_shape(value) is not None),
        key=lambda value: (-estimate_element_count(analysis.get_shape(value)), value.name),
        default=None,
    )


def _iter_input_candidates(analysis: GraphAnalysis, anchor: ir.Node) -> Iterator[ir.Value]:
    """Yield the candidates for x, nearest first: the values that dominate both `anchor` and a reduction before it."""
    if _is_standard_norm(anchor):
        yield get_input(anchor, 0)
        return
    variance_index = 4 if get_op_type(anchor) == "BatchNormalization" else 0
    frontier = {get_input(anchor, variance_index)}
    has_reduction = has_trait(anchor, Trait.SUM_REDUCTION)
    candidate_count = 0
    for _ in range(_MAX_CHAIN_LENGTH):
        producer = _find_latest_producer(analysis, frontier, anchor)
        if has_reduction and len(frontier) == 1:
            [value] = frontier
            if producer is None or get_op_type(producer) not in VALUE_PRESERVING_OPS:
                yield value
                candidate_count += 1
            elif get_op_type(get_input(producer, 0).producer()) not in VALUE_PRESERVING_OPS:
                yield value  # The earliest view in a chain of views is a candidate too, but is not counted.
        elif has_reduction and producer is None and candidate_count == 0:
            # No single value dominates the anchor. Evaluating the largest one produces a failure reason.
            largest_value = _find_largest_value(analysis, frontier)
            if largest_value is not None:
                yield largest_value
        if producer is None or candidate_count == _MAX_CANDIDATE_COUNT:
            return
        has_reduction = has_reduction or has_trait(producer, Trait.SUM_REDUCTION)
        data_inputs = {value for value in get_inputs(producer) if not analysis[value].is_shape_derived}
        frontier = (frontier - set(producer.outputs)) | data_inputs


def _create_evaluator(analysis: GraphAnalysis, x: ir.Value) -> Evaluator:
    """Return an evaluator rooted at the earliest tensor that `x` is a view of, since the norm may use any view."""
    views = [x]
    while len(views) < _MAX_VIEW_COUNT:
        producer = views[-1].producer()
        if producer is None or get_op_type(producer) not in VALUE_PRESERVING_OPS or producer.graph is not x.graph:
            break
        views.append(get_input(producer, 0))
    evaluators = (Evaluator(analysis, root) for root in reversed(views) if analysis.get_shape(root) is not None)
    return next(evaluator for evaluator in evaluators if evaluator.evaluate_value(x))


def _iter_downstream_values(
    evaluator: Evaluator, start_node: ir.Node, stop_at_x: bool = False
) -> Iterator[tuple[ir.Value, Expression]]:
    """Evaluate forward from `start_node`, and yield each value with its expression in topological order.

    With `stop_at_x`, the walk does not continue past a value whose expression contains x itself.
    """
    node_order = evaluator.analysis.node_order
    heap = [(node_order[start_node], start_node)]
    visited = {start_node}
    while heap and len(visited) < _MAX_CHAIN_LENGTH:
        _, node = heapq.heappop(heap)
        value = node.outputs[0]
        tensor = evaluator.evaluate_value(value)
        if tensor is None:
            continue
        yield value, tensor.expression
        if contains_x(tensor.expression) and (stop_at_x or len(get_terms(tensor.expression)) > _MAX_TERM_COUNT):
            continue
        for consumer in value.consumers():
            if consumer not in visited and consumer.graph is start_node.graph and consumer.outputs:
                visited.add(consumer)
                heapq.heappush(heap, (node_order[consumer], consumer))


def get_varying_factors(*expressions: Expression) -> set[Factor]:
    """Return the factors along which any of `expressions`, which are polynomials in Parameters, varies."""
    parameters = (parameter for expression in expressions for parameter in get_atoms(expression))
    return {factor for parameter in parameters for factor in flatten_layout(parameter.layout)}


def _align_parameter(parameter: Parameter, factors: Axis) -> np.ndarray:
    """Return the array of `parameter` in float64, with one axis for each of `factors`."""
    assert parameter.array is not None
    parameter_factors = flatten_layout(parameter.layout)
    shape = [factor.size if is_static(factor.size) else -1 for factor in parameter_factors]
    permutation = [parameter_factors.index(factor) for factor in factors if factor in parameter_factors]
    missing_axes = tuple(index for index, factor in enumerate(factors) if factor not in parameter_factors)
    return np.expand_dims(parameter.array.astype(np.float64).reshape(shape).transpose(permutation), missing_axes)


def evaluate_constant(expression: Expression, factors: Axis) -> np.ndarray | None:
    """Return `expression` in float64, with one axis for each of `factors`, or None if an atom is not constant."""
    if not all(isinstance(atom, Parameter) and atom.array is not None for atom in get_atoms(expression)):
        return None
    with np.errstate(all="ignore"):
        array = substitute_atoms(expression, lambda parameter: _align_parameter(parameter, factors))
        return np.asarray(array + np.zeros([1] * len(factors)))


def _deduplicate_parameters(expression: Expression) -> Expression:
    """Return `expression` with one atom for all run-time Parameters that have the same value and layout."""
    canonical_parameters: dict[tuple[ir.Value, Layout], Parameter] = {}

    def create_canonical_atom(atom: object) -> Expression:
        if isinstance(atom, Parameter) and atom.array is None:
            atom = canonical_parameters.setdefault((atom.value, resolve_layout(atom.layout)), atom)
        return create_atom(atom)

    return substitute_atoms(expression, create_canonical_atom)


def _is_negation(gamma: Expression, mean_scale: Expression, factors: Axis) -> bool:
    """Return whether `mean_scale` equals -`gamma`, symbolically or in the values of their constant parameters."""
    if is_cancellation(gamma, mean_scale):
        return True
    difference = evaluate_constant(gamma + mean_scale, factors)
    gamma_array = evaluate_constant(gamma, factors)
    if difference is None or gamma_array is None:
        return False
    return bool((np.abs(difference) <= 1e-14 * np.abs(gamma_array)).all())


def _require_norm_output(evaluator: Evaluator, value: ir.Value, divisor: Divisor) -> NormOutput:
    """Match `value` as gamma · (x - E[x]) / √`divisor` + beta, or raise MatchFailure."""
    tensor = evaluator.tensors[value]
    assert tensor is not None
    coefficients = collect_coefficients(_deduplicate_parameters(tensor.expression), is_statistic)
    inverse_deviation = create_atom(divisor) ** -0.5
    gamma = coefficients.pop(X * inverse_deviation, 0)
    beta = coefficients.pop(1, 0)
    mean_scale = coefficients.pop(create_atom(Mean(1, divisor.reduced_factors)) * inverse_deviation, 0)
    if gamma == 0:
        raise MatchFailure("the variance is not that of the tensor which is divided by its root")
    for monomial in coefficients:
        for mean in filter_atoms(monomial, Mean):
            if mean.reduced_factors is not divisor.reduced_factors:
                raise MatchFailure(
                    evaluator.algebra.describe_axis_mismatch(mean.reduced_factors, divisor.reduced_factors)
                )
    if coefficients or not all(isinstance(atom, Parameter) for atom in get_atoms(gamma) | get_atoms(beta)):
        raise MatchFailure("the result has a term that a norm does not have")
    if not evaluator.algebra.is_full_layout(tensor.layout):
        raise MatchFailure("a parameter makes the result larger than the input")
    if not divisor.centered and mean_scale != 0:
        raise MatchFailure("the mean is subtracted from the values, but not from those under the root")
    if divisor.centered and not _is_negation(gamma, mean_scale, flatten_layout(tensor.layout)):
        if mean_scale == 0:
            raise MatchFailure("the mean is not subtracted")
        raise MatchFailure("the mean is scaled differently from the values")
    return NormOutput(LayoutValue(value, resolve_layout(tensor.layout)), gamma, beta)


def _find_next_output(evaluator: Evaluator, value: ir.Value, divisor: Divisor) -> NormOutput | None:
    """Return the output of the first consumer of the norm `value`, if the output of every consumer is a norm too.

    If several consumers scale one norm differently, recomputing the statistics for each is cheaper than its Mul and
    Add. A consumer that has an expression in x but is not a norm raises MatchFailure.
    """
    analysis = evaluator.analysis
    consumers = sorted(value.consumers(), key=analysis.node_order.__getitem__)
    if value.is_graph_output() or not consumers:
        return None
    if not all(node.graph is value.graph and evaluator.evaluate_value(node.outputs[0]) for node in consumers):
        return None
    branches = [_require_norm_output(evaluator, node.outputs[0], divisor) for node in consumers]
    for branch in branches:
        # The graph may rely on a large shift to round the values, or may cancel it later.
        shift = evaluate_constant(branch.beta, flatten_layout(branch.output.layout))
        if shift is not None and has_large_rounding_error(np.abs(shift).max(initial=0), analysis[value].dtype):
            return None
    if len(consumers) == 1:
        return branches[0]
    scales = (parameter for branch in branches for parameter in get_atoms(branch.gamma))
    is_gated = any(evaluator.algebra.is_full_layout(scale.layout) for scale in scales)
    return branches[0] if not is_gated and all(get_op_type(node) == "Mul" for node in consumers) else None


def _collect_output_chain(evaluator: Evaluator, first_output: NormOutput, divisor: Divisor) -> list[NormOutput]:
    outputs = [first_output]
    with suppress(MatchFailure):
        while len(outputs) < _MAX_OUTPUT_COUNT:
            next_output = _find_next_output(evaluator, outputs[-1].output.value, divisor)
            if next_output is None:
                break
            outputs.append(next_output)
    return outputs


def _is_divided_by(expression: Expression, divisor: Divisor) -> bool:
    return any(atom == divisor and exponent < 0 for monomial in get_terms(expression) for atom, exponent in monomial)


def _find_norm_outputs(evaluator: Evaluator, anchor: ir.Node, divisor: Divisor) -> tuple[list[NormOutput], str]:
    """Return the chain of norms after `anchor`, or an empty list and the reason why there is none.

    The reason is empty if nothing is divided by the square root.
    """
    reason = ""
    for value, expression in _iter_downstream_values(evaluator, anchor):
        try:
            first_output = _require_norm_output(evaluator, value, divisor)
        except MatchFailure as failure:
            is_divided = _is_divided_by(expression, divisor)
            if is_divided and (contains_x(expression) or not reason):
                reason = str(failure)
            for consumer in value.consumers():
                evaluator.evaluate_value(consumer.outputs[0])
                if is_divided or get_op_type(consumer) in ("Div", "Reciprocal", "Max", "Clip"):
                    reason = evaluator.failure_reasons.get(consumer.outputs[0], reason)
        else:
            return _collect_output_chain(evaluator, first_output, divisor), ""
    return [], reason


def _find_statistics(evaluator: Evaluator, anchor: ir.Node, divisor: Divisor) -> list[StatisticOutput]:
    """Return the values in the graph of `anchor` that equal the mean of x or √`divisor`."""
    views = [value for value, tensor in evaluator.tensors.items() if tensor and tensor.expression == X]
    for view in views:
        for consumer in view.consumers():
            if has_trait(consumer, Trait.SUM_REDUCTION) and consumer.graph is anchor.graph:
                # Exhausting the walk adds the values after this reduction to `evaluator.tensors`.
                list(_iter_downstream_values(evaluator, consumer, stop_at_x=True))
    moments = [create_atom(Mean(1, divisor.reduced_factors)), create_atom(divisor) ** 0.5]
    kept_factors = set(flatten_layout(evaluator.algebra.layout)) - divisor.reduced_factors.get_leaves()
    statistics = []
    for value, tensor in evaluator.tensors.items():
        if tensor is None or tensor.expression not in moments:
            continue
        if set(flatten_layout(tensor.layout)) == kept_factors and value.graph is anchor.graph:
            output = LayoutValue(value, resolve_layout(tensor.layout))
            statistics.append(StatisticOutput(output, moments.index(tensor.expression)))
    return statistics


def _find_response_norm(evaluator: Evaluator, anchor: ir.Node) -> ResponseNormMatch | None:
    """Return the last value after `anchor` that is a global response norm."""
    last_match = None
    for value, _ in _iter_downstream_values(evaluator, anchor):
        last_match = match_response_norm(evaluator, value) or last_match
    return last_match


def _collect_views(evaluator: Evaluator) -> list[LayoutValue]:
    """Return the evaluated values that equal x and have exactly its factors, in topological order."""
    views = [
        LayoutValue(value, resolve_layout(tensor.layout))
        for value, tensor in evaluator.tensors.items()
        if tensor and tensor.expression == X and evaluator.algebra.is_full_layout(tensor.layout)
    ]

    def get_view_order(view: LayoutValue) -> tuple[float, ...]:
        producer = view.value.producer()
        return evaluator.analysis.node_order.get(producer, ()) if producer else ()

    return sorted(views, key=get_view_order)


def _iter_anchor_divisors(
    analysis: GraphAnalysis, anchor: ir.Node, failure_reasons: list[str]
) -> Iterator[tuple[Evaluator, Divisor]]:
    """Yield an evaluator for each candidate x of which `anchor` computes a divisor, together with that divisor.

    Centered divisors come first, since an RMS norm of x - E[x] covers only half of a centered norm. The reasons why
    other candidates fail are appended to `failure_reasons`.
    """
    uncentered = []
    for x in dict.fromkeys(_iter_input_candidates(analysis, anchor)):
        if analysis.get_shape(x) is None:
            failure_reasons.append(f"the rank of {x.name} is not known")
            continue
        evaluator = _create_evaluator(analysis, x)
        tensor = evaluator.evaluate_value(anchor.outputs[0])
        divisors = filter_atoms(tensor.expression, Divisor) if tensor else []
        if len(divisors) != 1:
            if evaluator.failure_reasons:
                failure_reasons.append(next(iter(evaluator.failure_reasons.values())))
        elif divisors[0].centered:
            yield evaluator, divisors[0]
        else:
            uncentered.append((evaluator, divisors[0]))
    yield from uncentered


def _find_derived_divisors(evaluator: Evaluator, anchor: ir.Node, anchor_divisor: Divisor) -> list[Divisor]:
    """Return the variants of `anchor_divisor` that an added epsilon, a clamp or a second root create after `anchor`."""
    return [
        divisor
        for _, expression in _iter_downstream_values(evaluator, anchor, stop_at_x=True)
        for divisor in filter_atoms(expression, Divisor)
        if divisor.reduced_factors is anchor_divisor.reduced_factors and divisor != anchor_divisor
    ]


def _match_candidate(evaluator: Evaluator, anchor: ir.Node, anchor_divisor: Divisor) -> NormMatch:
    is_standard_op = _is_standard_norm(anchor)
    derived_divisors = _find_derived_divisors(evaluator, anchor, anchor_divisor)
    divisors = [anchor_divisor] if is_standard_op else [*reversed(derived_divisors), anchor_divisor]
    remark = ""
    for divisor in dict.fromkeys(divisors):
        outputs, reason = _find_norm_outputs(evaluator, anchor, divisor)
        if outputs:
            remark = ""
            break
        remark = remark or reason
    response = None if outputs else _find_response_norm(evaluator, anchor)
    statistics = [] if outputs or is_standard_op else _find_statistics(evaluator, anchor, anchor_divisor)
    return NormMatch(
        views=_collect_views(evaluator),
        divisor=divisor,
        outputs=outputs,
        statistics=statistics,
        inputs=[evaluator.root, *(parameter.value for parameter in evaluator.parameters)],
        anchor_op_type=get_op_type(anchor),
        is_standard_op=is_standard_op,
        remark=remark,
        response=response,
    )


def _score_match(match: NormMatch) -> tuple[bool, bool, int]:
    return bool(match.outputs or match.response), match.divisor.centered, len(match.statistics)


def find_norm(analysis: GraphAnalysis, anchor: ir.Node) -> NormMatch | None:
    """Return the best match around `anchor`, or None if no reduction feeds it.

    Raise MatchFailure with the reason if a reduction feeds `anchor` but no candidate for x matches.
    """
    matches = []
    failure_reasons: list[str] = []
    for evaluator, divisor in _iter_anchor_divisors(analysis, anchor, failure_reasons):
        match = _match_candidate(evaluator, anchor, divisor)
        matches.append(match)
        if match.outputs or match.response:
            break
    # Candidates before or after the true x fail too, so the most informative reason is one that mentions axes.
    axis_reasons = [reason for reason in failure_reasons if "axes" in reason]
    if not matches:
        if not failure_reasons:
            return None
        reasons = axis_reasons or failure_reasons
        specific_reasons = [reason for reason in reasons if not reason.startswith(_UNSPECIFIC_REASON_PREFIXES)]
        raise MatchFailure((specific_reasons or reasons)[0])
    best_match = max(matches, key=_score_match)
    if axis_reasons and not best_match.divisor.centered:
        return replace(best_match, remark=axis_reasons[0])
    return best_match
