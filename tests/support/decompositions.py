"""Composes random norms from the decompositions that exporters emit for each part of a norm."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.nodes import choose_random

FAULTS = (
    "mismatched axes",
    "cubed deviations",
    "wrong count",
    "variance of another tensor",
    "shift without gamma",
    "per-channel epsilon",
    "clamped variance",
    "scaled mean",
    "fourth root",
    "no keepdims",
)
CHANNEL_COUNT = 6
GROUPED_CHANNEL_SHAPE = [2, 3]


class NormComposer:
    """Builds one random norm model. With a `fault` from FAULTS, one part is altered so that it is no longer a norm.

    The `add_*` methods append to the graph, and return the name of the new value.
    """

    def __init__(self, seed, fault=None):
        self.rng = np.random.default_rng(seed)
        self.fault = fault
        self.opset = self.choose_option(9, 11, 13, 17, 18, 21, 23)
        self.inputs = []
        self.nodes = []
        self.constants = []
        # `compose_model` sets the following fields.
        self.is_dynamic = False
        self.x = "x"
        """The tensor that is normalized: the graph input, or its grouped view."""
        self.shape = []
        """The shape of `x`."""
        self.parameter_shape = []

    def choose_option(self, *options):
        return choose_random(self.rng, options)

    def choose_bool(self, outcome_count=2):
        """Return True with probability 1 / `outcome_count`."""
        return bool(self.rng.integers(outcome_count) == outcome_count - 1)

    def add_input(self, name, shape):
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def add_constant(self, value):
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def add_op(self, op_type, *inputs, **attributes):
        """An input that is not a name becomes a constant. The inputs of a commutative op are swapped at random."""
        input_names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in inputs]
        if op_type in ("Add", "Mul", "Max") and self.choose_bool():
            input_names.reverse()
        output_name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def add_op_with_axes(self, op_type, x, axes, **attributes):
        """Pass `axes` as an input or as an attribute, whichever the opset requires."""
        axes_input_opset = 13 if op_type in ("ReduceSum", "Unsqueeze") else 18
        if self.opset >= axes_input_opset:
            return self.add_op(op_type, x, axes, **attributes)
        return self.add_op(op_type, x, axes=axes, **attributes)

    def add_count(self, axes):
        """Return the element count of `x` over `axes`, as a plain number if the shape is static."""
        if not self.is_dynamic:
            return float(math.prod(self.shape[axis] for axis in axes))
        dims = self.add_op("Gather", self.add_op("Shape", self.x), axes)
        return self.add_op("Cast", self.add_op("ReduceProd", dims, keepdims=0), to=TensorProto.FLOAT)

    def add_reduction(self, op_type, x, axes):
        if self.choose_bool():
            return self.add_op_with_axes("Unsqueeze", self.add_op_with_axes(op_type, x, axes, keepdims=0), axes)
        supports_negative_axes = self.opset > 9
        rank = len(self.shape)
        signed_axes = [axis - rank if self.choose_bool() and supports_negative_axes else axis for axis in axes]
        return self.add_op_with_axes(op_type, x, signed_axes)

    def add_mean(self, x, axes):
        variant = self.choose_option("mean", "divided sum", "multiplied sum", "two reductions", "pool")
        if variant == "divided sum":
            return self.add_op("Div", self.add_reduction("ReduceSum", x, axes), self.add_count(axes))
        if variant == "multiplied sum":
            count = self.add_count(axes)
            reciprocal = self.add_op("Reciprocal", count) if self.is_dynamic else 1 / count
            return self.add_op("Mul", self.add_reduction("ReduceSum", x, axes), reciprocal)
        if variant == "two reductions" and len(axes) > 1:
            return self.add_reduction("ReduceMean", self.add_reduction("ReduceMean", x, axes[:1]), axes[1:])
        if variant == "pool" and axes == list(range(2, len(self.shape))) and len(axes) <= 3:
            return self.add_op("GlobalAveragePool", x)
        return self.add_reduction("ReduceMean", x, axes)

    def add_square(self, x):
        if self.fault == "cubed deviations":
            return self.add_op("Pow", self.add_op("Abs", x), 3.0)
        return self.add_op("Mul", x, x) if self.choose_bool() else self.add_op("Pow", x, 2.0)

    def add_variance(self, x, mean, axes, is_centered):
        if not is_centered:
            return self.add_mean(self.add_square(x), axes)
        variant = self.choose_option("two-pass", "corrected two-pass", "raw moments", "sum of squares", "squared root")
        if variant == "raw moments":
            variance = self.add_op("Sub", self.add_mean(self.add_square(x), axes), self.add_square(mean))
            clamp_op_type = self.choose_option(None, "Max", "Relu")
            if clamp_op_type == "Max":
                return self.add_op("Max", variance, 0.0)
            return self.add_op("Relu", variance) if clamp_op_type == "Relu" else variance
        deviations = self.add_op("Sub", *self.choose_option([x, mean], [mean, x]))
        if variant == "sum of squares" and self.fault != "cubed deviations":
            return self.add_op("Div", self.add_reduction("ReduceSumSquare", deviations, axes), self.add_count(axes))
        variance = self.add_mean(self.add_square(deviations), axes)
        if variant == "squared root" and not self.fault:
            return self.add_square(self.add_op("Sqrt", variance))
        if variant == "corrected two-pass":
            correction = self.add_square(self.add_mean(deviations, axes))
            return self.add_op("Max", self.add_op("Sub", variance, correction), 0.0)
        return variance

    def add_bessel_correction(self, variance, axes):
        count = self.add_count(axes)
        denominator = self.add_op("Add", count, 2.0) if self.fault == "wrong count" else self.add_op("Sub", count, 1.0)
        return self.add_op("Div", self.add_op("Mul", variance, count), denominator)

    def create_divider(self, variance):
        """Return a function that adds the division of a value by the standard deviation."""
        if self.fault == "per-channel epsilon":
            epsilon = self.add_random_parameter(0.1, 0.9)
        else:
            epsilon = self.choose_option(1e-5, 1e-3, 0.25)
        variant = self.choose_option("sqrt", "pow", "negative pow", "sqrt of reciprocal", "epsilon outside")
        if variant != "epsilon outside":
            variance = self.add_op("Max" if self.fault == "clamped variance" else "Add", variance, epsilon)

        if self.fault == "fourth root":
            deviation = self.add_op("Pow", self.add_op("Sqrt", variance), 0.5)
        elif variant == "negative pow":
            return self.create_multiplier(self.add_op("Pow", variance, -0.5))
        elif variant == "sqrt of reciprocal":
            return self.create_multiplier(self.add_op("Sqrt", self.add_op("Reciprocal", variance)))
        elif variant == "pow":
            deviation = self.add_op("Pow", variance, 0.5)
        else:
            deviation = self.add_op("Sqrt", variance)
        if variant == "epsilon outside":
            deviation = self.add_op("Add", deviation, epsilon)

        if self.choose_bool():
            return lambda value: self.add_op("Div", value, deviation)
        reciprocal = self.add_op("Reciprocal", deviation) if self.choose_bool() else self.add_op("Div", 1.0, deviation)
        return self.create_multiplier(reciprocal)

    def create_multiplier(self, factor):
        return lambda value: self.add_op("Mul", value, factor)

    def add_random_parameter(self, low, high):
        return self.add_constant(self.rng.uniform(low, high, self.parameter_shape))

    def add_affine_parameter(self, name):
        """Add gamma or beta, either as the graph input `name` or as a constant."""
        if self.choose_bool(outcome_count=3):
            return self.add_input(name, self.parameter_shape)
        return self.add_random_parameter(0.5, 1.5)

    def add_normalization(self, x, mean, add_division):
        """Add gamma * (x - mean) / deviation + beta in a random order of operations. `mean` may be None."""
        gamma = self.add_affine_parameter("gamma")
        beta = self.add_affine_parameter("beta")
        if self.fault == "shift without gamma":
            variant = "distributed"
        else:
            variant = self.choose_option("no affine", "gamma last", "gamma first", "gamma divided", "distributed")
        if variant == "distributed" and mean:
            scale = add_division(gamma)
            scaled_mean = add_division(mean) if self.fault == "shift without gamma" else self.add_op("Mul", mean, scale)
            return self.add_op("Add", self.add_op("Mul", x, scale), self.add_op("Sub", beta, scaled_mean))
        centered = self.add_op("Sub", x, mean) if mean else x
        if variant == "no affine":
            return add_division(centered)
        if variant == "gamma last":
            scaled = self.add_op("Mul", add_division(centered), gamma)
        elif variant == "gamma first":
            scaled = add_division(self.add_op("Mul", centered, gamma))
        else:
            scaled = self.add_op("Mul", centered, add_division(gamma))
        return self.add_op("Add", scaled, beta)

    def add_moment_norm(self, axes, mismatched_axes, is_centered):
        """Add a norm of `x` over `axes`. With the fault "mismatched axes", the variance is over `mismatched_axes`."""
        mean = self.add_mean(self.x, axes) if is_centered else None
        if self.fault == "no keepdims" and not self.is_dynamic and len(set(self.shape)) == 1:
            mean = self.add_op_with_axes("ReduceMean", self.x, axes, keepdims=0)
        uses_other_tensor = self.fault == "variance of another tensor"
        variance_input = self.add_op("Tanh", self.x) if uses_other_tensor else self.x
        variance_mean = self.add_mean(variance_input, axes) if uses_other_tensor or self.choose_bool() else mean
        variance_axes = mismatched_axes if self.fault == "mismatched axes" else axes
        variance = self.add_variance(variance_input, variance_mean, variance_axes, is_centered)
        if self.fault == "wrong count" or self.choose_bool(outcome_count=3):
            variance = self.add_bessel_correction(variance, axes)
        if mean and self.fault == "scaled mean":
            mean = self.add_op("Mul", mean, 0.99)
        return self.add_normalization(self.x, mean, self.create_divider(variance))

    def add_euclidean_length(self, axes):
        """Return the length of `x` over `axes`, and its sum of squares if that is a separate value, else None."""
        if self.choose_bool():
            return self.add_reduction("ReduceL2", self.x, axes), None
        if self.choose_bool():
            sum_of_squares = self.add_reduction("ReduceSum", self.add_square(self.x), axes)
        else:
            sum_of_squares = self.add_reduction("ReduceSumSquare", self.x, axes)
        return self.add_op("Sqrt", sum_of_squares), sum_of_squares

    def add_l2_norm(self, axes):
        length, sum_of_squares = self.add_euclidean_length(axes)
        min_length = self.choose_option(1e-12, 4.0)
        if sum_of_squares and self.choose_bool():
            length = self.add_op("Sqrt", self.add_op("Max", sum_of_squares, min_length**2))
        elif self.opset > 9 and self.choose_bool():
            length = self.add_op("Clip", length, min_length)
        else:
            length = self.add_op("Max", length, min_length)
        if self.choose_bool():
            length = self.add_op("Expand", length, self.add_op("Shape", self.x))
        return self.add_normalization(self.x, None, lambda value: self.add_op("Div", value, length))

    def add_response_norm(self, spatial_axes, channel_axis):
        length, _ = self.add_euclidean_length(spatial_axes)
        denominator = self.add_op("Add", self.add_mean(length, [channel_axis]), self.choose_option(1e-6, 3.0))
        response = self.add_op("Div", length, denominator)
        gamma = self.add_affine_parameter("gamma")
        beta = self.add_affine_parameter("beta")
        if self.choose_bool():
            scale = self.add_op("Add", self.add_op("Mul", response, gamma), 1.0)
            return self.add_op("Add", self.add_op("Mul", self.x, scale), beta)
        scaled = self.add_op("Mul", self.add_op("Mul", self.x, response), gamma)
        return self.add_op("Add", self.add_op("Add", scaled, beta), self.x)

    def add_modulation(self, y, shape):
        """Scale and shift `y` by graph inputs of `shape`, whose symbolic dims analysis cannot relate to those of x."""
        scale = self.add_input("scale", shape)
        shift = self.add_input("shift", shape)
        variant = self.choose_option("scale", "one plus scale", "residual")
        if variant == "scale":
            scaled = self.add_op("Mul", y, scale)
        elif variant == "one plus scale":
            scaled = self.add_op("Mul", y, self.add_op("Add", scale, 1.0))
        else:
            scaled = self.add_op("Add", y, self.add_op("Mul", y, scale))
        return self.add_op("Add", scaled, shift)

    def group_channels(self, channel_axis):
        """Replace `x` and `shape` by a view that splits `channel_axis` into groups and channels per group."""

        def split_channel_dim(dims, channel_dims):
            return [*dims[:channel_axis], *channel_dims, *dims[channel_axis + 1 :]]

        dims = [self.add_op("Gather", self.add_op("Shape", self.x), [axis]) for axis in range(len(self.shape))]
        dynamic_shape = self.add_op("Concat", *split_channel_dim(dims, [GROUPED_CHANNEL_SHAPE]), axis=0)
        self.shape = split_channel_dim(self.shape, GROUPED_CHANNEL_SHAPE)
        self.x = self.add_op("Reshape", self.x, dynamic_shape if self.is_dynamic else self.shape)

    def add_norm(self, kind, channel_axis):
        channel_axes = [channel_axis]
        if kind == "group":
            self.group_channels(channel_axis)
            channel_axes.append(channel_axis + 1)
        broadcast_shape = [dim if axis in channel_axes else 1 for axis, dim in enumerate(self.shape)]
        self.parameter_shape = broadcast_shape[self.choose_option(0, channel_axis) :]
        non_batch_axes = list(range(1, len(self.shape)))
        spatial_axes = [axis for axis in non_batch_axes if axis not in channel_axes]
        if kind == "l2":
            return self.add_l2_norm(channel_axes)
        if kind == "response":
            return self.add_response_norm(spatial_axes, channel_axis)
        axes_by_kind = {
            "instance": spatial_axes,
            "group": sorted(spatial_axes + channel_axes[1:]),
            "batch": [0, *spatial_axes],
            "layer": channel_axes,
            "sample": non_batch_axes,
            "rms": channel_axes,
        }
        axes = axes_by_kind[kind]
        mismatched_axes = sorted({*axes, spatial_axes[0], channel_axis})
        y = self.add_moment_norm(axes, mismatched_axes, is_centered=kind != "rms")
        return self.add_op("Reshape", y, self.add_op("Shape", "x")) if kind == "group" else y

    def build_model(self, output_name):
        """Return a model of the nodes and constants that `output_name` depends on."""
        live_names = {output_name}
        live_nodes = []
        for node in reversed(self.nodes):
            if node.output[0] in live_names:
                live_nodes.insert(0, node)
                live_names.update(node.input)
        constants = [constant for constant in self.constants if constant.name in live_names]
        output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None)
        graph = helper.make_graph(live_nodes, "norm", self.inputs, [output], constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)

    def compose_model(self, kinds=("instance", "group", "batch", "layer", "sample", "rms"), is_modulated=False):
        """Return a model of one norm of a random kind from `kinds`, which may also contain "l2" and "response"."""
        kind = choose_random(self.rng, kinds)
        is_channels_last = self.choose_bool()
        self.is_dynamic = self.choose_bool()
        spatial_shape = [self.choose_option(6, 6, 7) for _ in range(self.choose_option(1, 2, 3))]
        batch_size = self.choose_option(1, 2, 6)
        channel_axis = len(spatial_shape) + 1 if is_channels_last else 1
        self.shape = [batch_size, *spatial_shape]
        self.shape.insert(channel_axis, CHANNEL_COUNT)
        declared_shape = [
            f"d{axis}" if self.is_dynamic and axis != channel_axis else dim for axis, dim in enumerate(self.shape)
        ]
        self.add_input("x", declared_shape)
        y = self.add_norm(kind, channel_axis)
        if is_modulated:
            vector_shape = [dim if axis in (0, channel_axis) else 1 for axis, dim in enumerate(declared_shape)]
            modulation_shape = declared_shape if kind == "batch" else self.choose_option(declared_shape, vector_shape)
            y = self.add_modulation(y, modulation_shape)
        return self.build_model(y)
