"""Evaluates ONNX nodes symbolically in the algebra of `moments`, for one choice of x."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortnorm.optimizer.analysis.dims import Shape, is_static
from ortnorm.optimizer.analysis.graph_analysis import GraphAnalysis
from ortnorm.optimizer.analysis.nodes import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_type,
    has_trait,
    is_used,
    uses_batch_statistics,
)
from ortnorm.optimizer.analysis.polynomial import Expression, Polynomial, create_atom, divide_exactly, get_atoms
from ortnorm.optimizer.matchers.axes import (
    Factor,
    Layout,
    broadcast_layouts,
    create_layout,
    flatten_layout,
    get_axis_size,
    get_layout_shape,
    propagate_layout,
    reshape_layout,
)
from ortnorm.optimizer.matchers.moments import Guard, Mean, MomentAlgebra, Parameter, X, filter_atoms
from ortnorm.optimizer.op_traits import Trait, get_op_types
from ortnorm.report import MatchFailure

_GUARD_OPS = frozenset({"ReduceMin", "ReduceMax", "Equal", "And"})
_ARITHMETIC_OPS = frozenset({"Add", "Sum", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal"})
_CLAMP_OPS = frozenset({"Max", "Relu", "Abs", "Clip"})
VALUE_PRESERVING_OPS = get_op_types(Trait.VIEW) | {"Transpose", "Cast", "CastLike"}
SUPPORTED_OPS = (
    get_op_types(Trait.NORM | Trait.SUM_REDUCTION)
    | _ARITHMETIC_OPS
    | _CLAMP_OPS
    | _GUARD_OPS
    | VALUE_PRESERVING_OPS
    | {"Where", "Expand", "BatchNormalization"}
)
_MAX_DEPTH = 64
_DEFAULT_EPSILON = 1e-5


@dataclass(frozen=True)
class SymbolicTensor:
    expression: Expression
    layout: Layout


class Evaluator:
    """Evaluates the values of a graph on demand as polynomials in `root`, which is x."""

    def __init__(self, analysis: GraphAnalysis, root: ir.Value) -> None:
        self.analysis = analysis
        self.root = root
        self.algebra = MomentAlgebra(analysis.get_shape(root))
        self.tensors: dict[ir.Value, SymbolicTensor | None] = {root: SymbolicTensor(X, self.algebra.layout)}
        """The result of `evaluate_value` for each value that has been visited."""
        self.failure_reasons: dict[ir.Value, str] = {}
        self.parameters: list[Parameter] = []
        producer = root.producer()
        self._root_order = analysis.node_order[producer] if producer else ()

    def evaluate_value(self, value: ir.Value, depth: int = 0) -> SymbolicTensor | None:
        """Return `value` as an expression in x, or None if it has none.

        If the producer of `value` is a supported op with an input that has an expression, `failure_reasons` records
        why its evaluation failed.
        """
        if value in self.tensors:
            return self.tensors[value]
        self.tensors[value] = None
        node = value.producer()
        if node is None or get_op_type(node) not in SUPPORTED_OPS or value is not node.outputs[0] or depth > _MAX_DEPTH:
            return None
        if self.analysis.node_order[node] < self._root_order or self.analysis[value].is_shape_derived:
            return None
        inputs = [self.evaluate_value(input_value, depth + 1) for input_value in get_inputs(node)]
        if any(inputs):
            try:
                self.tensors[value] = self._evaluate_node(node)
            except MatchFailure as failure:
                self.failure_reasons[value] = str(failure)
            except ArithmeticError:
                self.failure_reasons[value] = "the arithmetic is not that of a norm"
        return self.tensors[value]

    def _require_shape(self, value: ir.Value) -> Shape:
        shape = self.analysis.get_shape(value)
        if shape is None:
            raise MatchFailure(f"the rank of {value.name} is not known")
        return shape

    def _read_operand(self, value: ir.Value) -> SymbolicTensor:
        """Return `value` as its evaluated expression, else as a scalar, else as a new Parameter."""
        if tensor := self.tensors.get(value):
            return tensor
        layout = create_layout(self._require_shape(value), is_unbound=True)
        scalar = self.analysis.get_scalar(value)
        if isinstance(scalar, Polynomial):
            return SymbolicTensor(self.algebra.factorize_count(scalar), layout)
        if scalar is not None and math.isfinite(scalar):
            return SymbolicTensor(_snap_to_reciprocal(scalar, self.analysis.get_source_dtype(value)), layout)
        parameter = Parameter(value, layout, self.analysis.get_array(value))
        self.parameters.append(parameter)
        return SymbolicTensor(create_atom(parameter), layout)

    def _read_operands(self, values: Iterable[ir.Value]) -> list[SymbolicTensor]:
        return [self._read_operand(value) for value in values]

    def _evaluate_node(self, node: ir.Node) -> SymbolicTensor:
        op_type = get_op_type(node)
        if op_type == "Where":
            return self._evaluate_where(node)
        x = self._read_operand(get_input(node, 0))
        output = node.outputs[0]
        if op_type in ("Cast", "CastLike"):
            if self.analysis[output].dtype != self.analysis[get_input(node, 0)].dtype:
                raise MatchFailure("the type changes inside the chain")
            return x
        if op_type in VALUE_PRESERVING_OPS:
            return SymbolicTensor(x.expression, propagate_layout(x.layout, node, self._require_shape(output)))
        if op_type == "Expand":
            output_layout = create_layout(self._require_shape(output), is_unbound=True)
            return SymbolicTensor(x.expression, broadcast_layouts([x.layout, output_layout]))
        if has_trait(node, Trait.SUM_REDUCTION):
            return self._evaluate_reduction(node, x)
        if op_type in _GUARD_OPS:
            return self._evaluate_guard(node, x)
        if op_type in _CLAMP_OPS:
            return self._evaluate_clamp(node)
        if op_type in _ARITHMETIC_OPS:
            return self._evaluate_arithmetic(node, x)
        if any(map(is_used, node.outputs[1:])):
            raise MatchFailure("its other outputs are used")
        return self._evaluate_norm(node, x)

    def _evaluate_arithmetic(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        op_type = get_op_type(node)
        if op_type == "Pow" and not isinstance(self.analysis.get_scalar(get_input(node, 1)), int | float):
            raise MatchFailure("an exponent is not one constant")
        compute_power = self.algebra.compute_power
        rules: dict[str, Callable[..., Expression]] = {
            "Add": operator.add,
            "Sum": lambda *addends: sum(addends),
            "Sub": operator.sub,
            "Mul": operator.mul,
            "Div": lambda a, b: a * compute_power(b, -1),
            "Neg": operator.neg,
            "Pow": compute_power,
            "Sqrt": lambda a: compute_power(a, 0.5),
            "Reciprocal": lambda a: compute_power(a, -1),
        }
        return _apply_elementwise(rules[op_type], x, *self._read_operands(get_inputs(node)[1:]))

    def _read_reduction(self, node: ir.Node, layout: Layout) -> tuple[frozenset[Factor], Layout]:
        """Return the factors of `layout` that the reduction `node` reduces, and the layout of its output."""
        rank = len(layout)
        is_global_pool = get_op_type(node) == "GlobalAveragePool"
        axes = range(2, rank) if is_global_pool else self.analysis.get_argument(node, "axes", 1, [])
        is_noop = not axes and get_attribute(node, "noop_with_empty_axes")
        if axes is None or not is_static(*axes) or is_noop or rank == 0:
            raise MatchFailure("the axes of a reduction are not constant")
        reduced_axes = {axis % rank for axis in axes or range(rank)}
        if get_attribute(node, "keepdims", 1):
            output_layout = tuple(() if index in reduced_axes else axis for index, axis in enumerate(layout))
        else:
            output_layout = tuple(axis for index, axis in enumerate(layout) if index not in reduced_axes)
        return _select_factors(layout, reduced_axes), output_layout

    def _evaluate_reduction(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        op_type = get_op_type(node)
        factors, output_layout = self._read_reduction(node, x.layout)
        summand = x.expression**2 if op_type in ("ReduceSumSquare", "ReduceL2") else x.expression
        expression = self.algebra.compute_mean(summand, factors)
        if op_type not in ("ReduceMean", "GlobalAveragePool"):
            expression *= self.algebra.factorize_count(get_axis_size(factors))
        if op_type == "ReduceL2":
            expression = self.algebra.compute_power(expression, 0.5)
        return SymbolicTensor(expression, output_layout)

    def _get_evaluated_inputs(self, node: ir.Node) -> list[SymbolicTensor]:
        return [tensor for value in get_inputs(node) if (tensor := self.tensors.get(value))]

    def _evaluate_guard(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        """Evaluate one node of the test that all reduced values are equal and that their mean is finite."""
        op_type = get_op_type(node)
        if op_type in ("ReduceMin", "ReduceMax") and x.expression == X:
            factors, output_layout = self._read_reduction(node, x.layout)
            return SymbolicTensor(create_atom(Guard(op_type, self.algebra.intern_factors(factors))), output_layout)
        if op_type == "And" and len(inputs := self._get_evaluated_inputs(node)) == len(get_inputs(node)):
            return _apply_elementwise(operator.mul, *inputs)
        if op_type == "Equal" and (guard := self._match_equality_guard(node, x)):
            return guard
        raise MatchFailure(f"a {op_type} takes part in it")

    def _match_equality_guard(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor | None:
        """Match the Equal `node` as min == max, or as mean - mean == 0, which holds only if the mean is finite."""
        inputs = self._get_evaluated_inputs(node)
        operands = {tensor.expression for tensor in inputs}
        producer = get_input(node, 0).producer()
        compares_zeros = x.expression == 0 and self.analysis.get_scalar(get_input(node, 1)) == 0
        if compares_zeros and producer and get_op_type(producer) == "Sub":
            operands = {self._read_operand(get_input(producer, 0)).expression}
        atoms = {atom for operand in operands for atom in get_atoms(operand)}
        for factors in {atom.reduced_factors for atom in atoms if isinstance(atom, Guard | Mean)}:
            if operands == {create_atom(Guard("ReduceMin", factors)), create_atom(Guard("ReduceMax", factors))}:
                layout = broadcast_layouts([tensor.layout for tensor in inputs])
                return SymbolicTensor(create_atom(Guard("all_equal", factors)), layout)
            if operands == {create_atom(Mean(1, factors))} and x.expression == 0:
                return SymbolicTensor(create_atom(Guard("finite_mean", factors)), x.layout)
        return None

    def _evaluate_where(self, node: ir.Node) -> SymbolicTensor:
        """Evaluate a Where whose condition is constant, or is a guard that has no effect in exact arithmetic."""
        operands = self._read_operands(get_inputs(node))
        layout = broadcast_layouts([operand.layout for operand in operands])
        condition, if_true, if_false = (operand.expression for operand in operands)
        for factors in {guard.reduced_factors for guard in filter_atoms(condition, Guard)}:
            constant_guard = create_atom(Guard("all_equal", factors)) * create_atom(Guard("finite_mean", factors))
            if condition == constant_guard and if_true == 0 and if_false == X - create_atom(Mean(1, factors)):
                return SymbolicTensor(if_false, layout)
        return SymbolicTensor(if_true if self._evaluate_condition(get_input(node, 0)) else if_false, layout)

    def _evaluate_condition(self, condition: ir.Value) -> bool:
        if (scalar := self.analysis.get_scalar(condition)) is not None:
            return bool(scalar)
        node = condition.producer()
        op_type = get_op_type(node)
        if node and op_type in ("Equal", "Greater") and self.analysis.get_scalar(get_input(node, 1)) == 0:
            count = self.analysis.get_scalar(get_input(node, 0))
            # A count that divides the element count of x is 0 only if x is empty, and then the output is empty too.
            if isinstance(count, Polynomial) and divide_exactly(math.prod(self.algebra.shape), count) is not None:
                return op_type == "Greater"
        raise MatchFailure("a Where chooses by a condition that is not constant")

    def _evaluate_clamp(self, node: ir.Node) -> SymbolicTensor:
        """Evaluate a lower bound on a variance or a standard deviation."""
        op_type = get_op_type(node)
        operands = self._read_operands(get_inputs(node))
        layout = broadcast_layouts([operand.layout for operand in operands])
        expressions = [operand.expression for operand in operands]
        if op_type == "Max":
            clamped, *lower_bounds = sorted(expressions, key=lambda expression: not isinstance(expression, Polynomial))
        else:
            clamped = expressions[0]
            lower_bounds = self._read_lower_bounds(node)
        if lower_bounds and all(isinstance(bound, int | float) and 0 <= bound < math.inf for bound in lower_bounds):
            with suppress(MatchFailure, ValueError):
                return SymbolicTensor(self.algebra.apply_lower_bound(clamped, max(lower_bounds)), layout)
        raise MatchFailure(f"a {op_type} limits the values, which no norm op does")

    def _read_lower_bounds(self, node: ir.Node) -> list[Expression]:
        """Return the `min` of a Clip, Relu or Abs, which defaults to [0]. Return [] if unknown or if `max` is set."""
        lower_bounds = self.analysis.get_argument(node, "min", 1, [0])
        upper_bounds = self.analysis.get_argument(node, "max", 2, [math.inf])
        is_unbounded_above = upper_bounds and upper_bounds[0] >= np.finfo(np.float32).max
        return lower_bounds if lower_bounds and is_unbounded_above else []

    def _standardize_tensor(
        self, x: SymbolicTensor, axes: Sequence[int], epsilon: float, is_centered: bool = True
    ) -> SymbolicTensor:
        factors = _select_factors(x.layout, {axis % len(x.layout) for axis in axes})
        numerator = x.expression
        if is_centered:
            numerator -= self.algebra.compute_mean(x.expression, factors)
        variance = self.algebra.compute_mean(numerator * numerator, factors)
        return SymbolicTensor(numerator * self.algebra.compute_power(variance + epsilon, -0.5), x.layout)

    def _read_channel_operand(self, value: ir.Value, x: SymbolicTensor) -> SymbolicTensor:
        """Return the 1-D operand `value` in a layout that broadcasts along axis 1 of `x`."""
        operand = self._read_operand(value)
        if len(operand.layout) != 1 or len(x.layout) < 2:
            raise MatchFailure("its parameters are not one value a channel")
        [axis] = operand.layout
        if len(axis) == 1 and axis[0].is_unbound and not axis[0].children:
            # The op requires one value per channel, so the two sizes are equal even if analysis cannot prove it.
            axis[0].size = get_axis_size(x.layout[1])
        spatial_axes = [()] * (len(x.layout) - 2)
        return SymbolicTensor(operand.expression, (axis, *spatial_axes))

    def _apply_channel_affine(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        gamma = self._read_channel_operand(get_input(node, 1), x)
        beta = self._read_channel_operand(get_input(node, 2), x)
        return _apply_elementwise(_apply_affine, x, gamma, beta)

    def _evaluate_norm(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        op_type = get_op_type(node)
        epsilon = get_attribute(node, "epsilon", _DEFAULT_EPSILON)
        rank = len(x.layout)
        if op_type == "BatchNormalization":
            return self._evaluate_batch_norm(node, x, epsilon)
        if op_type == "InstanceNormalization":
            return self._apply_channel_affine(node, self._standardize_tensor(x, range(2, rank), epsilon))
        if op_type == "MeanVarianceNormalization":
            return self._evaluate_mean_variance_norm(node, x)
        if op_type == "LpNormalization":
            return self._evaluate_lp_norm(node, x)
        if op_type == "GroupNormalization":
            return self._evaluate_group_norm(node, x, epsilon)
        # The remaining ops are LayerNormalization and the RMS norms.
        axes = range(get_attribute(node, "axis", -1) % rank, rank)
        normalized = self._standardize_tensor(x, axes, epsilon, is_centered=op_type == "LayerNormalization")
        return _apply_elementwise(_apply_affine, normalized, *self._read_operands(get_inputs(node)[1:]))

    def _evaluate_batch_norm(self, node: ir.Node, x: SymbolicTensor, epsilon: float) -> SymbolicTensor:
        if uses_batch_statistics(node):
            axes = [0, *range(2, len(x.layout))]
            return self._apply_channel_affine(node, self._standardize_tensor(x, axes, epsilon))
        variance_input = get_input(node, 4)
        mean = self._read_channel_operand(get_input(node, 3), x)
        variance = self._read_channel_operand(variance_input, x)
        layout = broadcast_layouts([x.layout, mean.layout, variance.layout])
        centered = x.expression - mean.expression
        variance_array = self.analysis.get_array(variance_input)
        if variance_array is None:
            scale = self.algebra.compute_power(variance.expression + epsilon, -0.5)
        else:
            scale_array = (variance_array.astype(np.float64) + epsilon) ** -0.5
            scale = create_atom(Parameter(variance_input, variance.layout, scale_array))
        return self._apply_channel_affine(node, SymbolicTensor(centered * scale, layout))

    def _evaluate_mean_variance_norm(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        if get_attribute(node, "normalize_variance", 1) != 1:
            raise MatchFailure("normalize_variance is not 1, so it only subtracts the mean")
        default_axes = (0, 1, 2, 3) if get_attribute(node, "across_channels") == 1 else (0, 2, 3)
        # ONNX Runtime's kernel adds no epsilon.
        return self._standardize_tensor(x, get_attribute(node, "axes", default_axes), epsilon=0)

    def _evaluate_lp_norm(self, node: ir.Node, x: SymbolicTensor) -> SymbolicTensor:
        if get_attribute(node, "p", 2) != 2:
            raise MatchFailure("it divides by a sum of magnitudes")
        factors = _select_factors(x.layout, [get_attribute(node, "axis", -1)])
        mean_square = self.algebra.compute_mean(x.expression**2, factors)
        sum_of_squares = mean_square * self.algebra.factorize_count(get_axis_size(factors))
        scale, divisor = self.algebra.match_variance(sum_of_squares)
        squared_length = scale * create_atom(replace(divisor, flat_is_zero=True))
        return SymbolicTensor(x.expression * squared_length**-0.5, x.layout)

    def _evaluate_group_norm(self, node: ir.Node, x: SymbolicTensor, epsilon: float) -> SymbolicTensor:
        batch_size, channel_count, *spatial_shape = get_layout_shape(x.layout)
        group_count = get_attribute(node, "num_groups")
        grouped_shape = (batch_size, group_count, divide_exactly(channel_count, group_count), *spatial_shape)
        grouped = SymbolicTensor(x.expression, reshape_layout(x.layout, grouped_shape))
        normalized = self._standardize_tensor(grouped, range(2, len(grouped_shape)), epsilon)
        if self.analysis.opset < 21:  # Before opset 21, gamma and beta have one value per group.
            return SymbolicTensor(self._apply_channel_affine(node, normalized).expression, x.layout)
        return self._apply_channel_affine(node, SymbolicTensor(normalized.expression, x.layout))


def _select_factors(layout: Layout, axes: Iterable[int]) -> frozenset[Factor]:
    return frozenset(flatten_layout(layout[axis] for axis in axes))


def _apply_affine(x: Expression, gamma: Expression, beta: Expression = 0) -> Expression:
    return x * gamma + beta


def _apply_elementwise(function: Callable[..., Expression], *operands: SymbolicTensor) -> SymbolicTensor:
    layout = broadcast_layouts([operand.layout for operand in operands])
    return SymbolicTensor(function(*(operand.expression for operand in operands)), layout)


def _snap_to_reciprocal(number: float, dtype: ir.DataType | None) -> float:
    """Return 1/n in float64 if `number` is 1/n rounded to `dtype`, for an integer n. Otherwise return `number`."""
    if dtype is None or not dtype.is_floating_point() or not 1e-12 < abs(number) < 1:
        return number
    reciprocal = 1 / round(1 / number)
    return reciprocal if dtype.numpy().type(reciprocal) == number else number
