"""Matches a chain of constant Mul, Add, Sub, Div, Neg and BatchNormalization nodes as (x - center) * scale + shift."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_op_type,
    get_sole_consumer,
    uses_batch_statistics,
)
from ortnorm.optimizer.analysis.permutations import Permutation, PermutedValue, identity_permutation

FLOAT_DTYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
SCALE_SHIFT_OPS = ("Mul", "Add", "Sub", "Div", "Neg", "BatchNormalization")
_ZERO = np.zeros(1)
_ONE = np.ones(1)
_MAX_SAFE_MAGNITUDES: dict[ir.DataType | None, float] = {ir.DataType.FLOAT16: 8, ir.DataType.DOUBLE: 2**20}
_DEFAULT_MAX_SAFE_MAGNITUDE = 256


@dataclass(frozen=True)
class ScaleShift:
    x: ir.Value
    nodes: tuple[ir.Node, ...]
    axis: int | None
    """The axis of `x` along which the constants vary, or None if they are scalars."""
    center: np.ndarray
    """It is separate from `shift`, because subtracting before scaling loses no precision."""
    scale: np.ndarray
    shift: np.ndarray
    max_intermediate_shift: float = 0.0
    """The largest shift inside the chain. Merging the nodes changes a result near 0 by about its rounding error."""
    permutation: Permutation = ()
    """The composition of the Transposes between the nodes."""

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def offset(self) -> np.ndarray:
        """The constant term of the equivalent form x * scale + offset."""
        return self.shift - self.center * self.scale


class AxisConstant(NamedTuple):
    axis: int | None
    """The axis along which the constant varies, or None if it has one element."""
    values: np.ndarray


def has_large_rounding_error(magnitude: float, dtype: ir.DataType | None) -> bool:
    """Return whether rounding a number of `magnitude` to `dtype` noticeably changes a result near 1. A NaN does."""
    return not magnitude <= _MAX_SAFE_MAGNITUDES.get(dtype, _DEFAULT_MAX_SAFE_MAGNITUDE)


def read_axis_constant(analysis: GraphAnalysis, value: ir.Value, shape: Shape) -> AxisConstant | None:
    """Match `value` as a constant that varies along at most one axis of `shape`, and does not enlarge `shape`."""
    constant_shape = analysis.get_shape(value)
    if not analysis[value].is_shape_derived or constant_shape is None or len(constant_shape) > len(shape):
        return None
    first_axis = len(shape) - len(constant_shape)
    varying_dims = {axis: dim for axis, dim in enumerate(constant_shape, start=first_axis) if dim != 1}
    if len(varying_dims) > 1 or any(dim != shape[axis] or dim == 0 for axis, dim in varying_dims.items()):
        return None
    array = analysis.get_array(value)
    if array is None:
        return None
    return AxisConstant(axis=next(iter(varying_dims), None), values=array.astype(np.float64).ravel())


def _read_batch_norm(analysis: GraphAnalysis, node: ir.Node) -> ScaleShift | None:
    x = get_input(node, 0)
    shape = analysis.get_shape(x)
    if uses_batch_statistics(node) or len(shape) < 2 or not get_attribute(node, "spatial", 1):
        return None
    arrays = [analysis.get_array(value) for value in node.inputs[1:]]
    vectors = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1 and array.size]
    channel_counts = {len(vector) for vector in vectors}
    if is_static(shape[1]):
        channel_counts.add(shape[1])
    if len(vectors) < 4 or len(channel_counts) > 1:
        return None
    gamma, beta, mean, variance = vectors
    scale = gamma / np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
    return ScaleShift(x, (node,), axis=1, center=mean, scale=scale, shift=beta)


def _read_step(analysis: GraphAnalysis, node: ir.Node | None) -> ScaleShift | None:
    """Match the single node `node` as a ScaleShift."""
    op_type = get_op_type(node)
    if node is None or op_type not in SCALE_SHIFT_OPS or analysis.get_shape(node.outputs[0]) is None:
        return None
    is_constant_first = op_type != "BatchNormalization" and analysis[get_input(node, 0)].is_shape_derived
    x = get_input(node, 1 if is_constant_first else 0)
    if x is None or analysis[x].is_shape_derived or analysis[x].dtype not in FLOAT_DTYPES:
        return None
    shape = analysis.get_shape(x)
    if shape is None:
        return None
    if op_type == "BatchNormalization":
        return _read_batch_norm(analysis, node)
    if op_type == "Neg":
        return ScaleShift(x, (node,), axis=None, center=_ZERO, scale=-_ONE, shift=_ZERO)

    constant = read_axis_constant(analysis, get_input(node, 0 if is_constant_first else 1), shape)
    if constant is None or (op_type == "Div" and is_constant_first):
        return None
    center = _ZERO
    scale = _ONE
    if op_type == "Mul":
        scale = constant.values
    elif op_type == "Div":
        scale = 1 / constant.values
    elif op_type == "Add":
        center = -constant.values
    else:
        center = constant.values
        scale = -_ONE if is_constant_first else _ONE
    return ScaleShift(x, (node,), axis=constant.axis, center=center, scale=scale, shift=_ZERO)


def _compose_steps(first: ScaleShift, second: ScaleShift) -> ScaleShift | None:
    """Return `first` with the constants that also apply `second`, or None if their axes differ or one is not finite."""
    if first.axis is not None and second.axis is not None and first.axis != second.axis:
        return None
    composed = replace(
        first,
        axis=second.axis if first.axis is None else first.axis,
        scale=first.scale * second.scale,
        shift=(first.shift - second.center) * second.scale + second.shift,
    )
    return composed if _is_finite(composed) else None


def _is_finite(scale_shift: ScaleShift) -> bool:
    return all(np.isfinite(array).all() for array in (scale_shift.center, scale_shift.scale, scale_shift.shift))


@np.errstate(all="ignore")
def find_scale_shift(analysis: GraphAnalysis, node: ir.Node, merge_nodes: bool) -> ScaleShift | None:
    """Return the chain that starts at `node`. It ends before any node that would make a constant infinite.

    Without `merge_nodes`, the chain consists of `node` alone.
    """
    chain = _read_step(analysis, node)
    if chain is None or not _is_finite(chain):
        return None
    nodes = [node]
    end = PermutedValue(chain.output, identity_permutation(len(analysis.get_shape(chain.x))))
    # The magnitude of the largest shift so far, scaled to the output of the last node.
    shift_magnitude = np.maximum(np.abs(chain.center * chain.scale), np.abs(chain.shift))
    max_shift = 0.0
    while merge_nodes:
        step_input = end.skip_consumer_transposes()
        step = _read_step(analysis, get_sole_consumer(step_input.value))
        if step is None:
            break
        if step.axis is not None:
            step = replace(step, axis=step_input.permutation[step.axis])
        composed = _compose_steps(chain, step)
        if composed is None:
            break
        chain = composed
        nodes += step.nodes
        end = step_input.with_value(step.output)
        shift_magnitude = np.maximum(shift_magnitude, np.abs(step.center)) * np.abs(step.scale)
        shift_magnitude = np.maximum(shift_magnitude, np.abs(step.shift))
        max_shift = max(max_shift, shift_magnitude.max())

    # A separate center improves the precision only where no later node adds it back.
    keeps_center = np.abs(chain.shift) <= np.abs(chain.offset)
    center = np.where(keeps_center, chain.center, 0)
    shift = np.where(keeps_center, chain.shift, chain.offset)
    center, scale, shift = np.broadcast_arrays(center, chain.scale, shift)
    return ScaleShift(
        x=chain.x,
        nodes=tuple(nodes),
        axis=chain.axis,
        center=center,
        scale=scale,
        shift=shift,
        max_intermediate_shift=max(max_shift, shift_magnitude.max()),
        permutation=end.permutation,
    )


def find_scale_shifts(analysis: GraphAnalysis, nodes: Iterable[ir.Node], merge_nodes: bool) -> Iterator[ScaleShift]:
    """Yield the disjoint chains that start at `nodes`. Without `merge_nodes`, each node is a separate chain."""
    matched_nodes = set[ir.Node]()
    for node in nodes:
        if node not in matched_nodes and (chain := find_scale_shift(analysis, node, merge_nodes)):
            matched_nodes.update(chain.nodes)
            yield chain
