"""Replaces a Softmax along a short inner axis with AxisSoftmax.

ONNX Runtime's Softmax would transpose that axis to the end and back, and process one short row at a time.
"""

import math

from ortnorm.optimizer.analysis.dims import Shape, get_shape_hint, is_static
from ortnorm.optimizer.analysis.nodes import get_attribute, get_input
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.schemas.axis_softmax import AxisSoftmax
from ortnorm.schemas.schema import MAX_RANK, MIN_RANK

_REPORT_KIND = "softmax"
_MAX_AXIS_SIZE = 32
_MIN_INNER_SIZE = 4096
"""The minimum product of the dims after the Softmax's axis."""
_SINGLE_AXIS_OPSET = 13
"""Before this opset, Softmax normalizes over `axis` and all later axes together."""


def _is_profitable(shape: Shape, axis: int) -> bool:
    is_short_axis = is_static(shape[axis]) and 0 < shape[axis] <= _MAX_AXIS_SIZE
    return is_short_axis and math.prod(get_shape_hint(shape)[axis + 1 :]) >= _MIN_INNER_SIZE


def rewrite_softmaxes(rewriter: GraphRewriter) -> None:
    analysis = rewriter.analysis
    if analysis.opset < _SINGLE_AXIS_OPSET:
        return
    sensitivity = RoundingSensitivity(analysis)
    for node in rewriter.iter_nodes("Softmax"):
        x = get_input(node, 0)
        shape = analysis.get_shape(x)
        if not rewriter.is_supported_value(x) or not MIN_RANK <= len(shape) <= MAX_RANK:
            continue
        axis = get_attribute(node, "axis", -1) % len(shape)
        if _is_profitable(shape, axis) and not sensitivity.explain_sensitivity(node.outputs[0]):
            with rewriter.attempt_rewrite(_REPORT_KIND, node) as replacement:
                [y] = replacement.add_custom_op(AxisSoftmax(x=x, axis=axis))
                rewriter.commit_replacement(replacement, {node.outputs[0]: y})
                remark = "along its own axis, with no copies"
                rewriter.remarks.record_fusion(_REPORT_KIND, replacement.name_prefix, y.producer(), remark)
