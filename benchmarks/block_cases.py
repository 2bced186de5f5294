"""The norm blocks to benchmark, and their ONNX graphs as exporters write them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.common import format_shape
from ortnorm.io.datasets import Tensors

EPSILON = 1e-5
GROUP_COUNT = 8
LEAKY_RELU_SLOPE = 0.2
CHANNEL_REDUCING_KINDS = ("layer", "rms", "l2", "adaln")
"""The kinds of norm whose statistics are reduced over the channel axis."""


@dataclass(frozen=True)
class BlockCase:
    kind: str
    shape: tuple[int, ...]
    channels_last: bool = False
    epilogue: tuple[str, ...] = ()
    """The ops that follow the norm. Each is the name of an activation, "add" or "pad"."""
    is_decomposed: bool = False
    """Whether to decompose the norm even if ONNX has a standard op for it."""
    is_float16: bool = False

    @property
    def name(self) -> str:
        norm_name = f"{self.kind}-decomposed" if self.is_decomposed else self.kind
        block_name = "+".join([norm_name, *self.epilogue])
        if self.is_float16:
            block_name += " float16"
        return f"{block_name} {format_shape(self.shape)} {'last' if self.channels_last else 'first'}"

    @property
    def input_bytes(self) -> int:
        return (2 if self.is_float16 else 4) * math.prod(self.shape)

    @property
    def channel_axis(self) -> int:
        return -1 if self.channels_last else 1

    @property
    def channel_count(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def reduction_axes(self) -> list[int]:
        """The axes that the statistics are reduced over. For a group norm, they refer to the ungrouped input."""
        rank = len(self.shape)
        if self.kind in CHANNEL_REDUCING_KINDS:
            return [rank - 1 if self.channels_last else 1]
        spatial_axes = list(range(1, rank - 1) if self.channels_last else range(2, rank))
        return [0, *spatial_axes] if self.kind == "batch-statistics" else spatial_axes

    @property
    def per_channel_shape(self) -> tuple[int, ...]:
        """The shape in which a per-channel parameter broadcasts against the input."""
        if self.channels_last:
            return (self.channel_count,)
        return (self.channel_count, *[1] * (len(self.shape) - 2))

    def generate_tensors(self) -> tuple[Tensors, Tensors]:
        """Return the block's runtime inputs and its constants.

        The constant "mean" also serves as the threshold of "frn", and "variance" as the alpha of "snake".
        """
        rng = np.random.default_rng(0)
        inputs = {"x": rng.random(self.shape, np.float32) * 4 - 1}
        if "add" in self.epilogue:
            inputs["residual"] = rng.random(self.shape, np.float32)
        constants = {
            name: rng.uniform(0.5, 1.5, self.channel_count).astype(np.float32)
            for name in ("scale", "shift", "mean", "variance")
        }
        # A modulated norm takes its scale and shift as runtime inputs.
        for name in "scale", "shift":
            if self.kind == "adain":
                inputs[name] = constants.pop(name).reshape(1, *self.per_channel_shape)
            elif self.kind in ("adaln", "spade"):
                per_sample_shape = (self.shape[0], *[1] * (len(self.shape) - 2), self.channel_count)
                shape = self.shape if self.kind == "spade" else per_sample_shape
                inputs[name] = rng.random(shape, np.float32) + constants.pop(name)[0]
        dtype = np.float16 if self.is_float16 else np.float32
        return (
            {name: array.astype(dtype) for name, array in inputs.items()},
            {name: array.astype(dtype) for name, array in constants.items()},
        )


DECOMPOSED_CASE = BlockCase("instance", (1, 128, 128, 128), channels_last=True, is_decomposed=True)
CASES = (
    BlockCase("instance", (1, 16, 16, 16), epilogue=("relu",)),
    BlockCase("group", (1, 16, 16, 32), channels_last=True, epilogue=("swish",)),
    BlockCase("layer", (1, 16, 384), channels_last=True),
    BlockCase("rms", (8, 1024), channels_last=True),
    BlockCase("batch-statistics", (64, 250), channels_last=True, epilogue=("relu",)),
    BlockCase("instance", (1, 64, 56, 56), epilogue=("relu",)),
    BlockCase("instance", (1, 128, 57, 61), epilogue=("relu", "pad")),
    BlockCase("instance", (1, 256, 64, 64), epilogue=("add",)),
    BlockCase("instance", (1, 75, 75, 35), channels_last=True, epilogue=("leaky",)),
    DECOMPOSED_CASE,
    BlockCase("instance", (1, 128, 128, 128), is_decomposed=True),
    BlockCase("instance", (1, 32, 128, 128, 128), epilogue=("leaky",)),
    BlockCase("group", (1, 320, 32, 32), epilogue=("swish",)),
    BlockCase("group", (1, 128, 256, 256), epilogue=("swish",)),
    BlockCase("group", (2, 65, 63, 96), channels_last=True, epilogue=("swish",)),
    BlockCase("group", (1, 40, 40, 40, 16), channels_last=True, epilogue=("relu",)),
    BlockCase("adain", (1, 128, 15601), epilogue=("snake",)),
    BlockCase("adain", (1, 32, 32, 512), channels_last=True, epilogue=("leaky",)),
    BlockCase("batch-statistics", (4, 64, 64, 64), epilogue=("leaky",)),
    BlockCase("batch-statistics", (8, 31, 31, 100), channels_last=True, epilogue=("relu",)),
    BlockCase("batch-statistics", (1024, 500), channels_last=True, epilogue=("relu",)),
    BlockCase("layer", (1, 512, 768), channels_last=True),
    BlockCase("layer", (4099, 1001), channels_last=True, epilogue=("gelu",)),
    BlockCase("layer", (1, 96, 56, 56)),
    BlockCase("rms", (1, 512, 2048), channels_last=True),
    BlockCase("rms", (1, 96, 8, 45, 45), epilogue=("swish",)),
    BlockCase("batch", (1, 64, 112, 112), epilogue=("relu",)),
    BlockCase("batch", (8, 57, 57, 250), channels_last=True, epilogue=("relu",)),
    BlockCase("batch", (16, 64, 128, 128), epilogue=("relu",)),
    BlockCase("instance", (1, 16, 16, 16), epilogue=("relu",), is_float16=True),
    BlockCase("instance", (1, 128, 57, 61), epilogue=("relu",), is_float16=True),
    BlockCase("group", (1, 320, 64, 64), epilogue=("swish",), is_float16=True),
    BlockCase("group", (2, 65, 63, 96), channels_last=True, epilogue=("swish",), is_float16=True),
    BlockCase("layer", (1, 16, 384), channels_last=True, is_float16=True),
    BlockCase("layer", (1, 1024, 768), channels_last=True, is_float16=True),
    BlockCase("rms", (1, 512, 2048), channels_last=True, is_float16=True),
    BlockCase("batch", (1, 64, 112, 112), epilogue=("relu",), is_float16=True),
    BlockCase("l2", (8, 384), channels_last=True),
    BlockCase("l2", (4096, 384), channels_last=True),
    BlockCase("l2", (1, 96, 8, 45, 45), epilogue=("swish",)),
    BlockCase("response", (1, 7, 7, 64), channels_last=True),
    BlockCase("response", (1, 56, 56, 320), channels_last=True),
    BlockCase("response", (2, 640, 28, 28)),
    BlockCase("adaln", (2, 16, 64), channels_last=True),
    BlockCase("adaln", (2, 256, 1152), channels_last=True),
    BlockCase("adaln", (1, 4096, 1536), channels_last=True),
    BlockCase("spade", (1, 16, 16, 16), epilogue=("leaky",)),
    BlockCase("spade", (1, 128, 64, 64), epilogue=("leaky",)),
    BlockCase("spade", (1, 128, 128, 64), channels_last=True, epilogue=("leaky",)),
    BlockCase("frn", (1, 16, 16, 16), channels_last=True),
    BlockCase("frn", (1, 56, 56, 128), channels_last=True),
    BlockCase("frn", (4, 64, 57, 61)),
)


class _GraphBuilder:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(self, op_type: str, *inputs: object, **attributes: Any) -> str:
        """Append a node, and return the name of its output. An input that is not a string becomes an initializer."""
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output_name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def _add_initializer(self, value: object) -> str:
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(self.dtype)
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name


def build_onnx_model(case: BlockCase, inputs: Tensors, constants: Tensors) -> bytes:
    builder = _GraphBuilder(inputs["x"].dtype)
    y = _add_norm(builder, case, constants)
    for op_name in case.epilogue:
        y = _add_epilogue_op(builder, op_name, y, case, constants)
    builder.nodes[-1].output[0] = "y"
    element_type = helper.np_dtype_to_tensor_dtype(builder.dtype)
    input_infos = [helper.make_tensor_value_info(name, element_type, array.shape) for name, array in inputs.items()]
    output_info = helper.make_tensor_value_info("y", element_type, [None] * len(case.shape))
    graph = helper.make_graph(builder.nodes, "block", input_infos, [output_info], builder.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _add_norm(builder: _GraphBuilder, case: BlockCase, constants: Tensors) -> str:
    """Normalize the input "x": with a standard op if one supports `case`'s layout, and with a decomposition if not."""
    add_node = builder.add_node
    scale = constants["scale"].reshape(case.per_channel_shape) if "scale" in constants else "scale"
    shift = constants["shift"].reshape(case.per_channel_shape) if "shift" in constants else "shift"
    axes = case.reduction_axes
    uses_channels_first_op = not (case.channels_last or case.is_decomposed)
    if case.kind == "batch":
        if uses_channels_first_op:
            return add_node("BatchNormalization", "x", *constants.values(), epsilon=EPSILON)
        folded_scale = constants["scale"] / np.sqrt(constants["variance"] + EPSILON)
        folded_shift = constants["shift"] - constants["mean"] * folded_scale
        return _add_scale_shift(builder, "x", folded_scale, folded_shift)
    if case.kind == "instance" and uses_channels_first_op:
        return add_node("InstanceNormalization", "x", constants["scale"], constants["shift"], epsilon=EPSILON)
    if case.kind == "layer" and case.channels_last:
        return add_node("LayerNormalization", "x", scale, shift, epsilon=EPSILON)
    if case.kind == "rms":
        mean_square = add_node("ReduceMean", add_node("Pow", "x", 2.0), axes=axes)
        root_mean_square = add_node("Sqrt", add_node("Add", mean_square, EPSILON))
        return add_node("Mul", add_node("Div", "x", root_mean_square), scale)
    if case.kind == "l2":
        l2_norm = add_node("Clip", add_node("ReduceL2", "x", axes=axes), 1e-12)
        return add_node("Mul", add_node("Div", "x", add_node("Expand", l2_norm, case.shape)), scale)
    if case.kind == "response":
        l2_norm = add_node("ReduceL2", "x", axes=axes)
        mean_l2_norm = add_node("ReduceMean", l2_norm, axes=[case.channel_axis])
        response = add_node("Div", l2_norm, add_node("Add", mean_l2_norm, EPSILON))
        y = _add_scale_shift(builder, add_node("Mul", "x", response), scale, shift)
        return add_node("Add", y, "x")
    if case.kind == "frn":
        y = _add_scale_shift(builder, _add_rms_normalization(builder, "x", axes), scale, shift)
        return add_node("Max", y, constants["mean"].reshape(case.per_channel_shape))

    if case.kind in ("adaln", "spade"):
        scale = add_node("Add", scale, 1.0)
    if case.kind == "adaln":
        y = add_node("LayerNormalization", "x", np.ones(case.channel_count), epsilon=EPSILON)
    elif case.kind in ("adain", "spade") and uses_channels_first_op:
        y = _add_plain_instance_norm(builder, "x", case.channel_count)
    elif case.kind == "group" and uses_channels_first_op:
        grouped = add_node("Reshape", "x", [0, GROUP_COUNT, -1])
        y = add_node("Reshape", _add_plain_instance_norm(builder, grouped, GROUP_COUNT), case.shape)
    elif case.kind == "group":
        grouped = add_node("Reshape", "x", [*case.shape[:-1], GROUP_COUNT, case.channel_count // GROUP_COUNT])
        y = add_node("Reshape", _add_standardization(builder, grouped, [*axes, len(case.shape)]), case.shape)
    else:
        y = _add_standardization(builder, "x", axes)
    return _add_scale_shift(builder, y, scale, shift)


def _add_scale_shift(builder: _GraphBuilder, x: str, scale: str | np.ndarray, shift: str | np.ndarray) -> str:
    return builder.add_node("Add", builder.add_node("Mul", x, scale), shift)


def _add_plain_instance_norm(builder: _GraphBuilder, x: str, channel_count: int) -> str:
    """Add an InstanceNormalization with a scale of 1 and a shift of 0."""
    scale = np.ones(channel_count)
    shift = np.zeros(channel_count)
    return builder.add_node("InstanceNormalization", x, scale, shift, epsilon=EPSILON)


def _add_rms_normalization(builder: _GraphBuilder, x: str, axes: list[int]) -> str:
    mean_square = builder.add_node("ReduceMean", builder.add_node("Mul", x, x), axes=axes)
    root_mean_square = builder.add_node("Sqrt", builder.add_node("Add", mean_square, EPSILON))
    return builder.add_node("Mul", x, builder.add_node("Reciprocal", root_mean_square))


def _add_standardization(builder: _GraphBuilder, x: str, axes: list[int]) -> str:
    centered = builder.add_node("Sub", x, builder.add_node("ReduceMean", x, axes=axes))
    return _add_rms_normalization(builder, centered, axes)


def _add_epilogue_op(builder: _GraphBuilder, op_name: str, y: str, case: BlockCase, constants: Tensors) -> str:
    add_node = builder.add_node
    match op_name:
        case "relu":
            return add_node("Relu", y)
        case "leaky":
            return add_node("LeakyRelu", y, alpha=LEAKY_RELU_SLOPE)
        case "swish":
            return add_node("Mul", y, add_node("Sigmoid", y))
        case "gelu":
            erf = add_node("Erf", add_node("Div", y, 2**0.5))
            return add_node("Mul", add_node("Mul", y, add_node("Add", erf, 1.0)), 0.5)
        case "snake":
            alpha = constants["variance"].reshape(case.per_channel_shape)
            sine = add_node("Sin", add_node("Mul", alpha, y))
            return add_node("Add", y, add_node("Mul", 1 / alpha, add_node("Pow", sine, 2.0)))
        case "add":
            return add_node("Add", y, "residual")
        case "pad":
            return add_node("Pad", y, [0, 0, 1, 1] * 2, mode="reflect")
    raise ValueError(f"op_name is {op_name!r}, which is not a known epilogue op")
