"""Matches the nodes from the product of queries and keys, through a Softmax, to the product with the values."""

import math
from typing import NamedTuple

import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input, get_inputs, get_op_type, get_sole_consumer
from ortnorm.report import MatchFailure

_MAX_STEP_COUNT = 12
_SINGLE_AXIS_OPSET = 13


class MaskStep(NamedTuple):
    """It adds `operand` to the scores or, with a `condition`, replaces some of them with that scalar."""

    operand: ir.Value
    rank: int
    """The rank of the scores at this step."""
    condition: ir.Value | None = None
    keeps_if_true: bool = False
    scale: float = 1.0
    """The product of the factors that later steps apply."""


class ScoreMatch(NamedTuple):
    """softmax(product * scale + masks)"""

    product: ir.Node
    scale: float = 1.0
    masks: tuple[MaskStep, ...] = ()
    shapes: tuple[Shape, ...] = ()
    """The shapes that the scores are reshaped to."""


class WeightedSumMatch(NamedTuple):
    product: ir.Node
    """Its second input holds the values."""
    has_nan_guard: bool
    shapes: tuple[Shape, ...]
    """The shapes that the weights are reshaped to."""


def read_scalar_factor(analysis: GraphAnalysis, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return `x` and `factor` if `node` computes `x * factor`, for a positive scalar that does not change the shape."""
    op_type = get_op_type(node)
    if op_type not in ("Mul", "Div"):
        return None
    inputs = get_inputs(node)
    for x, constant in [inputs, inputs[::-1]] if op_type == "Mul" else [inputs]:
        scalar = analysis.get_scalar(constant) if analysis[constant].is_shape_derived else None
        has_same_shape = analysis.get_shape(x) == analysis.get_shape(node.outputs[0])
        if isinstance(scalar, int | float) and 0 < scalar < math.inf and has_same_shape:
            return x, scalar if op_type == "Mul" else 1 / scalar
    return None


def _list_mask_steps(analysis: GraphAnalysis, node: ir.Node) -> list[tuple[ir.Value, MaskStep]]:
    """Return each input of `node` that could be the scores, with the step that `node` would then be."""
    rank = len(analysis.get_shape(node.outputs[0]))
    inputs = get_inputs(node)
    if get_op_type(node) == "Add" and inputs[0] is not inputs[1]:
        return [(scores, MaskStep(addend, rank)) for scores, addend in (inputs, inputs[::-1])]
    steps = []
    if get_op_type(node) == "Where":
        condition, if_true, if_false = inputs
        for scores, fill, keeps_if_true in (if_true, if_false, True), (if_false, if_true, False):
            scalar = analysis.get_scalar(fill)
            if isinstance(scalar, int | float) and scalar < 0:
                steps.append((scores, MaskStep(fill, rank, condition, keeps_if_true)))
    return steps


def _match_scores(analysis: GraphAnalysis, scores: ir.Value, step_budget: int) -> ScoreMatch | None:
    node = scores.producer()
    shape = analysis.get_shape(scores)
    if node is None or shape is None or not step_budget or not get_sole_consumer(scores):
        return None
    if get_op_type(node) == "MatMul":
        return None if analysis[get_input(node, 1)].is_constant else ScoreMatch(node)
    if get_op_type(node) == "Reshape":
        match = _match_scores(analysis, get_input(node, 0), step_budget - 1)
        return match and match._replace(shapes=(*match.shapes, shape))
    if scaling := read_scalar_factor(analysis, node):
        x, factor = scaling
        if match := _match_scores(analysis, x, step_budget - 1):
            masks = tuple(mask._replace(scale=mask.scale * factor) for mask in match.masks)
            return match._replace(scale=match.scale * factor, masks=masks)
    for x, mask in _list_mask_steps(analysis, node):
        if len(analysis.get_shape(x) or ()) == len(shape) and (match := _match_scores(analysis, x, step_budget - 1)):
            return match._replace(masks=(*match.masks, mask))
    return None


def find_scores(analysis: GraphAnalysis, softmax: ir.Node) -> ScoreMatch | None:
    """Return None unless `softmax` normalizes the last axis of a product of two tensors."""
    scores = get_input(softmax, 0)
    rank = len(analysis.get_shape(scores) or ())
    axis = get_attribute(softmax, "axis", -1 if analysis.opset >= _SINGLE_AXIS_OPSET else 1)
    return _match_scores(analysis, scores, _MAX_STEP_COUNT) if axis in (-1, rank - 1) else None


def _skip_nan_guard(analysis: GraphAnalysis, weights: ir.Value) -> ir.Value | None:
    """Return the output of `Where(IsNaN(weights), 0, weights)`, if nothing else reads `weights`."""
    consumers = {get_op_type(node): node for node in weights.consumers()}
    if len(weights.uses()) != 2 or consumers.keys() != {"IsNaN", "Where"} or weights.is_graph_output():
        return None
    guard = consumers["Where"]
    is_nan, if_true, if_false = get_inputs(guard)
    has_same_shape = analysis.get_shape(guard.outputs[0]) == analysis.get_shape(weights)
    is_guard = is_nan.producer() is consumers["IsNaN"] and get_sole_consumer(is_nan) and if_false is weights
    return guard.outputs[0] if is_guard and has_same_shape and analysis.get_scalar(if_true) == 0 else None


def find_weighted_sum(analysis: GraphAnalysis, softmax: ir.Node) -> WeightedSumMatch:
    weights = softmax.outputs[0]
    has_nan_guard = False
    shapes: tuple[Shape, ...] = ()
    while True:
        node = get_sole_consumer(weights)
        if guarded := _skip_nan_guard(analysis, weights):
            weights = guarded
            has_nan_guard = True
        elif node and get_op_type(node) == "Reshape":
            weights = node.outputs[0]
            shapes += (analysis.get_shape(weights) or (),)
        elif node and get_op_type(node) == "MatMul" and get_input(node, 1) is not weights:
            return WeightedSumMatch(node, has_nan_guard, shapes)
        else:
            raise MatchFailure("its weights go elsewhere than to one product with the values")
